"""Read Parquet and Arrow through pyarrow, which is kept off its own threads so that nothing outlives a read."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from streampack.core import tokenized
from streampack.core.records import BadRecord, Record
from streampack.core.tokens import offsets_of
from streampack.errors import import_extra
from streampack.formats.base import CHUNK_BYTES, Chunk, FileFormat, Wanted
from streampack.storage import ByteStream, Reader

# Chunks are counted in rows, since how many bytes a batch takes in memory is pyarrow's business.
_MOST_PARQUET_ROWS = 2048
_ARROW_ROWS = 128
_SMALL_GROUP_BYTES = 8 << 20
_CAREFUL_ROWS = 64  # at a time, where a row group's stored size says little about its rows'
_MOST_CHUNK_BYTES = 16 << 20


class _Columnar(FileFormat):
    record_word = "row"
    fills_nulls = True

    def columns(self, schema: Any, wanted: Wanted) -> list[str]:
        names: list[str] = schema.names
        if wanted.fields is None:
            return names

        def matching(fields: tuple[str, ...]) -> list[str]:
            asked = {name for field in fields for name in (field.lower(), field.lower().partition(".")[0])}
            return [name for name in names if name.lower() in asked]

        # The masks of token ids are read only with the ids.
        has_ids = any(_is_list(schema, name) or tokenized.names_ids(name) for name in matching(wanted.fields))
        masks = list(filter(tokenized.mask_named, names)) if has_ids else []
        if wanted.text_field in names and not _is_list(schema, wanted.text_field) and not tokenized.has_marks(masks):
            return [wanted.text_field]
        # With none of its fields a record is refused, and the message should list all that there are.
        return matching((*wanted.fields, *wanted.filtered, *masks)) if matching(wanted.fields) else names

    def chunks(self, batches: Iterable[Any], rows: int, wanted: Wanted) -> Iterator[Chunk]:
        for batch in batches:
            for start in range(0, batch.num_rows, rows):
                yield wanted.chunk(partial(self._chunk, batch.slice(start, rows)))

    def _chunk(self, batch: Any, wanted: Wanted) -> Chunk:
        arrow = import_extra("pyarrow", "parquet")
        batch = batch.select(self.columns(batch.schema, wanted))
        column = batch.column(0)
        is_text = column.type in (arrow.string(), arrow.large_string()) and not column.null_count
        try:
            batch.validate(full=True)
        except arrow.ArrowInvalid:
            batch.validate()
            return Chunk([_record(batch.slice(row, 1)) for row in range(batch.num_rows)])
        if is_text and batch.schema.names == [wanted.text_field]:
            binary = arrow.binary() if column.type == arrow.string() else arrow.large_binary()
            return Chunk(column.view(binary).to_pylist(), "texts")
        columns = [column_values(arrow, column) for column in batch.columns]
        return Chunk([dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)])


def _is_list(schema: Any, name: str) -> bool:
    return hasattr(schema.field(name).type, "value_field")


def column_values(arrow: Any, column: Any) -> list[Any]:
    """Give a column as Python values, except that lists of integers, such as token ids, stay arrays."""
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
    """A Parquet file's unit is a run of row groups, or the whole file where files are too many to look into."""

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
            return reader.memo.get(self, lambda: self._open(reader).metadata)

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        import_extra("pyarrow.parquet", "parquet")
        import_extra("pyarrow", "parquet").array([])  # its first array imports pandas: not in the first batch
        self.text_bytes = 2 * self.file.size
        if reader:
            self.divide_unread(unit_bytes, self.outline(reader))

    def outline(self, reader: Reader) -> list[int]:
        metadata = self._metadata(reader)
        return [metadata.row_group(number).total_byte_size for number in range(metadata.num_row_groups)]

    def divide_unread(self, unit_bytes: int, outline: list[int] | None) -> bool:
        if outline is None:
            return False
        offsets = offsets_of(np.array(outline, np.int64))
        _, firsts = np.unique(offsets[:-1] // unit_bytes, return_index=True)
        self._first_groups = [*(firsts.tolist() or [0]), len(outline)]
        self._unit_bytes = np.diff(offsets[self._first_groups]).tolist()
        self.num_units, self.text_bytes = len(self._unit_bytes), int(offsets[-1])
        return True

    def unit_bytes(self) -> list[float]:
        return self._unit_bytes if self._first_groups else super().unit_bytes()

    def num_rows(self, unit: int, reader: Reader) -> int:
        metadata = self._metadata(reader)
        return sum(metadata.row_group(number).num_rows for number in self._groups(unit, metadata))

    def _groups(self, unit: int, metadata: Any) -> range:
        return range(*self._first_groups[unit : unit + 2]) if self._first_groups else range(metadata.num_row_groups)

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
        metadata = self._metadata(reader)
        with self.reporting_damage(import_extra("pyarrow", "parquet").ArrowException):
            file = self._open(reader, metadata)
            columns = self.columns(file.schema_arrow, wanted)
            for number in self._groups(unit, metadata):
                group = metadata.row_group(number)
                rows_that_fit = 2 * CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size)
                rows = int(np.clip(rows_that_fit, 1, _MOST_PARQUET_ROWS))
                if rows > _CAREFUL_ROWS and wanted.bounds_chunks and _may_repeat(group):
                    small = file.iter_batches(_CAREFUL_ROWS, [number], columns, use_threads=False)
                    batches = _bounded(small, rows, self.columns(file.schema_arrow, wanted.unphased or wanted))
                else:
                    batches = file.iter_batches(rows, [number], columns, use_threads=False)
                if group.total_byte_size <= _SMALL_GROUP_BYTES:
                    batches = _read_ahead(batches)
                yield from self.chunks(batches, rows, wanted)

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        metadata = self._metadata(reader)
        before = sum(metadata.row_group(number).num_rows for number in range(self._groups(unit, metadata).start))
        return super().locate(unit, before + index, reader)


def _may_repeat(group: Any) -> bool:
    """Tell whether much of a row group is in dictionaries, which store a text once however often it comes."""
    dictionary_bytes = 0
    stored_bytes = 0
    for column in map(group.column, range(group.num_columns)):
        stored_bytes += column.total_compressed_size
        if column.has_dictionary_page:
            dictionary_bytes += column.data_page_offset - column.dictionary_page_offset
    has_tiny_rows = group.total_byte_size < 64 * group.num_rows
    return has_tiny_rows or dictionary_bytes > stored_bytes / 10


def _bounded(small_batches: Iterable[Any], rows: int, names: list[str]) -> Iterator[Any]:
    """Join small batches into ones of this many rows, or of fewer where the named columns would hold too much text."""
    arrow = import_extra("pyarrow", "parquet")
    held: list[Any] = []
    num_rows = num_bytes = 0
    for batch in small_batches:
        while batch.num_rows:
            taken, batch = batch.slice(0, rows - num_rows), batch.slice(rows - num_rows)
            held.append(taken)
            num_rows += taken.num_rows
            num_bytes += sum(_text_bytes(arrow, column) for column in taken.select(names).columns)
            if num_rows == rows or num_bytes >= _MOST_CHUNK_BYTES:
                yield from arrow.Table.from_batches(held).combine_chunks().to_batches()
                held, num_rows, num_bytes = [], 0, 0
    if held:
        yield from arrow.Table.from_batches(held).combine_chunks().to_batches()


def _text_bytes(arrow: Any, array: Any) -> int:
    """Count an array's text from its values, so that the size is the same under every version of pyarrow."""
    if arrow.types.is_dictionary(array.type):
        return _text_bytes(arrow, array.dictionary_decode())
    if arrow.types.is_struct(array.type):
        return sum(_text_bytes(arrow, field) for field in array.flatten())
    if hasattr(array.type, "value_field"):
        return _text_bytes(arrow, array.flatten())
    if array.type in (arrow.string(), arrow.large_string(), arrow.binary(), arrow.large_binary()):
        return int(import_extra("pyarrow.compute", "parquet").binary_length(array).sum().as_py() or 0)
    return 0


def _read_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    """Read a small row group at once, since its open reader would take several times the memory of its rows."""
    waiting: deque[Any] = deque()
    num_bytes = 0
    for batch in batches:
        waiting.append(batch)
        num_bytes += batch.nbytes
        if num_bytes > _SMALL_GROUP_BYTES:
            break
    while waiting:
        yield waiting.popleft()
    if num_bytes > _SMALL_GROUP_BYTES:
        yield from batches


class Arrow(_Columnar):
    """This format reads Arrow's streaming form, which `datasets` saves, and its file form."""

    extensions = ("arrow", "feather")
    stored_name = "Arrow"

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        import_extra("pyarrow", "parquet")

    def open(self, unit: int, reader: Reader, wanted: Wanted) -> Iterator[Chunk]:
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
