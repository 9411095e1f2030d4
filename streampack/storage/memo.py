"""A memo keeps what is costly to fetch, such as a file's index, for as long as it is in use."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast


@dataclass
class _Entry:
    size: int
    value: Any = None  # None until it has been made
    lock: threading.Lock = field(default_factory=threading.Lock)


class Memo:
    """A memo makes each value once, however many threads ask. When it is full, the least recently used go."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get[T](self, key: Hashable, make: Callable[[], T], size: int = 1) -> T:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = _Entry(size)
                self._room -= size
            self._entries.move_to_end(key)
            entry = self._entries[key]
            while self._room < 0:
                _, oldest = self._entries.popitem(last=False)
                self._room += oldest.size
        with entry.lock:
            if entry.value is None:
                entry.value = make()
        return cast(T, entry.value)
