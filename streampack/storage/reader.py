"""A reader does the reads of one iteration. Remote ones run ahead of need, and through the cache."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

from streampack.storage.cache import Cache
from streampack.storage.memo import Memo
from streampack.storage.ranges import CONCURRENT_REQUESTS
from streampack.storage.store import File
from streampack.storage.task import Task

_AHEAD_BYTES = 128 << 20  # shared by all the files that are read from start to end
_MOST_MEMO_ENTRIES = 1024
SMALL_SOURCE_BYTES = 4 << 20  # as stored; a larger one costs no more requests a token than a huge one
_MOST_KEPT_BYTES = 256 << 20  # of all small sources together


class Reader(Task):
    """A reader is a context manager. Leaving it gives up every read that is still under way."""

    def __init__(self, cache: Cache | None = None) -> None:
        super().__init__()
        self._cache = cache
        self._pool = ThreadPoolExecutor(CONCURRENT_REQUESTS, "streampack-read")
        self._small_sources = Memo(_MOST_KEPT_BYTES)
        self.memo = Memo(_MOST_MEMO_ENTRIES)  # for the formats' indexes
        self.num_streams = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancelled.set()
        self._pool.shutdown(cancel_futures=True)

    def sibling(self) -> Reader:
        """Make another reader with the same cache, and counts of its own."""
        return Reader(self._cache)

    @property
    def ahead_bytes(self) -> int:
        """This is how far one stream may read ahead."""
        return min(32 << 20, _AHEAD_BYTES // max(1, self.num_streams))

    def read(self, file: File, start: int, stop: int, identity: str = "") -> bytes:
        """Read a range of a file. For the cache, `identity` stands in for the version of a file that has none."""
        if not file.store.is_small or file.store.is_local:
            return self._fetch(file, start, stop, identity)
        # A small source comes round again and again.
        key = (file.store, file.path, start, stop)
        return self._small_sources.get(key, lambda: self._fetch(file, start, stop, identity), stop - start)

    def _fetch(self, file: File, start: int, stop: int, identity: str) -> bytes:
        identity = file.version or identity
        cache = self._cache if identity and not file.store.is_local else None
        key = f"{file.name} {identity} {file.size} {start} {stop}" if cache else ""
        if cache and (data := cache.get(key)) is not None:
            self.count("cache_hits")
            return data
        data = file.store.read(file, start, stop, self)
        self.count("bytes_read", len(data))
        if cache:
            cache.put(key, data)
        return data

    def read_ahead(self, file: File, start: int, stop: int) -> Callable[[], bytes]:
        """Start the read now if the file is remote. Calling the result waits for it."""
        return self.ahead(file, partial(self.read, file, start, stop))

    def ahead[T](self, file: File, fetch: Callable[[], T]) -> Callable[[], T]:
        """Start any work on a remote file now, in a thread. Calling the result waits for it."""
        if file.store.is_local or file.store.is_archive:  # an archive's member is best read in order
            return fetch
        return self._pool.submit(fetch).result
