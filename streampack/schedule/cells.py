"""A cell is a place in a grid, and the cells of all sources' grids are numbered end to end.

Slot j of step t, in a global batch of B rows, belongs to the cell in column j * columns // B, at
depth t % depth. In an endless stream a cell is simply its lane. In a finite pass, a cell whose lane has
ended takes over rows from others.

Where the columns do not divide B, the lanes keep their order along the slots, and those that a slot straddles
take it in rotation. So all drain at the same rate, and a rank needs no lane that it did not have.

In a widening, the lanes keep that order but have unequal widths, so a rank may *borrow* lanes of the ranks beside it.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import divide_up, offsets_of

_TURNS = 1 << 16  # into which a slot is divided among the lanes that straddle it


class Widening(NamedTuple):
    """In the steps from `start` to `stop`, a source's lanes fill slots in proportion to their `widths`."""

    source: int
    start: int
    stop: int
    widths: np.ndarray

    def lanes_at(self, points: np.ndarray, num_points: int) -> np.ndarray:
        """Find the lane at each of some evenly spaced points along the slots."""
        edges = np.cumsum(self.widths)
        return np.asarray(edges.searchsorted(points * edges[-1] // num_points, "right"))

    def lanes_of_share(self, share: int, num_shares: int) -> list[int]:
        total = int(self.widths.sum())
        points = np.array([total * share // num_shares, divide_up(total * (share + 1), num_shares) - 1])
        first, last = self.lanes_at(points, total).tolist()
        return [lane for lane in range(first, last + 1) if self.widths[lane]]


class Cells:
    """This numbers the cells of all sources, given the columns and the depth of each source's grid."""

    def __init__(self, grids: list[tuple[int, int]], widenings: Sequence[Widening] = ()) -> None:
        self.widenings = widenings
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
        for widening in self.widenings:
            is_during = (widening.start <= steps) & (steps < widening.stop)
            if is_during.any():
                turns = (keyed.spread(0, steps) * _TURNS).astype(np.int64)
                widened = widening.lanes_at(slots * _TURNS + turns[:, None], size * _TURNS)
                lanes = np.where(is_during[:, None] & (sources == widening.source), widened, lanes)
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
        usual = [cell for first, stop in zip(firsts, stops, strict=True) for cell in range(first, stop)]
        return sorted({*usual, *self.widened(share, num_shares)})

    def widened(self, share: int, num_shares: int, from_step: int = 0) -> set[int]:
        """Find the cells that fill a share in the widenings which start at this step or later."""
        return {
            int(self._firsts[widening.source]) + lane
            for widening in self.widenings
            if widening.start >= from_step
            for lane in widening.lanes_of_share(share, num_shares)
        }

    def slots_around(self, share: int, num_shares: int, size: int) -> np.ndarray:
        """List all the slots that a share's cells fill, some of which may be in the shares beside it."""
        if self.widenings:
            return np.arange(size)
        low, high = self._column_range(share, num_shares)
        return np.arange((low * size // self.columns).min(), divide_up(high * size, self.columns).max())
