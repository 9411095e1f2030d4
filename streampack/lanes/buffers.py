"""Fill a lane's buffers from a group of units, and shuffle each into slices."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np

from streampack.core import keyed
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import check_mostly_good
from streampack.lanes.source import Source

T = TypeVar("T")

_EVEN_GROUP_BUFFERS = 4  # a group of even units is one buffer, unless it holds this many times what was planned
_LEAST_CHUNK_BYTES = 4 << 10  # what a chunk counts for at least, so that a strict filter cannot hold up a buffer


def fill(
    source: Source, units: list[Iterator[DocumentChunk]], buffer_bytes: int, width: int
) -> Iterator[DocumentChunk]:
    """A group's buffers, from `width` of its units at a time. There is always at least one."""
    most_bytes = buffer_bytes * _EVEN_GROUP_BUFFERS if source.units.is_even else buffer_bytes
    most_chunks = most_bytes / _LEAST_CHUNK_BYTES
    chunks: list[DocumentChunk] = []
    num_bytes = 0
    seen = Counter[str]()
    is_first = True
    for chunk in _side_by_side(units, width):
        chunks.append(chunk)
        num_bytes += int(chunk.sizes.sum())
        if source.config.on_error == "skip":
            seen.update(chunk.counts)
            check_mostly_good(seen, source.description, least_bad=1000)
        if num_bytes >= most_bytes or len(chunks) >= most_chunks:
            yield DocumentChunk.join(chunks)
            num_bytes = 0
            is_first = False
    is_whole_corpus = len(units) == len(source.units)
    check_mostly_good(seen, source.description, least_bad=1 if is_whole_corpus else 10)
    if chunks or is_first:
        yield DocumentChunk.join(chunks)


def shuffle(buffer: DocumentChunk, key: int) -> DocumentChunk:
    order = keyed.permutation(key, len(buffer.documents))
    documents = list(map(buffer.documents.__getitem__, order.tolist()))
    return DocumentChunk(documents, buffer.sizes[order], buffer.origins[order], buffer.counts)


def cut_into_slices(buffer: DocumentChunk, slice_bytes: int) -> deque[DocumentChunk]:
    """Of even size. The first carries the buffer's counts."""
    total = int(buffer.sizes.sum())
    num_slices = max(1, round(total / slice_bytes))
    targets = np.arange(1, num_slices) * total // num_slices
    cuts = set(np.cumsum(buffer.sizes).searchsorted(targets, "right").tolist()) - {0}
    slices: deque[DocumentChunk] = deque()
    for start, stop in pairwise([0, *sorted(cuts), len(buffer.documents)]):
        counts = Counter[str]() if slices else buffer.counts
        own = slice(start, stop)
        slices.append(DocumentChunk(buffer.documents[own], buffer.sizes[own], buffer.origins[own], counts))
    return slices


def _side_by_side(units: Iterable[Iterator[T]], width: int) -> Iterator[T]:
    """A chunk from each of `width` units in rotation. As one ends, the next takes its place."""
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
