"""A format divides a file into units that can be read alone, and gives each as a series of chunks of records.

Chunks are cut by content, never by how the bytes happened to arrive. Saved cursors count on that.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import IO, Any, Literal, NamedTuple, cast

from isal import isal_zlib

from streampack.config import Reading
from streampack.core import keyed, naming
from streampack.core.records import BadRecord, Record, null_keys
from streampack.errors import DataError
from streampack.formats.compression import DAMAGE, MAGIC_BYTES, Compression, found_compression, named_compression
from streampack.storage import ByteStream, File, Reader

CHUNK_BYTES = 256 << 10
_INFLATION = 3  # about how much larger text is than its compressed form
_SAMPLE_BYTES = 4 << 10
_READ_WHOLE_BYTES = 64 << 10
_CHECKSUM_READ_BYTES = 1 << 20


class Chunk(NamedTuple):
    """A chunk is some consecutive records of a unit, in the form that its `kind` names.

    - "records" are dicts. A `BadRecord` stands for one that cannot be read, and None for a line that holds none.
    - "texts" are valid UTF-8, given where nothing else of the records is wanted.
    - "ids" are memoryviews of token ids, all inside the vocabulary.
    - "lines" are yet to go through `parse`, so that those which a lane passes over cost it nothing.
    """

    items: list[Any]
    kind: Literal["records", "texts", "ids", "lines"] = "records"
    parse: Callable[[list[bytes]], Chunk] | None = None
    in_full: Callable[[], Chunk] | None = None  # gives the same records, with the fields that phases look at

    def parsed(self) -> Chunk:
        return self.parse(self.items) if self.parse else self


class Vocabulary(NamedTuple):
    """A reader of token ids needs these facts about the tokenizer."""

    size: int
    bos: int | None
    eos: int | None
    adds_eos: bool  # whether a document that lacks one will get it
    adds_bos: bool = False
    controls: tuple[int, ...] = ()
    usual_bos: int | None = None  # of a base model, where the tokenizer's own may start and end a turn
    usual_eos: int | None = None


class Wanted(NamedTuple):
    """This says what will be used of a unit's records, so that a format can save itself the rest."""

    fields: tuple[str, ...] | None  # a format may leave the others out; None asks for all
    filtered: tuple[str, ...]  # the further fields that `where` looks at
    text_field: str | None  # set if this text is all that is needed, so that a chunk of "texts" will do
    vocabulary: Vocabulary | None = None
    bounds_chunks: bool = True  # whether Parquet's chunks are cut by their text, and not only by their rows
    unphased: Wanted | None = None  # what would be wanted but for a phase's `where`

    def chunk(self, make: Callable[[Wanted], Chunk]) -> Chunk:
        """Make a chunk as if no phase had a `where`, which must change no stripe or slice before its step."""
        if self.unphased is None:
            return make(self)
        return make(self.unphased)._replace(in_full=cache(partial(make, self)))


class Pin(NamedTuple):
    """An index says this of a file, so that the file's place in the stream is known without reading it."""

    fingerprint: str | None  # of its samples; None where the file is to be asked
    outline: list[int] | None
    fault: str = ""  # how a local file differs from the one that was listed


class Format(ABC):
    """An instance is one input of a source: a file, a shard, or records in memory."""

    name: str
    file: File | None = None
    record_word = "record"  # what its users call one
    num_units = 1
    text_bytes: int  # an estimate, made without reading it
    has_even_units = False  # whether all its units hold about CHUNK_BYTES
    gains_from_sharding = False
    device: str | None = None  # on which its first batches are to be held and repeated
    pin: Pin | None = None  # what an index says of it
    is_excluded = False  # by any phase
    has_nulls = True  # if not, a blank text stands for one
    fills_nulls: bool | None = False  # whether its objects get a null for each key that they lack; None if unknown
    text_field = "text"  # what its records call the text that the default `text_field` means

    @property
    def identity(self) -> Hashable:
        """An input's identity is the same for every path that leads to it."""
        return self.name, self.version

    @property
    def source_name(self) -> str:
        """This is what a user gives as a source to have the input read."""
        return self.name

    @property
    def is_remote(self) -> bool:
        return self.file is not None and not self.file.store.is_local

    @cached_property
    def partition(self) -> Mapping[str, str | None]:
        """The names of an input's folders, such as `lang=en`, give these fields to all its records."""
        return naming.partition_fields(self.name.partition("::")[0])

    @abstractmethod
    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        """Start any remote read now, and do the rest of the work when iterated."""

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:  # noqa: B027
        """Choose its units. `reader` is given if the inputs are few enough to look into each."""

    def outline(self, reader: Reader) -> list[int] | None:
        """Give what `divide` learns by looking into the input, for an index to keep."""
        return None

    def divide_unread(self, unit_bytes: int, outline: list[int] | None) -> bool:
        """Choose the units that `divide` would, from the outline alone. Tell whether that could be done."""
        self.divide(unit_bytes, None)
        return True

    def check_tokenizer(self, digest: str) -> None:  # noqa: B027
        """Raise ConfigError if the input is known to hold the ids of another tokenizer."""

    def filled_nulls(self, record: Record) -> set[Any]:
        """Give the keys inside a record whose nulls only stand for their absence, as in a table's structs."""
        return null_keys(record.values()) if self.fills_nulls else set()

    def unit_bytes(self) -> list[float]:
        return [self.text_bytes / self.num_units] * self.num_units

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        """Say where a unit's record is, in the terms of someone who has the file open."""
        return f"{self.record_word} {index + 1:,}"

    @abstractmethod
    def fingerprint(self, reader: Reader | None) -> object:
        """Give a value that stays the same if the input is moved or copied. With a `reader`, sample its content."""

    @property
    def checksum_bytes(self) -> int | None:
        """This is how many bytes `checksum` would read, or None if the input offers no checksum."""
        return None

    def checksum(self, reader: Reader) -> int:
        """Compute a checksum of the input's whole content, of which `fingerprint` has seen only samples."""
        raise NotImplementedError

    @property
    def version(self) -> object | None:
        """An input's version changes whenever its content does. It is None if that cannot be told."""
        return None


class FileFormat(Format):
    """A subclass reads one kind of file that other tools write."""

    gains_from_sharding = True
    file: File
    extensions: tuple[str, ...]
    stored_name: str  # in saved states, so it can never change
    declared: Mapping[str, Any] = {}  # how a data set's card says that it is read

    def __init__(self, file: File, reading: Reading) -> None:
        self.file, self.reading, self.name = file, reading, file.name
        self.compression = named_compression(reading.extension) or named_compression(file.base_name)
        self.text_bytes = file.size * (_INFLATION if self.compression else 1)

    @property
    def identity(self) -> Hashable:
        return self.file.identity

    @property
    def is_seekable(self) -> bool:
        """This is true if a byte can be reached without decompressing those before it."""
        return not (self.compression or self.file.store.is_archive)

    @property
    def checksum_bytes(self) -> int | None:
        return self.file.size if self.file.store.is_local else None

    def checksum(self, reader: Reader) -> int:
        found, size = 0, self.file.size
        for start in range(0, size, _CHECKSUM_READ_BYTES):
            found = isal_zlib.crc32(reader.read(self.file, start, min(size, start + _CHECKSUM_READ_BYTES)), found)
        return found

    def samples(self, reader: Reader) -> list[bytes]:
        size = self.file.size
        if size <= _READ_WHOLE_BYTES:
            return [reader.read(self.file, 0, size)]
        starts = (0, size // 2, size - _SAMPLE_BYTES)
        return [reader.read(self.file, start, start + _SAMPLE_BYTES) for start in starts]

    def fingerprint(self, reader: Reader | None) -> object:
        # An archive's member is not divided as the same file on a disk would be.
        kind = f"{self.stored_name} in an archive" if self.file.store.is_archive else self.stored_name
        return keyed.digest(kind, self.file.size, self.samples(reader) if reader else [])

    @property
    def version(self) -> object | None:
        return (self.name, self.file.version) if self.file.version else None

    @contextmanager
    def reporting_damage(self, *errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except DAMAGE + errors as error:
            raise DataError(f"{self.name} is cut or damaged: {error}. Restore it, or leave it out.") from None


class SequentialFormat(FileFormat):
    """A sequential format is read from its start, through a decompressor if the file's name asks for one."""

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        return self._read(ByteStream(reader, self.file, 0, self.file.size), wanted, reader)

    def _read(self, stream: ByteStream, wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        with self.reporting_damage():
            yield from self.parse(self.decompressed(stream), wanted, reader)

    def decompressed(self, stream: ByteStream) -> IO[bytes]:
        head = stream.peek()[:MAGIC_BYTES]
        found = found_compression(head)
        if found == self.compression:
            return found.open(stream) if found else cast(IO[bytes], stream)
        if found:
            raise self.compressed_error(found)
        assert self.compression
        if not head:
            raise EOFError("it is empty")
        raise DataError(
            f"{self.name} is not compressed as .{self.compression.extension} says, or its start is damaged. "
            "If it is plain, take that ending off its name."
        )

    def compressed_error(self, found: Compression) -> DataError:
        return DataError(f"{self.name} is compressed: end its name, or `format`, with .{found.extension}")

    @abstractmethod
    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]: ...


def chunked(sized_records: Iterable[tuple[Record | BadRecord | None, int]]) -> Iterator[Chunk]:
    chunk: list[Record | BadRecord | None] = []
    num_bytes = 0
    for record, size in sized_records:
        chunk.append(record)
        num_bytes += size + 1
        if num_bytes >= CHUNK_BYTES:
            yield Chunk(chunk)
            chunk, num_bytes = [], 0
    if chunk:
        yield Chunk(chunk)
