"""Read JSON that is not one record a line, a value at a time."""

import json
import re
from collections.abc import Iterator

from streampack.core import records

lenient = json.JSONDecoder()  # slower than msgspec, but takes NaN and lone surrogates
_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_LITERAL = 16  # an error this near the end may only be a number or a word that is cut


class JsonText:
    """This holds the unread rest of a text, and reads on until it has a whole JSON value.

    Bad JSON raises ValueError.
    """

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._text = ""
        self._at = 0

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

    def peek(self) -> str:
        """Look at the next character that is not white space. At the end, give an empty string."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def expect(self, character: str) -> None:
        if not self.take(character):
            raise ValueError(f"expected {character!r}")

    def value(self) -> tuple[object, int]:
        """Read the next value, and give it with its length."""
        self.peek()
        while True:
            try:
                value, stop = lenient.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_LITERAL
                if not (may_be_cut and self._grow()):
                    raise ValueError(error.msg) from None
                continue
            size = stop - self._at
            may_go_on = isinstance(value, int | float) and len(self._text) - stop < _LONGEST_LITERAL
            if not (may_go_on and self._grow()):
                self._at += size
                return value, size

    def elements(self) -> Iterator[tuple[object, int]]:
        """Give each element of the array that comes next, with its length."""
        self.expect("[")
        is_first = True
        while not self.take("]"):
            if not is_first and not self.take(","):
                raise ValueError("expected a comma or the array's end")
            is_first = False
            yield self.value()

    def keys(self) -> Iterator[str]:
        """Give each key of the object that comes next. The caller reads each key's value."""
        self.expect("{")
        is_first = True
        while not self.take("}"):
            if not is_first:
                self.expect(",")
            is_first = False
            key, _ = self.value()
            self.expect(":")
            yield str(key)
