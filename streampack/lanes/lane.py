"""A lane is a virtual worker: units -> buffer -> slices -> tokens -> ticks, as one deterministic stream.

Nothing that it holds is ever saved. It rebuilds its buffer from a `SliceStart`, which is the price of
resuming: one buffer a lane.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple, Self, TypeVar

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import Tokens
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import nothing_kept
from streampack.errors import DataError
from streampack.lanes import buffers
from streampack.lanes.cursor import SliceStart
from streampack.lanes.deal import Deal
from streampack.lanes.grid import Grid
from streampack.lanes.recipe import Recipe
from streampack.lanes.source import Source
from streampack.packing.base import PackContext, Packed, TooLong
from streampack.storage import Reader

T = TypeVar("T")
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
    units: list[Iterator[DocumentChunk]]  # opened, so that their remote reads have begun


@dataclass
class Lanes:
    """All the lanes of one source."""

    source: Source
    grid: Grid
    key: int
    shuffle: bool
    epochs: int | None  # None for endless lanes
    rows_per_step: int  # that one lane gives to each of its steps

    @classmethod
    def like(cls, lanes: "Lanes") -> Self:
        """The same lanes, as a subclass that watches them."""
        return cls(**{own.name: getattr(lanes, own.name) for own in fields(Lanes)})

    @property
    def recipe(self) -> Recipe:
        return self.source.recipe

    @cached_property
    def _deal(self) -> Deal:
        grid, key = self.grid, self.key if self.shuffle else None
        return Deal(self.source.units, grid.num_lanes, grid.buffer_bytes, grid.slice_bytes, key)

    def slices(self, lane: int, start: SliceStart, reader: Reader) -> Iterator[Slice]:
        """The first group's remote reads start at once, and each later one's a group ahead."""
        groups = _one_ahead(self._groups(lane, start, reader))
        slices = self._packed(self._shuffled(lane, start, groups, reader), start.tick, reader)
        return slices if self.epochs else self._never_idle(slices, reader)

    def _groups(self, lane: int, start: SliceStart, reader: Reader) -> Iterator[_Group]:
        epochs = range(start.epoch, self.epochs) if self.epochs else count(start.epoch)
        for epoch in epochs:
            first = start.group if epoch == start.epoch else 0
            for number, units in enumerate(self._deal.groups(lane, epoch, first), first):
                opened = [self.source.documents.open(unit, reader, self.grid.order) for unit in units]
                yield _Group(epoch, number, opened)

    def _shuffled(
        self, lane: int, start: SliceStart, groups: Iterator[_Group], reader: Reader
    ) -> Iterator[tuple[SliceStart, DocumentChunk]]:
        """Each slice's documents, from `start` on."""
        for group in groups:
            filled = buffers.fill(self.source, group.units, self.grid.buffer_bytes, self._deal.side_by_side)
            for number, buffer in enumerate(_timed(filled, reader)):
                here = (group.epoch, group.number, number)
                wanted = (start.epoch, start.group, start.buffer)
                if here < wanted:
                    continue
                pending = self.slices_of(buffer, keyed.key(self.key, lane, *here))
                buffer.documents.clear()  # so that each slice's text is freed once it is tokenized
                for index in range(len(pending)):
                    documents = pending.popleft()
                    if here > wanted or index >= start.slice:
                        yield SliceStart(*here, index), documents

    def slices_of(self, buffer: DocumentChunk, key: int) -> deque[DocumentChunk]:
        return buffers.cut_into_slices(buffers.shuffle(buffer, key) if self.shuffle else buffer, self.grid.slice_bytes)

    def _packed(self, slices: Iterator[tuple[SliceStart, DocumentChunk]], tick: int, reader: Reader) -> Iterator[Slice]:
        for start, chunk in slices:
            reader.check()
            found = Slice(
                start._replace(tick=tick), self.pack(chunk, tick, reader), chunk.counts, int(chunk.sizes.sum())
            )
            tick = found.stop
            chunk.documents.clear()
            yield found

    def tokenize(self, chunk: DocumentChunk) -> tuple[Tokens, np.ndarray]:
        return self.recipe.tokenize(chunk.documents, chunk.counts)

    def pack(self, chunk: DocumentChunk, tick: int, reader: Reader) -> Packed:
        if not chunk.documents:
            return np.empty(0)
        with reader.timing("tokenize"):
            tokens, owners = self.tokenize(chunk)
        context = PackContext(chunk.counts, tick, self.rows_per_step, self.key)
        try:
            with reader.timing("pack"):
                return self.recipe.packing.pack(tokens, self.recipe.spec, context)
        except TooLong as error:
            where = ", ".join(self.source.documents.locate(int(chunk.origins[owners[error.index]]), reader))
            raise DataError(
                f"{where}: it has {error.length:,} tokens, and a row has room for {self.recipe.spec.room:,}. "
                "Raise `seq_len`, or choose another `overflow`."
            ) from None

    def _never_idle(self, slices: Iterator[Slice], reader: Reader) -> Iterator[Slice]:
        """An endless lane must not wait for ever on a corpus that gives nothing."""
        fruitless = Counter[str]()
        first_epoch = None
        for found in slices:
            yield found
            if found.stop > 0:
                break
            fruitless.update(found.counts)
            if fruitless["records"] > _MOST_FRUITLESS_RECORDS:
                raise nothing_kept(fruitless, self.source.description)
            if first_epoch not in (None, found.start.epoch):
                self._require_any(reader)
                break
            first_epoch = found.start.epoch
        yield from slices

    def _require_any(self, reader: Reader) -> None:
        counts = Counter[str]()
        once = replace(self, epochs=1)
        for lane in range(self.grid.num_lanes):
            for found in once.slices(lane, SliceStart(), reader):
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

    def _drop_before(self, tick: int) -> None:
        """An empty slice at that very tick stays, for its counts."""
        while self._held and self._held[0].stop <= tick and self._held[0].start.tick < tick:
            self._held.popleft()


def _timed(filled: Iterator[DocumentChunk], reader: Reader) -> Iterator[DocumentChunk]:
    while True:
        with reader.timing("read"):
            buffer = next(filled, None)
        if buffer is None:
            return
        yield buffer


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    def follow(ahead: list[T]) -> Iterator[T]:
        while ahead:
            ahead.extend(islice(items, 1))
            yield ahead.pop(0)

    return follow(list(islice(items, 1)))
