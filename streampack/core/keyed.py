"""Random draws as pure functions of (seed, purpose, position).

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
    """A short fingerprint of JSON-like values."""
    return hashlib.blake2b(msgspec.json.encode(values, order="sorted"), digest_size=8).hexdigest()


def key(*values: object) -> int:
    return int(digest(*values), 16)


def hashes(key: int, positions: np.ndarray) -> np.ndarray:
    """64 random bits for each position (SplitMix64). Distinct positions never collide."""
    bits = positions.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key)
    bits = (bits ^ (bits >> 30)) * np.uint64(_MIX1)
    bits = (bits ^ (bits >> 27)) * np.uint64(_MIX2)
    return bits ^ (bits >> 31)


def uniform(key: int, positions: np.ndarray) -> np.ndarray:
    """Independent draws from [0, 1)."""
    return (hashes(key, positions) >> 11) / 2.0**53


def spread(key: int, positions: np.ndarray) -> np.ndarray:
    """Draws from [0, 1) such that any run of positions covers the interval evenly."""
    return ((positions.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key)) >> 11) / 2.0**53


def permutation(key: int, size: int) -> np.ndarray:
    return np.argsort(hashes(key, np.arange(size)))


def permuted(key: int, size: int, position: int) -> int:
    """One entry of a permutation of range(size), without making it all: a cycle-walking Feistel network."""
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
    """What each round makes of each half."""
    scrambled = hashes(key, np.arange(_FEISTEL_ROUNDS << half_bits)) >> (64 - half_bits)
    return [own.astype(np.uint32).data for own in scrambled.reshape(-1, _FEISTEL_ROUNDS).T]
