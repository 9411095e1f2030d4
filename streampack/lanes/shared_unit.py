"""Lanes of one process that keep stripes of the same unit decompress it once, while they stay close together."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from weakref import WeakValueDictionary

from streampack.corpus.documents import RawChunk

Open = Callable[[], Iterator[RawChunk]]

_CHUNKS_PER_LANE = 24  # that may be held for those behind: about a buffer and a half for each
_MOST_CHUNKS = 1100

_open_units: WeakValueDictionary[Hashable, _SharedUnit] = WeakValueDictionary()


def shared_chunks(key: Hashable, open_unit: Open) -> Iterator[RawChunk]:
    """Give a unit's chunks, sharing their reading with other lanes that have just opened the same unit."""
    unit = _open_units.get(key)
    lane = unit.join() if unit else None
    if unit is None or lane is None:
        unit = _SharedUnit(open_unit())
        lane = unit.join()
        _open_units[key] = unit
    assert lane is not None
    return unit.follow(lane, open_unit)


class _SharedUnit:
    def __init__(self, chunks: Iterator[RawChunk]) -> None:
        self._chunks = chunks
        self._held: deque[RawChunk] = deque()
        self._first = 0  # the number of the first that is held
        self._places: dict[object, int] = {}  # each lane's next chunk
        self._has_failed = False
        self._lock = threading.Lock()

    def join(self) -> object | None:
        """Give a new lane a handle by which to follow the unit, or None if the unit's first chunk is gone."""
        with self._lock:
            if self._first or self._has_failed:
                return None
            lane = object()
            self._places[lane] = 0
            return lane

    def follow(self, lane: object, open_unit: Open) -> Iterator[RawChunk]:
        while True:
            with self._lock:
                place = self._places[lane]
                if place < self._first or self._has_failed:
                    del self._places[lane]
                    break
                chunk = self._take(lane, place)
            if chunk is None:
                return
            yield chunk
        yield from islice(open_unit(), place, None)  # left behind, it reads for itself

    def _take(self, lane: object, place: int) -> RawChunk | None:
        if place == self._first + len(self._held):
            self._has_failed = True  # until the read has come back
            self._held.extend(islice(self._chunks, 1))
            self._has_failed = False
            if place == self._first + len(self._held):
                return None
        chunk = self._held[place - self._first]
        self._places[lane] = place + 1
        most = min(_MOST_CHUNKS, _CHUNKS_PER_LANE * len(self._places))
        slowest = min(own for own in self._places.values() if own >= self._first)
        while self._held and (self._first < slowest or len(self._held) > most):
            self._held.popleft()
            self._first += 1
        return chunk
