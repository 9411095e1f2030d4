"""Read JSON that has a record on each line, an array of records, or an object with them under one key."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import msgspec

from streampack.core import records
from streampack.core.records import BadRecord, Record
from streampack.errors import DataError
from streampack.formats.base import CHUNK_BYTES, Chunk, Wanted, chunked
from streampack.formats.json_text import JsonText, lenient
from streampack.formats.lines import LineFormat
from streampack.storage import Reader

_decode = msgspec.json.Decoder(dict).decode
_HEAD_BYTES = 4096
_USUAL_KEYS = ("data", "records", "rows", "items", "examples", "instances")
_STARTS_ARRAY = re.compile(rb"\s*\[")
_STARTS_PRINTED_OBJECT = re.compile(rb"\s*\{[ \t]*[\r\n]")
_SECOND_LINE = re.compile(rb"\S[ \t]*[\r\n]\s*\S")


def parse_record(line: bytes) -> Record | BadRecord | None:
    try:
        return _decode(line)
    except ValueError, RecursionError:
        pass
    try:
        text = records.decoded(line, "utf-8").removeprefix("\ufeff")  # files joined by `cat` have one at each joint
        return _as_record(lenient.decode(text)) if text.strip() else None
    except BadRecord as error:
        return error
    except (ValueError, RecursionError) as error:
        return BadRecord(f"it is not valid JSON ({error})")


def _as_record(value: object) -> Record | BadRecord:
    return value if isinstance(value, dict) else BadRecord(f"it is a JSON {type(value).__name__}, not an object")


class _Lines(LineFormat):
    def parse_lines(self, lines: list[bytes], wanted: Wanted) -> Chunk:
        return Chunk(list(map(parse_record, lines)))

    def head(self, reader: Reader) -> bytes:
        """Read enough of the file's start to tell how its records are laid out."""
        head = reader.read(self.file, 0, min(self.file.size, _HEAD_BYTES))
        if len(head) == self.file.size or _has_value_on_first_line(head):
            return head
        return reader.read(self.file, 0, min(self.file.size, CHUNK_BYTES))


class JsonLines(_Lines):
    """A JSON Lines file has a record on each line."""

    extensions = ("jsonl", "ndjson", "jsonlines")
    stored_name = "JsonLines"

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        super().divide(unit_bytes, reader)
        if reader and self.num_units > 1:  # the first unit may be the last to be read
            self.checked_start(self.head(reader))

    def checked_start(self, piece: bytes) -> bytes:
        piece = super().checked_start(piece)
        if _STARTS_ARRAY.match(piece) and not _has_value_on_first_line(piece):
            found = "a JSON array"
        elif _STARTS_PRINTED_OBJECT.match(piece):
            found = "JSON that is printed over several lines"
        else:
            return piece
        raise DataError(f'{self.name} holds {found}, not a record on each line: set `format` to "json"')


class Json(_Lines):
    """A `.json` file holds lines, as in C4 and Dolma, or JSON of any layout. Its start tells which."""

    extensions = ("json",)
    stored_name = "Json"
    _is_lines = True

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        if reader and self.is_seekable:
            self.divide_unread(unit_bytes, self.outline(reader))
            if self.num_units > 1:
                super().divide(unit_bytes, reader)  # which checks its start

    def outline(self, reader: Reader) -> list[int] | None:
        if not self.is_seekable:
            return None
        head = self.head(reader).removeprefix(codecs.BOM_UTF8)
        return [int(not _spans_lines(head) and self._records_key(head) is None)]

    def divide_unread(self, unit_bytes: int, outline: list[int] | None) -> bool:
        if outline is None:
            return False
        self._is_lines = bool(outline[0])
        if self._is_lines:
            super().divide(unit_bytes, None)
        return True

    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        stream = self.as_utf8(stream)
        first = self.checked_start(stream.read(CHUNK_BYTES))
        key = self._records_key(first)
        self._is_lines = not _spans_lines(first) and key is None
        if self._is_lines:
            return (self.parse_piece(piece, wanted) for piece in self.whole_pieces(stream, first))
        return chunked(self._records(chain([first], iter(lambda: stream.read(CHUNK_BYTES), b"")), key))

    def _records_key(self, head: bytes) -> str | None:
        """Find the key with the records, if the file is one object that is not itself a record."""
        if "field" in self.declared:
            return str(self.declared["field"])
        text = JsonText(iter([head.decode(errors="replace")]), self.name)
        found = None
        try:
            for key in text.keys():  # noqa: SIM118
                if self._is_content(key):
                    return None
                if text.peek() != "[":
                    text.value()
                    continue
                for element, _ in text.elements():
                    if found is None and self._is_record(key, element):
                        found = key
        except ValueError, RecursionError:  # where the head ends
            return found
        return None if text.peek() else found

    def _is_content(self, key: str) -> bool:
        text_field = self.reading.text_field.lower()
        return key.lower() in (text_field, text_field.partition(".")[0], *records.OTHER_CONTENT)

    def _is_record(self, key: str, element: object) -> bool:
        if not isinstance(element, dict):
            return False
        # A transform may want the whole object, such as a paper with a list of paragraphs.
        return key in _USUAL_KEYS or (not self.reading.transform and any(map(self._is_content, element)))

    def _records(self, pieces: Iterable[bytes], key: str | None) -> Iterator[tuple[Record | BadRecord, int]]:
        text = JsonText(codecs.iterdecode(pieces, "utf-8"), self.name)
        number = 1
        try:
            for value, size in self._values(text, key):
                yield _as_record(value), size
                number += 1
            if text.peek():
                raise ValueError("there is more after the array's end")
        except (ValueError, RecursionError) as error:
            remedy = "Set `encoding` to the file's own" if isinstance(error, UnicodeError) else "Restore or mend it"
            raise DataError(f"{self.name}, record {number:,}: not valid JSON ({error}). {remedy}.") from None

    def _values(self, text: JsonText, key: str | None) -> Iterator[tuple[object, int]]:
        if key is not None:
            yield from self._values_under(text, key)
        elif text.peek() == "[":
            yield from text.elements()
        else:
            while text.peek():
                yield text.value()

    def _values_under(self, text: JsonText, key: str) -> Iterator[tuple[object, int]]:
        is_found = False
        for other in text.keys():  # noqa: SIM118
            if other == key:
                is_found = True
                yield from text.elements()
                continue
            has_records = False
            if text.peek() == "[":
                has_records = sum(self._is_record(other, element) for element, _ in text.elements()) > 0
            else:
                text.value()
            if (has_records or self._is_content(other)) and "field" not in self.declared:
                raise DataError(
                    f"{self.name} has something to train on under both `{key}` and `{other}`. "
                    "Save the records that you mean as a file of their own."
                )
        if not is_found:
            raise DataError(f"{self.name} has no key `{key}`, under which its card says that the records are")

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        return super().locate(unit, index, reader) if self._is_lines else f"record {index + 1:,}"


def _spans_lines(head: bytes) -> bool:
    return bool(_STARTS_ARRAY.match(head) or _STARTS_PRINTED_OBJECT.match(head))


def _has_value_on_first_line(head: bytes) -> bool:
    """Tell whether the first line is a whole JSON value, and more text follows it."""
    found = _SECOND_LINE.search(head)
    if not found:
        return False
    try:
        lenient.decode(head[: found.start() + 1].decode("utf-8-sig", "replace"))
    except ValueError, RecursionError:
        return False
    return True
