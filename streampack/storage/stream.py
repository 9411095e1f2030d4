"""A byte stream is a file object over ranged reads, for the libraries that want one."""

import io
import weakref
from collections import deque
from collections.abc import Callable

from streampack.storage.reader import Reader
from streampack.storage.store import File

_FIRST_BYTES = 256 << 10
_STEADY_BYTES = 1 << 20
_OVERRUN_BYTES = 16 << 10


class ByteStream(io.RawIOBase):
    """Bytes start..stop are expected to be read in order, and are fetched ahead. Others are read on demand.

    The ranges depend on `start` and `stop` alone, so that a cache sees the same ones in every epoch.
    """

    def __init__(self, reader: Reader, file: File, start: int = 0, stop: int = 0) -> None:
        self._reader, self._file = reader, file
        self._position = self._start = self._asked = start
        self._stop = min(stop, file.size)
        self._coming: deque[tuple[int, Callable[[], bytes]]] = deque()
        self._held_at, self._held = start, b""
        if self._stop - start > 2 * _FIRST_BYTES:
            reader.num_streams += 1
            weakref.finalize(self, _leave, reader)
        self._ask(1)

    def _ask(self, ahead_bytes: int) -> None:
        while self._asked < min(self._stop, self._position + ahead_bytes):
            start = self._asked
            size = _FIRST_BYTES if start - self._start < _STEADY_BYTES else _STEADY_BYTES
            self._asked = self._stop if self._stop - start <= 2 * size else start + size
            self._coming.append((start, self._reader.read_ahead(self._file, start, self._asked)))

    def _hold(self, wanted_bytes: int) -> None:
        if 0 <= self._position - self._held_at < len(self._held):
            return
        self._reader.check()
        if self._coming and self._coming[0][0] == self._position:
            self._held_at, fetch = self._coming.popleft()
            # The window opens as the file is read, so that a short look costs little.
            self._ask(min(self._reader.ahead_bytes, 4 * (self._position - self._start + _FIRST_BYTES)))
            self._held = fetch()
            self._ask(len(self._held) + 1)
            return
        # A line that runs on past `stop` is followed in doubling steps.
        overrun = self._position - self._stop if self._stop else 0
        size = max(wanted_bytes, _OVERRUN_BYTES, min(overrun, _STEADY_BYTES))
        self._held = self._reader.read(self._file, self._position, min(self._file.size, self._position + size))
        self._held_at = self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._file.size if size is None or size < 0 else min(self._file.size, self._position + size)
        pieces = []
        while self._position < stop:
            self._hold(stop - self._position)
            pieces.append(self._held[self._position - self._held_at : stop - self._held_at])
            self._position += len(pieces[-1])
        self._reader.count("bytes_used", sum(map(len, pieces)))
        return b"".join(pieces)

    def readinto(self, target) -> int:  # type: ignore[no-untyped-def]
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def peek(self, size: int = 0) -> bytes:
        """Show the next bytes without using them up, so that `readline` takes a piece at a time, and not a byte."""
        if self._position >= self._file.size:
            return b""
        self._hold(1)
        at = self._position - self._held_at
        return self._held[at : at + _OVERRUN_BYTES]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _leave(reader: Reader) -> None:
    reader.num_streams -= 1
