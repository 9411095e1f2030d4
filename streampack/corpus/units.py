"""A unit is what can be read alone: a block, a byte range, a run of row groups, or a whole file.

A split is an interval of [0, 1). In a large corpus the units lie along it in a fixed random order, so
a small split reads few of them; only a unit at the split's edge is divided record by record.
"""

from copy import copy
from functools import cached_property
from math import ceil

import numpy as np

from streampack import keyed
from streampack.formats import Format
from streampack.formats.base import CHUNK_BYTES
from streampack.storage import Reader
from streampack.tokens import offsets_of

_FEW_FILES = 256  # to look into each at the start
_SAMPLED_FILES = 16
_MOST_UNEVEN_UNITS = 1 << 16
_SMALL_BYTES = 32 << 20  # up to this, a split takes its share of every unit
_SPLIT_KEY = keyed.key("split")


class Units:
    """The units of one split of a corpus, numbered from 0."""

    def __init__(self, inputs: list[Format], interval: tuple[float, float], in_order: bool, reader: Reader) -> None:
        self.inputs, self.interval = inputs, interval
        sampled = set(np.linspace(0, len(inputs) - 1, _SAMPLED_FILES).astype(int).tolist())
        self.is_even = self._divide(reader)
        samples = reader.map(lambda number: inputs[number].fingerprint(reader), sorted(sampled), _SAMPLED_FILES)
        self.fingerprint = keyed.digest([item.fingerprint(None) for item in inputs], samples)

        self._firsts = offsets_of(np.array([item.num_parts for item in inputs]))
        self._total = int(self._firsts[-1])
        total_bytes = sum(item.text_bytes for item in inputs)
        sizes = None if self.is_even else np.maximum(1, np.concatenate([item.part_bytes() for item in inputs]))
        self._is_laid_out = interval != (0, 1) and total_bytes > _SMALL_BYTES
        self._positions: range | list[int] = range(self._total)
        if self._is_laid_out:
            sizes = self._lay_out(sizes, in_order)
        self.sizes = sizes  # of each unit's share; None where they are even
        self.text_bytes = int(total_bytes * (interval[1] - interval[0]))

    def __len__(self) -> int:
        return len(self._positions)

    def _divide(self, reader: Reader) -> bool:
        def divide_all(part_bytes: int) -> None:
            if len(self.inputs) <= _FEW_FILES:
                reader.map(lambda item: item.divide(part_bytes, reader), self.inputs, _SAMPLED_FILES)
            else:
                for item in self.inputs:
                    item.divide(part_bytes, None)

        divide_all(CHUNK_BYTES)
        odd = [item for item in self.inputs if not item.has_even_parts]
        num_parts = sum(item.num_parts for item in self.inputs)
        if 10 * len(odd) <= num_parts and all(item.text_bytes <= 2 * CHUNK_BYTES for item in odd):
            return True
        if num_parts > _MOST_UNEVEN_UNITS:
            divide_all(max(CHUNK_BYTES, sum(item.text_bytes for item in self.inputs) // _MOST_UNEVEN_UNITS))
        return False

    def _lay_out(self, sizes: np.ndarray | None, in_order: bool) -> np.ndarray | None:
        low, high = self.interval
        self._edges = None
        if sizes is None:
            self._positions = range(int(low * self._total), min(self._total, ceil(high * self._total)))
        else:
            edges = np.cumsum([0, *sizes[[self._unit(position) for position in range(self._total)]]])
            self._edges = edges / edges[-1]
            self._positions = range(self._edges.searchsorted(low, "right") - 1, self._edges.searchsorted(high))
        if in_order:
            self._positions = sorted(self._positions, key=self._unit)
        if self._edges is None:
            return None
        return np.diff(np.clip(self._edges, low, high))[list(self._positions)] * edges[-1]

    def _unit(self, position: int) -> int:
        return keyed.permuted(_SPLIT_KEY, self._total, position) if self._is_laid_out else position

    def find(self, number: int) -> tuple[Format, int]:
        """A unit's input, and which part of it."""
        unit = self._unit(self._positions[number])
        index = int(self._firsts.searchsorted(unit, "right")) - 1
        return self.inputs[index], unit - int(self._firsts[index])

    def only(self, numbers: range) -> "Units":
        """A copy that can find just these units, and is small enough to send to another process."""
        first, last = (
            int(self._firsts.searchsorted(self._unit(self._positions[number]), "right"))
            for number in (numbers[0], numbers[-1])
        )
        part = copy(self)
        part.inputs = self.inputs[first - 1 : last]
        part._firsts = self._firsts[first - 1 : last]
        part.sizes = None
        return part

    def share(self, number: int, indices: np.ndarray) -> np.ndarray | None:
        """Which of these records of a unit are in the split; None if all are."""
        (low, high), position = self.interval, self._positions[number]
        start, stop = 0.0, 1.0
        if self._is_laid_out:
            edges = self._edges
            start, stop = (
                (position / self._total, (position + 1) / self._total)
                if edges is None
                else edges[position : position + 2]
            )
        if low <= start and stop <= high:
            return None
        places = start + (stop - start) * keyed.spread(keyed.key(_SPLIT_KEY, position), indices)
        return (low <= places) & (places < high)

    @cached_property
    def version(self) -> str | None:
        """Changes with any change to the files; None if that cannot be told."""
        versions = [item.version for item in self.inputs]
        return None if None in versions else keyed.digest(versions)
