"""Forecast how much of its first epoch each hand has left, without looking at any lane's cursor."""

import numpy as np

from streampack.lanes.deal import Deal
from streampack.lanes.grid import Grid

_MOST_PARTS = 32  # of a group


class Forecast:
    """A hand is a series of *parts*, each like a buffer: it has a share of some units, and drains them alike."""

    def __init__(self, deal: Deal, grid: Grid, sizes: np.ndarray, is_even: bool) -> None:
        part_bytes = np.inf if is_even else grid.buffer_bytes * grid.stripes  # a group of even units is one buffer
        hands, parts, units, shares = [], [], [], []
        for hand in range(grid.num_hands):
            for group in deal.groups(hand * grid.stripes, 0):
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


def _shares_of_parts(sizes: np.ndarray, part_bytes: float) -> np.ndarray:
    """Give each unit's share in each part, as [parts, units]. They are read side by side, so small ones end first."""
    total = sizes.sum()
    step = np.clip(part_bytes, total / _MOST_PARTS, total)
    levels = np.append(0, np.sort(sizes))  # how far into each unit the reading has got
    totals = np.minimum(levels[:, None], sizes).sum(axis=1)
    edges = np.interp([*np.arange(0, total, step), total], totals, levels)
    return np.diff(np.minimum(1, edges[:, None] / sizes), axis=0)
