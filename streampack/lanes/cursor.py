"""Where a lane stands. Nothing that it holds is saved: it is rebuilt from these few numbers."""

from typing import NamedTuple

from streampack.config.schema import Natural


class SliceStart(NamedTuple):
    """Names a slice, and the lane's tick at which it starts."""

    epoch: int = 0
    group: int = 0
    buffer: int = 0  # of the group
    slice: int = 0  # of the buffer
    tick: int = 0


class Cursor(NamedTuple):
    """A lane's next tick, as a slice and how far past its start that tick is."""

    lane: Natural
    start: SliceStart
    offset: Natural

    @property
    def tick(self) -> int:
        return self.start.tick + self.offset
