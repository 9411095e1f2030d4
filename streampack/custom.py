"""Subclass these to make a format or an objective of your own. docs/how-to/extending.md shows both.

What you write must give the same result for the same input, and be picklable for spawned workers.
Ranks, workers and exact resume then come for free; `streampack.testing.check_promises` shows that they do.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from streampack.core import keyed
from streampack.errors import ConfigError


class CustomFormat(ABC):
    """Subclass this to read a kind of file of your own, and pass an instance as `format`."""

    name: str
    """States keep this name and the instance's attributes. Change it when a file would give other records."""
    extensions: Sequence[str] = ()
    """The format reads a folder's files with these extensions (without the dot), or all if none are given."""

    @abstractmethod
    def read(self, file: IO[bytes]) -> Iterable[Mapping[str, Any]]:
        """Yield the records of an already decompressed file in order. Raise ValueError if it is damaged."""


@dataclass(frozen=True)
class Rows:
    """An objective gets one batch's rows as these arrays of [rows, tokens]."""

    ids: np.ndarray
    is_padding: np.ndarray
    is_target: np.ndarray
    """This is False at padding, at each segment's first token, and where `tokenize` said so."""
    segment_ids: np.ndarray
    """These say which of the row's documents each token is in, counted from 0."""
    position_ids: np.ndarray
    """The positions count from 0 in each segment."""
    keys: np.ndarray
    """Each row has 64 random bits, which the seed, its step and its slot fix."""

    def random(self, purpose: str = "") -> np.ndarray:
        """Draw a number from [0, 1) for each token. The draws are the same on any topology, and differ by purpose."""
        positions = self.keys[:, None] + np.arange(self.ids.shape[1], dtype=np.uint64)
        return keyed.uniform(keyed.key(purpose), positions)


class CustomObjective:
    """Subclass this and pass an instance as `objective`. A method that you leave alone works as for `causal`."""

    name: str
    """States keep this name and the instance's attributes. Change it when a record would give other tokens."""

    def tokenize(self, record: Mapping[str, Any], tokenizer: Any) -> tuple[Sequence[int], Sequence[bool]] | None:
        """Return a record's ids, without BOS and EOS, and whether each is a target. Return None to drop the record.

        `tokenizer.ids(text)` gives a text's ids.
        """
        raise NotImplementedError

    def batch(self, rows: Rows) -> Mapping[str, Any]:
        """Return what the model takes, with `input_ids` and `labels` among it. Arrays become tensors."""
        raise NotImplementedError


def identity(custom: CustomFormat | CustomObjective) -> str:
    name = getattr(custom, "name", None)
    if not isinstance(name, str):
        raise ConfigError(f"give {type(custom).__name__} a `name`, by which saved states will know it")
    simple = (str, int, float, bool, list, tuple, dict, type(None))
    options = {key: repr(value) for key, value in vars(custom).items() if isinstance(value, simple) and key[0] != "_"}
    return keyed.digest(name, options)
