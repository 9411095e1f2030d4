"""A block: whole documents as WebDataset samples, each a `.txt` member and a `.json` member."""

from collections.abc import Iterable

import numpy as np

BLOCK_BYTES = 256 << 10
_LARGE_CORPUS_BYTES = 80 << 20  # enough for eight lanes to have their fair share of larger blocks
END_OF_ARCHIVE = bytes(1024)

# UTF-8 never holds this byte. In a header's unused tail it lets a reader find all headers at once.
_MARK, _MARK_AT = 0xFF, 500
_SIZE_AT = 124
_OCTAL_PLACES = 8 ** np.arange(10, -1, -1)
_MODE_AND_OWNER = b"0000644\x000000000\x000000000\x00"
_MTIME = b"\x0000000000000\x00"
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(_MARK_AT - 156, b"\0") + bytes([_MARK]) + bytes(11)
_FIXED_SUM = sum(_MODE_AND_OWNER + _MTIME + b" " * 8 + _TAIL)


def block_bytes(corpus_bytes: int) -> int:
    """Small blocks give a small corpus more lanes, and larger ones cost a large corpus fewer requests."""
    return 2 * BLOCK_BYTES if corpus_bytes >= _LARGE_CORPUS_BYTES else BLOCK_BYTES


def _header(name: bytes, size: int) -> bytes:
    octal = b"%011o" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(octal))
    return b"".join((name.ljust(100, b"\0"), _MODE_AND_OWNER, octal, _MTIME, checksum, _TAIL))


def pack_block(samples: Iterable[tuple[bytes, bytes, bytes]]) -> bytes:
    """From (key, text, the other fields as JSON)."""
    parts: list[bytes] = []
    for key, text, fields in samples:
        parts += (_header(key + b".txt", len(text)), text, bytes(-len(text) % 512))
        parts += (_header(key + b".json", len(fields)), fields, bytes(-len(fields) % 512))
    return b"".join(parts)


def unpack_texts(block: bytes) -> list[bytes]:
    return _members(block, 0)


def unpack_fields(block: bytes) -> list[bytes]:
    return _members(block, 1)


def sample_key(block: bytes, index: int) -> str:
    start = 512 * int(_headers(block)[1][2 * index])
    return block[start : start + 100].partition(b".")[0].decode()


def _headers(block: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The block as a table of 512-byte records, and which of them are headers."""
    table = np.frombuffer(block, np.uint8).reshape(-1, 512)
    return table, (table[:, _MARK_AT] == _MARK).nonzero()[0]


def _members(block: bytes, first: int) -> list[bytes]:
    table, headers = _headers(block)
    headers = headers[first::2]
    starts = (headers + 1) * 512
    stops = starts + (table[headers, _SIZE_AT : _SIZE_AT + 11] - ord("0")) @ _OCTAL_PLACES
    return [block[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
