"""A block holds whole documents as WebDataset samples, each a `.txt` member and a `.json` member."""

from collections.abc import Iterable

import numpy as np

BLOCK_BYTES = 256 << 10
_LARGE_CORPUS_BYTES = 80 << 20  # enough for eight lanes to have their fair share of larger blocks
_RECORD_BYTES = 512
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
    """Choose a block's size. Small blocks give a small corpus more lanes, and larger ones cost fewer requests."""
    return 2 * BLOCK_BYTES if corpus_bytes >= _LARGE_CORPUS_BYTES else BLOCK_BYTES


def _header(name: bytes, size: int) -> bytes:
    octal = b"%011o" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(octal))
    return b"".join((name.ljust(100, b"\0"), _MODE_AND_OWNER, octal, _MTIME, checksum, _TAIL))


def pack_block(samples: Iterable[tuple[bytes, bytes, bytes]]) -> bytes:
    """Write a block from samples, each of which is a key, a text, and the other fields as JSON."""
    parts: list[bytes] = []
    for key, text, fields in samples:
        parts += (_header(key + b".txt", len(text)), text, bytes(-len(text) % 512))
        parts += (_header(key + b".json", len(fields)), fields, bytes(-len(fields) % 512))
    return b"".join(parts)


class Block:
    """This finds the texts and fields in a block that has been read."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._table = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_BYTES)
        self._headers = (self._table[:, _MARK_AT] == _MARK).nonzero()[0]

    def texts(self) -> list[bytes]:
        return self._members(self._headers[::2])

    def fields(self) -> list[bytes]:
        return self._members(self._headers[1::2])

    def key(self, index: int) -> str:
        return self._table[self._headers[2 * index], :100].tobytes().partition(b".")[0].decode()

    def _members(self, headers: np.ndarray) -> list[bytes]:
        data, starts = self._data, (headers + 1) * _RECORD_BYTES
        sizes = (self._table[headers, _SIZE_AT : _SIZE_AT + 11] - ord("0")) @ _OCTAL_PLACES
        return [data[start:stop] for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
