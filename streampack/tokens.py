"""How tokens travel between stages: as uint32, an id in the low 24 bits and flags above it.

Flags are set from lengths when documents are framed and packed, so no later stage compares ids,
and moving a token moves all that is known about it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ID_MASK = (1 << 24) - 1
DOCUMENT = 1 << 31  # the first token of a document, and so of a segment
SEGMENT = 1 << 30  # the first token of a segment; a row's first token is one without it
PADDING = 1 << 29
SPECIAL = 1 << 28  # BOS, EOS or another token that framing added
CONTEXT = 1 << 27  # attended to, but never a target
SECOND = 1 << 26  # in the second text of a pair


class Tokens(NamedTuple):
    """Several token sequences in one flat array: sequence i is ids[offsets[i] : offsets[i + 1]]."""

    ids: np.ndarray
    offsets: np.ndarray
    labels: np.ndarray | None = None  # 32 bits for each sequence, when it is to be classified
    cuts: np.ndarray | None = None  # the offsets of sentences, when rows are to end with one

    @classmethod
    def join(cls, sequences: Sequence[np.ndarray]) -> "Tokens":
        ids = np.concatenate([np.empty(0, np.uint32), *sequences], dtype=np.uint32, casting="unsafe")
        return cls(ids, offsets_of(np.fromiter(map(len, sequences), np.int64, len(sequences))))

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def split(self) -> list[np.ndarray]:
        offsets = self.offsets.tolist()
        return [self.ids[start:stop] for start, stop in zip(offsets, offsets[1:], strict=False)]


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """arange(start, start + length) for each pair, end to end."""
    offsets = offsets_of(lengths)
    joined = np.repeat(starts - offsets[:-1], lengths)
    joined += np.arange(offsets[-1])
    return joined
