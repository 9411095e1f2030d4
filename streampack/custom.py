"""Base classes for a format or an objective of your own. docs/how-to/extending.md has an example of each.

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
    """Pass an instance as `format`."""

    name: str
    """Kept in states, with the instance's attributes. Change it when the same file would give other records."""
    extensions: Sequence[str] = ()
    """The files of a folder that it reads, without the dot; all of them if there are none."""

    @abstractmethod
    def read(self, file: IO[bytes]) -> Iterable[Mapping[str, Any]]:
        """A file's records in order. It comes decompressed. Raise ValueError if it is damaged."""


@dataclass(frozen=True)
class Rows:
    """One batch's rows, as arrays of [rows, tokens]."""

    ids: np.ndarray
    is_padding: np.ndarray
    is_target: np.ndarray
    """False at padding, at each segment's first token, and where `tokenize` said so."""
    segment_ids: np.ndarray
    """Which of the row's documents each token is in, from 0."""
    position_ids: np.ndarray
    """From 0 in each segment."""
    keys: np.ndarray
    """64 random bits for each row, fixed by the seed, its step and its slot."""

    def random(self, purpose: str = "") -> np.ndarray:
        """A draw from [0, 1) for each token: the same on any topology, and others for another purpose."""
        positions = self.keys[:, None] + np.arange(self.ids.shape[1], dtype=np.uint64)
        return keyed.uniform(keyed.key(purpose), positions)


class CustomObjective:
    """Pass an instance as `objective`. Override either method, or both; the rest is as for `causal`."""

    name: str
    """Kept in states, with the instance's attributes. Change it when a record would give other tokens."""

    def tokenize(self, record: Mapping[str, Any], tokenizer: Any) -> tuple[Sequence[int], Sequence[bool]] | None:
        """A record's ids, without BOS and EOS, and whether each is a target. None drops the record.

        `tokenizer.ids(text)` gives a text's ids.
        """
        raise NotImplementedError

    def batch(self, rows: Rows) -> Mapping[str, Any]:
        """What the model takes, with `input_ids` and `labels` among it. Arrays become tensors."""
        raise NotImplementedError


def identity(custom: CustomFormat | CustomObjective) -> str:
    name = getattr(custom, "name", None)
    if not isinstance(name, str):
        raise ConfigError(f"give {type(custom).__name__} a `name`, by which saved states will know it")
    simple = (str, int, float, bool, list, tuple, dict, type(None))
    options = {key: repr(value) for key, value in vars(custom).items() if isinstance(value, simple) and key[0] != "_"}
    return keyed.digest(name, options)
