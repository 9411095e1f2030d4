"""Read records that are already tokenized, with their own padding, loss marks and boundaries."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from streampack.core.records import BadRecord, Record, lookup
from streampack.core.tokens import (
    CONTEXT,
    CONTEXT_NEXT,
    DOCUMENT,
    ID_MASK,
    SPECIAL,
    SpacedTokens,
    Tokens,
    gather,
    lengths_of,
    offsets_of,
)

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# What a text could not say: where the loss is, and where packed documents meet.
MARK_FIELDS = frozenset(("labels", *_LOSS_MASKS, "position_ids", "seq_lengths"))
MASK_FIELDS = frozenset(("attention_mask", "special_tokens_mask", *MARK_FIELDS))


class Ids(bytes):
    """This document is already tokenized, and holds uint32 ids with flags."""


def are_among(kinds: set[type]) -> bool:
    """Tell whether any documents of these types are already tokenized."""
    return Ids in kinds or memoryview in kinds


def from_views(documents: list[Any]) -> Tokens:
    """Join the documents of token files, whose ids may differ in width."""
    if len(set(map(attrgetter("format"), documents))) > 1:
        return Tokens.join(list(map(np.asarray, documents)))
    ids = np.frombuffer(b"".join(documents), np.asarray(documents[0]).dtype)
    return Tokens(ids.astype(np.uint32), offsets_of(lengths_of(documents)))


def without_frames(tokens: Tokens, bos: int | None, eos: int | None) -> Tokens:
    """Take their own BOS and EOS off sequences that have no flags and are not empty, so that they get no second."""
    starts, lasts = tokens.offsets[:-1], tokens.offsets[1:] - 1
    has_eos = has_bos = np.zeros(len(lasts), bool)
    if eos is not None:
        has_eos = tokens.ids[lasts] == eos
    if bos is not None:
        has_bos = (tokens.ids[starts] == bos) & ~(has_eos & (starts == lasts))
    num_bos = np.count_nonzero(has_bos)
    if num_bos in (0, len(lasts)) and np.count_nonzero(has_eos) == len(lasts):
        return SpacedTokens(tokens.ids, lasts, has_heads=bool(num_bos))
    lengths = tokens.lengths - has_bos - has_eos
    return Tokens(gather(tokens.ids, starts + has_bos, lengths), offsets_of(lengths))


def has_marks(fields: Iterable[str]) -> bool:
    return not MARK_FIELDS.isdisjoint(fields)


def marked_ids(record: Record, vocabulary_size: int) -> Ids | None:
    """Give a record's ids if they mark a loss or a boundary, which the text beside them cannot."""
    if record.get("input_ids") is None or not has_marks(record):
        return None
    document = as_ids(record, "input_ids", vocabulary_size)
    return document if (np.frombuffer(document, np.uint32) & (CONTEXT | DOCUMENT)).any() else None


def as_ids(record: Record, field: str, vocabulary_size: int) -> Ids:
    """Give a record's token ids, less those that an attention mask marks as padding."""
    ids = _numbers(lookup(record, field))
    if ids is None or (len(ids) and ids.dtype.kind not in "iu"):
        raise BadRecord(f"`{field}` is neither a string nor a list of token ids")
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocabulary_size:
        raise BadRecord(f"`{field}` has ids outside the tokenizer's {vocabulary_size:,}; use the one that made them")
    flagged = ids.astype(np.uint32)
    if (special := _mask(record, "special_tokens_mask", ids)) is not None:
        flagged[special != 0] |= SPECIAL
    attention = _mask(record, "attention_mask", ids)
    is_real = np.ones(len(ids), bool) if attention is None else attention != 0
    if has_marks(record):
        flagged[~_is_target(record, ids, is_real)] |= CONTEXT | CONTEXT_NEXT
    if has_marks(record) or attention is not None:
        starts = _starts(record, ids, is_real)
        flagged = flagged[is_real]
        flagged[starts] |= DOCUMENT
    return Ids(flagged.tobytes())


def documents_in(record: Ids, bos: int | None, eos: int | None) -> list[np.ndarray]:
    """Give a tokenized record's documents without their BOS and EOS, so that they get no second."""
    ids = np.frombuffer(record, np.uint32)
    if ids.max(initial=0) < DOCUMENT:
        return [_unframed(ids, bos, eos)]
    packed = np.split(ids & ~np.uint32(DOCUMENT), np.flatnonzero(ids >= DOCUMENT))
    return [_unframed(document, bos, eos) for document in packed]


def _unframed(ids: np.ndarray, bos: int | None, eos: int | None) -> np.ndarray:
    if len(ids) and ids[0] & ID_MASK == bos:
        ids = ids[1:]
    if not len(ids) or ids[-1] & ID_MASK != eos:
        return ids
    ids, is_context = ids[:-1], bool(ids[-1] & CONTEXT)
    if len(ids) and is_context != bool(ids[-1] & CONTEXT_NEXT):  # the EOS that it will get keeps this one's mark
        ids = ids.copy()
        ids[-1] ^= CONTEXT_NEXT
    return ids


def _numbers(value: object) -> np.ndarray | None:
    try:
        found = np.asarray(value)
    except ValueError:  # lists of different lengths
        return None
    return found if found.ndim == 1 and found.dtype.kind in "iubf" else None


def _mask(record: Record, field: str, ids: np.ndarray) -> np.ndarray | None:
    if record.get(field) is None:
        return None
    found = _numbers(record[field])
    if found is None or len(found) != len(ids):
        raise BadRecord(f"`{field}` is not a number for each of its {len(ids):,} token ids")
    return found


def _is_target(record: Record, ids: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    is_target = np.ones(len(ids), bool)
    for field in _LOSS_MASKS:
        if (mask := _mask(record, field, ids)) is not None:
            if ((mask != 0) & (mask != 1)).any():
                raise BadRecord(f"`{field}` weighs tokens, and a batch can only keep or ignore each: make it 0 or 1")
            is_target &= mask == 1
    is_class = np.isscalar(record.get("labels"))
    if not is_class and (labels := _mask(record, "labels", ids)) is not None:
        is_target &= _is_labelled(labels, ids, is_real)
    return is_target


def _is_labelled(labels: np.ndarray, ids: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    # Some writers shift them, so that each token's label is the next token.
    for aligned in (labels, np.concatenate([[-1], labels[:-1]])):
        is_labelled = (aligned >= 0) & is_real
        if (aligned[is_labelled] == ids[is_labelled]).all():
            return np.asarray(is_labelled)
    raise BadRecord("its `labels` are not its token ids, so they mark no loss; remove them with `transform`")


def _starts(record: Record, ids: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Find where, among the tokens that are not padding, a further document starts."""
    is_start = np.zeros(len(ids), bool)
    if record.get("seq_lengths") is not None:
        lengths = _numbers(record["seq_lengths"])
        if lengths is None or (lengths < 0).any() or lengths.sum() not in (len(ids), is_real.sum()):
            raise BadRecord(f"its `seq_lengths` do not add up to its {len(ids):,} token ids")
        places = np.arange(len(ids)) if lengths.sum() == len(ids) else np.flatnonzero(is_real)
        ends = np.cumsum(lengths, dtype=np.int64)
        is_start[places[ends[ends < len(places)]]] = True
    is_start = is_start[is_real]
    if (positions := _mask(record, "position_ids", ids)) is not None:
        positions = positions[is_real]
        is_start[1:] |= positions[1:] <= positions[:-1]
    if (attention := _mask(record, "attention_mask", ids)) is not None:  # some number the documents: 1 1 2 2 2 0
        attention = attention[is_real]
        is_start[1:] |= attention[1:] != attention[:-1]
    return np.flatnonzero(is_start[1:]) + 1
