"""Build the keys that tell a model where a batch's segments lie, with no mask.

All are made from `edges`: where each segment starts in the flattened rows, and where the last one ends.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from streampack.objectives import base
from streampack.objectives.base import Arrays


def seq_idx_by_run(edges: np.ndarray, width: int, runs: list[slice], restart_tokens: int) -> Iterator[np.ndarray]:
    """Give each token's segment for one run after another, counting from 0 again every `restart_tokens` tokens."""
    starts = edges[:-1]
    lengths = edges[1:] - starts
    counted = np.arange(len(starts), dtype=np.int32)
    last_restart = np.maximum.accumulate(np.where(starts % restart_tokens == 0, counted, 0))
    numbers = counted - last_restart
    for own in base.places_by_run(edges, width, runs):
        # Repeating each segment's number is several times quicker than a running sum over the tokens.
        yield numbers[own].repeat(lengths[own]).reshape(-1, width)


def variable_length_keys(edges: np.ndarray, batch_tokens: int) -> Iterator[Arrays]:
    """Give each batch the boundaries that flash attention needs, over its flattened rows."""
    firsts = (edges % batch_tokens == 0).nonzero()[0]
    lengths, openers = edges[1:] - edges[:-1], firsts[:-1]
    longest = np.maximum.reduceat(lengths, openers).tolist()
    # The edge between two batches is there twice: as the end of one, and as the start of the next.
    all_bounds = np.insert((edges % batch_tokens).astype(np.int32), firsts[1:], batch_tokens)
    starts = (firsts + np.arange(len(firsts))).tolist()
    for (start, stop), most in zip(pairwise(starts), longest, strict=True):
        bounds = all_bounds[start:stop]
        yield {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": most, "max_length_k": most}
