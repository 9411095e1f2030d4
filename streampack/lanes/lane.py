"""A lane is a virtual worker: units -> buffer -> slices -> tokens -> ticks, as one deterministic stream.

Nothing that it holds is ever saved. It rebuilds its buffer from a `SliceStart`, which is the price of
resuming: one buffer a lane.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple, Self

import msgspec
import numpy as np

from streampack.core import keyed
from streampack.core.tokens import DOCUMENT, PADDING, Tokens
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import nothing_kept
from streampack.corpus.filters import Filters
from streampack.errors import DataError, StreampackError
from streampack.lanes import buffers
from streampack.lanes.buffers import Filling
from streampack.lanes.choice import LEAST_SLICE_ROWS, rows_bytes
from streampack.lanes.cursor import Change, SliceStart
from streampack.lanes.deal import Deal
from streampack.lanes.grid import Grid
from streampack.lanes.recipe import Recipe
from streampack.lanes.source import Source
from streampack.lanes.stages import Course, StageAt
from streampack.packing.base import PackContext, Packed, TooLong
from streampack.storage import Reader

_MOST_FRUITLESS_RECORDS = 10_000_000


class Slice(NamedTuple):
    """Documents that were tokenized and packed together."""

    start: SliceStart
    packed: Packed
    counts: Counter[str]
    num_bytes: int

    @property
    def stop(self) -> int:
        """The lane's tick after it."""
        return self.start.tick + len(self.packed)


class _Group(NamedTuple):
    epoch: int
    number: int
    filling: Filling  # begun, so that its remote reads have too


class _Shuffled(NamedTuple):
    """A slice's documents."""

    start: SliceStart
    documents: DocumentChunk
    is_lost: bool = False  # they stand for a buffer that can no longer be read as it was


@dataclass
class Lanes:
    """All the lanes of one source."""

    source: Source
    grid: Grid
    key: int
    shuffle: bool
    epochs: int | None  # None for endless lanes
    rows_per_step: int  # that one lane gives to each of its steps
    stage_at: StageAt

    @classmethod
    def like(cls, lanes: Lanes) -> Self:
        """The same lanes, as a subclass that watches them."""
        return cls(**{own.name: getattr(lanes, own.name) for own in fields(Lanes)})

    @property
    def recipe(self) -> Recipe:
        """Of the first stage."""
        return self.stage_at(0).recipe

    @cached_property
    def _deal(self) -> Deal:
        return Deal(self.source.units, self.grid, self.key if self.shuffle else None)

    def slices(
        self, lane: int, start: SliceStart, reader: Reader, changes: Sequence[Change] = (), tick: int = 0
    ) -> Iterator[Slice]:
        """The lane stands at `tick`. The first group's remote reads start at once, and later ones a group ahead."""
        course = Course(self.stage_at, start, changes)
        groups = _one_ahead(self._groups(lane, start, course, reader))
        slices = self._packed(self._shuffled(lane, start, groups, course, reader), start.tick, tick, course, reader)
        return slices if self.epochs else self._never_idle(slices, course, reader)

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
    ) -> Iterator[_Shuffled]:
        """From `start` on."""
        wanted = (start.epoch, start.group, start.buffer)
        for group in groups:
            for number in count(start.buffer if group.filling.given else 0):
                here = (group.epoch, group.number, number)
                stage = course.now if here > wanted else course.first_filled_in
                given = group.filling.given
                buffer, is_lost = self._fill(group.filling, stage, course, reader)
                if buffer is None:
                    break
                if is_lost:
                    yield _Shuffled(SliceStart(*here), buffer, is_lost)
                elif here >= wanted:  # a version 1 cursor does not count chunks, so its group is read from the start
                    first = 0 if here > wanted else start.slice
                    pending = self.slices_of(buffer, keyed.key(self.key, lane, *here), first)
                    buffer.documents.clear()  # so that each slice's text is freed once it is tokenized
                    while pending:
                        index, documents = pending.popleft()
                        yield _Shuffled(SliceStart(*here, index, 0, given, stage), documents)
                if group.filling.has_ended:
                    break

    def _fill(self, filling: Filling, stage: int, course: Course, reader: Reader) -> tuple[DocumentChunk | None, bool]:
        """The next buffer, and whether it is lost: begun before a file was excluded that cannot be read now."""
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
        shuffled = buffers.shuffle(buffer, key) if self.shuffle else buffer
        return buffers.cut_into_slices(shuffled, self.grid.slice_bytes, first)

    def _least_slice_bytes(self, recipe: Recipe) -> int:
        """The grid's slices suit the source's first recipe. For a later one with longer rows, several are joined."""
        if recipe.packing.suits_any_seq_len or recipe.fingerprint == self.source.recipe.fingerprint:
            return 0
        return min(recipe.packing.slice_bytes(recipe.spec), rows_bytes(recipe, LEAST_SLICE_ROWS))

    def _packed(
        self, shuffled: Iterator[_Shuffled], tick: int, standing: int, course: Course, reader: Reader
    ) -> Iterator[Slice]:
        passed_over = Counter[str]()  # which the next slice carries
        held: list[_Shuffled] = []
        while True:
            reader.check()
            course.now = course.number_at(tick)
            recipe = self.stage_at(course.now).recipe
            parts = _at_least(shuffled, held, self._least_slice_bytes(recipe))
            if not parts:
                return
            start = parts[0].start._replace(tick=tick, packed_in=course.now)
            chunk = DocumentChunk.join([part.documents for part in parts]) if parts[1:] else parts[0].documents
            if any(part.is_lost for part in parts):
                passed_over["passed_over_documents"] += len(chunk.documents)
                tick = max(tick, standing)
                continue
            del parts
            packed = self.pack(chunk, start, recipe, reader)
            chunk.counts.update(passed_over)
            passed_over.clear()
            length = course.cut(tick, tick + len(packed)) - tick
            if length < len(packed):
                rest = packed[length : len(packed)]
                passed_over["passed_over_documents"] += int(np.count_nonzero(rest & DOCUMENT))
                passed_over["passed_over_tokens"] += int(np.count_nonzero(rest & PADDING == 0))
                packed = packed[0:length]
            found = Slice(start, packed, chunk.counts, int(chunk.sizes.sum()))
            tick = found.stop
            chunk.documents.clear()
            yield found

    def tokenize(self, chunk: DocumentChunk, recipe: Recipe, epoch: int) -> tuple[Tokens, np.ndarray]:
        return recipe.tokenize(chunk.documents, chunk.counts, keyed.key(self.key, epoch), chunk.origins)

    def pack(self, chunk: DocumentChunk, start: SliceStart, recipe: Recipe, reader: Reader) -> Packed:
        if not chunk.documents:
            return np.empty(0)
        tokens, owners = reader.timed("tokenize", self.tokenize, chunk, recipe, start.epoch)
        context = PackContext(chunk.counts, start.tick, self.rows_per_step, self.key)
        try:
            return reader.timed("pack", recipe.packing.pack, tokens, recipe.spec, context)
        except TooLong as error:
            where = ", ".join(self.source.documents.locate(int(chunk.origins[owners[error.index]]), reader))
            raise DataError(
                f"{where}: it has {error.length:,} tokens, and a row has room for {recipe.spec.room:,}. "
                "Raise `seq_len`, or choose another `overflow`."
            ) from None

    def _never_idle(self, slices: Iterator[Slice], course: Course, reader: Reader) -> Iterator[Slice]:
        """An endless lane must not wait for ever on a corpus that gives nothing."""
        fruitless = Counter[str]()
        first_epoch = None  # of the present run of empty slices
        vouched_stage = None
        for found in slices:
            yield found
            if len(found.packed):
                fruitless.clear()
                first_epoch = None
                if found.start.filled_in == course.now:
                    vouched_stage = course.now
            elif vouched_stage != course.now:
                fruitless.update(found.counts)
                if fruitless["records"] > _MOST_FRUITLESS_RECORDS:
                    raise nothing_kept(fruitless, self.source.description)
                if first_epoch not in (None, found.start.epoch):
                    self._require_any(course.now, reader)
                    vouched_stage = course.now
                first_epoch = found.start.epoch

    def _require_any(self, stage: int, reader: Reader) -> None:
        counts = Counter[str]()
        grid = msgspec.structs.replace(self.grid, columns=1, depth=1, stripes=1)
        once = replace(self, grid=grid, epochs=1)
        for found in once.slices(0, SliceStart(filled_in=stage, packed_in=stage), reader):
            if len(found.packed):
                return
            counts.update(found.counts)
        raise nothing_kept(counts, self.source.description)


class OpenLane:
    """A lane that is being read: it holds the slices that the next read may need."""

    def __init__(self, slices: Iterator[Slice], first_tick: int) -> None:
        self._slices = slices
        self._held: deque[Slice] = deque()
        self.stop = first_tick  # of all that it has packed

    def read(self, start: int, stop: float) -> tuple[np.ndarray | None, list[Slice]]:
        """These ticks, or as many as the lane has, and the slices that hold them. `start` never goes back."""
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
        """Of the latest slice at hand that starts before it."""
        return next((found.start for found in reversed(self._held) if found.start.tick < tick), None)

    def _drop_before(self, tick: int) -> None:
        """An empty slice at that very tick stays, for its counts."""
        while self._held and self._held[0].stop <= tick and self._held[0].start.tick < tick:
            self._held.popleft()


def _at_least(shuffled: Iterator[_Shuffled], held: list[_Shuffled], num_bytes: int) -> list[_Shuffled]:
    """One, or as many of one epoch as hold that much. `held` keeps the first of the next epoch."""
    parts = [held.pop()] if held else list(islice(shuffled, 1))
    while parts and (num_bytes := num_bytes - int(parts[-1].documents.sizes.sum())) > 0:
        held.extend(islice(shuffled, 1))
        if not held or held[0].start.epoch > parts[0].start.epoch:
            break
        parts.append(held.pop())
    return parts


def _one_ahead[T](items: Iterator[T]) -> Iterator[T]:
    def follow(ahead: list[T]) -> Iterator[T]:
        while ahead:
            ahead.extend(islice(items, 1))
            yield ahead.pop(0)

    return follow(list(islice(items, 1)))
