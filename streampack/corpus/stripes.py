"""Lanes that share a unit each keep a *stripe* of its records."""

from typing import NamedTuple

import numpy as np

from streampack.core import keyed
from streampack.core.records import Texts, TokenArrays
from streampack.core.tokens import lengths_of
from streampack.formats.base import Chunk, Unparsed


class Stripe(NamedTuple):
    number: int = 0
    out_of: int = 1

    def holds(self, chunk: Chunk | Unparsed, first_origin: int) -> np.ndarray:
        """Which of a chunk's records. They are dealt by size, where that is known, so stripes come out even."""
        if isinstance(chunk, Unparsed | Texts | TokenArrays):
            sizes = lengths_of(chunk.lines if isinstance(chunk, Unparsed) else chunk)
        else:
            sizes = np.zeros(len(chunk), np.int64)
        key = keyed.key("stripe", first_origin)
        order = np.lexsort((keyed.hashes(key, np.arange(len(sizes))), -sizes))
        is_held = np.zeros(len(sizes), bool)
        is_held[order[(self.number + key) % self.out_of :: self.out_of]] = True
        return is_held


WHOLE = Stripe()
