"""Lanes that share a unit each keep a *stripe* of its records."""

from typing import NamedTuple

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import lengths_of
from streampack.formats.base import Chunk


class Stripe(NamedTuple):
    number: int = 0
    out_of: int = 1

    def holds(self, chunk: Chunk, first_origin: int) -> np.ndarray:
        """Tell which of a chunk's records are in the stripe.

        They go by size, if known, so that stripes come out even.
        """
        sizes = np.zeros(len(chunk.items), np.int64) if chunk.kind == "records" else lengths_of(chunk.items)
        key = keyed.key("stripe", first_origin)
        order = np.lexsort((keyed.hashes(key, np.arange(len(sizes))), -sizes))
        is_held = np.zeros(len(sizes), bool)
        is_held[order[(self.number + key) % self.out_of :: self.out_of]] = True
        return is_held


WHOLE = Stripe()
