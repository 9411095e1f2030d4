"""Run gigatoken on byte-level BPE that splits as GPT-2 or SmolLM2 does, or by one of the known rules."""

from collections.abc import Iterator
from copy import copy
from itertools import count
from typing import Any, Self

import msgspec
import numpy as np
import tokenizers

from streampack.core.cores import usable_cores
from streampack.core.tokens import SpacedTokens, Tokens, distinct
from streampack.tokenize.engines import added, disputed, rules
from streampack.tokenize.engines.base import (
    BYTE_OF_CHARACTER,
    IS_TOKENIZERS_1,
    JOINT,
    FastEngine,
    Prepared,
    Reference,
    added_token,
    first_spare_id,
    join,
    ordinary_added_tokens,
    steps_of,
)

_MOST_INLINE_BYTES = 2 << 20  # above this, gigatoken hands a text to threads of its own, each with a cache
_BY_DIGITS = [{"type": "Digits", "individual_digits": True}]
_MADE_BY_NFC = "37E 1FEF 212A 338"  # those that it turns into ; ` K, and the stroke that it merges with < = >


class Gigatoken(FastEngine):
    library, install = "gigatoken", "gigatoken==0.10.0"
    leaves_spares = True

    @staticmethod
    def prepare(spec: dict[str, Any], reference: Reference) -> Prepared | None:
        model, tokens = spec["model"], ordinary_added_tokens(spec)
        normalizers = steps_of(spec["normalizer"])
        *splits, last = steps_of(spec["pre_tokenizer"]) or [{}]
        is_nfc = normalizers == [{"type": "NFC"}]
        if not _is_byte_level(model, last) or (normalizers and not is_nfc) or added.touch_the_joint(tokens):
            return None
        normalized = [token["content"] for token in tokens if is_nfc and token["normalized"]]
        if not all(text.isascii() for text in normalized):
            return None
        patterns = _patterns(splits, last)
        if patterns is None or (splits == _BY_DIGITS and (tokens or is_nfc or IS_TOKENIZERS_1)):  # 1.x is as fast
            return None

        spare = count(first_spare_id(spec))
        engine_tokens = [added_token(JOINT.decode(), next(spare))]
        engine_tokens += added.for_engine(tokens, lambda token: is_nfc and _may_take_a_mark(token), spare)
        if patterns == rules.DEEPSEEK:
            symbols = set(disputed.NEW_SYMBOLS_AMONG_PUNCTUATION) - {token["content"] for token in tokens}
            engine_tokens += [added_token(symbol, next(spare)) for symbol in sorted(symbols)]
        if splits == _BY_DIGITS:  # an added token for each numeral sets it apart just as well
            for numeral in _numerals():
                ids = reference.encode_one(numeral.encode())
                engine_tokens.append(added_token(numeral, ids[0] if len(ids) == 1 else next(spare)))
        absent = {chr(byte): next(spare) for byte in BYTE_OF_CHARACTER if chr(byte) not in model["vocab"]}
        changed = {
            **spec,
            "model": {**model, "vocab": {**model["vocab"], **absent}, "unk_token": None},
            "added_tokens": engine_tokens,
            "normalizer": normalizers[0] if is_nfc else None,
            "pre_tokenizer": rules.pre_tokenizer(patterns),
        }
        doubtful = disputed.for_rule(patterns)
        if is_nfc and not IS_TOKENIZERS_1:
            doubtful += disputed.NEW_MARKS
        if normalized:
            doubtful += _MADE_BY_NFC
        return Prepared(msgspec.json.encode(changed), doubtful, added.allow_cuts(tokens))

    def __init__(self, spec_json: bytes) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(spec_json)
        self._as_source = gigatoken.BytesSource  # for a list it would import awkward, which takes 0.2 s
        self._frees_gil = usable_cores() > 1
        self._is_sibling = False
        self._joint = int(self._encode(JOINT)[0])

    def sibling(self) -> Self:
        sibling = copy(self)
        sibling._is_sibling = True
        return sibling

    def _encode(self, joined: bytes) -> np.ndarray:
        if not self._frees_gil:  # the call that does copies the ids twice, which gains nothing on one core
            return self._tokenizer.encode(joined)
        if not self._is_sibling:
            return self._without_gil(joined, parallel=False)
        # A parallel call takes any free cache of a pool, and stays in this thread if it is short enough.
        parts = [self._without_gil(part, None if len(part) <= _MOST_INLINE_BYTES else False) for part in _parts(joined)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _without_gil(self, joined: bytes, parallel: bool | None) -> np.ndarray:
        """Encode while other threads run. If `parallel` is None, the call is parallel except after a fork."""
        rows, _ = self._tokenizer.encode_batch_padded(self._as_source(joined), 0, parallel=parallel)
        return rows[0]

    def encode(self, texts: list[bytes], joined: bytes) -> tuple[Tokens, list[int]]:
        ids = self._encode(joined)
        marks = (ids >= self._joint).nonzero()[0]  # joints and stand-ins
        if len(marks) == len(texts):
            return SpacedTokens(ids, marks), []
        is_joint = ids[marks] == self._joint
        joints, stand_ins = marks[is_joint], marks[~is_joint]
        if len(joints) == len(texts):
            return SpacedTokens(ids, joints), distinct(joints.searchsorted(stand_ins)).tolist()
        others = [b"" if JOINT in text else text for text in texts]
        tokens, refused = self.encode(others, join(others))
        return tokens, refused + [index for index, text in enumerate(texts) if JOINT in text]


def _parts(joined: bytes) -> Iterator[bytes]:
    """Cut joined texts into parts that gigatoken keeps in this thread, unless one text is too long for that."""
    start = 0
    while start < len(joined):
        joint = joined.rfind(JOINT, start, start + _MOST_INLINE_BYTES)
        stop = (joined.index(JOINT, start) if joint < 0 else joint) + len(JOINT)
        yield joined[start:stop]
        start = stop


def _is_byte_level(model: dict[str, Any], last_step: dict[str, Any]) -> bool:
    options = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    if "merges" not in model or any(model.get(option) for option in options):
        return False
    return last_step.get("type") == "ByteLevel" and not last_step["add_prefix_space"]


def _patterns(splits: list[dict[str, Any]], byte_level: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the split rule's patterns: none for GPT-2's, which is built in, and None for an unknown rule."""
    if byte_level.get("use_regex", True):
        return () if splits in ([], _BY_DIGITS) else None
    return rules.patterns_of(splits)


def _may_take_a_mark(token: added.Token) -> bool:
    """Tell whether NFC could merge an added token's end with the next mark, before the token is looked for."""
    return bool(token["normalized"] and token["content"][-1].isalpha())


def _numerals() -> list[str]:
    """List the numerals of `tokenizers`, whose Unicode tables are not Python's. All lie in the first two planes."""
    characters = [chr(point) for point in range(0x20000) if not 0xD800 <= point < 0xE000]
    split = tokenizers.pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("ab".join(["", *characters, ""]))
    return [piece for piece, _ in split if len(piece) == 1]
