"""The formats with one record a line share this decoding, and units that are byte ranges."""

import codecs
import io
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import IO

from streampack.core import records
from streampack.errors import DataError
from streampack.formats.base import CHUNK_BYTES, Chunk, SequentialFormat, Wanted
from streampack.formats.compression import found_compression
from streampack.storage import ByteStream, Reader

_MOST_COUNTED_BYTES = 1 << 30
_USUAL_LINE_BYTES = 8 << 10


class TextFormat(SequentialFormat):
    """A text format's whole file is text in the source's `encoding`."""

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.reading.encoding).name in ("utf-8", "utf-8-sig")

    def as_utf8(self, stream: IO[bytes]) -> IO[bytes]:
        """Give a stream as UTF-8. One that claims to be so passes unchecked, so that an error can name its record."""
        return stream if self.is_utf8 else io.BufferedReader(_Recoded(stream, self))

    def pieces(self, stream: IO[bytes]) -> Iterator[bytes]:
        """Give the file as UTF-8, in pieces that end at line ends."""
        stream = self.as_utf8(stream)
        return self.whole_pieces(stream, self.checked_start(stream.read(CHUNK_BYTES)))

    def whole_pieces(self, stream: IO[bytes], piece: bytes) -> Iterator[bytes]:
        while piece:
            yield self.whole_lines(stream, piece)
            piece = stream.read(CHUNK_BYTES)

    def whole_lines(self, stream: IO[bytes], piece: bytes) -> bytes:
        if not piece or piece.endswith(b"\n"):
            return piece
        rest = stream.readline(records.MAX_DOCUMENT_BYTES + 1)
        if len(rest) > records.MAX_DOCUMENT_BYTES:
            raise records.too_large(self.name)
        return piece + rest

    def checked_start(self, piece: bytes) -> bytes:
        """Give the file's first piece without its byte order mark, if it starts as this format should."""
        if piece.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DataError(f'{self.name} is UTF-16, not UTF-8: set `encoding` to "utf-16"')
        if found := found_compression(piece):
            raise self.compressed_error(found)
        return piece.removeprefix(codecs.BOM_UTF8)


class _Recoded(io.RawIOBase):
    """This stream turns another encoding into UTF-8."""

    def __init__(self, stream: IO[bytes], file: TextFormat) -> None:
        self._stream, self._file, self._rest = stream, file, memoryview(b"")
        self._decoder = codecs.getincrementaldecoder(file.reading.encoding)()

    def readable(self) -> bool:
        return True

    def readinto(self, target) -> int:  # type: ignore[no-untyped-def]
        try:
            while not self._rest and (data := self._stream.read(CHUNK_BYTES)):
                self._rest = memoryview(self._decoder.decode(data).encode())
            if not self._rest:
                self._decoder.decode(b"", final=True)
        except UnicodeError as error:
            raise DataError(f"{self._file.name}: {error}. Set `encoding` to the file's own.") from None
        size = min(len(target), len(self._rest))
        target[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class LineFormat(TextFormat):
    """An uncompressed file of lines divides into byte ranges. A line belongs to the range in which it starts."""

    @abstractmethod
    def parse_lines(self, lines: list[bytes], wanted: Wanted) -> Chunk: ...

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        if self.is_utf8 and self.is_seekable:
            self.num_units = max(1, round(self.file.size / unit_bytes))
            self.has_even_units = 2 * self.file.size >= unit_bytes

    def _start(self, unit: int) -> int:
        return self.file.size * unit // self.num_units

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        if self.num_units == 1:
            return super().open(unit, reader, wanted)
        return (self.parse_piece(piece, wanted) for piece in self._pieces_of(unit, reader))

    def _pieces_of(self, unit: int, reader: Reader) -> Iterator[bytes]:
        start, stop = max(0, self._start(unit) - 1), self._start(unit + 1)
        return self._pieces_until(ByteStream(reader, self.file, start, stop + _USUAL_LINE_BYTES), stop)

    def _pieces_until(self, stream: ByteStream, stop: int) -> Iterator[bytes]:
        is_first = not stream.tell()
        if not is_first:
            stream.readline(stop - stream.tell())
        while (left := stop - stream.tell()) > 0:
            piece = stream.read(left if left < 2 * CHUNK_BYTES else CHUNK_BYTES)
            piece = self.whole_lines(stream, piece)  # type: ignore[arg-type]
            yield self.checked_start(piece) if is_first else piece
            is_first = False

    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        return (self.parse_piece(piece, wanted) for piece in self.pieces(stream))

    def parse_piece(self, piece: bytes, wanted: Wanted) -> Chunk:
        return Chunk(split_lines(piece), "lines", partial(self.parse_lines, wanted=wanted))

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        start = self._start(unit)
        if start > _MOST_COUNTED_BYTES:
            return f"line {index + 1:,} of those that start at or after byte {start:,}"
        counts = reader.memo.get((self, "lines"), dict[int, int])  # by unit, as far as they have been needed
        for earlier in set(range(unit)) - counts.keys():
            counts[earlier] = sum(len(split_lines(piece)) for piece in self._pieces_of(earlier, reader))
        return f"line {sum(counts[earlier] for earlier in range(unit)) + index + 1:,}"


def split_lines(piece: bytes) -> list[bytes]:
    if b"\r" in piece:
        return piece.splitlines()
    lines = io.BytesIO(piece).readlines()  # several times faster than either way to split
    return [line.removesuffix(b"\n") for line in lines]
