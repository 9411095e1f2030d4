"""Build the keys that tell a model where a batch's segments lie, with no mask.

All are made from `edges`: where each segment starts in the flattened rows, and where the last one ends.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from streampack.objectives.base import Arrays


def seq_idx(edges: np.ndarray, width: int, restart_tokens: int) -> np.ndarray:
    """Give each token's segment, counting from 0 again every `restart_tokens` tokens."""
    starts = edges[:-1]
    counted = np.arange(len(starts), dtype=np.int32)
    last_restart = np.maximum.accumulate(np.where(starts % restart_tokens == 0, counted, 0))
    # Repeating each segment's number is several times quicker than a running sum over the tokens.
    return (counted - last_restart).repeat(edges[1:] - starts).reshape(-1, width)


def variable_length_keys(edges: np.ndarray, batch_tokens: int) -> Iterator[Arrays]:
    """Give each batch the boundaries that flash attention needs, over its flattened rows."""
    firsts = (edges % batch_tokens == 0).nonzero()[0]
    longest = np.maximum.reduceat(edges[1:] - edges[:-1], firsts[:-1]).tolist()
    places = edges.astype(np.int32)
    for number, ((first, last), most) in enumerate(zip(pairwise(firsts.tolist()), longest, strict=True)):
        bounds = places[first : last + 1] - number * batch_tokens
        yield {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": most, "max_length_k": most}
