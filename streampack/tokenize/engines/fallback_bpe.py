"""Run gigatoken on SentencePiece's BPE with byte fallback, as Llama 2, Mistral, Phi-3 and Gemma publish it."""

from itertools import count
from typing import Any

import msgspec

from streampack.core.tokens import Tokens, distinct
from streampack.tokenize.engines import added
from streampack.tokenize.engines.base import (
    FastEngine,
    Prepared,
    Reference,
    first_spare_id,
    ordinary_added_tokens,
    steps_of,
)

_PREPEND = {"type": "Prepend", "prepend": "▁"}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# Gemma splits at the spaces that its normalizer has already replaced.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_METASPACES = [
    [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}]
    for scheme in ("first", "always", "never")
]


class FallbackBpe(FastEngine):
    library, install = "gigatoken", "gigatoken==0.10.0"
    gains_from_threads = False

    @staticmethod
    def prepare(spec: dict[str, Any], reference: Reference) -> Prepared | None:
        model, tokens = spec["model"], ordinary_added_tokens(spec)
        normalizers, splits = steps_of(spec["normalizer"]), steps_of(spec["pre_tokenizer"])
        options = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
        if "merges" not in model or not model.get("byte_fallback") or any(map(model.get, options)):
            return None
        is_older = normalizers in ([_PREPEND, _REPLACE], [_REPLACE]) and splits in ([], [_IDLE_SPLIT])
        is_newer = not normalizers and splits in _METASPACES
        if not (is_older or is_newer) or not _spells_every_byte(model["vocab"]):
            return None
        if is_older and any(token["normalized"] and set(token["content"]) & set(" ▁") for token in tokens):
            return None
        spare = count(first_spare_id(spec))
        changed = {
            **spec,
            "added_tokens": added.for_engine(tokens, lambda token: is_older and token["normalized"], spare),
            "normalizer": {"type": "Sequence", "normalizers": normalizers} if is_older else None,
            "pre_tokenizer": None if is_older else splits[0],
        }
        return Prepared((msgspec.json.encode(changed), first_spare_id(spec)))

    def __init__(self, recipe: tuple[bytes, int]) -> None:
        import gigatoken

        spec_json, self._first_stand_in = recipe
        self._backend = gigatoken.Tokenizer.from_json(spec_json).backend

    def encode(self, texts: list[bytes], joined: bytes) -> tuple[Tokens, list[int]]:
        # The calls that take many texts forget their words each time, and run at half the speed.
        tokens = Tokens.join(list(map(self._backend.encode, texts)))
        stand_ins = (tokens.ids >= self._first_stand_in).nonzero()[0]
        return tokens, distinct(tokens.offsets.searchsorted(stand_ins, "right") - 1).tolist()


def _spells_every_byte(vocabulary: dict[str, int]) -> bool:
    """Tell whether every byte has a token, so none is unknown. Gemma has a tab in place of that byte's token."""
    return all(f"<0x{byte:02X}>" in vocabulary or (byte < 128 and chr(byte) in vocabulary) for byte in range(256))
