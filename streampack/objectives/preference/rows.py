"""Find the pairs in a batch's rows, by their tokens' flags. Places are those of the flattened rows."""

import numpy as np

from streampack.core.tokens import DOCUMENT, FORK, SECOND
from streampack.packing.pairs import VALUE_NAMES


def pair_starts(rows: np.ndarray) -> np.ndarray:
    return np.flatnonzero(rows & DOCUMENT)


def branches(rows: np.ndarray) -> np.ndarray:
    """Give each pair's start, the end of the keys that its rejected branch shares, and that branch's start."""
    is_rejected = rows.ravel() & SECOND != 0
    branch_starts = np.flatnonzero(is_rejected[1:] & ~is_rejected[:-1]) + 1
    return np.stack([pair_starts(rows), np.flatnonzero(rows & FORK), branch_starts], axis=1).astype(np.int32)


def skipped(rows: np.ndarray) -> np.ndarray:
    """For each token of a rejected branch, count the chosen branch's tokens, which it neither sees nor counts."""
    _, forks, branch_starts = branches(rows).T
    counts = np.zeros(rows.size, np.int64)
    is_rejected = np.flatnonzero(rows & SECOND)
    counts[is_rejected] = (branch_starts - forks)[branch_starts.searchsorted(is_rejected, "right") - 1]
    return counts.reshape(rows.shape)


def in_chosen_branch(rows: np.ndarray) -> np.ndarray:
    """Mark the tokens that are hidden from their pair's rejected branch."""
    _, forks, branch_starts = branches(rows).T
    steps = np.zeros(rows.size, np.int8)
    steps[forks], steps[branch_starts] = 1, -1
    return steps.cumsum().astype(bool).reshape(rows.shape)


def answer_places(rows: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    """Give the places of the answers' targets as [2, pairs, longest], the chosen first, and padded with -1."""
    starts, targets = pair_starts(rows), np.flatnonzero(is_target)
    pairs = starts.searchsorted(targets, "right") - 1
    sides = (rows.ravel()[targets] & SECOND != 0).astype(np.int64)
    answers = 2 * pairs + sides  # which rise along the rows
    columns = np.arange(len(targets)) - answers.searchsorted(answers)
    places = np.full((2, len(starts), columns.max(initial=-1) + 1), -1)
    places[sides, pairs, columns] = targets
    return places


def values_of(wide_rows: np.ndarray) -> dict[str, np.ndarray]:
    """Read the pairs' numbers from rows that still have their further columns.

    A missing margin is 0 beside others. Reference log-probabilities are given only if every pair has them.
    """
    rows, stored = np.hsplit(wide_rows, 2)
    places = pair_starts(rows) + np.arange(len(VALUE_NAMES))[:, None]
    margins, *references = stored.ravel()[places].astype(np.uint32).view(np.float32)
    values = {}
    if not np.isnan(margins).all():
        values["margin"] = np.nan_to_num(margins)
    if len(margins) and not np.isnan(references).any():
        values.update(zip(VALUE_NAMES[1:], references, strict=True))
    return values
