"""The cache keeps byte ranges on a node's disk, up to a set size, and all the node's processes share it.

An entry is a checksum and the bytes, so a damaged or half-written one is only a miss. A ledger, kept
under a file lock, counts the bytes of all entries; when it is full, the least recently used go.
"""

import hashlib
import logging
import os
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

log = logging.getLogger("streampack")

_KEPT_SHARE = 0.9  # of the limit after a sweep, so that sweeps are rare


class Cache:
    """The cache holds bytes by a key that names a range of one version of a file."""

    def __init__(self, folder: str, limit_bytes: int) -> None:
        # A folder of its own, since a sweep deletes what it finds.
        self._folder, self._limit_bytes = Path(folder).expanduser() / "streampack-blocks", limit_bytes
        self._has_warned = False

    def _entry(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.block"

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            stored = self._entry(key).read_bytes()
            if stored[:4] == _checksum(key, stored[4:]):
                os.utime(self._entry(key))
                return stored[4:]
        return None

    def put(self, key: str, data: bytes) -> None:
        stored = _checksum(key, data) + data
        if len(stored) > self._limit_bytes * _KEPT_SHARE:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock", timeout=30):
                self._reserve(len(stored))
                self._entry(key).write_bytes(stored)
        except OSError as error:
            if not self._has_warned:
                log.warning("reading on without writing to the cache in %s: %s", self._folder, error)
            self._has_warned = True

    def _reserve(self, num_bytes: int) -> None:
        """Count an entry before it is written, so that a crash can only make the ledger too high."""
        ledger = self._folder / "ledger"
        try:
            used = int(ledger.read_bytes())
        except FileNotFoundError, ValueError:
            used = self._limit_bytes
        if not 0 <= used <= self._limit_bytes - num_bytes:
            used = self._sweep(self._limit_bytes * _KEPT_SHARE - num_bytes)
        ledger.write_text(str(used + num_bytes))

    def _sweep(self, target_bytes: float) -> int:
        entries = {path: path.stat() for path in self._folder.glob("*.block")}
        used = sum(status.st_size for status in entries.values())
        for path in sorted(entries, key=lambda path: entries[path].st_mtime):
            if used <= target_bytes:
                break
            path.unlink()
            used -= entries[path].st_size
        return used


def _checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(4, "little")
