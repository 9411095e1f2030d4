"""The reads of one iteration. Remote ones run ahead of need, and through the cache."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

from streampack.core.retry import Attempts
from streampack.errors import Cancelled
from streampack.storage.cache import Cache
from streampack.storage.ranges import CONCURRENT_REQUESTS
from streampack.storage.store import File

_AHEAD_BYTES = 128 << 20  # shared by all the files that are read from start to end
_REMEMBERED = 1024
SMALL_SOURCE_BYTES = 4 << 20  # as stored; a larger one costs no more requests a token than a huge one
_MOST_KEPT_BYTES = 256 << 20  # of all small sources together


class _Once:
    """A value that is made once, however many threads ask for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.made: list[Any] = []

    def get[T](self, make: Callable[[], T]) -> T:
        with self._lock:
            if not self.made:
                self.made.append(make())
        return self.made[0]


class Reader(Attempts):
    """Leaving it, as a context manager, gives up every read that is still under way."""

    def __init__(self, cache: Cache | None = None) -> None:
        super().__init__()
        self._cache = cache
        self._pool = ThreadPoolExecutor(CONCURRENT_REQUESTS, "streampack-read")
        self._remembered: OrderedDict[Hashable, _Once] = OrderedDict()
        self._kept: dict[Hashable, _Once] = {}
        self._kept_bytes = 0
        self.num_streams = 0
        _live.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancelled.set()
        self._pool.shutdown(cancel_futures=True)

    def sibling(self) -> Reader:
        """With the same cache, and counts of its own."""
        return Reader(self._cache)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    @property
    def ahead_bytes(self) -> int:
        """How far one stream may read ahead."""
        return min(32 << 20, _AHEAD_BYTES // max(1, self.num_streams))

    def read(self, file: File, start: int, stop: int, identity: str = "") -> bytes:
        """`identity` tells a file from others of its name and size, where it has no version."""
        if not file.store.is_small or file.store.is_local:
            return self._fetch(file, start, stop, identity)
        # A small source comes round again and again.
        key = (file.store, file.path, start, stop)
        with self._lock:
            if key not in self._kept and self._kept_bytes < _MOST_KEPT_BYTES:
                self._kept[key] = _Once()
                self._kept_bytes += stop - start
            once = self._kept.get(key, _Once())
        return once.get(lambda: self._fetch(file, start, stop, identity))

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
        """The same for any work on a file, at the price of a thread."""
        if file.store.is_local or file.store.is_archive:  # an archive's member is best read in order
            return fetch
        return self._pool.submit(fetch).result

    def map[T](self, work: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
        """Long work that uses this reader, in threads that an error or Ctrl-C stops promptly."""
        pool = ThreadPoolExecutor(max(1, threads), "streampack-work")
        try:
            return list(pool.map(work, items))
        except BaseException:
            self.cancelled.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def remember[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """A file's index, which is kept while it is in use."""
        with self._lock:
            once = self._remembered.setdefault(key, _Once())
            self._remembered.move_to_end(key)
            if len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)
        return once.get(make)


_live: weakref.WeakSet[Reader] = weakref.WeakSet()


def _cancel_all() -> None:
    for reader in list(_live):
        reader.cancelled.set()


# Python joins thread pools before it runs `atexit`, and a read might go on retrying for minutes.
threading._register_atexit(_cancel_all)  # type: ignore[attr-defined]
