"""Every random draw is a pure function of a seed, a purpose and a position.

Everything here is integer hashing, because a library's generators may change between versions and
a saved state must resume the same stream for ever. Changing a constant changes every stream.
"""

import hashlib
from functools import lru_cache

import msgspec
import numpy as np

_GOLDEN, _MIX1, _MIX2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_FEISTEL_ROUNDS = 6


def digest(*values: object) -> str:
    """Return a short fingerprint of JSON-like values."""
    return hashlib.blake2b(msgspec.json.encode(values, order="sorted"), digest_size=8).hexdigest()


def key(*values: object) -> int:
    return int(digest(*values), 16)


def hashes(key: int, positions: np.ndarray) -> np.ndarray:
    """Draw 64 random bits for each position, by SplitMix64. Distinct positions never collide."""
    bits = positions.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key)
    bits = (bits ^ (bits >> 30)) * np.uint64(_MIX1)
    bits = (bits ^ (bits >> 27)) * np.uint64(_MIX2)
    return bits ^ (bits >> 31)


def uniform(key: int, positions: np.ndarray) -> np.ndarray:
    """Draw an independent number from [0, 1) for each position."""
    return (hashes(key, positions) >> 11) / 2.0**53


def spread(key: int, positions: np.ndarray) -> np.ndarray:
    """Draw numbers from [0, 1) in such a way that any run of positions covers the interval evenly."""
    return ((positions.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key)) >> 11) / 2.0**53


def permutation(key: int, size: int) -> np.ndarray:
    return np.argsort(hashes(key, np.arange(size)))


def permuted(key: int, size: int, position: int) -> int:
    """Find one entry of a permutation of range(size) without making it all, by a cycle-walking Feistel network."""
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    rounds = _feistel_rounds(key, half_bits)
    while True:
        left, right = divmod(position, 1 << half_bits)
        for scrambled in rounds:
            left, right = right, left ^ scrambled[right]
        position = left << half_bits | right
        if position < size:
            return position


@lru_cache(64)
def _feistel_rounds(key: int, half_bits: int) -> list[memoryview]:
    """Build a table for each round of the Feistel network, which maps half a position to its scrambled bits."""
    scrambled = hashes(key, np.arange(_FEISTEL_ROUNDS << half_bits)) >> (64 - half_bits)
    return [own.astype(np.uint32).data for own in scrambled.reshape(-1, _FEISTEL_ROUNDS).T]
