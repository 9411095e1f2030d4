"""A cell is a place in a grid, and the cells of all sources' grids are numbered end to end.

Slot j of step t, in a global batch of B rows, belongs to the cell in column j * columns // B, at
depth t % depth. In an endless stream a cell is simply its lane. In a finite pass, a cell whose lane has
ended takes over rows from others.

Where the columns do not divide B, the lanes keep their order along the slots, and those that a slot straddles
take it in rotation. So all drain at the same rate, and a rank needs no lane that it did not have.
"""

from math import gcd

import numpy as np

from streampack.core.tokens import divide_up, offsets_of


class Cells:
    """This numbers the cells of all sources, given the columns and the depth of each source's grid."""

    def __init__(self, grids: list[tuple[int, int]]) -> None:
        self.columns, self.depths = np.array(grids).T
        self._firsts = offsets_of(self.columns * self.depths)  # each grid's first cell
        self.sources = np.repeat(np.arange(len(grids)), self.columns * self.depths)  # of each cell

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def lane_of(self, cell: int) -> tuple[int, int]:
        """Return a cell's source, and the number of its lane in that source."""
        source = int(self.sources[cell])
        return source, cell - int(self._firsts[source])

    def of_slots(self, sources: np.ndarray | int, steps: np.ndarray, slots: np.ndarray, size: int) -> np.ndarray:
        """Find the cell that fills each slot of each step, as [steps, slots]."""
        depths = self.depths[sources]
        columns = slots * self.columns[sources] // size
        lanes = columns * depths + steps[:, None] % depths
        if (size % self.columns).any():
            num_lanes = self.columns[sources] * depths
            period = num_lanes // np.gcd(num_lanes, size)
            in_rotation = (slots * period + steps[:, None] % period) * num_lanes // (size * period)
            lanes = np.where(size % self.columns[sources], in_rotation, lanes)
        return np.asarray(self._firsts[sources] + lanes)

    def rows_given(self, first_step: int, stop_step: int, size: int) -> np.ndarray:
        """Count the rows that each cell of a lone grid gives in these steps."""
        (columns,), (depth,) = self.columns, self.depths
        if size % columns:
            levels = np.arange(len(self) // gcd(len(self), size))
            cells = self.of_slots(0, levels, np.arange(size), size)
            num_steps = divide_up(stop_step - levels, len(levels)) - divide_up(first_step - levels, len(levels))
            return np.bincount(cells.ravel(), np.repeat(num_steps, size), len(self)).astype(np.int64)
        levels = np.arange(depth)
        num_steps = divide_up(stop_step - levels, depth) - divide_up(first_step - levels, depth)
        return np.tile(num_steps * (size // columns), columns)

    def _column_range(self, share: int, num_shares: int) -> tuple[np.ndarray, np.ndarray]:
        """Find, for each grid, the columns that one of several equal shares of a step touches."""
        return self.columns * share // num_shares, divide_up(self.columns * (share + 1), num_shares)

    def of_share(self, share: int, num_shares: int) -> list[int]:
        """List the cells that fill any slot of one equal share of a step, such as a rank's."""
        low, high = self._column_range(share, num_shares)
        firsts = (self._firsts[:-1] + low * self.depths).tolist()
        stops = (self._firsts[:-1] + high * self.depths).tolist()
        return [cell for first, stop in zip(firsts, stops, strict=True) for cell in range(first, stop)]

    def slots_around(self, share: int, num_shares: int, size: int) -> np.ndarray:
        """List all the slots that a share's cells fill, some of which may be in the shares beside it."""
        low, high = self._column_range(share, num_shares)
        return np.arange((low * size // self.columns).min(), divide_up(high * size, self.columns).max())
