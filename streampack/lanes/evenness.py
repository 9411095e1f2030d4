"""Find into how many hands a source's units can be dealt, so that the hands hold the same number of tokens.

Lanes drain at equal rates, so a light one would start its next epoch while a heavy one has text unread.
Units are dealt by their bytes, and a language, a filter or a transform changes what a byte is worth.
"""

from contextlib import suppress
from functools import cached_property
from math import sqrt

import msgspec
import numpy as np
from isal import isal_zlib

from streampack.core import keyed
from streampack.corpus import Units
from streampack.errors import DataError, Missing
from streampack.formats import FileFormat
from streampack.lanes.deal import balance
from streampack.lanes.source import Source
from streampack.storage import Reader

SMALL_BYTES = 2 << 20  # up to this, a corpus is not worth evening out
_LARGE_BYTES = 64 << 20  # from here on, a sample is a small part of it
_MANY_UNITS = 64
_PROBED_UNITS = 32
_UNPROBED_SPREAD = 0.6
_LEAST_SPREAD = 0.02  # for what a sample misses
_MOST_DEVIATION = 0.015  # of a hand's tokens from the mean
FAIR_SHARE = 0.95  # of the mean, that the lightest hand must hold
_CAREFUL_SHARE = 0.97  # where the worth of its bytes varies too


def lightest_share(units: Units, num_hands: int) -> float:
    """Give the bytes of the lightest hand, over the mean."""
    if units.sizes is None:
        each = len(units) / num_hands
        return int(each) / each
    lightest = min(units.sizes[hand].sum() for hand in balance(units.sizes, num_hands))
    return float(lightest / units.sizes.sum() * num_hands)


class Evenness:
    def __init__(self, source: Source, reader: Reader) -> None:
        self._source = source
        self._reader = reader

    @cached_property
    def goes_by_bytes(self) -> bool:
        """Tell whether bytes can stand for tokens, as in shuffled shards and token files that are not filtered."""
        source = self._source
        is_filtered = source.config.where or source.config.transform
        is_raw = any(one.gains_from_sharding or one.file is None for one in source.units.inputs)
        return source.units.text_bytes <= SMALL_BYTES or not (is_filtered or is_raw)

    def allows(self, num_hands: int) -> bool:
        units = self._source.units
        each = len(units) / num_hands
        if num_hands == 1 or each < 1:
            return num_hands == 1
        share = lightest_share(units, num_hands)
        if self.goes_by_bytes:
            return bool(share >= FAIR_SHARE)
        return bool(share >= _CAREFUL_SHARE) and self._spread / sqrt(each) <= _MOST_DEVIATION

    @cached_property
    def _spread(self) -> float:
        """Estimate how much the units differ in their tokens per byte, as a relative deviation."""
        source, units = self._source, self._source.units
        is_cheap = units.text_bytes >= _LARGE_BYTES or (len(units) >= _MANY_UNITS and not source.config.transform)
        if not is_cheap:
            return _UNPROBED_SPREAD
        key = keyed.key("evenness")
        probed = [keyed.permuted(key, len(units), place) for place in range(min(len(units), _PROBED_UNITS))]
        densities = np.array([one for one in self._reader.map(self._density, probed, 8) if one is not None])
        if len(densities) < 2 or not densities.any():
            return _UNPROBED_SPREAD
        return max(_LEAST_SPREAD, float(densities.std() / densities.mean()))

    def _density(self, unit: int) -> float | None:
        """Measure the tokens per byte of a unit's first chunk. A fault is left for the reading itself to report."""
        source = self._source
        with suppress(DataError, Missing, UnicodeError, OverflowError):
            for raw in source.documents.chunks(unit, self._reader):
                stored = msgspec.msgpack.encode(raw.chunk.items, enc_hook=_as_bytes)
                if isinstance(raw.input, FileFormat) and raw.input.compression:
                    stored = isal_zlib.compress(stored)
                chunk = source.documents.of_chunk(raw, self._reader)
                if not chunk.documents:
                    return 0.0
                tokens, _ = source.recipe.tokenize(chunk.documents, chunk.counts)
                return int(tokens.offsets[-1]) / len(stored)
        return None


def _as_bytes(value: object) -> bytes:
    return value.tobytes() if isinstance(value, np.ndarray) else str(value).encode()
