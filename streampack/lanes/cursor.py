"""A cursor says where a lane stands. Nothing that a lane holds is saved: it is rebuilt from these few numbers."""

from typing import NamedTuple

from streampack.config.schema import Natural

UNSIFTED = -1
REST = -1  # the number of the slice that holds what follows a lost slice in its buffer


class Change(NamedTuple):
    """A stage began when the lane stood at this tick. A stage goes by the step of its phase."""

    stage: int
    tick: int


class Layout(NamedTuple):
    """A layout is enough to shuffle a buffer as before when one of its files can no longer be read."""

    chunks: tuple[tuple[int, int], ...]  # each one's unit, by its place in the group, and its number of documents
    start: int  # of the slice, among the shuffled documents
    stop: int


class SliceStart(NamedTuple):
    """These numbers name a slice, and the lane's tick at which it starts."""

    epoch: int = 0
    group: int = 0
    buffer: int = 0  # of the group
    slice: int = 0  # of the buffer
    tick: int = 0
    chunks: tuple[int, ...] = ()  # that each of the group's units gave to earlier buffers
    filled_in: int = 0  # the stage whose filters its buffer had
    packed_in: int = 0  # the stage that it was packed in
    sifted_in: int = UNSIFTED  # the stage whose filters its documents had passed when they were first packed
    earlier: tuple[Change, ...] = ()  # if it is what stages left over: the stage and tick of each earlier packing
    layout: Layout | None = None  # kept only where a source has few lanes, so that a buffer is much of it


class Cursor(NamedTuple):
    """A cursor names a lane's next tick, by a slice and how far past its start that tick is."""

    lane: Natural
    start: SliceStart
    offset: Natural
    changes: tuple[Change, ...] = ()  # since its slice was packed

    @property
    def tick(self) -> int:
        return self.start.tick + self.offset
