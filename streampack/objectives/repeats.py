"""`max_repeats` takes the loss off stretches in which a few tokens come over and over, a cause of loss spikes."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streampack.core.tokens import ID_MASK, PADDING
from streampack.objectives import base
from streampack.objectives.base import Arrays

LONGEST_PERIOD = 13
_SAMPLES_IN_STRETCH = 4


def drop_repeats(batch: Arrays, rows: np.ndarray, max_repeats: int, ignore_index: int) -> np.ndarray:
    """Ignore a batch's labels in each repeated stretch of its rows, and count the targets that each row loses."""
    _, labels = base.inputs_and_labels(batch)
    first = 1 if "targets" in batch else 0  # the column of the rows that the first label stands for
    width = labels.size // len(rows)
    is_repeated = _in_repeated_stretch(rows[:, : first + width], max_repeats)[:, first:]
    if not is_repeated.any():
        return np.zeros(len(rows), np.int64)
    is_lost = is_repeated.reshape(labels.shape) & (labels != ignore_index)
    labels[is_lost] = ignore_index
    if "labels" in batch and (labels == ignore_index).all():
        batch["num_items_in_batch"] = 1  # transformers then divides by this, not by zero
    return is_lost.reshape(len(rows), width).sum(axis=1)


def _in_repeated_stretch(rows: np.ndarray, max_repeats: int) -> np.ndarray:
    """Mark each token of a stretch, within one segment, that holds its first tokens `max_repeats` times or more."""
    lengths = np.diff(base.segment_edges(rows))
    # Each id gets the low bits of its segment's number, so that no token equals one in a segment nearby.
    segments = np.arange(len(lengths), dtype=np.uint32) << ID_MASK.bit_length()
    tokens = (rows & ID_MASK).ravel() | segments.repeat(lengths)
    is_text = (rows & PADDING == 0).ravel()
    found = np.zeros(rows.size, bool)
    for period in _likely_periods(tokens, is_text, min(LONGEST_PERIOD, rows.shape[1] // max_repeats), max_repeats):
        # Narrow this down to the places from which enough tokens in a row each come again one period later.
        is_start = (tokens[period:] == tokens[:-period]) & is_text[period:]
        for distance in _doubling(period * (max_repeats - 1)):
            is_start = is_start[distance:] & is_start[:-distance]
            if not is_start.any():
                break
        else:
            is_covered = np.pad(is_start, (0, rows.size - len(is_start)))
            for distance in _doubling(period * max_repeats):
                is_covered[distance:] |= is_covered[:-distance]
            found |= is_covered
    return found.reshape(rows.shape)


def _likely_periods(tokens: np.ndarray, is_text: np.ndarray, longest: int, max_repeats: int) -> list[int]:
    """Rule out most periods by a sample of the tokens.

    In a stretch, at least `max_repeats - 1` tokens in a row equal the one a period before, so several samples do.
    """
    num_samples = min(_SAMPLES_IN_STRETCH, max_repeats - 1)
    stride = (max_repeats - 1) // num_samples
    # Row p has the token p places before each sample.
    earlier = sliding_window_view(np.concatenate([tokens[:longest], tokens]), len(tokens))[::-1, ::stride].copy()
    has_repeat = (earlier[1:] == earlier[0]) & is_text[::stride]
    for distance in _doubling(num_samples):
        has_repeat = has_repeat[:, distance:] & has_repeat[:, :-distance]
    return (1 + has_repeat.any(axis=1).nonzero()[0]).tolist()


def _doubling(length: int) -> Iterator[int]:
    """Give the distances by which a window of one token, joined with its own shifted copy, grows to this length."""
    reached = 1
    while reached < length:
        distance = min(reached, length - reached)
        yield distance
        reached += distance
