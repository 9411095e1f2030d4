"""The engines: `tokenizers`, which defines the right ids, and faster ones for the cases they get right.

A fast engine accepts more than it implements, so each comes with a list of what the differential
tests cover. Anything else stays with `tokenizers`.
"""

import json
from abc import ABC, abstractmethod
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import tokenizers

from streampack.tokenize import disputed
from streampack.tokens import SpacedTokens, Tokens, offsets_of

IS_TOKENIZERS_1 = hasattr(tokenizers.Tokenizer, "compile")

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")

_JOINT = b"\x1e\x00\x1f"


def load(spec_json: str) -> Any:
    loaded: Any = tokenizers.Tokenizer.from_str(spec_json)
    return loaded.compile() if IS_TOKENIZERS_1 else loaded


class Reference:
    """The installed `tokenizers`, 0.23 or 1.x."""

    name = f"tokenizers {tokenizers.__version__}"

    def __init__(self, spec_json: str) -> None:
        self.tokenizer = load(spec_json)
        if not IS_TOKENIZERS_1:
            self.tokenizer.encode_special_tokens = True

    def encode(self, texts: list[bytes]) -> Tokens:
        strings = [text.decode() for text in texts]
        if IS_TOKENIZERS_1:
            found = self.tokenizer.encode_batch(strings, add_special_tokens=False, encode_special_tokens=True)
            return Tokens.join([np.from_dlpack(encoding.ids_dlpack) for encoding in found])
        found = self.tokenizer.encode_batch_fast(strings, add_special_tokens=False)
        offsets = offsets_of(np.fromiter(map(len, found), np.int64, len(found)))
        return Tokens(np.fromiter(chain.from_iterable(e.ids for e in found), np.uint32, offsets[-1]), offsets)

    def encode_one(self, text: bytes) -> list[int]:
        """Unlike `encode`, this never starts the library's thread pool."""
        options = {"encode_special_tokens": True} if IS_TOKENIZERS_1 else {}
        return list(self.tokenizer.encode(text.decode(), add_special_tokens=False, **options).ids)


class FastEngine(ABC):
    """One instance serves one thread at a time, and caches words without bound."""

    library: ClassVar[str]
    install: ClassVar[str]

    @staticmethod
    @abstractmethod
    def prepare(spec: dict[str, Any]) -> tuple[str, str] | None:
        """The JSON to build it from and its disputed code points, or None if `spec` is not covered."""

    @abstractmethod
    def __init__(self, spec_json: str) -> None: ...

    @abstractmethod
    def encode(self, texts: list[bytes]) -> tuple[Tokens, list[int]]:
        """The ids, and the indices of any texts that it could not do."""


class Gigatoken(FastEngine):
    library, install = "gigatoken", "gigatoken==0.10.0"

    @staticmethod
    def prepare(spec: dict[str, Any]) -> tuple[str, str] | None:
        model, added = spec["model"], _ordinary_added_tokens(spec)
        is_nfc = spec["normalizer"] == {"type": "NFC"}
        options = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
        if (
            "merges" not in model
            or any(model.get(option) for option in options)
            or not _splits_like_gpt2_llama3_or_qwen(spec["pre_tokenizer"])
            or not (spec["normalizer"] is None or is_nfc)
            or any(not set(_JOINT.decode()).isdisjoint(token["content"]) for token in added)
            or any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in added)
            # tokenizers matches the two kinds in two passes, gigatoken in one.
            or len({token["normalized"] for token in added}) > 1
            or (is_nfc and any(t["normalized"] and not _survives_nfc(t["content"]) for t in added))
        ):
            return None
        doubtful = disputed.NEW_LETTERS + (disputed.NEW_MARKS if is_nfc and not IS_TOKENIZERS_1 else "")
        flags = dict.fromkeys(("special", "lstrip", "rstrip", "single_word"), False)
        joint = {
            "id": max(*model["vocab"].values(), *(token["id"] for token in spec["added_tokens"])) + 1,
            "content": _JOINT.decode(),
            "normalized": any(token["normalized"] for token in added),
        }
        return json.dumps({**spec, "added_tokens": [*added, {**flags, **joint}]}), doubtful

    def __init__(self, spec_json: str) -> None:
        import gigatoken

        self._tokenizer = gigatoken.Tokenizer.from_json(spec_json)
        self._joint_id = self._tokenizer.vocab_size - 1

    def encode(self, texts: list[bytes]) -> tuple[Tokens, list[int]]:
        """As one text with joints, through the one call that frees the GIL and gives a plain array."""
        ids = self._tokenizer.encode_batch_padded([_JOINT.join([*texts, b""])], 0, parallel=False)[0][0]
        joints = (ids == self._joint_id).nonzero()[0]
        if len(joints) == len(texts):
            return SpacedTokens(ids, joints), []
        refused = [index for index, text in enumerate(texts) if _JOINT in text]
        return self.encode([b"" if _JOINT in text else text for text in texts])[0], refused


class Nanotoken(FastEngine):
    library, install = "nanotoken", "nanotoken, which is streampack's `wordpiece` extra"

    @staticmethod
    def prepare(spec: dict[str, Any]) -> tuple[str, str] | None:
        if (
            "max_input_chars_per_word" not in spec["model"]
            or (spec["normalizer"] or {}).get("type") != "BertNormalizer"
            or not (spec["normalizer"]["clean_text"] and spec["normalizer"]["handle_chinese_chars"])
            or spec["pre_tokenizer"] != {"type": "BertPreTokenizer"}
            or _ordinary_added_tokens(spec)
        ):
            return None
        doubtful = disputed.NEW_PUNCTUATION if IS_TOKENIZERS_1 else ""
        return json.dumps({**spec, "added_tokens": []}), doubtful

    def __init__(self, spec_json: str) -> None:
        import nanotoken

        self._backend = nanotoken.WordPieceTokenizer.from_json(spec_json)

    def encode(self, texts: list[bytes]) -> tuple[Tokens, list[int]]:
        return Tokens(*self._backend.encode_batch(texts, add_special_tokens=False, parallel=False)), []


FAST_ENGINES: tuple[type[FastEngine], ...] = (Gigatoken, Nanotoken)


def _ordinary_added_tokens(spec: dict[str, Any]) -> list[dict[str, Any]]:
    return [token for token in spec["added_tokens"] if not token["special"]]


def _splits_like_gpt2_llama3_or_qwen(pre_tokenizer: dict[str, Any] | None) -> bool:
    *splits, last = (pre_tokenizer or {}).get("pretokenizers") or [pre_tokenizer or {}]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return False
    if last.get("use_regex", True):
        return not splits
    return any(
        splits == [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
        for pattern in (LLAMA3_PATTERN, QWEN_PATTERN)
    )


def _survives_nfc(token: str) -> bool:
    """Whether NFC can neither make this token out of other characters nor merge its end with a mark."""
    return token.isascii() and not set(token) & set("K;`") and not (token[-1].isalpha() or token[-1] in "<=>")
