"""Read records that are already tokenized, with their own padding, loss marks and boundaries."""

import re
from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from streampack.core.records import BadRecord, Record, lookup
from streampack.core.tokens import (
    CONTEXT,
    CONTEXT_NEXT,
    DOCUMENT,
    ID_MASK,
    NO_TOKEN,
    SPECIAL,
    SpacedTokens,
    Tokens,
    gather,
    lengths_of,
    offsets_of,
)

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_PLAIN_MASKS = ("attention_mask", "special_tokens_mask")  # which say nothing that a text could not
_KNOWN_MASKS = (*_PLAIN_MASKS, *_LOSS_MASKS, "labels", "position_ids", "seq_lengths")
_UNKNOWN_MASK = "unknown"
_NAMES_IDS = re.compile(r"(?i:(.*[_. ])?(ids|tokens))|.*[a-z](Ids|IDs|Tokens)")
_ONLY_NUMBERS = re.compile(r"[-\[\](){}\d\s,.]+")


class Framing(NamedTuple):
    """This says how a token file ends its documents, and what one that lacks a BOS or an end is given."""

    ends: tuple[int, ...] = ()  # the ids that serve as its EOS
    tail: int | None = None
    adds_bos: bool = True
    keeps_lone_ends: bool = False  # whether an end with no text before it is kept, or is an empty document


class FileIds(np.ndarray):
    """These ids are a token file's. Each slice and view of them can tell that file's framing."""

    framing: Framing

    @staticmethod
    def of(ids: np.ndarray, framing: Framing) -> FileIds:
        framed = ids.view(FileIds)
        framed.framing = framing
        return framed

    def __array_finalize__(self, source: Any) -> None:
        self.framing = getattr(source, "framing", Framing())


class Ids(bytes):
    """This document is already tokenized, and holds uint32 ids with flags."""

    framing: Framing | None = None  # if it comes from a token file


def are_among(kinds: set[type]) -> bool:
    """Tell whether any documents of these types are already tokenized."""
    return Ids in kinds or memoryview in kinds


def from_views(documents: list[Any], bos: int | None, eos: int | None) -> Tokens:
    """Join the documents of token files, without their own BOS and EOS, so that they get no second."""
    tokens = _joined(documents)
    starts, lasts = tokens.offsets[:-1], tokens.offsets[1:] - 1
    frames, is_lone = None, starts == lasts
    has_eos = has_bos = np.zeros(len(lasts), bool)
    if eos is not None:
        has_eos = tokens.ids[lasts] == eos
    if bos is not None:
        has_bos = (tokens.ids[starts] == bos) & ~(has_eos & is_lone)
    if (eos is not None and (is_lone | ~has_eos).any()) or (bos is not None and not has_bos.all()):
        framings = list(map(attrgetter("obj.framing"), documents))
        frames, has_eos = _frames(framings, has_bos, tokens.ids[lasts], is_lone, bos, eos)
    has_heads = bool(has_bos.all())
    if has_eos.all() and (has_heads or not (has_bos.any() or bos is not None)):
        bare: Tokens = SpacedTokens(tokens.ids, lasts, has_heads)
    else:
        lengths = tokens.lengths - has_bos - has_eos
        bare = Tokens(gather(tokens.ids, starts + has_bos, lengths), offsets_of(lengths))
    bare.frames = frames
    return bare


def _joined(documents: list[Any]) -> Tokens:
    if len(set(map(attrgetter("format"), documents))) > 1:  # the files' ids differ in width
        return Tokens.join(list(map(np.asarray, documents)))
    ids = np.frombuffer(b"".join(documents), np.asarray(documents[0]).dtype)
    return Tokens(ids.astype(np.uint32), offsets_of(lengths_of(documents)))


def _frames(
    framings: list[Framing],
    has_bos: np.ndarray,
    last_ids: np.ndarray,
    is_lone: np.ndarray,
    bos: int | None,
    eos: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Give the BOS and the EOS that each document is to have, and whether it has that EOS already."""
    frames = np.full((len(framings), 2), NO_TOKEN)
    has_eos = np.zeros(len(framings), bool)
    numbers = {framing: number for number, framing in enumerate(set(framings))}
    own_numbers = np.fromiter(map(numbers.__getitem__, framings), np.int64, len(framings))
    for framing, number in numbers.items():
        is_own = own_numbers == number
        if bos is not None:
            frames[is_own & (has_bos | framing.adds_bos), 0] = bos
        if eos is not None:
            frames[is_own, 1] = NO_TOKEN if framing.tail is None else framing.tail
            is_ended = is_own & np.isin(last_ids, (eos, *framing.ends))
            is_kept = is_ended & is_lone & framing.keeps_lone_ends
            frames[is_kept] = NO_TOKEN
            has_eos |= is_ended & ~is_kept
    frames[has_eos, 1] = last_ids[has_eos]
    return frames, has_eos


def view_as_ids(view: Any) -> Ids:
    document = Ids(np.array(view, np.uint32).tobytes())
    document.framing = view.obj.framing
    return document


def frame_of(document: bytes, bos: int | None, eos: int | None) -> tuple[int, int]:
    """Give the BOS and the EOS that any one document is to have."""
    if isinstance(document, Ids) and (framing := document.framing):
        ids = np.frombuffer(document, np.uint32)
        first, last = int(ids[0]) & ID_MASK, int(ids[-1]) & ID_MASK
        if framing.keeps_lone_ends and len(ids) == 1 and last in framing.ends:
            return NO_TOKEN, NO_TOKEN
        bos = bos if framing.adds_bos or first == bos else None
        if eos is not None:
            eos = last if last in (eos, *framing.ends) else framing.tail
    return NO_TOKEN if bos is None else bos, NO_TOKEN if eos is None else eos


def names_ids(field: str) -> bool:
    return _NAMES_IDS.fullmatch(field) is not None


def spells_ids(value: object, field: str) -> bool:
    """Tell whether a value is a list of ids that a table holds as text. In any other field, that is a text."""
    if not (isinstance(value, str) and names_ids(field)):
        return False
    return field.lower().endswith("ids") or _ONLY_NUMBERS.fullmatch(value) is not None


def _stem(field: object) -> str:
    return re.sub(r"[\W_]|s$", "", str(field).lower())


@lru_cache(1024)
def mask_named(field: object) -> str | None:
    """Give the usual name of a field that says something about each id, in whatever case and number it is written."""
    stem = _stem(field)
    known = {_stem(name): name for name in _KNOWN_MASKS} | {"inputmask": "attention_mask"}
    return known.get(stem) or (_UNKNOWN_MASK if stem.endswith(("mask", "lossweight")) else None)


def has_marks(fields: Iterable[str]) -> bool:
    """Tell whether a field may say what a text could not: where the loss is, or where packed documents meet."""
    return any(name != "label" and mask_named(name) not in (None, *_PLAIN_MASKS) for name in fields)


def _masks_of(record: Record, num_ids: int) -> Record:
    """Give a record's masks by their usual names. Under any other name, one must have a number for each id."""
    masks = {name: record[name] for name in _KNOWN_MASKS if name in record}
    for name, value in record.items():
        if name in masks or not (usual := mask_named(name)):
            continue
        numbers = _numbers(value)
        if numbers is None or len(numbers) != num_ids or (usual == "labels" and num_ids == 1):  # which is a class
            continue
        if usual != _UNKNOWN_MASK:
            masks.setdefault(usual, numbers)
        elif (numbers != 1).any():
            raise BadRecord(
                f"`{name}` has a number for each token, and may say which are learnt. With `transform`, "
                "rename it to `loss_mask` if 1 means that a token is learnt, or else remove it"
            )
    return masks


def marked_ids(record: Record, vocabulary_size: int) -> Ids | None:
    """Give a record's ids if they mark a loss or a boundary, which the text beside them cannot."""
    if record.get("input_ids") is None or not has_marks(record):
        return None
    document = as_ids(record, "input_ids", vocabulary_size)
    return document if (np.frombuffer(document, np.uint32) & (CONTEXT | DOCUMENT)).any() else None


def as_ids(record: Record, field: str, vocabulary_size: int) -> Ids:
    """Give a record's token ids, less those that an attention mask marks as padding."""
    given = lookup(record, field)
    ids = _numbers(given)
    if ids is None or (len(ids) and ids.dtype.kind not in "iu"):
        if isinstance(given, str):
            raise BadRecord(f"`{field}` is {given[:40]!r}, not a whole list of token ids")
        raise BadRecord(f"`{field}` is neither a string nor a list of token ids")
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocabulary_size:
        raise BadRecord(f"`{field}` has ids outside the tokenizer's {vocabulary_size:,}; use the one that made them")
    flagged, record = ids.astype(np.uint32), _masks_of(record, len(ids))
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
    document = Ids(flagged.tobytes())
    if isinstance(given, FileIds):
        document.framing = given.framing
    return document


def documents_in(record: Ids, bos: int | None, eos: int | None) -> list[np.ndarray]:
    """Give a tokenized record's documents without their BOS and EOS, so that they get no second."""
    ids = np.frombuffer(record, np.uint32)
    if record.framing:
        bos, eos = frame_of(record, bos, eos)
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
        found = _spelled(value) if isinstance(value, str) else np.asarray(value)
    except ValueError, OverflowError:  # lists of different lengths, or text that is no list
        return None
    return found if found.ndim == 1 and found.dtype.kind in "iubf" else None


def _spelled(text: str) -> np.ndarray:
    """Read whole numbers as Python, NumPy or SQL print a list of them."""
    return np.array(text.strip().strip("[](){}").replace(",", " ").split(), np.int64)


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
    given = record.get("labels")
    is_list = isinstance(given, str) and _ONLY_NUMBERS.fullmatch(given) and len(given.replace(",", " ").split()) > 1
    is_class = np.isscalar(given) and not is_list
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
