"""Join the tokens of a pair's two conversations into one document."""

import numpy as np

from streampack.core.tokens import CONTEXT, FORK, ID_MASK, SECOND, SEGMENT, Tokens, gather, offsets_of, ranges


def joined(sides: Tokens, shares_prompt: bool) -> Tokens:
    """Make one sequence of each chosen conversation and the rejected one after it. This uses `sides` up.

    A pair comes out empty if one of its answers has no target.
    """
    starts, lengths = sides.offsets[:-1].copy(), sides.lengths
    sides.ids[starts] |= CONTEXT  # nothing comes before it to predict it
    targets = np.append(np.flatnonzero(sides.ids & CONTEXT == 0), len(sides.ids))
    prompt_lengths = targets[targets.searchsorted(starts)] - starts
    has_answers = (prompt_lengths < lengths).reshape(-1, 2).all(axis=1)
    if shares_prompt:
        shortest_prompts = np.minimum(prompt_lengths, lengths).reshape(-1, 2).min(axis=1)
        # The prompt's last token stays on both sides, so that each answer's first target has a logit.
        num_shared = np.maximum(_num_alike(sides.ids, starts[::2], starts[1::2], shortest_prompts) - 1, 0)
        sides.ids[starts[::2] + num_shared] |= FORK
        starts[1::2] += num_shared
        lengths[1::2] -= num_shared
    else:
        seconds = starts[1::2]
        sides.ids[seconds] |= SEGMENT
    lengths *= has_answers.repeat(2)
    ids = gather(sides.ids, starts, lengths)
    ids |= np.tile(np.array([0, SECOND], np.uint32), len(has_answers)).repeat(lengths)
    return Tokens(ids, offsets_of(lengths)[::2])


def _num_alike(ids: np.ndarray, firsts: np.ndarray, seconds: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Count the tokens that two sequences start with alike. A template may write a prompt to suit its answer."""
    differs = (ids[ranges(firsts, limits)] ^ ids[ranges(seconds, limits)]) & ID_MASK != 0
    counts = limits.copy()
    np.minimum.at(counts, np.arange(len(limits)).repeat(limits)[differs], ranges(0, limits)[differs])
    return counts
