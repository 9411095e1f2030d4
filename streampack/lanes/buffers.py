"""Fill a lane's buffers from a group of units, and shuffle each into slices."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, repeat

import numpy as np

from streampack.core import keyed
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import RawChunk, check_mostly_good
from streampack.corpus.filters import Filters
from streampack.corpus.stripes import WHOLE, Stripe
from streampack.lanes.cursor import Layout
from streampack.lanes.shared_unit import shared_chunks
from streampack.lanes.sieve import Sieve, Taken
from streampack.lanes.source import Source
from streampack.storage import Reader

_EVEN_GROUP_BUFFERS = 4  # a group of even units is one buffer, unless it holds this many times what was planned
_LEAST_CHUNK_BYTES = 4 << 10  # what a chunk counts for at least, so that a strict filter cannot hold up a buffer


class Filling:
    """A filling reads a group's units into buffers, `width` units at a time, taking a chunk from each in rotation."""

    def __init__(
        self, source: Source, epoch: int, units: list[int], width: int, stripe: Stripe, reader: Reader
    ) -> None:
        self._source = source
        self._epoch = epoch
        self._units = units
        self._width = width
        self._stripe = stripe
        self._reader = reader
        self._seen = Counter[str]()

    def begin(self, given: tuple[int, ...], filters: Filters) -> None:
        """Start the remote reads. `given` says how many chunks each unit has given to earlier buffers."""
        self._filters = filters
        self._passed = given or (0,) * len(self._units)
        self._given = [0] * len(self._units)
        self._chunks = _side_by_side([self._open(place) for place in range(len(self._units))], self._width)
        self._is_in_place = False
        self.has_ended = False

    def _open(self, place: int) -> Iterator[tuple[int, RawChunk | None]]:
        unit, documents = self._units[place], self._source.documents

        def is_excluded() -> bool:
            return bool(self._filters.exclude) and self._filters.excludes(documents.units.find(unit)[0].name)

        def follow(chunks: Iterator[RawChunk]) -> Iterator[tuple[int, RawChunk | None]]:
            while not is_excluded() and (chunk := next(chunks, None)) is not None:
                yield place, chunk

        if is_excluded():  # it keeps the turns that it has had, so that the others stay in place
            return repeat((place, None), self._passed[place])
        open_unit = partial(documents.chunks, unit, self._reader)
        if self._stripe == WHOLE:
            return follow(open_unit())
        return follow(shared_chunks((self._reader, id(documents), self._epoch, unit), open_unit))

    @property
    def given(self) -> tuple[int, ...]:
        given = self._given if self._is_in_place else self._passed
        return tuple(given) if any(given) else ()

    def fill(self, buffer_bytes: int, filters: Filters) -> DocumentChunk | None:
        """Fill the group's next buffer, or give None at its end.

        There is always a first buffer, even if it is empty. `sieve` is then that buffer's.
        """
        source = self._source
        if not self._is_in_place:
            for place, _ in islice(self._chunks, sum(self._passed)):  # which are neither parsed nor transformed
                self._given[place] += 1
            self._is_in_place = True
        self._filters = filters
        self.sieve = Sieve(source.documents, self._stripe, filters, self._reader)
        self.layout: list[tuple[int, int]] = []
        is_first = not self.given
        most_bytes = buffer_bytes * _EVEN_GROUP_BUFFERS if source.units.is_even else buffer_bytes
        chunks: list[DocumentChunk] = []
        num_bytes = 0
        for place, raw in self._chunks:
            assert raw is not None
            chunk = source.documents.of_chunk(raw, self._reader, self._stripe, filters)
            self.sieve.taken.setdefault(raw.unit, Taken(self._given[place], [])).origins.append(chunk.origins)
            self._given[place] += 1
            self.layout.append((place, len(chunk.documents)))
            chunks.append(chunk)
            num_bytes += int(chunk.sizes.sum())
            if source.config.on_error == "skip":
                self._seen.update(chunk.counts)
                check_mostly_good(self._seen, source.description, least_bad=1000)
            if num_bytes >= most_bytes or len(chunks) >= most_bytes / _LEAST_CHUNK_BYTES:
                return DocumentChunk.join(chunks)
        self.has_ended = True
        is_whole_corpus = len(self._units) == len(source.units) and self._stripe == WHOLE and not any(self._passed)
        check_mostly_good(self._seen, source.description, least_bad=1 if is_whole_corpus else 10)
        return DocumentChunk.join(chunks) if chunks or is_first else None

    def refill(self, given: tuple[int, ...], layout: Layout, filters: Filters, later: Filters) -> DocumentChunk:
        """Fill a buffer as it was laid out, with empty documents for those of the files that `later` excludes."""
        documents = self._source.documents
        sieve = Sieve(documents, self._stripe, filters, self._reader)
        passed = list(given or (0,) * len(self._units))
        opened = {
            place: islice(documents.chunks(self._units[place], self._reader), passed[place], None)
            for place in dict(layout.chunks)
            if not later.excludes(documents.units.find(self._units[place])[0].name)
        }
        chunks = []
        for place, size in layout.chunks:
            if place in opened:
                chunks.append(documents.of_chunk(next(opened[place]), self._reader, self._stripe, filters))
                sieve.taken.setdefault(self._units[place], Taken(passed[place], [])).origins.append(chunks[-1].origins)
            else:
                zeros = np.zeros(size, np.int64)
                chunks.append(DocumentChunk([b""] * size, zeros, zeros, Counter()))
            passed[place] += 1
        self.begin(tuple(passed), later)
        self.sieve = sieve
        return DocumentChunk.join(chunks)


def shuffle(buffer: DocumentChunk, key: int) -> DocumentChunk:
    order = keyed.permutation(key, len(buffer.documents))
    documents = list(map(buffer.documents.__getitem__, order.tolist()))
    return DocumentChunk(documents, buffer.sizes[order], buffer.origins[order], buffer.counts)


def cut_into_slices(buffer: DocumentChunk, slice_bytes: int, first: int = 0) -> deque[tuple[int, DocumentChunk]]:
    """Cut a buffer into numbered slices of even size, and give those from `first` on. Slice 0 carries the counts."""
    total = int(buffer.sizes.sum())
    num_slices = max(1, round(total / slice_bytes))
    targets = np.arange(1, num_slices) * total // num_slices
    cuts = set(np.cumsum(buffer.sizes).searchsorted(targets, "right").tolist()) - {0}
    edges = [0, *sorted(cuts), len(buffer.documents)]
    slices: deque[tuple[int, DocumentChunk]] = deque()
    for number in range(first, len(edges) - 1):
        counts = Counter[str]() if number else buffer.counts
        own = slice(edges[number], edges[number + 1])
        slices.append((number, DocumentChunk(buffer.documents[own], buffer.sizes[own], buffer.origins[own], counts)))
    return slices


def _side_by_side[T](units: Iterable[Iterator[T]], width: int) -> Iterator[T]:
    """Take a chunk from each of `width` units in rotation. As one ends, the next takes its place."""
    waiting = iter(units)
    reading = deque(islice(waiting, width))
    while reading:
        chunk = next(reading[0], None)
        if chunk is None:
            reading.popleft()
            reading.extendleft(islice(waiting, 1))
        else:
            reading.rotate(-1)
            yield chunk
