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


def lines_of(pieces: Iterable[bytes]) -> Iterator[str]:
    texts = (piece.decode(errors="surrogateescape") for piece in pieces)
    return chain.from_iterable(io.StringIO(text, newline="") for text in texts)


def rows_of(pieces: Iterator[bytes], separator: str, is_spaced: bool) -> Iterator[list[str]]:
    """Give the rows of pieces that end at line ends. Python's reader takes over at the first irregular piece."""
    inside_cell = f"[^{re.escape(separator)}\\r\\n]"
    stray_quote = re.compile(f'"(?:{inside_cell}|(?<={inside_cell}"))')
    held: list[bytes] = []
    num_held = num_wanted = 0
    for piece in () if is_spaced else pieces:
        held.append(piece)
        num_held += len(piece)
        if num_held < num_wanted:
            continue
        found = _whole_rows(b"".join(held), separator, stray_quote)
        if found is None or num_held > records.MAX_DOCUMENT_BYTES:
            break
        rows, rest = found
        yield from rows
        held, num_held = [rest], len(rest)
        num_wanted = 2 * num_held  # so that a huge cell is not looked through again for each piece
    unread = chain([b"".join(held)], pieces)
    yield from map(Escaped, csv.reader(lines_of(unread), delimiter=separator, strict=True, skipinitialspace=is_spaced))


def _whole_rows(data: bytes, separator: str, stray_quote: re.Pattern[str]) -> tuple[list[list[str]], bytes] | None:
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
    if stray_quote.search(outline + '"' if is_open else outline):
        return None
    *lines, unfinished = outline.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    cells = iter(quoted)
    rows = [[next(cells) if cell == '"' else cell for cell in line.split(separator)] for line in lines]

    first = outside[-1 - unfinished.count('"')]  # the part in which the unfinished row starts
    start = max(parts[first].rfind(b"\n"), parts[first].rfind(b"\r")) + 1
    return rows, _QUOTE.join([parts[first][start:], *parts[first + 1 :]])
