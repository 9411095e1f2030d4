"""Run nanotoken on BERT's WordPiece."""

from typing import Any

import msgspec

from streampack.core.tokens import Tokens
from streampack.tokenize.engines import disputed
from streampack.tokenize.engines.base import IS_TOKENIZERS_1, FastEngine, Prepared, Reference, ordinary_added_tokens


class Nanotoken(FastEngine):
    library, install = "nanotoken", "nanotoken, which is streampack's `wordpiece` extra"

    @staticmethod
    def prepare(spec: dict[str, Any], reference: Reference) -> Prepared | None:
        if (
            "max_input_chars_per_word" not in spec["model"]
            or (spec["normalizer"] or {}).get("type") != "BertNormalizer"
            or not (spec["normalizer"]["clean_text"] and spec["normalizer"]["handle_chinese_chars"])
            or spec["pre_tokenizer"] != {"type": "BertPreTokenizer"}
            or ordinary_added_tokens(spec)
        ):
            return None
        doubtful = disputed.NEW_PUNCTUATION if IS_TOKENIZERS_1 else ""
        return Prepared(msgspec.json.encode({**spec, "added_tokens": []}).decode(), doubtful, may_cut=True)

    def __init__(self, spec_json: str) -> None:
        import nanotoken

        self._backend = nanotoken.WordPieceTokenizer.from_json(spec_json)

    def encode(self, texts: list[bytes], joined: bytes) -> tuple[Tokens, list[int]]:
        return Tokens(*self._backend.encode_batch(texts, add_special_tokens=False, parallel=False)), []
