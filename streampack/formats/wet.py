"""Read Common Crawl's WET files, in which each `conversion` record is a page's text."""

from collections.abc import Iterator
from typing import IO

from streampack.core import records
from streampack.core.records import BadRecord, Record
from streampack.formats.base import Chunk, SequentialFormat, Wanted, chunked
from streampack.storage import Reader

_FIELDS = {
    b"warc-record-id": "id",
    b"warc-target-uri": "url",
    b"warc-date": "date",
    b"warc-identified-content-language": "language",
}
_MOST_HEADER_BYTES = 1 << 20


class Wet(SequentialFormat):
    """A WET file's record is a page."""

    extensions = ("wet",)
    stored_name = "Wet"

    def parse(self, stream: IO[bytes], wanted: Wanted, reader: Reader) -> Iterator[Chunk]:
        return chunked(self._records(stream))

    def _records(self, stream: IO[bytes]) -> Iterator[tuple[Record | BadRecord | None, int]]:
        """Give each record with its size in bytes. None keeps the place of one that is not a page."""
        while line := stream.readline(_MOST_HEADER_BYTES):
            if not line.strip():
                continue
            if not line.startswith(b"WARC/"):
                raise OSError(f"expected a WARC header, and found {line[:40]!r}")
            headers: dict[bytes, bytes] = {}
            while (line := stream.readline(_MOST_HEADER_BYTES)).strip() and len(headers) < 1000:
                name, _, value = line.partition(b":")
                headers[name.lower()] = value.strip()
            if not line or not headers.get(b"content-length", b"")[:20].isdigit():
                raise EOFError("a record's header is incomplete")
            size = int(headers[b"content-length"][:20])
            if size > records.MAX_DOCUMENT_BYTES:
                raise records.too_large(self.name)
            body = stream.read(size)
            if len(body) < size or stream.read(4) != b"\r\n\r\n":
                raise EOFError("a record does not end where its header says")
            yield (_record(headers, body) if headers.get(b"warc-type") == b"conversion" else None), size


def _record(headers: dict[bytes, bytes], body: bytes) -> Record | BadRecord:
    fields = {field: headers[name].decode(errors="replace") for name, field in _FIELDS.items() if name in headers}
    try:
        return {**fields, "text": body.decode()}
    except UnicodeError as error:
        return BadRecord(f"{error}; a WET file must be UTF-8")
