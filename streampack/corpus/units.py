"""A unit is what can be read alone: a block, a byte range, a run of row groups, or a whole file.

A split is an interval of [0, 1). In a large corpus the units lie along it in a fixed random order, so
a small split reads few of them; only a unit at the split's edge is divided record by record.
"""

from copy import copy
from functools import cached_property
from math import ceil

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import offsets_of
from streampack.errors import DataError, Missing
from streampack.formats import Format
from streampack.formats.base import CHUNK_BYTES
from streampack.storage import Reader

FEW_FILES = 256  # to look into each at the start
_SAMPLED_FILES = 16
_MOST_UNEVEN_UNITS = 1 << 16
_SMALL_BYTES = 32 << 20  # up to this, a split takes its share of every unit
_SPLIT_KEY = keyed.key("split")


class Units:
    """These are the units of one split of a corpus, numbered from 0."""

    def __init__(self, inputs: list[Format], interval: tuple[float, float], in_order: bool, reader: Reader) -> None:
        self.inputs = inputs
        self.interval = interval
        self.is_even = _divide(inputs, reader)
        self.fingerprint = _fingerprint(inputs, reader)
        self._firsts = offsets_of(np.array([input_.num_units for input_ in inputs]))  # each input's first unit
        self._total = int(self._firsts[-1])  # over all splits
        self._positions: range | list[int] = range(self._total)  # of this split's units along [0, 1)
        self._edges: np.ndarray | None = None  # of each position there, if they are uneven
        self.sizes: np.ndarray | None = None  # of each unit's share; None where they are even
        if not self.is_even:
            self.sizes = np.maximum(1, np.concatenate([input_.unit_bytes() for input_ in inputs]))
        total_bytes = sum(input_.text_bytes for input_ in inputs)
        low, high = interval
        self.text_bytes = int(total_bytes * (high - low))
        self._is_laid_out = interval != (0, 1) and total_bytes > _SMALL_BYTES
        if self._is_laid_out:
            self._lay_out(in_order)

    def __len__(self) -> int:
        return len(self._positions)

    def _lay_out(self, in_order: bool) -> None:
        """Keep only the units that reach into the split's interval."""
        low, high = self.interval
        if self.sizes is None:
            self._positions = range(int(low * self._total), min(self._total, ceil(high * self._total)))
        else:
            sizes = self.sizes[[self._unit_at(position) for position in range(self._total)]]
            offsets = np.cumsum([0, *sizes])
            self._edges = offsets / offsets[-1]
            self._positions = range(self._edges.searchsorted(low, "right") - 1, self._edges.searchsorted(high))
        if in_order:
            self._positions = sorted(self._positions, key=self._unit_at)
        if self._edges is not None:
            shares = np.diff(np.clip(self._edges, low, high))
            self.sizes = shares[list(self._positions)] * offsets[-1]

    def _unit_at(self, position: int) -> int:
        """Give the number, among the units of all splits, of the unit at a position along the interval."""
        return keyed.permuted(_SPLIT_KEY, self._total, position) if self._is_laid_out else position

    def input_number(self, number: int) -> int:
        return int(self._firsts.searchsorted(self._unit_at(self._positions[number]), "right")) - 1

    def find(self, number: int) -> tuple[Format, int]:
        """Find a unit's input, and its number there."""
        index = self.input_number(number)
        return self.inputs[index], self._unit_at(self._positions[number]) - int(self._firsts[index])

    def only(self, numbers: range) -> Units:
        """Make a copy that can find just these units, and is small enough to send to another process."""
        needed = slice(self.input_number(numbers[0]), self.input_number(numbers[-1]) + 1)
        fewer = copy(self)
        fewer.inputs = self.inputs[needed]
        fewer._firsts = self._firsts[needed]
        fewer.sizes = None
        return fewer

    def share(self, number: int, indices: np.ndarray) -> np.ndarray | None:
        """Tell which of these records of a unit are in the split, or give None if all are."""
        low, high = self.interval
        position = self._positions[number]
        start, stop = self._extent(position)
        if low <= start and stop <= high:
            return None
        points = start + (stop - start) * keyed.spread(keyed.key(_SPLIT_KEY, position), indices)
        return (low <= points) & (points < high)

    def _extent(self, position: int) -> tuple[float, float]:
        """Give the stretch of [0, 1) that a unit's records are spread over."""
        if not self._is_laid_out:
            return 0.0, 1.0
        if self._edges is None:
            return position / self._total, (position + 1) / self._total
        return self._edges[position], self._edges[position + 1]

    @cached_property
    def version(self) -> str | None:
        """The corpus's version changes whenever a file that is read does. It is None if that cannot be told."""
        versions = [input_.version for input_ in self.inputs if not input_.is_excluded]
        return None if None in versions else keyed.digest(versions)


def _divide(inputs: list[Format], reader: Reader) -> bool:
    """Have each input choose its units, and tell whether those are of even size."""

    def divide_all(unit_bytes: int) -> None:
        if len(inputs) <= FEW_FILES:
            reader.map(lambda input_: _divide_one(input_, unit_bytes, reader), inputs, _SAMPLED_FILES)
            return
        for input_ in inputs:
            input_.divide(unit_bytes, None)

    divide_all(CHUNK_BYTES)
    odd = [input_ for input_ in inputs if not input_.has_even_units]
    num_units = sum(input_.num_units for input_ in inputs)
    are_few_and_small = 10 * len(odd) <= num_units and all(input_.text_bytes <= 2 * CHUNK_BYTES for input_ in odd)
    if are_few_and_small:
        return True
    if num_units > _MOST_UNEVEN_UNITS:
        total_bytes = sum(input_.text_bytes for input_ in inputs)
        divide_all(max(CHUNK_BYTES, total_bytes // _MOST_UNEVEN_UNITS))
    return False


def _divide_one(input_: Format, unit_bytes: int, reader: Reader) -> None:
    """Divide an input by looking into it. An excluded file that is gone keeps the units that its index tells."""
    try:
        input_.divide(unit_bytes, reader)
    except (DataError, Missing) as error:
        if not (input_.is_excluded and input_.pin):
            raise
        if not input_.divide_unread(unit_bytes, input_.pin.outline):
            raise DataError(
                f"{error} Its index does not say how it was divided, which fixes the order of the other files. "
                "Restore it and write the index again; then it may go."
            ) from None


def sampled(inputs: list[Format]) -> list[Format]:
    """Choose the inputs whose content is part of the fingerprint."""
    numbers = set(np.linspace(0, len(inputs) - 1, _SAMPLED_FILES).astype(int).tolist())
    return [inputs[number] for number in sorted(numbers)]


def _sample_digest(input_: Format, reader: Reader) -> object:
    return (input_.pin and input_.pin.fingerprint) or input_.fingerprint(reader)


def _fingerprint(inputs: list[Format], reader: Reader) -> str:
    samples = reader.map(lambda one: _sample_digest(one, reader), sampled(inputs), _SAMPLED_FILES)
    return keyed.digest([input_.fingerprint(None) for input_ in inputs], samples)
