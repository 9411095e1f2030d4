"""Other people's WebDataset tars. A sample's `json` member gives its fields, and `txt` its text.

tarfile ends quietly at a cut or damaged header and keeps every header that it has read, so this reads
the headers itself, and requires the end-of-archive mark.
"""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from streampack import records
from streampack.errors import DataError
from streampack.formats.base import DECOMPRESSORS, Chunk, SequentialFormat, Wanted, chunked
from streampack.formats.jsonl import parse_record
from streampack.records import BadRecord, Record

_BLANK = bytes(512)
_FILE_TYPES = (b"0", b"\0", b"7")
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|size)=([^\n]*)")
_TEXT_MEMBERS = ("txt", "text", "cls")


class Tar(SequentialFormat):
    extensions = ("tar", "tgz")
    stored_name = "Tar"

    def divide(self, part_bytes: int, reader: Any) -> None:
        import webdataset  # noqa: F401  it loads torch, which is slow enough to keep out of the first batch

    def parse(self, stream: IO[bytes], wanted: Wanted) -> Iterator[Chunk]:
        from webdataset.tariterators import group_by_keys

        samples = group_by_keys(self._members(stream), _key_and_extension, handler=self._refuse)
        return chunked(self._record(sample, wanted) for sample in samples)

    def _refuse(self, error: Exception) -> bool:
        raise DataError(f"{self.name}: {str(error.args[0]).partition(' dict_keys')[0]}") from None

    def _members(self, stream: IO[bytes]) -> Iterator[dict[str, Any]]:
        overrides: dict[bytes, bytes] = {}
        for header in _headers(stream):
            try:
                if tarfile.nti(header[148:156]) != _sum(header) - sum(header[148:156]) + 256:  # type: ignore[attr-defined]
                    raise ValueError
                size = int(overrides.pop(b"size", 0)) or tarfile.nti(header[124:136])  # type: ignore[attr-defined]
            except (ValueError, tarfile.HeaderError):
                raise OSError("a tar header has the wrong checksum") from None
            if not 0 <= size <= records.MAX_DOCUMENT_BYTES:
                raise records.too_large(self.name)
            kind, data = header[156:157], _read_exactly(stream, size)
            _read_exactly(stream, -size % 512)
            if kind == b"L":  # GNU's and POSIX's ways to give the next member a long name
                overrides[b"path"] = data.rstrip(b"\0")
            elif kind == b"x":
                overrides.update(_PAX_FIELD.findall(data))
            elif kind != b"K":
                folder = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
                name = overrides.pop(b"path", None) or folder + b"/" * bool(folder) + header[:100].partition(b"\0")[0]
                if kind in _FILE_TYPES:
                    yield {"fname": name.decode(errors="replace"), "data": data, "__url__": ""}

    def _record(self, sample: dict[str, Any], wanted: Wanted) -> tuple[Record | BadRecord, int]:
        record: Record = {"__key__": sample["__key__"]}
        members = {name: data for name, data in sample.items() if not name.startswith("__")}
        size = 0
        try:
            for name, data in members.items():
                stem, _, extension = name.rpartition(".")
                if stem and extension in DECOMPRESSORS:
                    name = stem
                    data = DECOMPRESSORS[extension](io.BytesIO(data)).read(records.MAX_DOCUMENT_BYTES + 1)
                if len(data) > records.MAX_DOCUMENT_BYTES:
                    raise records.too_large(self.name)
                size += len(data)
                if name == "json":
                    fields = parse_record(data)
                    if isinstance(fields, BadRecord):
                        raise fields
                    record = {**(fields or {}), **record, "json": fields}
                elif name in _TEXT_MEMBERS or name == self.reading.text_field:
                    record[name] = records.decoded(data, self.reading.encoding).removeprefix("\ufeff")
                else:
                    record[name] = data
        except BadRecord as error:
            return BadRecord(f"sample {sample['__key__']!r}: {error}"), size
        if "txt" in record:
            record["text"] = record["txt"]
        return record, size


def _headers(stream: IO[bytes]) -> Iterator[bytes]:
    """Reading to the very end checks the compressor's checksum, and finds archives joined by `cat`."""
    blanks = 0
    while header := _read_exactly(stream, 512) if blanks < 2 else stream.read(512):
        if header == _BLANK:
            blanks += 1
        elif blanks == 1:
            raise OSError("a tar header is blank")
        elif not blanks or header[257:262] == b"ustar":
            blanks = 0
            yield header


def _key_and_extension(name: str) -> tuple[str | None, str | None]:
    """Unlike webdataset's rule, this keeps `a.1.txt` and `a.2.txt` apart, and passes over hidden files."""
    base = name.rpartition("/")[2]
    key, dot, extension = name.rpartition(".")
    if base.startswith((".", "__")) or name.startswith("__") or "." not in base:
        return None, None
    if extension.lower() in DECOMPRESSORS and base.count(".") > 1:
        key, dot, inner = key.rpartition(".")
        extension = inner + dot + extension
    return key, extension


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("the tar has no end-of-archive mark")
    return data


def _sum(header: bytes) -> int:
    """Adler-32 is one plus the bytes' sum, modulo more than half a header can reach; `sum` is far slower."""
    return (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
