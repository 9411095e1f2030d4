"""Run a tokenizer.json on the fastest engine that agrees with the installed `tokenizers`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from streampack.core import keyed
from streampack.core.tokens import Tokens
from streampack.errors import ConfigError
from streampack.tokenize.base import PROBES, Tokenizer, sentencepiece_bytes
from streampack.tokenize.engines.accelerator import Accelerator, replaced
from streampack.tokenize.engines.base import BYTE_OF_CHARACTER, FastEngine, Reference, load, ordinary_added_tokens
from streampack.tokenize.engines.bpe import Gigatoken
from streampack.tokenize.engines.fallback_bpe import FallbackBpe
from streampack.tokenize.engines.unigram import WordCache
from streampack.tokenize.engines.wordpiece import Nanotoken
from streampack.tokenize.loading.spec import Spec

FAST_ENGINES: tuple[type[FastEngine], ...] = (Gigatoken, FallbackBpe, Nanotoken, WordCache)


class _Encoder:
    """An encoder runs a private tokenizer.json, with a fast engine if one agrees with the reference."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec_json = msgspec.json.encode(spec)
        self.hint = ""
        try:
            self.probed = [self.reference.encode_one(text) for text in PROBES]
        except Exception as error:  # tokenizers raises a bare Exception
            raise ConfigError(f"tokenizer: {Reference.name} cannot run it: {error}") from None
        self.accelerator = self._accelerator(spec)
        if self.accelerator and not self.accelerator.has_disputes:
            del self.reference  # it is large, and is made again if a document needs it

    def _accelerator(self, spec: dict[str, Any]) -> Accelerator | None:
        for kind in FAST_ENGINES:
            prepared = kind.prepare(spec, self.reference)
            try:
                if prepared and (accelerator := Accelerator.tried(kind, prepared, self.probed)):
                    return accelerator
            except ImportError:
                self.hint = f"to get the same ids faster, install {kind.install}"
        return None

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.spec_json)

    def encode(self, texts: list[bytes]) -> Tokens:
        if not texts:
            return Tokens.join([])
        if self.accelerator is None:
            return self.reference.encode(texts)
        return self.accelerator.encode(texts, lambda doubtful: self.reference.encode(doubtful))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reference"}


class PretrainedTokenizer(Tokenizer):
    def __init__(self, spec: Spec) -> None:
        self.size = max(spec.vocabulary.values()) + 1
        self.controls, self.roles, self.frame = spec.controls, spec.roles, spec.frame
        self.stripping = {t["id"]: (t["lstrip"], t["rstrip"]) for t in spec.private["added_tokens"] if t["special"]}
        self.first_position = spec.first_position
        self.local_attention = spec.settings.get("local_attention", 0)
        model = spec.settings.get("text_config", spec.settings)
        self.sliding_window = (model.get("use_sliding_window", True) and model.get("sliding_window")) or 0
        templates = _chat_templates(spec.settings.get("chat_template"))
        self.chat_template, self.tool_template = templates.get("default"), templates.get("tool_use")
        self.added = [token["content"] for token in ordinary_added_tokens(spec.private)]
        self._original_json = msgspec.json.encode({**spec.original, "truncation": None, "padding": None})
        self._encoder = encoder = _Encoder(spec.private)
        self.accelerator, self.hint = encoder.accelerator, encoder.hint
        self.engine = encoder.accelerator.name if encoder.accelerator else Reference.name
        merges = spec.private["model"].get("merges")
        self.digest = keyed.digest(spec.vocabulary, merges, sorted(self.controls), encoder.probed)

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return keyed.digest(self._encoder.spec_json.decode(), Reference.name)

    def encode(self, texts: list[bytes]) -> Tokens:
        return self._encoder.encode(texts)

    def encode_runs(self, texts: list[bytes], firsts: list[int]) -> Tokens:
        if self._continuing is None:
            return self.encode(texts)
        firsts = sorted(set(firsts))
        return replaced(self._continuing.encode(texts), firsts, self.encode([texts[index] for index in firsts]))

    @cached_property
    def _continuing(self) -> _Encoder | None:
        """Return an encoder for the middle of a text, if the tokenizer marks a word's start only at the very start."""
        changed = spec_json = self._encoder.spec_json
        for setting in (b"prepend", b"prepend_scheme"):
            changed = changed.replace(b'"%b":"first"' % setting, b'"%b":"never"' % setting)
        return None if changed == spec_json else _Encoder(msgspec.json.decode(changed))

    def encode_with_controls(self, text: str) -> list[int]:
        return list(self._original.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._original.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found = self.controls.get(token, self._encoder.reference.tokenizer.token_to_id(token))
        return super().token_id(token) if found is None else found

    def piece(self, token: int) -> bytes:
        piece = self._original.id_to_token(token) or ""
        if self._spelling == "bytes" and max(piece, default="") < "\u0144":
            return piece.translate(BYTE_OF_CHARACTER).encode("latin-1")
        if self._spelling == "wordpiece":
            return (piece[2:] if piece.startswith("##") else " " + piece).encode()
        return sentencepiece_bytes(piece)

    @cached_property
    def _spelling(self) -> str:
        spec = msgspec.json.decode(self._original_json)
        if "ByteLevel" in str(spec["pre_tokenizer"]) or spec["model"].get("byte_level"):
            return "bytes"
        return "wordpiece" if spec["model"].get("continuing_subword_prefix") == "##" else "sentencepiece"

    @cached_property
    def _original(self) -> Any:
        return load(self._original_json)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_original"}


def _chat_templates(given: Any) -> dict[str, str]:
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    return given if isinstance(given, dict) else {"default": given}
