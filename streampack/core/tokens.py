"""Tokens travel between stages as uint32, with an id in the low 24 bits and flags above it.

Flags are set from lengths when documents get their BOS and EOS and are packed, so no later stage compares ids,
and moving a token moves all that is known about it.
"""

from collections.abc import Sequence, Sized
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

ID_MASK = (1 << 24) - 1
DOCUMENT = 1 << 31  # the first token of a document, and so of a segment
SEGMENT = 1 << 30  # the first token of a segment; a row's first token is one without it
PADDING = 1 << 29
SPECIAL = 1 << 28  # BOS, EOS or another token that is not the text's own
CONTEXT = 1 << 27  # attended to, but never a target
SECOND = 1 << 26  # in the second text of a pair
CONTEXT_NEXT = 1 << 25  # an EOS that is added after this token is CONTEXT
FORK = 1 << 24  # the last token of a prompt that two answers share

NO_TOKEN = -1

_GATHERED = 2048
_LONG_TOKENS = 128


class Tokens:
    """Several sequences of tokens lie in one flat array: sequence i is ids[offsets[i] : offsets[i + 1]]."""

    labels: np.ndarray | None = None  # 32 bits for each sequence, if it is to be classified, or a pair's numbers
    owners: np.ndarray | None = None  # each sequence's document, where one may give several
    frames: np.ndarray | None = None  # each sequence's own BOS and EOS, or NO_TOKEN, if not the usual ones
    cuts: np.ndarray | None = None  # the offsets of sentences, when rows are to end with one

    def __init__(self, ids: np.ndarray, offsets: np.ndarray) -> None:
        self.ids, self.offsets = ids, offsets

    @staticmethod
    def join(sequences: Sequence[np.ndarray]) -> Tokens:
        ids = np.concatenate(sequences or [np.empty(0)], dtype=np.uint32, casting="unsafe")
        return Tokens(ids, offsets_of(lengths_of(sequences)))

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def split(self) -> list[np.ndarray]:
        return [self.ids[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def after_empty_ones(self) -> Tokens:
        """Return every second sequence, where the one before each is empty."""
        return Tokens(self.ids, self.offsets[::2])

    def only(self, ids: np.ndarray, lengths: np.ndarray) -> Tokens:
        """Give the sequences these ids in place of their own, and leave out those that then have none."""
        kept = Tokens(ids, offsets_of(lengths[lengths > 0]))
        kept.cuts = self.cuts
        if self.labels is not None:
            kept.labels = self.labels[lengths > 0]
        if self.frames is not None:
            kept.frames = self.frames[lengths > 0]
        return kept


class SpacedTokens(Tokens):
    """These sequences each have a spare place after them, so that EOS goes there without a copy.

    If it `has_heads`, there is one before each too, for BOS.
    """

    def __init__(self, spaced: np.ndarray, spares: np.ndarray, has_heads: bool = False) -> None:
        self.spaced = spaced
        self.spares = spares
        self.has_heads = has_heads
        self.edges = np.zeros(len(spares) + 1, np.int64)  # of the sequences with their spare places
        np.add(spares, 1, out=self.edges[1:])

    @property
    def lengths(self) -> np.ndarray:
        return self.spares - self.edges[:-1] - self.has_heads

    @cached_property
    def offsets(self) -> np.ndarray:  # type: ignore[override]
        return offsets_of(self.lengths)

    @cached_property
    def ids(self) -> np.ndarray:  # type: ignore[override]
        if are_long(lengths := self.lengths):
            return gather(self.spaced, self.spares - lengths, lengths)
        return np.delete(self.spaced, np.append(self.spares, self.edges[:-1]) if self.has_heads else self.spares)

    def after_empty_ones(self) -> Tokens:
        return SpacedTokens(self.spaced, self.spares[1::2], has_heads=True)


def divide_up(amount: Any, size: Any) -> Any:
    """Divide integers, or arrays of them, and round up."""
    return -(-amount // size)


def lengths_of(items: Sequence[Sized]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """Return the distinct values of some arrays, sorted. For integers this is many times faster than `np.unique`."""
    values = np.concatenate(arrays)
    values.sort()
    is_new = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_new[1:])
    return values[is_new]


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def gather(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Copy values[start : start + length] for each start and length, end to end, into a new array."""
    if not are_long(lengths):  # a few thousand at a time, so that their indices stay in the CPU's cache
        some = (slice(first, first + _GATHERED) for first in range(0, max(1, len(starts)), _GATHERED))
        return np.concatenate([values[ranges(starts[own], lengths[own])] for own in some])
    view = np.ascontiguousarray(values).data  # which is sliced and joined far sooner than an array
    spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.frombuffer(bytearray().join([view[start:stop] for start, stop in spans]), values.dtype)


def are_long(lengths: np.ndarray) -> bool:
    """Tell whether one copy for each sequence is quicker than arithmetic on each token."""
    return bool(lengths.sum() > _LONG_TOKENS * len(lengths))


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Join arange(start, start + length) for each start and length, end to end."""
    offsets = offsets_of(lengths)
    joined = np.repeat(starts - offsets[:-1], lengths)
    joined += np.arange(offsets[-1])
    return joined
