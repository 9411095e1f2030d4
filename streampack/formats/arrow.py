"""Parquet and Arrow, through pyarrow, which is kept off its own threads so that nothing outlives a read."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from streampack.errors import import_extra
from streampack.formats.base import CHUNK_BYTES, Chunk, FileFormat, Wanted
from streampack.records import BadRecord, Record, Texts
from streampack.storage import ByteStream, Reader
from streampack.tokens import offsets_of

# Chunks are counted in rows, since how many bytes a batch takes in memory is pyarrow's business.
_MOST_PARQUET_ROWS = 2048
_ARROW_ROWS = 128
_SMALL_GROUP_BYTES = 8 << 20


class _Columnar(FileFormat):
    record_word = "row"

    def columns(self, names: list[str], wanted: Wanted) -> list[str]:
        if wanted.fields is None:
            return names
        if wanted.text_field in names:
            return [wanted.text_field]

        def matching(fields: tuple[str, ...]) -> list[str]:
            asked = {name for field in fields for name in (field.lower(), field.lower().partition(".")[0])}
            return [name for name in names if name.lower() in asked]

        # With none of its fields a record is refused, and the message should list all that there are.
        return matching(wanted.fields + wanted.filtered) if matching(wanted.fields) else names

    def chunks(self, batches: Iterable[Any], rows: int, wanted: Wanted) -> Iterator[Chunk]:
        for batch in batches:
            batch = batch.select(self.columns(batch.schema.names, wanted))
            for start in range(0, batch.num_rows, rows):
                yield self._chunk(batch.slice(start, rows), wanted)

    def _chunk(self, batch: Any, wanted: Wanted) -> Chunk:
        arrow = import_extra("pyarrow", "parquet")
        column = batch.column(0)
        is_text = column.type in (arrow.string(), arrow.large_string()) and not column.null_count
        try:
            batch.validate(full=True)
        except arrow.ArrowInvalid:
            batch.validate()
            return [_record(batch.slice(row, 1)) for row in range(batch.num_rows)]
        if is_text and batch.schema.names == [wanted.text_field]:
            return Texts(
                column.view(arrow.binary() if column.type == arrow.string() else arrow.large_binary()).to_pylist()
            )
        columns = [_values(arrow, column) for column in batch.columns]
        return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(arrow: Any, column: Any) -> list[Any]:
    """Lists of integers, such as token ids, stay arrays."""
    is_list = arrow.types.is_list(column.type) or arrow.types.is_large_list(column.type)
    if is_list and arrow.types.is_integer(column.type.value_type) and not column.values.null_count:
        return list(column.to_numpy(zero_copy_only=False))
    return list(column.to_pylist())


def _record(row: Any) -> Record | BadRecord:
    try:
        return dict(row.to_pylist()[0])
    except UnicodeError as error:
        return BadRecord(f"it is not valid UTF-8 ({error})")


class Parquet(_Columnar):
    """A part is a run of row groups, or the whole file where files are too many to look into."""

    extensions = ("parquet", "pq")
    stored_name = "Parquet"
    _first_groups: list[int] | None = None

    def _open(self, reader: Reader, metadata: Any = None) -> Any:
        return import_extra("pyarrow.parquet", "parquet").ParquetFile(
            ByteStream(reader, self.file),
            metadata=metadata,
            pre_buffer=False,
            buffer_size=4 << 20,  # without one, a row group's whole column is held
            page_checksum_verification=True,
        )

    def _metadata(self, reader: Reader) -> Any:
        with self.reporting_damage(import_extra("pyarrow", "parquet").ArrowException):
            return reader.remember(self, lambda: self._open(reader).metadata)

    def divide(self, part_bytes: int, reader: Reader | None) -> None:
        import_extra("pyarrow.parquet", "parquet")
        import_extra("pyarrow", "parquet").array([])  # its first array imports pandas: not in the first batch
        self.text_bytes = 2 * self.file.size
        if not reader:
            return
        metadata = self._metadata(reader)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        offsets = offsets_of(np.array([group.total_byte_size for group in groups], np.int64))
        _, firsts = np.unique(offsets[:-1] // part_bytes, return_index=True)
        self._first_groups = [*(firsts.tolist() or [0]), len(groups)]
        self._part_bytes = np.diff(offsets[self._first_groups]).tolist()
        self.num_parts, self.text_bytes = len(self._part_bytes), int(offsets[-1])

    def part_bytes(self) -> list[float]:
        return self._part_bytes if self._first_groups else super().part_bytes()

    def _groups(self, part: int, metadata: Any) -> range:
        return range(*self._first_groups[part : part + 2]) if self._first_groups else range(metadata.num_row_groups)

    def open(self, part: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        metadata = self._metadata(reader)
        with self.reporting_damage(import_extra("pyarrow", "parquet").ArrowException):
            file = self._open(reader, metadata)
            columns = self.columns(file.schema_arrow.names, wanted)
            for number in self._groups(part, metadata):
                group = metadata.row_group(number)
                rows = int(
                    np.clip(2 * CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size), 1, _MOST_PARQUET_ROWS)
                )
                chunks = self.chunks(file.iter_batches(rows, [number], columns, use_threads=False), rows, wanted)
                if group.total_byte_size > _SMALL_GROUP_BYTES:
                    yield from chunks
                    continue
                # Its open reader would take several times the memory that its records do.
                waiting = deque(chunks)
                while waiting:
                    yield waiting.popleft()

    def locate(self, part: int, index: int, reader: Reader) -> str:
        metadata = self._metadata(reader)
        before = sum(metadata.row_group(number).num_rows for number in range(self._groups(part, metadata).start))
        return super().locate(part, before + index, reader)


class Arrow(_Columnar):
    """Arrow's streaming form, which `datasets` saves, and its file form."""

    extensions = ("arrow", "feather")
    stored_name = "Arrow"

    def divide(self, part_bytes: int, reader: Reader | None) -> None:
        import_extra("pyarrow", "parquet")

    def open(self, part: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        arrow = import_extra("pyarrow", "parquet")
        with self.reporting_damage(arrow.ArrowException):
            size, options = self.file.size, arrow.ipc.IpcReadOptions(use_threads=False)
            tail = reader.read(self.file, max(0, size - 8), size)
            if tail.endswith(b"ARROW1"):
                file = arrow.ipc.open_file(ByteStream(reader, self.file), options=options)
                batches = map(file.get_batch, range(file.num_record_batches))
            elif tail == b"\xff\xff\xff\xff\0\0\0\0":  # pyarrow itself ends quietly after any batch
                batches = arrow.ipc.open_stream(ByteStream(reader, self.file, 0, size), options=options)
            else:
                raise EOFError("it lacks the mark that ends an Arrow file")
            yield from self.chunks(batches, _ARROW_ROWS, wanted)
