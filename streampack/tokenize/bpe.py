"""gigatoken, for byte-level BPE that splits as GPT-2, Llama 3, Qwen or SmolLM2 does."""

import json
from itertools import count
from typing import Any

import numpy as np
import tokenizers

from streampack.core.tokens import SpacedTokens, Tokens
from streampack.tokenize import disputed
from streampack.tokenize.engines import (
    BYTE_OF_CHARACTER,
    IS_TOKENIZERS_1,
    JOINT,
    FastEngine,
    Prepared,
    Reference,
    added_token,
    ordinary_added_tokens,
)

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
_BY_PATTERN = [
    [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
    for pattern in (LLAMA3_PATTERN, QWEN_PATTERN)
]
_BY_DIGITS = [{"type": "Digits", "individual_digits": True}]


class Gigatoken(FastEngine):
    library, install = "gigatoken", "gigatoken==0.10.0"

    @staticmethod
    def prepare(spec: dict[str, Any], reference: Reference) -> Prepared | None:
        model, added, pre_tokenizer = spec["model"], ordinary_added_tokens(spec), spec["pre_tokenizer"] or {}
        *splits, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
        is_nfc = spec["normalizer"] == {"type": "NFC"}
        options = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
        if (
            "merges" not in model
            or any(model.get(option) for option in options)
            or last.get("type") != "ByteLevel"
            or last["add_prefix_space"]
            or splits not in ([[], _BY_DIGITS] if last.get("use_regex", True) else _BY_PATTERN)
            or (splits == _BY_DIGITS and (added or is_nfc or IS_TOKENIZERS_1))  # 1.x is as fast by itself
            or not (spec["normalizer"] is None or is_nfc)
            or not all(_is_plain(token, is_nfc) for token in added)
            # tokenizers matches the two kinds in two passes, gigatoken in one.
            or len({token["normalized"] for token in added}) > 1
        ):
            return None
        # Ids after the joint's are stand-ins, which send their document to tokenizers.
        spare = count(max(*model["vocab"].values(), *(token["id"] for token in spec["added_tokens"])) + 1)
        added.append(added_token(JOINT.decode(), next(spare), any(token["normalized"] for token in added)))
        absent = {chr(byte): next(spare) for byte in BYTE_OF_CHARACTER if chr(byte) not in model["vocab"]}
        doubtful = disputed.NEW_LETTERS + (disputed.NEW_MARKS if is_nfc and not IS_TOKENIZERS_1 else "")
        if splits == _BY_DIGITS:  # an added token for each numeral sets it apart just as well
            for numeral in _numerals():
                ids = reference.encode_one(numeral.encode())
                added.append(added_token(numeral, ids[0] if len(ids) == 1 else next(spare)))
            pre_tokenizer = last
        model = {**model, "vocab": {**model["vocab"], **absent}}
        changed = {**spec, "model": model, "added_tokens": added, "pre_tokenizer": pre_tokenizer}
        return Prepared(json.dumps(changed), doubtful)

    def __init__(self, spec_json: str) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(spec_json)
        self._joint = int(self._encode([b""])[0])

    def _encode(self, texts: list[bytes]) -> np.ndarray:
        """Through the one call that frees the GIL and gives a plain array."""
        return self._tokenizer.encode_batch_padded([JOINT.join([*texts, b""])], 0, parallel=False)[0][0]

    def encode(self, texts: list[bytes]) -> tuple[Tokens, list[int]]:
        ids = self._encode(texts)
        marks = (ids >= self._joint).nonzero()[0]
        if len(marks) == len(texts):
            return SpacedTokens(ids, marks), []
        joints = marks[ids[marks] == self._joint]
        if len(joints) == len(texts):
            return SpacedTokens(ids, joints), np.unique(joints.searchsorted(marks[ids[marks] > self._joint])).tolist()
        tokens, refused = self.encode([b"" if JOINT in text else text for text in texts])
        return tokens, refused + [index for index, text in enumerate(texts) if JOINT in text]


def _is_plain(token: dict[str, Any], is_nfc: bool) -> bool:
    text = token["content"]
    if token["lstrip"] or token["rstrip"] or token["single_word"] or set(text) & set(JOINT.decode()):
        return False
    # NFC must neither make it out of other characters, nor merge its end with a mark.
    is_stable = text.isascii() and not set(text) & set("K;`") and not (text[-1].isalpha() or text[-1] in "<=>")
    return is_stable or not (is_nfc and token["normalized"])


def _numerals() -> list[str]:
    """Asked of tokenizers, whose Unicode tables are not Python's. All lie in the first two planes."""
    characters = [chr(point) for point in range(0x20000) if not 0xD800 <= point < 0xE000]
    split = tokenizers.pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("ab".join(["", *characters, ""]))
    return [piece for piece, _ in split if len(piece) == 1]
