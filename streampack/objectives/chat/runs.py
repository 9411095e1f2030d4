"""A lane keeps a conversation as *runs*: control tokens, and the texts between them."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

import msgspec
import numpy as np

from streampack.core.records import as_utf8
from streampack.core.tokens import CONTEXT, SPECIAL, Tokens, lengths_of, offsets_of, ranges
from streampack.objectives.chat.masking import Span
from streampack.tokenize import Tokenizer

# A control token's id or a text, and how many of its characters come before the loss starts, if it does.
# Buffers are cut by their documents' sizes, so saved states fix this form.
Run = tuple[int | str, int | None]
DROPPED_REASONING = -1  # in place of an id: the last run, which only carries a count

_decode = msgspec.msgpack.Decoder(list[Run]).decode


def cut(text: str, learnt: list[Span], control: re.Pattern[str], ids: Mapping[str, int]) -> list[Run]:
    """`learnt` is in order."""
    controls = {found.start(): found[0] for found in control.finditer(text)}
    stops = {start + len(name) for start, name in controls.items()}
    edges = sorted({0, len(text), *controls, *stops, *(span.stop for span in learnt)})
    runs: list[Run] = []
    spans = iter(learnt)
    span = next(spans, None)
    for start, stop in pairwise(edges):
        while span and span.stop <= start:
            span = next(spans, None)
        loss_start = max(0, span.start - start) if span and span.start < stop else None
        if start in controls:
            runs.append((ids[controls[start]], None if loss_start is None else 0))
        else:
            runs.append((text[start:stop], loss_start))
    return runs


def without_breaks(runs: list[Run], special_break: str, tag_break: str) -> list[Run]:
    """No text can spell a special token. To keep one from spelling a tag, it is cut in two there."""
    mended: list[Run] = []
    for item, start in runs:
        if isinstance(item, int):
            mended.append((item, start))
            continue
        for piece in item.split(tag_break):
            is_learnt = start is not None and start < len(piece)
            own_start = len(piece[:start].replace(special_break, "")) if is_learnt else None
            mended.append((piece.replace(special_break, ""), own_start))
            if start is not None:
                start = max(0, start - len(piece) - 1)
    return mended


def stripped(runs: list[Run], stripping: Mapping[int, tuple[bool, bool]]) -> list[Run]:
    """Some control tokens swallow the white space beside them."""

    def swallows(at: int, side: int) -> bool:
        token = runs[at][0] if 0 <= at < len(runs) else None
        return isinstance(token, int) and token in stripping and stripping[token][side]

    kept: list[Run] = []
    for at, (item, start) in enumerate(runs):
        if isinstance(item, str):
            if swallows(at - 1, side=1):
                start = start and max(0, start - len(item) + len(item.lstrip()))
                item = item.lstrip()
            if swallows(at + 1, side=0):
                item = item.rstrip()
        kept.append((item, start))
    return kept


def to_document(runs: list[Run]) -> bytes:
    runs = [run for run in runs if run[0] != ""]
    try:
        return msgspec.msgpack.encode(runs)
    except UnicodeError:  # half of a surrogate pair
        return to_document([(as_utf8(item, "").decode() if isinstance(item, str) else item, at) for item, at in runs])


def to_tokens(documents: list[bytes], tokenizer: Tokenizer, counts: Counter[str], first_text: int = 0) -> Tokens:
    """`first_text` is the run of each conversation that the tokenizer is to take for the start of a text."""
    conversations = list(map(_decode, documents))
    for conversation in conversations:
        if conversation[-1][0] == DROPPED_REASONING:
            counts["dropped_reasoning"] += conversation.pop()[1] or 0
    items = [item for conversation in conversations for item, _ in conversation]
    starts = np.array([-1 if start is None else start for conversation in conversations for _, start in conversation])
    firsts = offsets_of(lengths_of(conversations))
    is_first = np.zeros(len(items), bool)
    is_first[firsts[:-1] + first_text] = True
    is_text = np.array([type(item) is str for item in items])

    def encode(places: np.ndarray, texts: list[str]) -> Tokens:
        return tokenizer.encode_runs(list(map(str.encode, texts)), is_first[places].nonzero()[0].tolist())

    texts = is_text.nonzero()[0]
    wholes = encode(texts, [item for item in items if type(item) is str])
    lengths = np.ones(len(items), np.int64)
    lengths[texts] = wholes.lengths
    offsets = offsets_of(lengths)
    controls = np.array([item for item in items if type(item) is int], np.uint32) | SPECIAL
    ids = np.insert(wholes.ids, offsets[:-1][~is_text] - np.arange(len(controls)), controls)

    # Where the loss starts inside a text, the ids of what comes before tell at which token.
    unscored = np.where(starts < 0, lengths, 0)
    entered = (starts > 0).nonzero()[0]
    heads = encode(entered, [str(items[at])[: starts[at]] for at in entered.tolist()])
    unscored[entered] = _common_lengths(heads, ids, offsets[entered], lengths[entered])
    is_context = np.repeat(np.tile([True, False], len(items)), np.stack([unscored, lengths - unscored], 1).ravel())
    ids |= is_context * np.uint32(CONTEXT)
    return Tokens(ids, offsets[firsts])


def _common_lengths(heads: Tokens, ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A token that straddles the edge, such as a space joined to the answer's first word, comes after it."""
    lengths = np.minimum(heads.lengths, lengths)
    differs = heads.ids[ranges(heads.offsets[:-1], lengths)] != ids[ranges(starts, lengths)]
    np.minimum.at(lengths, np.repeat(np.arange(len(lengths)), lengths)[differs], ranges(0, lengths)[differs])
    return lengths
