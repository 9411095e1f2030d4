"""Deal each epoch's units to the lanes, and each lane's units into the groups that fill its buffers."""

import heapq
from collections.abc import Iterator
from itertools import pairwise
from math import ceil

import numpy as np

from streampack.core import keyed
from streampack.corpus import Units
from streampack.corpus.stripes import Stripe
from streampack.lanes.grid import Grid

_MOST_GROUPED_UNITS = 256
_OPEN_UNITS = 64  # over all lanes, since each holds megabytes of a decompressor or a row group
_SIXTEENTHS = 16
_MOST_WIDENING = 4  # a lane that keeps a stripe reads more units at once, but holds what it has fetched of them


def balance(sizes: np.ndarray, num_lanes: int) -> list[list[int]]:
    """Deal units to lanes by size: the largest goes first, and each goes to the lightest lane."""
    loads = [(0.0, lane) for lane in range(num_lanes)]
    hands: list[list[int]] = [[] for _ in loads]
    order = np.argsort(-sizes, kind="stable")
    for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, lane = loads[0]  # the heap keeps the lightest first
        heapq.heapreplace(loads, (load + size, lane))
        hands[lane].append(unit)
    return hands


def _stagger(lane: int) -> int:
    """Say by how many sixteenths of a group a lane's groups start early: 4, 9, 5, 10, 6, 11, 7, 12, 8, 4, ...

    Lanes then refill at different steps, which evens out the reads and halves the text that they hold together.
    """
    return 4 + lane * 5 % 9


class Deal:
    """A lane's *hand* is its units for one epoch, and a *group* is those that it reads together.

    Where the grid has stripes, that many neighbouring lanes share a hand. `key` is None for file order.
    """

    def __init__(self, units: Units, grid: Grid, key: int | None) -> None:
        self._num_units = len(units)
        self._sizes = units.sizes
        self._stripes = grid.stripes
        self._num_hands = grid.num_hands
        self._buffer_bytes = buffer_bytes = grid.buffer_bytes * min(grid.stripes, _MOST_WIDENING)
        self._key = key
        mean_bytes = max(1, units.text_bytes / len(units))
        self._group_units = int(np.clip(round(buffer_bytes / mean_bytes), 1, _MOST_GROUPED_UNITS))
        # A buffer of few slices or units is not to be cut shorter still.
        self._is_staggered = grid.buffer_bytes >= 4 * grid.slice_bytes and self._group_units >= 8
        self.side_by_side = 1  # how many units a lane reads at once
        if self._sizes is not None and key is not None:
            self.side_by_side = int(np.clip(_OPEN_UNITS // self._num_hands, 2, 8))
            self._hands = balance(self._sizes, self._num_hands)

    def groups(self, lane: int, epoch: int, first_group: int = 0) -> Iterator[list[int]]:
        if self._sizes is None:
            return self._even_groups(lane, epoch, first_group)
        return iter(self._uneven_groups(lane, epoch, self._sizes)[first_group:])

    def stripe(self, lane: int, epoch: int) -> Stripe:
        return Stripe((lane + epoch) % self._stripes, self._stripes)

    def _in_file_order(self, lane: int) -> range:
        hand = lane // self._stripes
        return range(self._num_units * hand // self._num_hands, self._num_units * (hand + 1) // self._num_hands)

    def _even_groups(self, lane: int, epoch: int, first_group: int) -> Iterator[list[int]]:
        """Give a lane's groups where units are of even size. Its hand is every k-th place of a permutation."""
        if self._key is None:
            places = self._in_file_order(lane)
        else:
            places = range((lane // self._stripes - epoch) % self._num_hands, self._num_units, self._num_hands)
        key = keyed.key(self._key, epoch)
        for start, stop in pairwise(self._group_edges(lane, len(places))[first_group:]):
            if self._key is None:
                yield list(places[start:stop])
            else:
                yield [keyed.permuted(key, self._num_units, place) for place in places[start:stop]]

    def _group_edges(self, lane: int, hand_size: int) -> np.ndarray:
        exact = hand_size / self._group_units
        num_groups = max(1, ceil(exact) if self._is_staggered else round(exact))
        if not self._is_staggered or num_groups == 1:
            return hand_size * np.arange(num_groups + 1) // num_groups
        sixteenths = _SIXTEENTHS * np.arange(num_groups + 2) - _stagger(lane)
        return np.maximum(0, hand_size * sixteenths // (_SIXTEENTHS * num_groups))

    def _uneven_groups(self, lane: int, epoch: int, sizes: np.ndarray) -> list[list[int]]:
        if self._key is None:
            units = list(self._in_file_order(lane))
        else:
            hand = self._hands[(lane // self._stripes + epoch) % self._num_hands]
            key = keyed.key(keyed.key(self._key, epoch), lane // self._stripes)
            units = [hand[place] for place in keyed.permutation(key, len(hand))]
        groups: list[list[int]] = []
        num_bytes = 0.0
        for unit, size in zip(units, sizes[units].tolist(), strict=True):
            if not groups or (num_bytes >= self._buffer_bytes and len(groups[-1]) >= self.side_by_side):
                groups.append([])
                num_bytes = 0
            groups[-1].append(unit)
            num_bytes += size
        return groups
