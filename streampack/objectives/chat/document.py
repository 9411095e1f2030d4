"""A lane holds a conversation as its runs in MessagePack, and tokenizes many conversations at once.

Saved states depend on the sizes of these documents, so their encoding must not change.
"""

from collections import Counter

import msgspec
import numpy as np

from streampack.core.records import as_utf8
from streampack.core.tokens import CONTEXT, SPECIAL, Tokens, lengths_of, offsets_of, ranges
from streampack.objectives.chat.runs import DROPPED_REASONING, Run
from streampack.tokenize import Tokenizer

_TEXT = -2  # in place of an id
_NO_LOSS = -1
_DECODER = msgspec.msgpack.Decoder(list[Run])


def to_document(runs: list[Run]) -> bytes:
    runs = [run for run in runs if run[0] != ""]
    try:
        return msgspec.msgpack.encode(runs)
    except UnicodeError:  # half of a surrogate pair
        return to_document([(as_utf8(item, "").decode() if isinstance(item, str) else item, at) for item, at in runs])


def to_tokens(documents: list[bytes], tokenizer: Tokenizer, counts: Counter[str], first_text: int = 0) -> Tokens:
    """Tokenize conversations, and flag the tokens that have no loss as context.

    `first_text` is the run of each conversation that the tokenizer is to take for the start of a text.
    """
    conversations = list(map(_DECODER.decode, documents))
    runs = [run for conversation in conversations for run in conversation]
    items = np.array([_TEXT if isinstance(item, str) else item for item, _ in runs], np.int32)
    starts = np.array([_NO_LOSS if start is None else start for _, start in runs], np.int32)
    texts = [(item, start) for item, start in runs if isinstance(item, str)]
    if num_dropped := int(starts[items == DROPPED_REASONING].sum()):
        counts["dropped_reasoning"] += num_dropped
    firsts = offsets_of(lengths_of(conversations))
    is_first = np.zeros(len(items), bool)
    is_first[firsts[:-1] + first_text] = True
    is_text, is_control = items == _TEXT, items >= 0

    def encode(pieces: list[bytes], is_own: np.ndarray) -> Tokens:
        return tokenizer.encode_runs(pieces, is_first[is_own].nonzero()[0].tolist())

    wholes = encode([text.encode() for text, _ in texts], is_text)
    lengths = is_control.astype(np.int64)
    lengths[is_text] = wholes.lengths
    offsets = offsets_of(lengths)
    controls = offsets[:-1][is_control]
    is_from_text = np.ones(offsets[-1], bool)
    is_from_text[controls] = False
    ids = np.empty(offsets[-1], np.uint32)
    ids[is_from_text] = wholes.ids
    ids[controls] = items[is_control] | SPECIAL

    # Where the loss starts inside a text, the ids of what comes before tell at which token.
    unscored = np.where(starts == _NO_LOSS, lengths, 0)
    is_entered = is_text & (starts > 0)
    heads = encode([text[:start].encode() for text, start in texts if start], is_entered)
    unscored[is_entered] = _common_lengths(heads, ids, offsets[:-1][is_entered], lengths[is_entered])
    flags = np.tile(np.array([CONTEXT, 0], np.uint32), len(items))
    ids |= flags.repeat(np.stack([unscored, lengths - unscored], 1).ravel())
    return Tokens(ids, offsets[firsts])


def _common_lengths(heads: Tokens, ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Count the tokens that each head shares with the start of its whole text.

    So a token that straddles the edge, such as a space joined to the answer's first word, has a loss.
    """
    lengths = np.minimum(heads.lengths, lengths)
    differs = heads.ids[ranges(heads.offsets[:-1], lengths)] != ids[ranges(starts, lengths)]
    np.minimum.at(lengths, np.repeat(np.arange(len(lengths)), lengths)[differs], ranges(0, lengths)[differs])
    return lengths
