"""Read the members of an archive that a chained URL opens, such as `zip://*.jsonl::corpus.zip`.

To reach a byte of a member, all before it must be decompressed. So members stay open between reads.
"""

import threading
from typing import Any

_MOST_OPEN_MEMBERS = 256


class OpenMembers:
    """This serves ranged reads in one archive, each from the open handle that is nearest before it."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._lock = threading.Lock()  # all members share the archive's own file position
        self._handles: list[tuple[str, Any]] = []  # the least recently used first

    def read(self, path: str, start: int, stop: int) -> bytes:
        with self._lock:
            handle = self._take_nearest(path, start)
            handle.seek(start)
            data = bytes(handle.read(stop - start))
            self._handles.append((path, handle))
            if len(self._handles) > _MOST_OPEN_MEMBERS:
                _, oldest = self._handles.pop(0)
                oldest.close()
        return data

    def _take_nearest(self, path: str, start: int) -> Any:
        behind = [handle for own, handle in self._handles if own == path and handle.tell() <= start]
        if not behind:
            return self._fs.open(path, "rb")
        nearest = max(behind, key=lambda handle: handle.tell())
        self._handles.remove((path, nearest))
        return nearest
