"""JSON lines, and a JSON array of records."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import msgspec

from streampack import records
from streampack.errors import DataError
from streampack.formats.base import CHUNK_BYTES, Chunk, Wanted, chunked
from streampack.formats.lines import LineFormat
from streampack.records import BadRecord, Record
from streampack.storage import Reader

_decode = msgspec.json.Decoder(dict).decode
_lenient = json.JSONDecoder()  # slower, but takes NaN and lone surrogates
_SPACE = re.compile(r"[ \t\r\n]*")


def parse_record(line: bytes) -> Record | BadRecord | None:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        pass
    try:
        text = records.decoded(line, "utf-8").removeprefix("\ufeff")  # files joined by `cat` have one at each joint
        return _as_record(_lenient.decode(text)) if text.strip() else None
    except BadRecord as error:
        return error
    except (ValueError, RecursionError) as error:
        return BadRecord(f"it is not valid JSON ({error})")


def _as_record(value: object) -> Record | BadRecord:
    return value if isinstance(value, dict) else BadRecord(f"it is a JSON {type(value).__name__}, not an object")


class JsonLines(LineFormat):
    extensions = ("jsonl", "ndjson", "jsonlines")
    stored_name = "JsonLines"

    def parse_lines(self, lines: list[bytes], wanted: Wanted) -> Chunk:
        return list(map(parse_record, lines))


class Json(JsonLines):
    """A `.json` file holds lines, as in C4 and Dolma, or an array. Its first character tells which."""

    extensions = ("json",)  # type: ignore[assignment]
    stored_name = "Json"
    _is_array: bool | None = None

    def divide(self, part_bytes: int, reader: Reader | None) -> None:
        if reader and not self.decompressor:
            self._is_array = _spans_lines(reader.read(self.file, 0, min(self.file.size, 4096)))
            if not self._is_array:
                super().divide(part_bytes, reader)

    def parse(self, stream: IO[bytes], wanted: Wanted) -> Iterator[Chunk]:
        stream = self.as_utf8(stream)
        first = self.without_mark(stream.read(CHUNK_BYTES))
        self._is_array = _spans_lines(first)
        if not self._is_array:
            return (self.parse_piece(piece, wanted) for piece in self.whole_pieces(stream, first))
        return chunked(self._elements(chain([first], iter(lambda: stream.read(CHUNK_BYTES), b""))))

    def _elements(self, pieces: Iterable[bytes]) -> Iterator[tuple[Record | BadRecord, int]]:
        text = _Window(codecs.iterdecode(pieces, "utf-8"), self.name)
        number = 1
        try:
            in_array = text.take("[")
            while not (text.take("]") if in_array else text.is_done()):
                if in_array and number > 1 and not text.take(","):
                    raise ValueError("expected a comma or the array's end")
                value, size = text.value()
                yield _as_record(value), size
                number += 1
            if not text.is_done():
                raise ValueError("there is more after the array's end")
        except (ValueError, RecursionError) as error:
            remedy = "Set `encoding` to the file's own" if isinstance(error, UnicodeError) else "Restore or mend it"
            raise DataError(f"{self.name}, record {number:,}: not valid JSON ({error}). {remedy}.") from None

    def locate(self, part: int, index: int, reader: Reader) -> str:
        return f"record {index + 1:,}" if self._is_array else super().locate(part, index, reader)


def _spans_lines(head: bytes) -> bool:
    """Whether it starts an array, or an object that is printed over several lines."""
    return re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{[ \t]*[\r\n])", head) is not None


class _Window:
    """The unread part of a text, which grows until it holds a whole JSON value."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name, self._text, self._at = pieces, name, "", 0

    def _grow(self) -> bool:
        held = len(self._text) - self._at
        if held > records.MAX_DOCUMENT_BYTES:
            raise records.too_large(self._name)
        parts, added = [self._text[self._at :]], 0
        for piece in self._pieces:  # doubling keeps a long value's retries linear
            parts.append(piece)
            added += len(piece)
            if added > min(held, records.MAX_DOCUMENT_BYTES - held):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0

    def is_done(self) -> bool:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grow():
                return self._at == len(self._text)

    def take(self, character: str) -> bool:
        found = not self.is_done() and self._text[self._at] == character
        self._at += found
        return found

    def value(self) -> tuple[object, int]:
        self.is_done()
        while True:
            try:
                value, stop = _lenient.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (may_be_cut and self._grow()):
                    raise ValueError(error.msg) from None
            else:
                size, self._at = stop - self._at, stop
                return value, size
