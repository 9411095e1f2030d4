"""Rows carry their tokens' flags and their random keys on their way to batches."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from streampack.core.tokens import ID_MASK

RowKeys = Callable[[], np.ndarray]  # 64 random bits for each row, fixed by its step and slot
Flagged = tuple[np.ndarray, np.ndarray]  # the places of the flagged tokens in the flattened rows, and those tokens
_SAMPLE_STRIDE = 1009  # a prime, so that it keeps to no column
_FEW_FLAGS = 1 / 16  # up to this share of the tokens, visiting each is quicker than a pass over all


class FlaggedRows:
    """These rows find their flagged tokens once, for the objective and the counts. Most text has few of them."""

    def __init__(self, tokens: np.ndarray, keys: RowKeys) -> None:
        self.tokens = tokens
        self.keys = keys

    @cached_property
    def few_flagged(self) -> Flagged | None:
        """These are the places and the values of the flagged tokens, or None if there are many."""
        flat = self.tokens.reshape(-1)
        is_flagged = flat > ID_MASK
        sample = is_flagged[::_SAMPLE_STRIDE]
        if np.count_nonzero(sample) > _FEW_FLAGS * len(sample):
            return None
        places = is_flagged.nonzero()[0]
        return places, flat[places]

    def flagged_in(self, is_chosen: np.ndarray, width: int) -> np.ndarray:
        """Return the flagged tokens in the first `width` columns of the chosen rows, perhaps among other tokens."""
        if width < self.tokens.shape[1] or not self.few_flagged:
            return self.tokens[slice(None) if is_chosen.all() else is_chosen, :width]
        places, tokens = self.few_flagged
        return tokens[is_chosen[places // width]]
