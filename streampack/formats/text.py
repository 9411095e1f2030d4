"""Read plain text, in which a document is the file, a paragraph or a line. Line ends become \\n."""

import re
from collections.abc import Iterable, Iterator
from typing import IO

from streampack.core import records
from streampack.core.records import BadRecord, Record
from streampack.formats.base import Chunk, Wanted
from streampack.formats.lines import LineFormat
from streampack.storage import Reader

_BLANK_LINES = re.compile(rb"\n(?:[ \t]*\n)+")


class PlainText(LineFormat):
    """A plain text file gives records that have only a `text`."""

    extensions = ("txt", "text", "md", "raw", "tokens")
    stored_name = "PlainText"

    def divide(self, unit_bytes: int, reader: Reader | None) -> None:
        if self.reading.document == "line":
            super().divide(unit_bytes, reader)

    def parse_lines(self, lines: list[bytes], wanted: Wanted) -> Chunk:
        if wanted.text_field == "text":
            try:
                b"\n".join(lines).decode()
                return Chunk([line if line.strip() else b"" for line in lines], "texts")
            except UnicodeError:
                pass
        return Chunk(list(map(self._record, lines)))

    def _record(self, text: bytes) -> Record | BadRecord:
        try:
            return {"text": records.decoded(text, "utf-8") if text.strip() else ""}
        except BadRecord as error:
            return error

    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        if self.reading.document == "line":
            return super().parse(stream, wanted, reader)
        pieces = (piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for piece in self.pieces(stream))
        return (self.parse_lines(texts, wanted) for texts in self._documents(pieces))

    def _documents(self, pieces: Iterable[bytes]) -> Iterator[list[bytes]]:
        by_paragraph = self.reading.document == "paragraph"
        held = bytearray()
        for piece in pieces:
            # The line end before the piece is put back, so that a blank line at its start is seen.
            piece = b"\n" + piece
            if by_paragraph and not piece.endswith(b"\n"):
                piece += b"\n"
            first, *rest = _BLANK_LINES.split(piece) if by_paragraph else [piece]
            held += first[1:]
            if len(held) > records.MAX_DOCUMENT_BYTES:
                raise records.too_large(self.name)
            if rest:
                yield [text for text in (bytes(held).removesuffix(b"\n"), *rest[:-1]) if text]
                held = bytearray(rest[-1])
        if held or not by_paragraph:
            yield [bytes(held).removesuffix(b"\n") if by_paragraph else bytes(held)]

    def locate(self, unit: int, index: int, reader: Reader) -> str:
        if self.reading.document == "line":
            return super().locate(unit, index, reader)
        return f"paragraph {index + 1:,}" if self.reading.document == "paragraph" else "its text"
