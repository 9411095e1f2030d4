"""Find a table's header and separator, and make sure that a row of data is not taken for the header."""

import csv
import re
from typing import NamedTuple

from streampack.config import Reading
from streampack.core import records
from streampack.errors import DataError

_SEPARATORS = ",\t;|"
_NO_HEADER = "If the table has no header, give the names of its columns as `columns`"
_NUMBER = re.compile(r"[-+]?\d*\.?\d+")
_SENTENCE = re.compile(r".*\s.*[.!?]|(\S+\s+){5}.*")


class Header(NamedTuple):
    num_rows: int  # those before the data: titles, and the header itself if there is one
    separator: str
    names: list[str]


def find_header(name: str, head: list[str], fields: tuple[str, ...], reading: Reading) -> Header:
    """Find the first line that names one of the fields, under the separator that makes it so."""
    usual = "\t" if ".tsv" in f"{name}.{reading.extension}".lower() else ","
    separators = reading.separator or usual + _SEPARATORS
    if isinstance(reading.columns, list):
        return _given(head, reading.columns, separators)
    candidates = [Header(row + 1, own, _cells(line, own)) for row, line in enumerate(head) for own in separators]
    asked = set(map(str.lower, fields))
    header = next((one for one in candidates if not asked.isdisjoint(map(str.lower, one.names))), None)
    if header is None:
        header = max(candidates, key=lambda one: (len(one.names) > 1, -one.num_rows, len(one.names)))
        if not reading.transform:  # which may make the field
            raise DataError(f"{name}: {records.no_such_field(fields[0], 'text_field', header.names)}. {_NO_HEADER}.")
    if repeated := [field for field in fields if header.names.count(field) > 1]:
        raise DataError(f"{name} has more than one column called `{repeated[0]}`; rename the others")
    if reading.columns is None and _may_be_data(header, [_cells(line, header.separator) for line in head], asked):
        raise DataError(
            f"{name}, row {header.num_rows}: {header.names!r:.300} may be data and not a header. {_NO_HEADER}. "
            'If this is its header, set `columns` to "header".'
        )
    return header


def _given(head: list[str], columns: list[str], separators: str) -> Header:
    """Choose the separator that gives most rows as many cells as there are columns. A row of their names is no data."""
    first = separators[0]
    if len(columns) > 1:
        first = max(separators, key=lambda own: sum(len(_cells(line, own)) == len(columns) for line in head))
    has_header = list(map(str.lower, _cells(head[0], first))) == list(map(str.lower, columns))
    return Header(int(has_header), first, columns)


def _may_be_data(header: Header, rows: list[list[str]], asked: set[str]) -> bool:
    """Tell whether a row as full as the header lies right above it, or its names are more like values."""
    names = [name for name in header.names if name]
    if header.num_rows > 1 and sum(map(bool, rows[header.num_rows - 2])) == len(names):
        return True
    below = [row for row in rows[header.num_rows :] if row != header.names]
    cells = [pair for row in below for pair in zip(header.names, row, strict=False)]
    others = [name for name in names if name.lower() not in asked]
    are_values = [bool(_NUMBER.fullmatch(name) or _SENTENCE.fullmatch(name)) for name in others]
    if len(others) == len(names):
        return any(are_values) or any(name and name == cell for name, cell in cells)
    # A word such as "text" above longer texts is a header, even beside years.
    is_among_words = all(len(cell.split()) <= 1 for name, cell in cells if name.lower() in asked)
    return bool(others) and all(are_values) and (is_among_words or any(map(_SENTENCE.fullmatch, others)))


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
