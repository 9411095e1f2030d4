"""What a lane holds of a conversation, in a form that many can be tokenized from at once."""

from bisect import bisect_right
from collections import Counter
from functools import partial
from itertools import chain
from operator import attrgetter

import msgspec
import numpy as np

from streampack.core.records import Composed, as_utf8
from streampack.core.tokens import CONTEXT, SPECIAL, Tokens, lengths_of, offsets_of, ranges
from streampack.objectives.chat.runs import DROPPED_REASONING, Run
from streampack.tokenize import Tokenizer

_TEXT = -2  # in place of an id
_NO_LOSS = -1
_MARK_BYTES = 8
# What MessagePack puts before a text of some length: a byte more from each of these on.
header_bytes = partial(bisect_right, (0, 1 << 5, 1 << 8, 1 << 16, 1 << 16))


class Written(Composed, gc=False):
    """Its size and its bytes are those of its runs in MessagePack, by which saved states know it."""

    marks: bytes  # for each run, two int32: its id, and where its loss starts
    texts: tuple[bytes, ...]  # which, unlike a list, the garbage collector soon stops visiting
    heads: tuple[bytes, ...]  # of the texts inside which a loss starts: what comes before it

    def __bytes__(self) -> bytes:
        texts = map(bytes.decode, self.texts)
        runs = []
        for item, start in _as_pairs(self.marks).tolist():
            runs.append((next(texts) if item == _TEXT else item, None if start == _NO_LOSS else start))
        return msgspec.msgpack.encode(runs)


def _as_pairs(marks: bytes) -> np.ndarray:
    return np.frombuffer(marks, np.int32).reshape(-1, 2)


def to_document(runs: list[Run]) -> Written:
    runs = [run for run in runs if run[0] != ""]
    try:
        size = len(msgspec.msgpack.encode(runs))
    except UnicodeError:  # half of a surrogate pair
        return to_document([(as_utf8(item, "").decode() if isinstance(item, str) else item, at) for item, at in runs])
    marks, texts, heads = [], [], []
    for item, start in runs:
        if isinstance(item, str):
            texts.append(item.encode())
            if start:
                heads.append(item[:start].encode())
        marks += [_TEXT if isinstance(item, str) else item, _NO_LOSS if start is None else start]
    return Written(size, np.array(marks, np.int32).tobytes(), tuple(texts), tuple(heads))


def to_tokens(documents: list[Written], tokenizer: Tokenizer, counts: Counter[str], first_text: int = 0) -> Tokens:
    """`first_text` is the run of each conversation that the tokenizer is to take for the start of a text."""
    marks = list(map(attrgetter("marks"), documents))
    items, starts = _as_pairs(b"".join(marks)).T
    if num_dropped := int(starts[items == DROPPED_REASONING].sum()):
        counts["dropped_reasoning"] += num_dropped
    firsts = offsets_of(lengths_of(marks) // _MARK_BYTES)
    is_first = np.zeros(len(items), bool)
    is_first[firsts[:-1] + first_text] = True
    is_text, is_control = items == _TEXT, items >= 0

    def encode(name: str, is_own: np.ndarray) -> Tokens:
        texts = list(chain.from_iterable(map(attrgetter(name), documents)))
        return tokenizer.encode_runs(texts, is_first[is_own].nonzero()[0].tolist())

    wholes = encode("texts", is_text)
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
    heads = encode("heads", is_entered)
    unscored[is_entered] = _common_lengths(heads, ids, offsets[:-1][is_entered], lengths[is_entered])
    flags = np.tile(np.array([CONTEXT, 0], np.uint32), len(items))
    ids |= flags.repeat(np.stack([unscored, lengths - unscored], 1).ravel())
    return Tokens(ids, offsets[firsts])


def _common_lengths(heads: Tokens, ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A token that straddles the edge, such as a space joined to the answer's first word, comes after it."""
    lengths = np.minimum(heads.lengths, lengths)
    differs = heads.ids[ranges(heads.offsets[:-1], lengths)] != ids[ranges(starts, lengths)]
    np.minimum.at(lengths, np.repeat(np.arange(len(lengths)), lengths)[differs], ranges(0, lengths)[differs])
    return lengths
