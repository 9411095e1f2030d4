"""A feed is the first half of a lane: it reads units into buffers, and shuffles each buffer into slices."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from streampack.core import keyed
from streampack.corpus import DocumentChunk
from streampack.corpus.filters import Filters
from streampack.errors import StreampackError
from streampack.lanes import buffers
from streampack.lanes.buffers import Filling
from streampack.lanes.cursor import REST, Layout, SliceStart
from streampack.lanes.deal import Deal
from streampack.lanes.grid import Grid
from streampack.lanes.leftover import Rests, Unpacked
from streampack.lanes.sieve import Sieve
from streampack.lanes.source import Source
from streampack.lanes.stages import Course, StageAt
from streampack.storage import Reader

_MOST_LAYOUT_CHUNKS = 160  # over all of a source's lanes, so that a state stays small


class _Group(NamedTuple):
    epoch: int
    number: int
    filling: Filling  # begun, so that its remote reads have too


class Shuffled(NamedTuple):
    """These are a slice's documents, shuffled but not yet tokenized."""

    start: SliceStart
    documents: DocumentChunk
    sieves: list[Sieve]  # of the buffers that they are from
    rests: Rests
    is_lost: bool = False  # they stand for a buffer that can no longer be read as it was


class Feed:
    """A feed gives each lane of one source its documents. `key` is None for file order."""

    def __init__(self, source: Source, grid: Grid, key: int | None, epochs: int | None, stage_at: StageAt) -> None:
        self.source = source
        self.grid = grid
        self.key = key
        self.epochs = epochs
        self.stage_at = stage_at
        self._deal = Deal(source.units, grid, key)

    def slices(self, lane: int, start: SliceStart, course: Course, reader: Reader) -> Iterator[Shuffled]:
        """Give a lane's slices from `start` on. Remote reads begin at once, and then stay a group ahead."""
        groups = _one_ahead(self._groups(lane, start, course, reader))
        return self._shuffled(lane, start, groups, course, reader)

    def _groups(self, lane: int, start: SliceStart, course: Course, reader: Reader) -> Iterator[_Group]:
        epochs = range(start.epoch, self.epochs) if self.epochs else count(start.epoch)
        filters = self.stage_at(course.first_filled_in).filters
        given = start.chunks
        for epoch in epochs:
            first = start.group if epoch == start.epoch else 0
            stripe = self._deal.stripe(lane, epoch)
            for number, units in enumerate(self._deal.groups(lane, epoch, first), first):
                filling = Filling(self.source, epoch, units, self._deal.side_by_side, stripe, reader)
                filling.begin(given, filters)
                yield _Group(epoch, number, filling)
                given, filters = (), self.stage_at(course.now).filters

    def _shuffled(
        self, lane: int, start: SliceStart, groups: Iterator[_Group], course: Course, reader: Reader
    ) -> Iterator[Shuffled]:
        wanted = (start.epoch, start.group, start.buffer)
        for group in groups:
            for number in count(start.buffer if group.filling.given else 0):
                here = (group.epoch, group.number, number)
                stage = course.now if here > wanted else course.first_filled_in
                given = group.filling.given
                buffer, is_lost = self._fill(group.filling, stage, course, reader)
                if buffer is None:
                    break
                key = keyed.key(self.key, lane, *here)
                is_wanted_in_part = here == wanted and (is_lost or start.slice == REST)
                if is_wanted_in_part and (saved := self._salvaged(group.filling, start, key, course)):
                    yield from saved
                elif is_lost:
                    yield Shuffled(SliceStart(*here), buffer, [], {}, is_lost)
                elif here >= wanted:  # a version 1 cursor does not count chunks, so its group is read from the start
                    first = 0 if here > wanted else start.slice
                    yield from self._cut(buffer, SliceStart(*here, first, 0, given, stage), key, group.filling)
                if group.filling.has_ended:
                    break

    def _cut(self, buffer: DocumentChunk, first: SliceStart, key: int, filling: Filling) -> Iterator[Shuffled]:
        pending = self.slices_of(buffer, key, first.slice)
        stop = len(buffer.documents) - sum(len(documents.documents) for _, documents in pending)
        buffer.documents.clear()  # so that each slice's text is freed once it is tokenized
        has_layout = not self.epochs and len(filling.layout) * self.grid.num_lanes <= _MOST_LAYOUT_CHUNKS
        while pending:
            index, documents = pending.popleft()
            start, stop = stop, stop + len(documents.documents)
            layout = Layout(tuple(filling.layout), start, stop) if has_layout else None
            yield Shuffled(first._replace(slice=index, layout=layout), documents, [filling.sieve], {})

    def _salvaged(self, filling: Filling, start: SliceStart, key: int, course: Course) -> list[Shuffled]:
        """Give up only the slice at hand of a lost buffer, and keep the rest as one slice. This needs its layout."""
        if start.layout is None:
            return []
        stage = start.sifted_in if start.slice == REST else course.standing_in
        filters, later = self.stage_at(start.filled_in).filters, self.stage_at(stage).filters
        try:
            buffer = filling.refill(start.chunks, start.layout, filters, later)
        except StreampackError as error:
            if error.unreadable and self.stage_at(course.last).filters.excludes(error.unreadable):
                return []
            raise
        whole = Unpacked(buffers.shuffle(buffer, key) if self.key is not None else buffer, {})
        places, is_read = np.arange(len(buffer.documents)), whole.chunk.sizes > 0
        is_rest = places >= start.layout.stop
        lost = whole.only(is_read & ~is_rest & (places >= start.layout.start), Counter()).chunk
        rest = whole.only(is_read & is_rest, Counter()).chunk
        kept = Shuffled(start._replace(slice=REST, earlier=()), rest, [filling.sieve], {})
        return [kept] if start.slice == REST else [Shuffled(start, lost, [], {}, is_lost=True), kept]

    def _fill(self, filling: Filling, stage: int, course: Course, reader: Reader) -> tuple[DocumentChunk | None, bool]:
        """Fill the next buffer, and tell whether it is lost.

        A buffer is lost if it was begun with a file that has been excluded since, and cannot be read now.
        """
        given, latest = filling.given, self.stage_at(course.last).filters

        def fill(filters: Filters) -> DocumentChunk | None:
            return reader.timed("read", filling.fill, self.grid.buffer_bytes, filters)

        try:
            return fill(self.stage_at(stage).filters), False
        except StreampackError as error:
            if not (error.unreadable and latest.excludes(error.unreadable)):
                raise
        filling.begin(given, latest)
        return fill(latest) or DocumentChunk.join([]), True

    def slices_of(self, buffer: DocumentChunk, key: int, first: int = 0) -> deque[tuple[int, DocumentChunk]]:
        shuffled = buffers.shuffle(buffer, key) if self.key is not None else buffer
        return buffers.cut_into_slices(shuffled, self.grid.slice_bytes, first)


def _one_ahead[T](items: Iterator[T]) -> Iterator[T]:
    def follow(ahead: list[T]) -> Iterator[T]:
        while ahead:
            ahead.extend(islice(items, 1))
            yield ahead.pop(0)

    return follow(list(islice(items, 1)))
