"""Read a tar's members, in order.

tarfile ends quietly at a cut or damaged header and keeps every header that it has read, so this reads
the headers itself, and requires the end-of-archive mark.
"""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from streampack.core import records

_BLOCK_BYTES = 512
_BLANK = bytes(_BLOCK_BYTES)
# The fields of a header.
_NAME, _SIZE, _CHECKSUM, _TYPE = slice(0, 100), slice(124, 136), slice(148, 156), slice(156, 157)
_LINK, _MAGIC, _FOLDER = slice(157, 257), slice(257, 263), slice(345, 500)
_FILE_TYPES = (b"0", b"\0", b"7")
_HARD_LINK, _DIRECTORY, _PAX_GLOBAL, _PAX = b"1", b"5", b"g", b"x"
_GNU_LONG = {b"L": b"path", b"K": b"linkpath"}
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|linkpath|size)=([^\n]*)")


class Member(NamedTuple):
    name: str
    data: bytes | None  # None for what is not a file
    link: str | None  # for a hard link, the earlier member that has its data


def members(stream: IO[bytes], tar_name: str) -> Iterator[Member]:
    overrides: dict[bytes, bytes] = {}  # from GNU's and POSIX's ways to give the next member a long name
    for header in _headers(stream):
        size = _checked_size(header, overrides.pop(b"size", None))
        if not 0 <= size <= records.MAX_DOCUMENT_BYTES:
            raise records.too_large(tar_name)
        kind = header[_TYPE]
        data = _read_exactly(stream, size)
        _read_exactly(stream, -size % _BLOCK_BYTES)
        if kind in _GNU_LONG:
            overrides[_GNU_LONG[kind]] = data.rstrip(b"\0")
            continue
        if kind == _PAX:
            overrides.update(_PAX_FIELD.findall(data))
            continue
        name = (overrides.pop(b"path", None) or _name(header)).decode(errors="replace")
        link = overrides.pop(b"linkpath", None)
        if kind in _FILE_TYPES:
            yield Member(name, data, None)
        elif kind == _HARD_LINK:
            yield Member(name, None, (link or _text(header[_LINK])).decode(errors="replace"))
        elif kind not in (_DIRECTORY, _PAX_GLOBAL):
            yield Member(name, None, None)


def _headers(stream: IO[bytes]) -> Iterator[bytes]:
    """Give a tar's headers.

    Reading to the very end checks the compressor's checksum, and finds tars joined by `cat`.
    """
    blanks = 0
    while header := _read_exactly(stream, _BLOCK_BYTES) if blanks < 2 else stream.read(_BLOCK_BYTES):
        if header == _BLANK:
            blanks += 1
        elif blanks == 1:
            raise OSError("a tar header is blank")
        elif not blanks or header[_MAGIC].startswith(b"ustar"):
            blanks = 0
            yield header


def _checked_size(header: bytes, override: bytes | None) -> int:
    stated = header[_CHECKSUM]
    try:
        # The checksum counts its own field as spaces.
        if _number(stated) == sum(header) - sum(stated) + len(stated) * ord(" "):
            return int(override) if override else _number(header[_SIZE])
    except ValueError:
        pass
    raise OSError("a tar header has the wrong checksum")


def _number(field: bytes) -> int:
    is_binary = field[0] == 0x80
    return int.from_bytes(field[1:], "big") if is_binary else int(_text(field).strip() or b"0", 8)


def _name(header: bytes) -> bytes:
    folder = _text(header[_FOLDER]) if header[_MAGIC] == b"ustar\0" else b""
    name = _text(header[_NAME])
    return folder + b"/" + name if folder else name


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("the tar has no end-of-archive mark")
    return data
