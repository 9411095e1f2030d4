"""These decompressors give all of a file, or fail.

The standard readers of xz and bzip2 take a damaged later stream for rubbish after the end, and
zstandard's own takes a cut frame for a whole one. None of those is used here.
"""

import bz2
import io
import lzma
import re
from collections.abc import Callable
from compression import zstd
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from isal import igzip, isal_zlib  # three times as fast as zlib

DAMAGE: tuple[Any, ...] = (EOFError, OSError, isal_zlib.error, lzma.LZMAError, zstd.ZstdError)
MAGIC_BYTES = 10  # enough to tell the compressions apart
_READ_BYTES = 32 << 10


class Compression(NamedTuple):
    extension: str
    magic: re.Pattern[bytes]
    open: Callable[[Any], IO[bytes]]


class _Streams(io.RawIOBase):
    """This reads compressed streams that lie end to end, with nothing but zeros between or after them."""

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while (compressed := self._next_input()) is not None:
            if data := self._decompressor.decompress(compressed, len(target)):
                target[: len(data)] = data
                return len(data)
        return 0

    def _next_input(self) -> bytes | None:
        """Give the decompressor's next input, or None at the end of the file."""
        if self._decompressor.eof:
            return self._start_next_stream()
        if not self._decompressor.needs_input:
            return b""
        if compressed := self._file.read(_READ_BYTES):
            return compressed
        raise EOFError("it ends inside a compressed stream")

    def _start_next_stream(self) -> bytes | None:
        compressed = self._decompressor.unused_data
        while not compressed.lstrip(b"\0"):
            compressed = self._file.read(_READ_BYTES)
            if not compressed:
                return None
        self._decompressor = self._new_decompressor()
        return bytes(compressed.lstrip(b"\0"))


def _open_xz(file: Any) -> IO[bytes]:
    return io.BufferedReader(_Streams(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)), _READ_BYTES)


def _open_bz2(file: Any) -> IO[bytes]:
    return io.BufferedReader(_Streams(file, bz2.BZ2Decompressor), _READ_BYTES)


def _open_gzip(file: Any) -> Any:
    """Open a gzip file with short reads.

    The library asks for 512 KB, which every open file would hold, and a sample would count as used.
    """
    return igzip.open(SimpleNamespace(read=file.read, readinto=lambda target: file.readinto(target[:_READ_BYTES])))


def _open_zstd(file: Any) -> Any:
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_GZIP = Compression("gz", re.compile(rb"\x1f\x8b"), _open_gzip)
_ZSTD = Compression("zst", re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _open_zstd)
_XZ = Compression("xz", re.compile(rb"\xfd7zXZ"), _open_xz)
_BZIP2 = Compression("bz2", re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"), _open_bz2)

COMPRESSIONS = {"gz": _GZIP, "gzip": _GZIP, "tgz": _GZIP, "zst": _ZSTD, "zstd": _ZSTD, "xz": _XZ, "bz2": _BZIP2}


def named_compression(name: str) -> Compression | None:
    return COMPRESSIONS.get(name.lower().rpartition(".")[2])


def found_compression(head: bytes) -> Compression | None:
    return next((compression for compression in COMPRESSIONS.values() if compression.magic.match(head)), None)


def without_compression(name: str) -> str:
    """Take the compression off a name: `a.jsonl.gz` becomes `a.jsonl`, and `a.tgz` becomes `a.tar`."""
    stem, _, extension = name.rpartition(".")
    if extension.lower() == "tgz":
        return f"{stem}.tar"
    return stem if extension.lower() in COMPRESSIONS else name
