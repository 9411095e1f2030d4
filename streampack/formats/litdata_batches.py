"""LitData stores samples in batches in two ways: as zstd frames, and as an Arrow file inside its own."""

import struct
from collections.abc import Iterator
from compression import zstd
from itertools import pairwise
from typing import Any

from streampack.core.tokens import lengths_of, offsets_of
from streampack.errors import DataError, import_extra
from streampack.formats.arrow import column_values
from streampack.formats.base import CHUNK_BYTES
from streampack.formats.compression import found_compression
from streampack.formats.sample_file import Description, unknown
from streampack.formats.sample_table import Run, as_offsets, check_count, in_runs
from streampack.storage import ByteStream, File, Reader

ARROW_ROWS = 256
FRAMED_MAGIC = b"LDFZ"
ARROW_MAGIC = b"LDARW"
HEAD = struct.Struct("<8sHHIII")  # of a framed file: magic, version, flags, samples, samples in a frame, frames
TAIL = struct.Struct("<I8s")  # after an Arrow file: its size, magic
_FRAME = struct.Struct("<IIQII")  # first sample, samples, offset, stored size, plain size


def _batches_of(span: range, rows: int) -> Iterator[tuple[int, slice]]:
    """Give the number of each batch that has some of these samples, and which of its own those are."""
    for number in range(span.start // rows, -(-span.stop // rows)) if span else ():
        yield number, slice(max(0, span.start - number * rows), min(rows, span.stop - number * rows))


def _read(file: File, start: int, size: int, reader: Reader) -> bytes:
    if start + size > file.size:
        raise EOFError("it ends before its last sample")
    return reader.read(file, start, start + size)


def framed_runs(file: File, head: bytes, count: int, span: range, reader: Reader) -> Iterator[Run]:
    magic, version, flags, found, rows, _ = HEAD.unpack(head)
    if (magic, version, flags) != (FRAMED_MAGIC + b"01\0\0", 1, 0) or not rows:
        raise unknown(file.name, "frames of the version", (magic, version, flags))
    check_count(found, count)
    for number, own in _batches_of(span, rows):
        entry = _read(file, HEAD.size + 4 * (count + 1) + _FRAME.size * number, _FRAME.size, reader)
        first, num_samples, start, stored_bytes, _ = _FRAME.unpack(entry)
        if (first, num_samples) != (number * rows, min(rows, count - number * rows)):
            raise EOFError("its table of frames is out of order")
        offsets = as_offsets(_read(file, HEAD.size + 4 * first, 4 * (num_samples + 1), reader))
        offsets -= offsets[0]
        data = zstd.ZstdDecompressor().decompress(_read(file, start, stored_bytes, reader), int(offsets[-1]) + 1)
        if len(data) != offsets[-1]:
            raise EOFError("a frame does not have the size of its samples")
        for edges in in_runs(offsets[own.start : own.stop + 1]):
            yield Run(data[edges[0] : edges[-1]], edges - edges[0])


class _InnerFile(ByteStream):
    """This is the part of a file from `start` to `stop`, as if it were a whole one."""

    def __init__(self, reader: Reader, file: File, start: int, stop: int) -> None:
        super().__init__(reader, file)
        self._origin, self._end = start, stop
        self.seek(0)

    def seek(self, offset: int, whence: int = 0) -> int:
        return super().seek((self._origin, super().tell(), self._end)[whence] + offset) - self._origin

    def tell(self) -> int:
        return super().tell() - self._origin


class ArrowSamples:
    """These samples are the rows of one of Arrow's batches."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self.count: int = batch.num_rows
        self.names: list[str] = batch.schema.names
        self.undecodable: dict[str, str] = {}

    def values(self, name: str) -> list[Any]:
        return column_values(import_extra("pyarrow", "parquet"), self._batch.column(name))

    def texts(self, name: str) -> list[bytes] | None:
        arrow = import_extra("pyarrow", "parquet")
        if name not in self.names or (column := self._batch.column(name)).type != arrow.string() or column.null_count:
            return None
        return list(column.view(arrow.binary()).to_pylist())


def arrow_samples(
    file: File, tail: bytes, description: Description, span: range, reader: Reader
) -> Iterator[ArrowSamples]:
    arrow = import_extra("pyarrow", "parquet")
    count = description.count
    chunk_rows = max(1, CHUNK_BYTES * count // max(1, description.plain_bytes))
    size, magic = TAIL.unpack(tail)
    if magic != ARROW_MAGIC + b"01\0":
        raise unknown(file.name, "Arrow rows of the version", magic)
    stop = file.size - TAIL.size
    if size > stop:
        raise EOFError("it is too short for its Arrow rows")
    try:
        options = arrow.ipc.IpcReadOptions(use_threads=False)
        inner = arrow.ipc.open_file(_InnerFile(reader, file, stop - size, stop), options=options)
        if inner.num_record_batches != -(-count // ARROW_ROWS):
            raise unknown(file.name, f"for {count:,} samples a number of Arrow batches,", inner.num_record_batches)
        for number, own in _batches_of(span, ARROW_ROWS):
            batch = inner.get_batch(number)
            batch.validate(full=True)
            if batch.num_rows != min(ARROW_ROWS, count - number * ARROW_ROWS):
                raise EOFError("it does not have the number of samples that index.json says")
            for start in range(own.start, min(own.stop, batch.num_rows), chunk_rows):
                yield ArrowSamples(batch[start : min(own.stop, start + chunk_rows)])
    except (arrow.ArrowException, UnicodeError) as error:
        raise DataError(f"{file.name} is cut or damaged: {error}. Restore it, or leave it out.") from None


def each_decompressed(run: Run) -> Run:
    if not found_compression(run.data):  # LitData leaves tuples as they are, whatever its index.json says
        return run
    samples = [zstd.decompress(run.data[start:stop]) for start, stop in pairwise(run.edges.tolist())]
    return Run(b"".join(samples), offsets_of(lengths_of(samples)))
