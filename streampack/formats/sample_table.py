"""An MDS or LitData file starts with its number of samples, and a table of where each starts and the last ends."""

from collections.abc import Iterator
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np

from streampack.core.records import MAX_DOCUMENT_BYTES
from streampack.formats.base import CHUNK_BYTES
from streampack.storage import File, Reader

_PAGE_ENTRIES = 4096


class Run(NamedTuple):
    """A run is the bytes of some consecutive samples."""

    data: bytes
    edges: np.ndarray  # of the samples, from 0 to the size of `data`


def table_end(count: int) -> int:
    return 4 * (count + 2)


def check_count(found: int, count: int) -> None:
    if found != count:
        raise EOFError(f"it has {found:,} samples, and index.json says {count:,}")


def as_offsets(data: bytes) -> np.ndarray:
    offsets = np.frombuffer(data, "<u4").astype(np.int64)
    if (np.diff(offsets) < 0).any():
        raise EOFError("its table of samples is out of order")
    return offsets


def in_runs(offsets: np.ndarray) -> Iterator[np.ndarray]:
    """Cut samples' offsets into those of runs, each of about a chunk's size."""
    if np.diff(offsets).max(initial=0) > MAX_DOCUMENT_BYTES:
        raise EOFError(f"a sample is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB")
    count = max(1, round((offsets[-1] - offsets[0]) / CHUNK_BYTES))
    starts = offsets[0] + (offsets[-1] - offsets[0]) * np.arange(count) // count
    for first, stop in pairwise(sorted({*offsets.searchsorted(starts).tolist(), len(offsets) - 1})):
        yield offsets[first : stop + 1]


def read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) != size:
        raise EOFError("it ends before its last sample")
    return data


def runs_in(stream: IO[bytes], count: int) -> Iterator[Run]:
    """Read all the samples of a file from its start."""
    check_count(int.from_bytes(read_exactly(stream, 4), "little"), count)
    offsets = as_offsets(read_exactly(stream, 4 * (count + 1)))
    if not 0 <= offsets[0] - table_end(count) <= MAX_DOCUMENT_BYTES:
        raise EOFError("its first sample is out of place")
    read_exactly(stream, int(offsets[0]) - table_end(count))  # MDS repeats its settings here
    for edges in in_runs(offsets):
        yield Run(read_exactly(stream, int(edges[-1] - edges[0])), edges - edges[0])
    if stream.read(1):
        raise EOFError("it goes on after its last sample")


class SampleTable:
    """This reads an uncompressed file in ranges. Its table may have megabytes, so it is fetched by the page."""

    def __init__(self, file: File, count: int, reader: Reader) -> None:
        self._file, self._count, self._reader = file, count, reader

    def _page(self, number: int) -> np.ndarray:
        """Give a page's offsets, and the first of the next page."""
        return self._reader.memo.get((self._file, "offsets", number), lambda: self._read_page(number))

    def _read_page(self, number: int) -> np.ndarray:
        first, last = number * _PAGE_ENTRIES, min(self._count, (number + 1) * _PAGE_ENTRIES)
        if self._file.size < table_end(self._count):
            raise EOFError("it ends inside its table of samples")
        data = self._reader.read(self._file, 4 * first, table_end(last))
        if not number:
            check_count(int.from_bytes(data[:4], "little"), self._count)
        offsets = as_offsets(data[4:])
        is_inside = table_end(self._count) <= offsets[0] and offsets[-1] <= self._file.size
        if not is_inside or (last == self._count and offsets[-1] != self._file.size):
            raise EOFError("its table of samples does not fit its size")
        return offsets

    def first_of(self, part: int, num_parts: int) -> int:
        """Find the first sample that starts in one of the equal parts of the samples' bytes, or after it."""
        if part in (0, num_parts):
            return self._count if part else 0
        start = table_end(self._count)
        target = start + (self._file.size - start) * part // num_parts
        low, high = 0, (self._count - 1) // _PAGE_ENTRIES
        number = self._count * part // num_parts // _PAGE_ENTRIES  # a guess, which is mostly right
        step = 1
        while True:
            page = self._page(number)
            if target <= page[0] and number > low:
                high = number - 1
                number = max(number - step, (low + high) // 2)
            elif target > page[-1] and number < high:
                low = number + 1
                number = min(number + step, (low + high) // 2)
            else:
                return min(self._count, number * _PAGE_ENTRIES + int(page.searchsorted(target)))
            step *= 2

    def runs(self, span: range) -> Iterator[Run]:
        if not span:
            return
        numbers = range(span.start // _PAGE_ENTRIES, (span.stop - 1) // _PAGE_ENTRIES + 1)
        offsets = np.concatenate([self._page(numbers[0])[:1], *(self._page(number)[1:] for number in numbers)])
        for edges in in_runs(offsets[span.start % _PAGE_ENTRIES :][: len(span) + 1]):
            yield Run(self._reader.read(self._file, int(edges[0]), int(edges[-1])), edges - edges[0])
