"""Read a lane by ranges of ticks, whatever slices they fall in."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from streampack.lanes.cursor import SliceStart
from streampack.lanes.lane import Slice


class OpenLane:
    """An open lane holds the slices that its next read may need."""

    def __init__(self, slices: Iterator[Slice], first_tick: int) -> None:
        self._slices = slices
        self._held: deque[Slice] = deque()
        self.stop = first_tick  # of all that it has packed

    def read(self, start: int, stop: float) -> tuple[np.ndarray | None, list[Slice]]:
        """Give these ticks, or as many as the lane has, and the slices that hold them. `start` never goes back."""
        self._drop_before(start)
        while self.stop < stop and (found := next(self._slices, None)) is not None:
            self._held.append(found)
            self.stop = found.stop
            self._drop_before(start)
        stop = int(min(stop, self.stop))
        pieces = [
            found.packed[max(0, start - found.start.tick) : stop - found.start.tick]
            for found in self._held
            if found.start.tick < stop and len(found.packed)
        ]
        if not pieces:
            return None, list(self._held)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces), list(self._held)

    def start_before(self, tick: int) -> SliceStart | None:
        """Find the start of the latest slice at hand that begins before a tick."""
        return next((found.start for found in reversed(self._held) if found.start.tick < tick), None)

    def _drop_before(self, tick: int) -> None:
        """Let go of the slices that end by a tick. An empty slice at that very tick stays, for its counts."""
        while self._held and self._held[0].stop <= tick and self._held[0].start.tick < tick:
            self._held.popleft()
