"""A lane is a virtual worker: units -> shuffle buffer -> tokenize -> pack, as one deterministic stream.

Nothing that it holds is ever saved. A `Place` names a slice, and the lane rebuilds its buffer from
that, which is the price of resuming: one buffer a lane.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import count, islice, pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np

from streampack import keyed
from streampack.corpus import Kept
from streampack.corpus.documents import check_mostly_good, nothing_kept
from streampack.errors import DataError
from streampack.packing.base import Packed, Setting, TooLong
from streampack.recipe import Recipe
from streampack.storage import Reader
from streampack.stream.deal import Deal
from streampack.stream.grid import Layout
from streampack.stream.source import Source
from streampack.tokens import Tokens

T = TypeVar("T")
_MOST_FRUITLESS_RECORDS = 10_000_000


class Place(NamedTuple):
    """Where a slice starts."""

    epoch: int = 0
    group: int = 0
    buffer: int = 0
    slice: int = 0
    tick: int = 0


class Slice(NamedTuple):
    place: Place
    packed: Packed
    counts: Counter[str]
    num_bytes: int

    @property
    def stop(self) -> int:
        return self.place.tick + len(self.packed)


Group = tuple[int, int, list[Iterator[Kept]]]  # epoch, number, and its units, opened


@dataclass
class Lanes:
    """All the lanes of one source."""

    source: Source
    recipe: Recipe
    layout: Layout
    key: int
    shuffle: bool
    epochs: int | None  # None for endless lanes
    rows_per_step: int

    @classmethod
    def like(cls, lanes: "Lanes") -> Self:
        """The same lanes, as a subclass that watches them."""
        return cls(*(getattr(lanes, own.name) for own in fields(Lanes)))

    @cached_property
    def _deal(self) -> Deal:
        layout = self.layout
        return Deal(
            self.source.units,
            layout.num_lanes,
            layout.buffer_bytes,
            layout.slice_bytes,
            self.key if self.shuffle else None,
        )

    def slices(self, lane: int, start: Place, reader: Reader) -> Iterator[Slice]:
        """The first group's remote reads start at once, and each later one's a group ahead."""
        slices = self._slices(lane, start, _one_ahead(self._groups(lane, start, reader)), reader)
        return slices if self.epochs else self._never_idle(slices, reader)

    def _groups(self, lane: int, start: Place, reader: Reader) -> Iterator[Group]:
        for epoch in range(start.epoch, self.epochs) if self.epochs else count(start.epoch):
            first = start.group if epoch == start.epoch else 0
            for number, units in enumerate(self._deal.groups(lane, epoch, first), first):
                yield epoch, number, [self.source.documents.open(unit, reader, self.layout.order) for unit in units]

    def _slices(self, lane: int, start: Place, groups: Iterator[Group], reader: Reader) -> Iterator[Slice]:
        tick = start.tick
        for epoch, group, units in groups:
            for buffer, kept in enumerate(_timed(self._buffers(units), reader)):
                if (epoch, group, buffer) < start[:3]:
                    continue
                pending = self.shuffled(kept, keyed.key(self.key, lane, epoch, group, buffer))
                kept.documents.clear()  # so that each slice's text is freed once it is tokenized
                for number in range(len(pending)):
                    place, part = Place(epoch, group, buffer, number, tick), pending.popleft()
                    if place[:4] >= start[:4]:
                        reader.check()
                        found = Slice(place, self.pack(part, tick, reader), part.counts, int(part.sizes.sum()))
                        tick = found.stop
                        part.documents.clear()
                        yield found

    def _buffers(self, units: list[Iterator[Kept]]) -> Iterator[Kept]:
        # A group of even units is one buffer, unless they hold far more than was planned.
        limit = self.layout.buffer_bytes * (4 if self.source.units.is_even else 1)
        chunks, num_bytes, seen, is_first = [], 0, Counter[str](), True
        for chunk in _side_by_side(units, self._deal.side_by_side):
            chunks.append(chunk)
            num_bytes += int(chunk.sizes.sum())
            if self.source.config.on_error == "skip":
                seen.update(chunk.counts)
                check_mostly_good(seen, 1000, self.source.description)
            if num_bytes >= limit or len(chunks) * 2**12 >= limit:
                yield Kept.join(chunks)
                num_bytes, is_first = 0, False
        check_mostly_good(seen, 1 if len(units) == len(self.source.units) else 10, self.source.description)
        if chunks or is_first:
            yield Kept.join(chunks)

    def shuffled(self, kept: Kept, key: int) -> deque[Kept]:
        """A buffer as slices of even size. The first carries the buffer's counts."""
        documents, sizes, origins, _ = kept
        if self.shuffle:
            order = keyed.permutation(key, len(documents))
            documents = list(map(documents.__getitem__, order.tolist()))
            origins = origins[order]
            sizes = sizes[order]
        total = int(sizes.sum())
        num_slices = max(1, round(total / self.layout.slice_bytes))
        cuts = np.cumsum(sizes).searchsorted(np.arange(1, num_slices) * total // num_slices, "right").tolist()
        edges = [0, *sorted(set(cuts) - {0}), len(documents)]
        return deque(
            Kept(documents[start:stop], sizes[start:stop], origins[start:stop], Counter() if start else kept.counts)
            for start, stop in pairwise(edges)
        )

    def tokenize(self, part: Kept) -> tuple[Tokens, np.ndarray]:
        return self.recipe.tokenize(part.documents, part.counts)

    def pack(self, part: Kept, tick: int, reader: Reader) -> Packed:
        if not part.documents:
            return np.empty(0)
        with reader.timing("tokenize"):
            tokens, kept = self.tokenize(part)
        recipe, setting = self.recipe, Setting(part.counts, tick, self.rows_per_step, self.key)
        try:
            with reader.timing("pack"):
                return recipe.packing.pack(tokens, recipe.frame, setting)
        except TooLong as error:
            index, length = error.args
            where = ", ".join(self.source.documents.locate(int(part.origins[kept[index]]), reader))
            raise DataError(
                f"{where}: it has {length:,} tokens, and a row has room for {recipe.frame.room:,}. "
                "Raise `seq_len`, or choose another `overflow`."
            ) from None

    def _never_idle(self, slices: Iterator[Slice], reader: Reader) -> Iterator[Slice]:
        """An endless lane must not wait for ever on a corpus that gives nothing."""
        fruitless, last_epoch, is_known_to_give = Counter[str](), None, False
        for found in slices:
            is_known_to_give = is_known_to_give or found.stop > 0
            if not is_known_to_give:
                fruitless.update(found.counts)
                if fruitless["records"] > _MOST_FRUITLESS_RECORDS:
                    raise nothing_kept(fruitless, self.source.description)
                if last_epoch not in (None, found.place.epoch):
                    self._require_any(reader)
                    is_known_to_give = True
                last_epoch = found.place.epoch
            yield found

    def _require_any(self, reader: Reader) -> None:
        counts, once = Counter[str](), replace(self, epochs=1)
        for lane in range(self.layout.num_lanes):
            for found in once.slices(lane, Place(), reader):
                if len(found.packed):
                    return
                counts.update(found.counts)
        raise nothing_kept(counts, self.source.description)


class Lane:
    """The rolling token buffer: the slices that the next read may need."""

    def __init__(self, slices: Iterator[Slice], first_tick: int) -> None:
        self._slices = slices
        self._held: deque[Slice] = deque()
        self.stop = first_tick  # of all that it has packed

    def read(self, start: int, stop: float) -> tuple[np.ndarray | None, list[Slice]]:
        """These ticks, or as many as the lane has, and the slices that hold them. `start` never goes back."""
        held = self._held
        while True:
            while held and held[0].stop <= start and held[0].place.tick < start:
                held.popleft()
            if self.stop >= stop or (found := next(self._slices, None)) is None:
                break
            held.append(found)
            self.stop = found.stop
        stop = int(min(stop, self.stop))
        parts = [
            packed[max(0, start - place.tick) : stop - place.tick]
            for place, packed, *_ in held
            if place.tick < stop and len(packed)
        ]
        return (np.concatenate(parts) if len(parts) > 1 else parts[0] if parts else None), list(held)


def _timed(buffers: Iterator[Kept], reader: Reader) -> Iterator[Kept]:
    while True:
        with reader.timing("read"):
            kept = next(buffers, None)
        if kept is None:
            return
        yield kept


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    def follow(ahead: list[T]) -> Iterator[T]:
        while ahead:
            ahead.extend(islice(items, 1))
            yield ahead.pop(0)

    return follow(list(islice(items, 1)))


def _side_by_side(units: Iterable[Iterator[T]], width: int) -> Iterator[T]:
    """A chunk from each of `width` units in turn. As one ends, the next takes its place."""
    waiting = iter(units)
    reading = deque(islice(waiting, width))
    while reading:
        if (chunk := next(reading[0], None)) is None:
            reading.popleft()
            reading.extendleft(islice(waiting, 1))
        else:
            reading.rotate(-1)
            yield chunk
