"""Read a lane by ranges of ticks, whatever slices they fall in."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from streampack.core.tokens import divide_up
from streampack.lanes.cursor import SliceStart
from streampack.lanes.lane import Slice
from streampack.lanes.recipe import Recipe


class OpenLane:
    """An open lane holds the slices that its next read may need."""

    def __init__(self, slices: Iterator[Slice], first_tick: int) -> None:
        self._slices = slices
        self._held: deque[Slice] = deque()
        self.stop = first_tick  # of all that it has packed

    def advance(self, start: int, stop: float) -> list[Slice]:
        """Pack these ticks, or as many as the lane has, and give the slices that hold them. `start` never goes back."""
        self._drop_before(start)
        while self.stop < stop and (found := next(self._slices, None)) is not None:
            self._held.append(found)
            self.stop = found.stop
            self._drop_before(start)
        return list(self._held)

    def rows(self, start: int, stop: int, num_rows: int, recipe: Recipe) -> list[np.ndarray]:
        """Cut rows from these ticks, in blocks. Only a row that straddles two slices has to be copied."""
        packing, spec, stride = recipe.packing, recipe.spec, recipe.ticks_per_row
        lookahead = packing.lookahead(spec)
        cuts = {0, num_rows}
        for found in self._held:
            cuts.add((found.stop - lookahead - start) // stride)  # after the last row that ends in this slice
            cuts.add(divide_up(found.stop - start, stride))  # before the first that starts in the next
        blocks = []
        for first, last in pairwise(sorted(cut for cut in cuts if 0 <= cut <= num_rows)):
            tick = start + first * stride
            ticks = self._between(tick, min(stop, start + last * stride + lookahead))  # a last row may be short
            blocks.append(packing.rows(ticks, last - first, spec, tick == 0))
        return blocks

    def _between(self, start: int, stop: int) -> np.ndarray:
        pieces = [
            found.packed[max(0, start - found.start.tick) : stop - found.start.tick]
            for found in self._held
            if max(start, found.start.tick) < min(stop, found.stop)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def start_before(self, tick: int) -> SliceStart | None:
        """Find the start of the latest slice at hand that begins before a tick."""
        return next((found.start for found in reversed(self._held) if found.start.tick < tick), None)

    def _drop_before(self, tick: int) -> None:
        """Let go of the slices that end by a tick. An empty slice at that very tick stays, for its counts."""
        while self._held and self._held[0].stop <= tick and self._held[0].start.tick < tick:
            self._held.popleft()
