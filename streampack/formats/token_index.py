"""Find where a token file's documents start, by Megatron's or datatrove's index. Neither is ever read whole."""

import struct
from abc import ABC, abstractmethod

import numpy as np

from streampack.core.tokens import offsets_of
from streampack.errors import DataError
from streampack.storage import File, Reader

_PAGE = 4096  # entries that are read at once
_MEGATRON_HEAD = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Column:
    """A column is an array inside a file, which is read a page at a time."""

    def __init__(self, file: File, offset: int, count: int, dtype: str, reader: Reader) -> None:
        self._file = file
        self._offset = offset
        self._dtype = np.dtype(dtype)
        self._reader = reader
        self.count = count
        self.stop_byte = offset + count * self._dtype.itemsize

    def _page(self, number: int) -> np.ndarray:
        def read() -> np.ndarray:
            start = self._offset + number * _PAGE * self._dtype.itemsize
            stop = min(start + _PAGE * self._dtype.itemsize, self.stop_byte)
            return np.frombuffer(self._reader.read(self._file, start, stop), self._dtype).astype(np.int64)

        return self._reader.memo.get((self, number), read)

    def at(self, index: int) -> int:
        return int(self._page(index // _PAGE).item(index % _PAGE))

    def between(self, start: int, stop: int) -> np.ndarray:
        if start >= stop:
            return np.empty(0, np.int64)
        firsts = range(start - start % _PAGE, stop, _PAGE)
        return np.concatenate([self._page(first // _PAGE)[max(0, start - first) : stop - first] for first in firsts])

    def search(self, value: int, largest: int) -> int:
        """Find the first index with at least `value`, in a sorted column. Interpolating takes two or three reads."""
        low, high = 0, self.count
        low_value, high_value = 0, largest
        num_tries = 0
        while low < high:
            share = (value - low_value) / max(1, high_value - low_value)
            if num_tries % 4 == 3:  # which bounds the reads for the most uneven documents
                share = 0.5
            guess = min(max(low + int(share * (high - low)), low), high - 1)
            first = guess - guess % _PAGE
            page = self._page(guess // _PAGE)
            at = int(page.searchsorted(value))
            if at == 0:
                high, high_value = first, int(page[0])
            elif at == len(page):
                low, low_value = first + len(page), int(page[-1])
            else:
                return first + at
            num_tries += 1
        return low


def _ever_falls(values: np.ndarray) -> bool:
    return bool(np.count_nonzero(values[1:] < values[:-1]))


class TokenIndex(ABC):
    """An index says where the documents of one token file start."""

    dtype: np.dtype

    def __init__(self, file: File, data: File) -> None:
        self.file = file
        self._data = data

    @abstractmethod
    def _edges(self, start: int, stop: int) -> np.ndarray: ...

    def edges(self, start: int, stop: int) -> np.ndarray:
        """Give the token at which each document in this range starts, and then the end of the last."""
        edges = self._edges(start, stop)
        is_inside = start <= edges[0] and edges[-1] * self.dtype.itemsize <= self._data.size
        if not is_inside or _ever_falls(edges):
            raise self.disagreement(f"its documents near token {start:,} are out of order")
        return edges

    def disagreement(self, cause: str) -> DataError:
        return DataError(f"{self._data.name} disagrees with its index {self.file.name}: {cause}. Restore both.")


class MegatronIndex(TokenIndex):
    """Megatron's index lists sequences by their lengths and byte offsets, and documents by their first sequences."""

    def __init__(self, file: File, data: File, reader: Reader) -> None:
        super().__init__(file, data)
        head = reader.read(file, 0, min(file.size, _MEGATRON_HEAD.size)).ljust(_MEGATRON_HEAD.size, b"\0")
        magic, version, code, num_sequences, num_marks = _MEGATRON_HEAD.unpack(head)
        if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_DTYPES:
            raise DataError(f"{file.name} is not a Megatron index of token ids, or its start is damaged")
        self.dtype = np.dtype(_MEGATRON_DTYPES[code])
        self._lengths = _Column(file, _MEGATRON_HEAD.size, num_sequences, "<i4", reader)
        self._offsets = _Column(file, self._lengths.stop_byte, num_sequences, "<i8", reader)
        self._firsts = _Column(file, self._offsets.stop_byte, num_marks, "<i8", reader)
        if num_sequences and file.size == self._firsts.stop_byte + num_sequences:
            raise DataError(f"{file.name} is a multimodal index, and streampack reads only text")
        if file.size != self._firsts.stop_byte:
            raise DataError(f"{file.name} is cut or damaged: it should have {self._firsts.stop_byte:,} bytes")
        listed = 0
        if num_sequences:
            listed = self._offsets.at(num_sequences - 1) + self._lengths.at(num_sequences - 1) * self.dtype.itemsize
        if listed != data.size:
            raise self.disagreement(f"it has {data.size:,} bytes, and the index lists {listed:,}")
        self._has_documents = num_marks > 1  # some writers mark none, and mean each sequence
        if self._has_documents and (self._firsts.at(0), self._firsts.at(num_marks - 1)) != (0, num_sequences):
            raise self.disagreement("the index leaves some sequences out of its documents")
        if num_sequences and self._offsets.at(0):
            raise self.disagreement("the index does not start at its first token")

    def _edges(self, start: int, stop: int) -> np.ndarray:
        width, num_sequences = self.dtype.itemsize, self._offsets.count
        low, high = (self._offsets.search(token * width, self._data.size) for token in (start, stop))
        if self._has_documents:
            low, high = (self._firsts.search(sequence, num_sequences) for sequence in (low, high))
            firsts = self._firsts.between(low, high + 1)
        else:
            firsts = np.arange(low, high + 1)
        if not len(firsts) or _ever_falls(firsts) or not 0 <= firsts[0] <= firsts[-1] <= num_sequences:
            raise self.disagreement(f"its documents near token {start:,} are out of order")
        first, last = int(firsts[0]), int(firsts[-1])
        offsets = self._offsets.between(first, min(last + 1, num_sequences))
        if last == num_sequences:
            offsets = np.append(offsets, self._data.size)
        if np.count_nonzero(offsets[1:] - offsets[:-1] != self._lengths.between(first, last) * width):
            raise self.disagreement(f"the lengths near token {start:,} do not match their offsets")
        return offsets[firsts - first] // width


def megatron_index(lengths: np.ndarray, dtype: np.dtype) -> bytes:
    """Make the index of documents of these lengths, each of which is one sequence."""
    code = next(code for code, name in _MEGATRON_DTYPES.items() if dtype == name)
    head = _MEGATRON_HEAD.pack(_MEGATRON_MAGIC, 1, code, len(lengths), len(lengths) + 1)
    offsets, firsts = offsets_of(lengths)[:-1] * dtype.itemsize, np.arange(len(lengths) + 1)
    return head + lengths.astype("<i4").tobytes() + offsets.astype("<i8").tobytes() + firsts.astype("<i8").tobytes()


def megatron_index_bytes(num_documents: int) -> int:
    return _MEGATRON_HEAD.size + (4 + 8) * num_documents + 8 * (num_documents + 1)


class DatatroveIndex(TokenIndex):
    """datatrove's index lists each document's end, in tokens. The last one and the file's size give a token's width."""

    def __init__(self, file: File, data: File, reader: Reader) -> None:
        super().__init__(file, data)
        self._ends = _Column(file, 0, file.size // 8, "<i8", reader)
        self._num_tokens = self._ends.at(self._ends.count - 1) if self._ends.count else 0
        if file.size % 8 or data.size not in (2 * self._num_tokens, 4 * self._num_tokens):
            raise self.disagreement(f"it has {data.size:,} bytes, and the index lists {self._num_tokens:,} tokens")
        self.dtype = np.dtype("<u2" if data.size == 2 * self._num_tokens else "<u4")

    def _edges(self, start: int, stop: int) -> np.ndarray:
        low, high = (self._ends.search(token, self._num_tokens) for token in (start, stop))
        ends = self._ends.between(low, min(high + 1, self._ends.count))
        return np.append(0, ends) if start == 0 else ends
