"""MDS and LitData keep samples in files that only their folder's index.json describes. This is what they share."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain, islice
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

from streampack.config import Reading
from streampack.core import keyed, tokenized
from streampack.errors import DataError
from streampack.formats.base import CHUNK_BYTES, Chunk, FileFormat, Vocabulary, Wanted
from streampack.formats.compression import COMPRESSIONS
from streampack.formats.sample_columns import Leaf, Samples, StoredSamples
from streampack.formats.sample_records import Chunker, content_column
from streampack.formats.sample_table import Run, SampleTable, runs_in
from streampack.formats.token_separators import Separators
from streampack.storage import ByteStream, File, Reader

INDEX_NAME = "index.json"
# The quickest come first.
HASHES = (*sorted(xxhash.algorithms_available), "sha1", "sha256", *sorted(hashlib.algorithms_guaranteed))
_HASHED_BYTES = 1 << 20

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class Description(msgspec.Struct, omit_defaults=True):
    """This is what an index.json says of one file. A streampack index stores it, so its fields are for ever."""

    format: str
    count: Count  # of samples
    plain_bytes: Count  # about how large the samples are, once decompressed
    columns: list[tuple[list[str | int], str, Count | None]]  # each leaf's path, encoding and fixed size
    compression: str | None = None  # of the whole file
    checksum: tuple[str, str] | None = None  # the algorithm, and the digest of the file as it is stored
    has_sizes: bool = True  # whether a sample starts with the sizes of its leaves
    compresses_samples: bool = False  # each on its own
    batch_rows: Count = 0  # how many samples can only be read together, if that is expected


class Copy(NamedTuple):
    """A copy is one of the forms in which a folder may hold the same samples: compressed, or not."""

    path: str  # below the folder
    sizes: tuple[int, ...]  # that it may have; none if the index does not say
    description: Description


class _HashedStream(ByteStream):
    """This stream is a whole file, which is compared with its checksum at the end."""

    def __init__(self, reader: Reader, file: File, checksum: tuple[str, str] | None) -> None:
        super().__init__(reader, file, 0, file.size)
        self._algorithm, self._digest = checksum or ("", "")
        self._hash = getattr(xxhash if "xxh" in self._algorithm else hashlib, self._algorithm)() if checksum else None

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if self._hash:
            self._hash.update(data)
        return data

    def finish(self) -> None:
        while self.read(_HASHED_BYTES):
            pass
        if self._hash and self._hash.hexdigest() != self._digest:
            raise EOFError(f"its {self._algorithm} is not the one in {INDEX_NAME}")


class SampleFile(FileFormat):
    """A unit has the samples that start in a range of the file, or all of them if it is compressed as a whole."""

    record_word = "sample"

    def __init__(self, file: File, reading: Reading, description: Description) -> None:
        super().__init__(file, reading)
        self.description = description
        if description.compression and description.compression not in COMPRESSIONS:
            raise self.unknown("the compression", description.compression)
        if description.checksum and (description.checksum[0] not in HASHES or "shake" in description.checksum[0]):
            raise self.unknown("the checksum", description.checksum[0])
        self.compression = COMPRESSIONS.get(description.compression or "")
        self.text_bytes = description.plain_bytes
        content = content_column([str(leaf.path[0]) for leaf in self._leaves()], reading.text_field)
        self._has_ids = tokenized.names_ids(content)
        self.gains_from_sharding = not self._has_ids
        if content == "tokens" and reading.text_field == "text":
            self.text_field = content
        self.divide(CHUNK_BYTES, None)

    @staticmethod
    @abstractmethod
    def listed_in(index: dict[str, Any], name: str) -> list[list[Copy]] | None:
        """List the copies of each file in the index.json of this `name`, or give None if it is of another format."""

    @abstractmethod
    def decoder(self, encoding: str) -> Any:
        """Give what decodes an encoding, or the reason why nothing does, or None if it is unknown."""

    @property
    def source_name(self) -> str:
        return self.name.rpartition("/")[0]

    def unknown(self, what: str, value: object) -> DataError:
        return unknown(self.name, what, value)

    def _leaves(self) -> list[Leaf]:
        leaves = []
        for path, encoding, size in self.description.columns:
            if (decode := self.decoder(encoding)) is None:
                raise self.unknown(f"in its column `{path[0]}` the encoding", encoding)
            leaves.append(Leaf(tuple(path), decode, size))
        return leaves

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        count, rows = self.description.count, self.description.batch_rows
        most = -(-count // rows) if rows else self.text_bytes
        self.num_units = max(1, min(most, round(self.text_bytes / unit_bytes))) if self.is_seekable else 1
        self.has_even_units = CHUNK_BYTES / 2 <= self.text_bytes / self.num_units <= 2 * CHUNK_BYTES

    def fingerprint(self, reader: Reader | None) -> object:
        if reader:
            return super().fingerprint(reader)
        return keyed.digest(super().fingerprint(None), self._meaning)

    @property
    def version(self) -> object | None:
        return super().version and (super().version, self._meaning)

    @property
    def _meaning(self) -> object:
        """This is what decides, beside the file's bytes, which records it gives."""
        columns = [[list(path), encoding] for path, encoding, _ in self.description.columns]
        return self.description.count, columns, self.reading.dtype if self._has_ids else None

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        def separators(vocabulary: Vocabulary) -> Separators:
            def find() -> Separators:
                units = (self._open_samples(number, reader) for number in range(self.num_units))
                return chunker.separators_in(next(chain.from_iterable(units)), vocabulary)

            return reader.memo.get((self, vocabulary), find)

        chunker = Chunker(self.file, self.reading, wanted, separators)
        return self._chunks(self._open_samples(unit, reader), chunker)

    def _chunks(self, runs: Iterator[Samples], chunker: Chunker) -> Iterator[Chunk]:
        with self.reporting_damage():
            yield from map(chunker.chunk, runs)

    def _open_samples(self, unit: int, reader: Reader) -> Iterator[Samples]:
        """Start any remote read of a unit now, and give its samples."""
        if self.compression:
            return self._decompressed(_HashedStream(reader, self.file, self.description.checksum))
        runs = self.samples_of(unit, reader)
        fetch_first = reader.ahead(self.file, lambda: list(islice(runs, 1)))

        def checked() -> Iterator[Samples]:
            yield from fetch_first()
            yield from runs
            # A checksum is of the whole file, so one unit checks it for all: once an epoch.
            if self.description.checksum and unit == self.num_units - 1:
                _HashedStream(reader, self.file, self.description.checksum).finish()

        return checked()

    def _decompressed(self, stream: _HashedStream) -> Iterator[Samples]:
        assert self.compression
        yield from self.decoded(runs_in(self.compression.open(stream), self.description.count))
        stream.finish()

    def samples_of(self, unit: int, reader: Reader) -> Iterator[Samples]:
        """Read a unit of a file that is not compressed as a whole."""
        table = SampleTable(self.file, self.description.count, reader)
        yield from self.decoded(table.runs(self.span(unit, reader)))

    def decoded(self, runs: Iterator[Run]) -> Iterator[Samples]:
        leaves = self._leaves()
        return (StoredSamples(run.data, run.edges, leaves, self.description.has_sizes) for run in runs)

    def span(self, unit: int, reader: Reader) -> range:
        """Give the numbers of a unit's samples."""
        table = SampleTable(self.file, self.description.count, reader)
        return range(table.first_of(unit, self.num_units), table.first_of(unit + 1, self.num_units))

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        first = self.span(unit, reader).start
        if self._has_ids:  # a sample may be a packed row
            return f"document {index + 1:,}, counting from sample {first + 1:,}"
        return super().locate(unit, first + index, reader)


def unknown(name: str, what: str, value: object) -> DataError:
    return DataError(f"{name} has {what} {value!r}, which streampack does not read. Write the data again without it.")
