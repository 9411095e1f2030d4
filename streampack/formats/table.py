"""Read CSV and TSV. The header is the first row that names the text field, under the separator that makes it so."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, NamedTuple

from streampack.core import records
from streampack.core.records import OTHER_CONTENT, BadRecord, Record
from streampack.errors import DataError
from streampack.formats.base import Chunk, Wanted, chunked
from streampack.formats.csv_rows import Escaped, lines_of, rows_of
from streampack.formats.lines import TextFormat
from streampack.storage import Reader

_SEPARATORS = ",\t;|"
_MOST_TITLE_ROWS = 20
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*+')
_CLOSED_CELL = re.compile(_OPEN_CELL.pattern + '"')


class _Header(NamedTuple):
    row: int
    separator: str
    names: list[str]


class Table(TextFormat):
    """A row under the header is a record, all of whose values are text."""

    extensions = ("csv", "tsv")
    stored_name = "Table"
    record_word = "row"
    has_nulls = False

    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        csv.field_size_limit(max(csv.field_size_limit(), records.MAX_DOCUMENT_BYTES))
        return chunked(self._records(self.pieces(stream), wanted))

    def _records(self, pieces: Iterator[bytes], wanted: Wanted) -> Iterator[tuple[Record | BadRecord | None, int]]:
        head, read = _head(pieces)
        if not head:
            return
        titles, separator, names = self._header(head, wanted.fields or (self.reading.text_field, *OTHER_CONTENT))
        num_rows = titles + 1
        yield from [(None, 0)] * num_rows
        rest = chain([read[len("".join(head[:num_rows]).encode(errors="surrogateescape")) :]], pieces)
        is_spaced = head[titles].count(separator + " ") == len(names) - 1 > 0
        rows = _tab_rows(lines_of(rest), len(names)) if separator == "\t" else rows_of(rest, separator, is_spaced)
        try:
            for cells in rows:
                num_rows += 1
                yield self._record(names, cells), sum(map(len, cells))
        except csv.Error as error:
            message = f"{self.name}, row {num_rows + 1:,}: {error}. The file is cut, or a quote is not closed."
            raise DataError(message) from None

    def _header(self, head: list[str], fields: tuple[str, ...]) -> _Header:
        usual = "\t" if ".tsv" in f"{self.name}.{self.reading.extension}".lower() else ","
        separators = self.reading.separator or usual + _SEPARATORS
        candidates = [_Header(row, own, _names(line, own)) for row, line in enumerate(head) for own in separators]
        asked = set(map(str.lower, fields))
        naming = [header for header in candidates if not asked.isdisjoint(map(str.lower, header.names))]
        if not naming:
            widest = max(candidates, key=lambda header: (len(header.names) > 1, -header.row, len(header.names)))
            if self.reading.transform:  # which may make the field
                return widest
            raise DataError(f"{self.name}: {records.no_such_field(fields[0], 'text_field', widest.names)}")
        header = naming[0]
        if repeated := [field for field in fields if header.names.count(field) > 1]:
            raise DataError(f"{self.name} has more than one column called `{repeated[0]}`; rename the others")
        return header

    def _record(self, names: list[str], cells: list[str]) -> Record | BadRecord | None:
        if all(map(str.isspace, filter(None, cells))):
            return None
        if isinstance(cells, Escaped) and not all(map(records.is_whole, cells)):
            return BadRecord("it is not valid UTF-8; set `encoding` to the file's own, such as cp1252")
        if any(cells[len(names) :]) or len(cells) < len(names) - names.count(""):
            return BadRecord(f"it has {len(cells)} cells under {len(names)} columns; check its quotes and separators")
        cells = [cell.replace("\r\n", "\n").replace("\r", "\n") if "\r" in cell else cell for cell in cells]
        return dict(zip(names, cells, strict=False))


def _head(pieces: Iterator[bytes]) -> tuple[list[str], bytes]:
    """Give the lines among which the header must be, if any has text, and all the bytes that were read for them."""
    head: list[str] = []
    read = []
    num_left = _MOST_TITLE_ROWS
    for piece in pieces:
        read.append(piece)
        for line in lines_of([piece]):
            head.append(line)
            if num_left < _MOST_TITLE_ROWS or line.strip():
                num_left -= 1
            if not num_left:
                return head, b"".join(read)
    return head if num_left < _MOST_TITLE_ROWS else [], b"".join(read)


def _names(line: str, separator: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _tab_rows(lines: Iterator[str], num_columns: int) -> Iterator[list[str]]:
    """Spreadsheets quote a TSV's cells, and most data sets do not: there a quote is only text.

    The first line that no spreadsheet would have written settles it for the rest of the file.
    """
    is_quoted, ahead = True, list[str]()
    while line := ahead.pop() if ahead else next(lines, ""):
        cells = line.rstrip("\r\n").split("\t")
        if is_quoted and '"' in line and len(cells) == num_columns:
            is_open = _OPEN_CELL.fullmatch(cells[-1])
            whole_cells = cells[:-1] if is_open else cells
            is_quoted = all('"' not in cell or _CLOSED_CELL.fullmatch(cell) for cell in whole_cells)
            if is_quoted and is_open:
                ahead.append(following := next(lines, ""))
                is_quoted = '"' in following or num_columns == 1 or following.count("\t") != num_columns - 1
        if is_quoted and '"' in line:
            cells = next(csv.reader(chain([line], ahead, lines), delimiter="\t", strict=True))
            ahead.clear()
        yield Escaped(cells)
