"""What a format is: a file in parts that can be read alone, each as a series of chunks of records.

Chunks are cut by content, never by how the bytes happened to arrive. Saved cursors count on that.
"""

import bz2
import lzma
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from isal import igzip, isal_zlib  # three times as fast as zlib

from streampack import keyed
from streampack.config import Reading
from streampack.errors import DataError
from streampack.records import BadRecord, Record, Texts
from streampack.storage import ByteStream, File, Reader

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd  # zstandard's own stream reader takes a cut frame in silence

CHUNK_BYTES = 256 << 10
_INFLATION = 3  # about how much larger text is than its compressed form
_SAMPLE_BYTES = 4 << 10
_GZIP_READ_BYTES = 32 << 10

_DAMAGE: tuple[Any, ...] = (EOFError, OSError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)

# None stands for a line that holds no record, so that positions in a chunk stay line numbers.
Chunk = Texts | list[Record | BadRecord | None]


def _open_gzip(stream: Any) -> Any:
    """In short reads. It asks for 512 KB, which every open file would hold, and a sample would count as used."""
    return igzip.open(SimpleNamespace(read=stream.read, readinto=lambda to: stream.readinto(to[:_GZIP_READ_BYTES])))


def _open_zstd(stream: Any) -> Any:
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gz": _open_gzip,
    "gzip": _open_gzip,
    "tgz": _open_gzip,
    "zst": _open_zstd,
    "zstd": _open_zstd,
    "xz": lzma.open,
    "bz2": bz2.open,
}


class Wanted(NamedTuple):
    fields: tuple[str, ...] | None  # a format may leave the others out; None asks for all
    filtered: tuple[str, ...]  # the further fields that `where` looks at
    text_field: str | None  # set if this text is all that is needed, so that `Texts` will do


class Format(ABC):
    """One input."""

    name: str
    record_word = "record"  # what its users call one
    num_parts = 1
    text_bytes: int  # an estimate, made without reading it
    has_even_parts = False  # whether all its parts hold about CHUNK_BYTES

    @abstractmethod
    def open(self, part: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        """Start any remote read now, and do the rest of the work when iterated."""

    def divide(self, part_bytes: int, reader: Reader | None) -> None:  # noqa: B027
        """Choose its parts. `reader` is given if the inputs are few enough to look into each."""

    def part_bytes(self) -> list[float]:
        return [self.text_bytes / self.num_parts] * self.num_parts

    def locate(self, part: int, index: int, reader: Reader) -> str:
        """Where a part's record is, in the terms of someone who has the file open."""
        return f"{self.record_word} {index + 1:,}"

    @abstractmethod
    def fingerprint(self, reader: Reader | None) -> object:
        """The same for a moved or copied input. `reader` is given if its content may be sampled."""

    @property
    def version(self) -> object | None:
        """Changes with any change of its content; None if that cannot be told."""
        return None


class FileFormat(Format):
    extensions: tuple[str, ...]
    stored_name: str  # in saved states, so it can never change

    def __init__(self, file: File, reading: Reading) -> None:
        self.file, self.reading, self.name = file, reading, file.name
        told, named = (DECOMPRESSORS.get(name.lower().rpartition(".")[2]) for name in (reading.format or "", self.name))
        self.decompressor = told or named
        self.text_bytes = file.size * (_INFLATION if self.decompressor else 1)

    def fingerprint(self, reader: Reader | None) -> object:
        size = self.file.size
        starts = (0, size // 2, max(0, size - _SAMPLE_BYTES)) if size > 16 * _SAMPLE_BYTES else ()
        spans = [(start, start + _SAMPLE_BYTES) for start in starts] or [(0, size)]
        samples = [reader.read(self.file, *span) for span in spans] if reader else []
        return keyed.digest(self.stored_name, size, samples)

    @property
    def version(self) -> object | None:
        return (self.name, self.file.version) if self.file.version else None

    @contextmanager
    def reporting_damage(self, *errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except _DAMAGE + errors as error:
            raise DataError(f"{self.name} is cut or damaged: {error}. Restore it, or leave it out.") from None


class SequentialFormat(FileFormat):
    """A format that is read from its start, through a decompressor if its name asks for one."""

    def open(self, part: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        return self._read(ByteStream(reader, self.file, 0, self.file.size), wanted)

    def _read(self, stream: Any, wanted: Wanted) -> Iterator[Chunk]:
        with self.reporting_damage():
            if self.decompressor and not self.file.size:
                raise EOFError("it is empty")
            yield from self.parse(self.decompressor(stream) if self.decompressor else stream, wanted)

    @abstractmethod
    def parse(self, stream: IO[bytes], wanted: Wanted) -> Iterator[Chunk]: ...


def chunked(sized_records: Iterable[tuple[Record | BadRecord | None, int]]) -> Iterator[Chunk]:
    chunk: list[Record | BadRecord | None] = []
    num_bytes = 0
    for record, size in sized_records:
        chunk.append(record)
        num_bytes += size + 1
        if num_bytes >= CHUNK_BYTES:
            yield chunk
            chunk, num_bytes = [], 0
    if chunk:
        yield chunk
