"""Forecast how much of an epoch each hand has left, without looking at any lane's cursor."""

import numpy as np

from streampack.formats.base import CHUNK_BYTES
from streampack.lanes.deal import Deal
from streampack.lanes.grid import Grid

_MOST_ROUNDS = 32  # of chunks, in which a group is followed


class Forecast:
    """A hand is a series of *parts*, each like a buffer: it has a share of some units, and drains them alike."""

    def __init__(self, deal: Deal, grid: Grid, epoch: int, sizes: np.ndarray, is_even: bool) -> None:
        part_bytes = np.inf if is_even else grid.buffer_bytes * grid.stripes  # a group of even units is one buffer
        hands: list[int] = []
        parts, units, shares = [], [], []
        for hand in range(grid.num_hands):
            for group in deal.groups(hand * grid.stripes, epoch):
                for own in _shares_of_parts(sizes[group], part_bytes):
                    parts += [len(hands)] * len(group)
                    hands.append(hand)
                    units += group
                    shares.append(own)
        self._num_hands = grid.num_hands
        self._hands = np.array(hands)  # of each part
        self._parts, self._units, self._shares = np.array(parts), np.array(units), np.concatenate(shares)
        self.untouched = np.ones(len(hands))

    def left(self, unread: np.ndarray, worth: np.ndarray) -> np.ndarray:
        """Sum what each hand has left, from the share of each part that is unread and the worth of each unit."""
        return np.bincount(self._hands, unread * self._of_parts(worth), self._num_hands)

    def after(self, unread: np.ndarray, worth: np.ndarray, taken: np.ndarray) -> np.ndarray:
        """Give the share of each part that is unread once each hand has given this much more."""
        held = unread * self._of_parts(worth)
        by_hand = self.left(unread, worth)
        reached = np.cumsum(by_hand) - by_hand + taken
        return np.asarray(unread * np.clip((np.cumsum(held) - reached[self._hands]) / np.maximum(1, held), 0, 1))

    def _of_parts(self, worth: np.ndarray) -> np.ndarray:
        return np.bincount(self._parts, worth[self._units] * self._shares)


def _shares_of_parts(sizes: np.ndarray, part_bytes: float) -> list[np.ndarray]:
    """Give each unit's share in each part of a group. The units give a chunk each in rotation."""
    if sizes.sum() <= part_bytes:
        return [np.ones(len(sizes))]
    chunk_bytes = max(CHUNK_BYTES, sizes.max() / _MOST_ROUNDS)
    parts = [np.zeros(len(sizes))]
    for start in np.arange(0, sizes.max(), chunk_bytes):
        for place in np.flatnonzero(sizes > start):
            if parts[-1].sum() >= part_bytes:
                parts.append(np.zeros(len(sizes)))
            parts[-1][place] += min(chunk_bytes, sizes[place] - start)
    return [part / sizes for part in parts]
