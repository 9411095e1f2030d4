"""Read CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from streampack.core import records
from streampack.core.records import OTHER_CONTENT, BadRecord, Record
from streampack.errors import DataError
from streampack.formats.base import Chunk, Wanted, chunked
from streampack.formats.csv_rows import (
    Escaped,
    UnaskedEscape,
    escaped_rows,
    has_escapes,
    lines_of,
    refuse_escapes,
    rows_of,
)
from streampack.formats.lines import TextFormat
from streampack.formats.table_header import find_header
from streampack.storage import Reader

_MOST_TITLE_ROWS = 20
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*+')
_CLOSED_CELL = re.compile(_OPEN_CELL.pattern + '"')
_NAMED_BY_SPARK = re.compile(r"part-\d+-.*[-.]c\d{3}\.")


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
        fields = wanted.fields or (self.reading.text_field, *OTHER_CONTENT)
        num_rows, separator, names = find_header(self.name, head, fields, self.reading)
        yield from [(None, 0)] * num_rows
        rest = chain([read[len("".join(head[:num_rows]).encode(errors="surrogateescape")) :]], pieces)
        line = head[max(0, num_rows - 1)]
        is_spaced = line.count(separator + " ") == len(names) - 1 > 0
        is_spaced = is_spaced and (num_rows > 0 or line.count(separator) == len(names) - 1)  # and not inside a cell
        try:
            for cells in self._rows(rest, separator, len(names), is_spaced):
                num_rows += 1
                yield self._record(names, cells), sum(map(len, cells))
        except UnaskedEscape:
            raise DataError(
                f"{self.name}, at or after row {num_rows + 1:,}: a backslash escapes a quote, as Spark writes it. "
                "Set `escape` to a backslash; or to '\"', if backslashes are only text."
            ) from None
        except csv.Error as error:
            raise DataError(
                f"{self.name}, row {num_rows + 1:,}: {error}. The file is cut, or a quote is not closed. "
                "If a character such as a backslash escapes its quotes, set `escape` to that."
            ) from None

    def _rows(self, pieces: Iterator[bytes], separator: str, num_columns: int, is_spaced: bool) -> Iterator[list[str]]:
        escape = self.reading.escape
        if escape and escape != '"':
            # Spark escapes nothing outside quotes, where Python and pandas do.
            return escaped_rows(pieces, separator, escape, bool(_NAMED_BY_SPARK.match(self.file.base_name)))
        if separator == "\t":
            if not escape:  # a cell of several lines may hide its escapes from a look at each
                refuse_escapes(first := next(pieces, b""), separator)
                pieces = chain([first], pieces)
            return _tab_rows(lines_of(pieces), num_columns, refuses_escapes=not escape)
        return rows_of(pieces, separator, is_spaced, refuses_escapes=not escape)

    def _record(self, names: list[str], cells: list[str]) -> Record | BadRecord | None:
        if all(map(str.isspace, filter(None, cells))):
            return None
        if isinstance(cells, Escaped) and not all(map(records.is_whole, cells)):
            return BadRecord("it is not valid UTF-8; set `encoding` to the file's own, such as cp1252")
        if any(cells[len(names) :]) or len(cells) < len(names) - names.count(""):
            return BadRecord(
                f"it has {len(cells)} cells under {len(names)} columns; check its quotes, separators and `escape`"
            )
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


def _tab_rows(lines: Iterator[str], num_columns: int, refuses_escapes: bool) -> Iterator[list[str]]:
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
            if not is_quoted and refuses_escapes and has_escapes(line.encode(errors="replace"), "\t"):
                raise UnaskedEscape
        if is_quoted and '"' in line:
            cells = next(csv.reader(chain([line], ahead, lines), delimiter="\t", strict=True))
            ahead.clear()
        yield Escaped(cells)
