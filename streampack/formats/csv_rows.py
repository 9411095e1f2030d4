"""Split CSV into rows. Python's reader looks at each character, so cutting out quoted cells is much quicker."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, compress, pairwise

from streampack.core import records

_QUOTE = b'"'


class Escaped(list[str]):
    """This row may hold bytes that are not UTF-8. They are carried along, so that the error can name the row."""


class UnaskedEscape(Exception):
    """A table's quotes make sense only if a backslash escapes them, and `escape` is not set."""


def lines_of(pieces: Iterable[bytes]) -> Iterator[str]:
    texts = (piece.decode(errors="surrogateescape") for piece in pieces)
    return chain.from_iterable(io.StringIO(text, newline="") for text in texts)


def rows_of(
    pieces: Iterator[bytes], separator: str, is_spaced: bool, refuses_escapes: bool = False
) -> Iterator[list[str]]:
    """Give the rows of pieces that end at line ends. Python's reader takes over at the first irregular piece."""
    held: list[bytes] = []
    num_held = num_wanted = 0
    for piece in () if is_spaced else pieces:
        held.append(piece)
        num_held += len(piece)
        if num_held < num_wanted:
            continue
        found = _whole_rows(b"".join(held), separator)
        if found is None or num_held > records.MAX_DOCUMENT_BYTES:
            break
        rows, rest = found
        yield from rows
        held, num_held = [rest], len(rest)
        num_wanted = 2 * num_held  # so that a huge cell is not looked through again for each piece
    if refuses_escapes:
        refuse_escapes(b"".join(held), separator)
    unread = chain([b"".join(held)], pieces)
    yield from map(Escaped, csv.reader(lines_of(unread), delimiter=separator, strict=True, skipinitialspace=is_spaced))


def refuse_escapes(data: bytes, separator: str) -> None:
    if has_escapes(data, separator) and _whole_rows(data, separator) is None:
        raise UnaskedEscape


def has_escapes(data: bytes, separator: str) -> bool:
    """Tell whether some rows have quotes after a backslash, and all their other quotes enclose whole cells."""
    return b'\\"' in data and _whole_rows(re.sub(rb'\\[\\"]', b"_", data), separator) is not None


def escaped_rows(pieces: Iterator[bytes], separator: str, escape: str, only_in_quotes: bool) -> Iterator[list[str]]:
    """Give the rows of a table with an escape character. Before a character that needs none, it is only text."""
    mark, between = re.escape(escape), re.escape(separator)
    quoted = rf'"((?:[^"{mark}]++|{mark}.?|"")*+)'
    bare = rf"[^{between}\r\n]*+" if only_in_quotes else rf"(?:[^{between}{mark}\r\n]++|{mark}.?)*+"
    cell = re.compile(rf'(?:{quoted}"|(?!")({bare}))({between}|\r\n?|\n|\Z)', re.DOTALL)
    escaped = re.compile(rf'{mark}(["{mark}{between}\r\n])')
    escaped_in_quotes = re.compile(rf'{mark}(["{mark}])|"(")')
    row, rest = Escaped(), ""
    for piece in pieces:
        text, start = rest + piece.decode(errors="surrogateescape"), 0
        while (start < len(text) or row) and (found := cell.match(text, start)):
            in_quotes, plain, end = found.groups()
            if not end and text.endswith("\n"):  # an escaped line end, after which the cell goes on
                break
            if plain is None:
                row.append(escaped_in_quotes.sub(r"\1\2", in_quotes))
            else:
                row.append(plain if only_in_quotes else escaped.sub(r"\1", plain))
            start = found.end()
            if end != separator:
                yield row
                row = Escaped()
        rest = text[start:]
        if len(rest) > records.MAX_DOCUMENT_BYTES or (rest[:1] == '"' and not re.fullmatch(quoted, rest, re.DOTALL)):
            break
    if rest:
        raise csv.Error("a cell does not end at a separator")


def _whole_rows(data: bytes, separator: str) -> tuple[list[list[str]], bytes] | None:
    """Give the whole rows and the bytes after them, or None unless it is UTF-8 whose quotes enclose whole cells."""
    parts = data.split(_QUOTE)
    # Every second part lies outside the quotes. An empty one is between the two that stand for one quote.
    outside = [0, *compress(range(2, len(parts), 2), parts[2::2])]
    try:
        outline = _QUOTE.join(map(parts.__getitem__, outside)).decode()
        quoted = [_QUOTE.join(parts[start + 1 : stop : 2]).decode() for start, stop in pairwise(outside)]
    except UnicodeError:
        return None
    is_open = outside[-1] < len(parts) - 1
    inside_cell = f"[^{re.escape(separator)}\\r\\n]"
    if re.search(f'"(?:{inside_cell}|(?<={inside_cell}"))', outline + '"' if is_open else outline):
        return None
    *lines, unfinished = outline.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    cells = iter(quoted)
    rows = [[next(cells) if cell == '"' else cell for cell in line.split(separator)] for line in lines]

    first = outside[-1 - unfinished.count('"')]  # the part in which the unfinished row starts
    start = max(parts[first].rfind(b"\n"), parts[first].rfind(b"\r")) + 1
    return rows, _QUOTE.join([parts[first][start:], *parts[first + 1 :]])
