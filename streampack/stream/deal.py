"""Deal each epoch's units to the lanes, and each lane's units into the groups that fill its buffers."""

import heapq
from collections.abc import Iterator
from math import ceil

import numpy as np

from streampack import keyed
from streampack.corpus import Units

_MOST_GROUPED_UNITS = 256
_OPEN_UNITS = 64


def balance(sizes: np.ndarray, num_lanes: int) -> list[list[int]]:
    """Largest first, each to the lightest lane."""
    loads = [(0.0, lane) for lane in range(num_lanes)]
    hands: list[list[int]] = [[] for _ in loads]
    order = np.argsort(-sizes, kind="stable")
    for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, lane = loads[0]
        heapq.heapreplace(loads, (load + size, lane))
        hands[lane].append(unit)
    return hands


class Deal:
    """`key` is None for file order."""

    def __init__(self, units: Units, num_lanes: int, buffer_bytes: int, slice_bytes: int, key: int | None) -> None:
        self._num_units, self._sizes, self._num_lanes = len(units), units.sizes, num_lanes
        self._buffer_bytes, self._key = buffer_bytes, key
        mean_bytes = max(1, units.text_bytes / len(units))
        self._group_units = int(np.clip(round(buffer_bytes / mean_bytes), 1, _MOST_GROUPED_UNITS))
        self._is_staggered = buffer_bytes >= 4 * slice_bytes and self._group_units >= 8
        # Each unit that is being read holds megabytes, of a decompressor or a row group, so many lanes read few each.
        self.side_by_side = 1 if key is None or units.is_even else int(np.clip(_OPEN_UNITS // num_lanes, 2, 8))
        if self._sizes is not None and key is not None:
            self._hands = balance(self._sizes, num_lanes)

    def groups(self, lane: int, epoch: int, first_group: int = 0) -> Iterator[list[int]]:
        count, lanes = self._num_units, self._num_lanes
        if self._key is None:
            hand = range(count * lane // lanes, count * (lane + 1) // lanes)
        else:
            hand = range((lane - epoch) % lanes, count, lanes)
        key = keyed.key(self._key, epoch)
        if self._sizes is not None:
            units = list(hand) if self._key is None else self._hands[(lane + epoch) % lanes]
            if self._key is not None:
                units = [units[place] for place in keyed.permutation(keyed.key(key, lane), len(units))]
            yield from self._by_size(units, self._sizes)[first_group:]
            return
        # A buffer that is one slice is not to be halved by a few units too many.
        num_groups = max(1, (ceil if self._is_staggered else round)(len(hand) / self._group_units))
        # Each lane's groups are shifted by its own fraction of a group. Lanes then refill at different
        # steps, which evens out the reads and halves the text that they hold together.
        shift = 4 + lane * 5 % 9 if self._is_staggered and num_groups > 1 else 0
        for group in range(first_group, num_groups + bool(shift)):
            start, stop = (max(0, len(hand) * (16 * edge - shift) // (16 * num_groups)) for edge in (group, group + 1))
            yield [p if self._key is None else keyed.permuted(key, count, p) for p in hand[start:stop]]

    def _by_size(self, units: list[int], sizes: np.ndarray) -> list[list[int]]:
        groups: list[list[int]] = []
        num_bytes = 0.0
        for unit, size in zip(units, sizes[units].tolist(), strict=True):
            if not groups or (num_bytes >= self._buffer_bytes and len(groups[-1]) >= self.side_by_side):
                groups.append([])
                num_bytes = 0
            groups[-1].append(unit)
            num_bytes += size
        return groups
