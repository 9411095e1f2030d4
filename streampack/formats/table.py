"""CSV and TSV. The header is the first row that names the text field, under the separator that makes it so."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

from streampack import records
from streampack.errors import DataError
from streampack.formats.base import Chunk, Wanted, chunked
from streampack.formats.lines import TextFormat
from streampack.records import BadRecord, Record
from streampack.storage import Reader

_SEPARATORS = ",\t;|"
_MOST_TITLE_ROWS = 20
# A cell as a spreadsheet quotes it. The last on a line may be left open, to go on in the next.
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"?')
_UNDECODED = re.compile("[\udc80-\udcff]")


class Table(TextFormat):
    extensions = ("csv", "tsv")

    def parse(self, stream: IO[bytes], wanted: Wanted) -> Iterator[Chunk]:
        csv.field_size_limit(max(csv.field_size_limit(), records.MAX_DOCUMENT_BYTES))
        # Bytes that are not UTF-8 are carried along, so that the error can name their row.
        texts = (piece.decode(errors="surrogateescape") for piece in self.pieces(stream))
        lines = chain.from_iterable(io.StringIO(text, newline="") for text in texts)
        return chunked(self._records(lines, wanted))

    def _records(
        self, lines: Iterator[str], wanted: Wanted
    ) -> Iterator[tuple[Record | BadRecord | None, int]]:
        head = list(islice(lines, _MOST_TITLE_ROWS))
        if not any(line.strip() for line in head):
            return
        number, separator, names = self._header(head, (wanted.fields or (self.reading.text_field,))[0])
        yield from [(None, 0)] * (number + 1)
        rows = _rows(chain(head[number + 1 :], lines), separator, len(names))
        try:
            for number, cells in enumerate(rows, number + 2):  # noqa: B007
                yield self._record(names, cells), sum(map(len, cells))
        except csv.Error as error:
            raise DataError(
                f"{self.name}, row {number + 1:,}: {error}. The file is cut, or a quote is not closed."
            ) from None

    def _header(self, head: list[str], field: str) -> tuple[int, str, list[str]]:
        usual = "\t" if ".tsv" in self.name.lower() else ","
        separators = self.reading.separator or usual + _SEPARATORS
        candidates = [
            (number, separator, [name.strip() for name in next(csv.reader([line], delimiter=separator), [])])
            for number, line in enumerate(head)
            for separator in separators
        ]
        naming = [header for header in candidates if field.lower() in map(str.lower, header[2])]
        if not naming:
            widest = max(candidates, key=lambda header: (len(header[2]) > 1, -header[0], len(header[2])))
            if self.reading.transform:  # which may make the field
                return widest
            raise DataError(f"{self.name}: {records.no_such_field(field, 'text_field', widest[2])}")
        number, separator, names = naming[0]
        if sum(name == field for name in names) > 1:
            raise DataError(f"{self.name} has more than one column called `{field}`; rename the others")
        return number, separator, names

    def _record(self, names: list[str], cells: list[str]) -> Record | BadRecord | None:
        if not any(cell.strip() for cell in cells):
            return None
        if any(not cell.isascii() and _UNDECODED.search(cell) for cell in cells):
            return BadRecord("it is not valid UTF-8; set `encoding` to the file's own, such as cp1252")
        if any(cells[len(names) :]) or len(cells) < len(names) - names.count(""):
            return BadRecord(
                f"it has {len(cells)} cells under {len(names)} columns; check its quotes and separators"
            )
        cells = [cell.replace("\r\n", "\n").replace("\r", "\n") if "\r" in cell else cell for cell in cells]
        return dict(zip(names, cells, strict=False))

    def locate(self, part: int, index: int, reader: Reader) -> str:
        return f"row {index + 1:,}"


def _rows(lines: Iterator[str], separator: str, num_columns: int) -> Iterable[list[str]]:
    if separator != "\t":
        return csv.reader(lines, delimiter=separator, strict=True)
    return _tab_rows(lines, num_columns)


def _tab_rows(lines: Iterator[str], num_columns: int) -> Iterator[list[str]]:
    """Spreadsheets quote a TSV's cells, and most data sets do not: there a quote is only text."""
    for line in lines:
        cells = line.rstrip("\r\n").split("\t")
        quoted = [cell for cell in cells if cell.startswith('"')]
        is_complete = len(cells) == num_columns
        if not quoted or (is_complete and not all(_QUOTED_CELL.fullmatch(cell) for cell in quoted)):
            yield cells
        else:
            yield next(csv.reader(chain([line], lines), delimiter="\t", strict=True))
