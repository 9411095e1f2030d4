"""A tokenizer.json, run by the fastest engine that agrees with the installed `tokenizers`."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from math import inf
from typing import Any

import numpy as np
import psutil

from streampack.core import keyed
from streampack.core.tokens import Tokens, offsets_of
from streampack.errors import ConfigError
from streampack.tokenize import engines
from streampack.tokenize.base import PROBES, Tokenizer
from streampack.tokenize.bpe import Gigatoken
from streampack.tokenize.disputed import CodePoints
from streampack.tokenize.engines import BYTE_OF_CHARACTER, FastEngine, Reference, load
from streampack.tokenize.spec import Spec
from streampack.tokenize.unigram import WordCache
from streampack.tokenize.wordpiece import Nanotoken

log = logging.getLogger("streampack")

_WEIGH_EVERY_BYTES = 4 << 20
FAST_ENGINES: tuple[type[FastEngine], ...] = (Gigatoken, Nanotoken, WordCache)


@dataclass
class _Instance:
    """An engine cannot tell the size of its cache, so watch the process's memory while it works."""

    engine: FastEngine
    least_memory: float = inf
    unweighed_bytes: int = 0

    def is_overgrown(self, num_bytes: int) -> bool:
        self.unweighed_bytes += num_bytes
        if self.engine.bounds_its_cache or self.unweighed_bytes < _WEIGH_EVERY_BYTES:
            return False
        memory, self.unweighed_bytes = _memory(), 0
        self.least_memory = min(self.least_memory, memory)
        return memory - self.least_memory > engines.CACHE_BYTES


def _memory() -> int:
    return int(psutil.Process().memory_info().rss)


class PretrainedTokenizer(Tokenizer):
    def __init__(self, spec: Spec) -> None:
        self.size = max(spec.vocabulary.values()) + 1
        self.controls, self.roles, self.template = spec.controls, spec.roles, spec.template
        self.stripping = {t["id"]: (t["lstrip"], t["rstrip"]) for t in spec.private["added_tokens"] if t["special"]}
        self.first_position = spec.first_position
        self.local_attention = spec.settings.get("local_attention", 0)
        self.chat_template = _default_chat_template(spec.settings.get("chat_template"))
        self._original_json = json.dumps({**spec.original, "truncation": None, "padding": None})
        self._private_json = json.dumps(spec.private)
        self._idle: list[_Instance] = []
        try:
            expected = [self._reference.encode_one(text) for text in PROBES]
        except Exception as error:  # tokenizers raises a bare Exception
            raise ConfigError(f"tokenizer: {Reference.name} cannot run it: {error}") from None
        model = spec.private["model"]
        self.digest = keyed.digest(spec.vocabulary, model.get("merges"), sorted(self.controls), expected)
        self.version = keyed.digest(self._private_json, Reference.name)
        self._fast: type[FastEngine] | None = None
        self.engine = self._choose_engine(spec, expected)

    def _choose_engine(self, spec: Spec, expected: list[list[int]]) -> str:
        for kind in FAST_ENGINES:
            prepared = kind.prepare(spec.private, self._reference)
            if prepared is None:
                continue
            try:
                engine = kind(prepared.spec_json)
            except ImportError:
                self.hint = f"to get the same ids faster, install {kind.install}"
                continue
            except (ValueError, RuntimeError) as error:
                log.debug("%s refuses this tokenizer: %s", kind.library, error)
                continue
            if [ids.tolist() for ids in engine.encode(list(PROBES))[0].split()] == expected:
                self._fast = kind
                self._fast_json = prepared.spec_json
                self._disputed = CodePoints(prepared.disputed)
                self._idle.append(_Instance(engine))
                del self._reference  # it is large, and is made again if a document needs it
                return f"{kind.library} {metadata.version(kind.library)}{kind.note}"
        return Reference.name

    def prepare_for(self, threads: int) -> None:
        while self._fast and len(self._idle) < threads:
            self._idle.append(_Instance(self._fast(self._fast_json)))

    def encode(self, texts: list[bytes]) -> Tokens:
        if self._fast is None or not texts:
            return self._reference.encode(texts)
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = _Instance(self._fast(self._fast_json))
        tokens, refused = instance.engine.encode(texts)
        if not instance.is_overgrown(4 * int(tokens.offsets[-1])):
            self._idle.append(instance)
        return self._redone(tokens, texts, refused + self._disputed.find(texts))

    def _redone(self, tokens: Tokens, texts: list[bytes], indices: list[int]) -> Tokens:
        if not indices:
            return tokens
        indices = sorted(set(indices))
        redone, lengths = self._reference.encode([texts[index] for index in indices]), tokens.lengths
        lengths[indices] = redone.lengths
        parts = np.split(tokens.ids, [edge for index in indices for edge in tokens.offsets[index : index + 2]])
        parts[1::2] = redone.split()
        return Tokens(np.concatenate(parts, dtype=np.uint32, casting="unsafe"), offsets_of(lengths))

    def encode_runs(self, texts: list[bytes], firsts: list[int]) -> Tokens:
        if self._continuing is None:
            return self.encode(texts)
        return self._redone(self._continuing.encode(texts), texts, firsts)

    @cached_property
    def _continuing(self) -> Reference | None:
        """For a SentencePiece-style tokenizer that marks a word's start only at the very start of a text."""
        changed, count = re.subn(r'("prepend(?:_scheme)?": )"first"', r'\1"never"', self._private_json)
        return Reference(changed) if count else None

    def encode_with_controls(self, text: str) -> list[int]:
        return list(self._original.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._original.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found = self.controls.get(token, self._reference.tokenizer.token_to_id(token))
        return super().token_id(token) if found is None else found

    def piece(self, token: int) -> bytes:
        piece = self._original.id_to_token(token) or ""
        if self._spelling == "bytes" and max(piece, default="") < "\u0144":
            return piece.translate(BYTE_OF_CHARACTER).encode("latin-1")
        if self._spelling == "wordpiece":
            return (piece[2:] if piece.startswith("##") else " " + piece).encode()
        is_byte = len(piece) == 6 and piece.startswith("<0x")
        return bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()

    @cached_property
    def _spelling(self) -> str:
        spec = json.loads(self._original_json)
        if "ByteLevel" in str(spec["pre_tokenizer"]) or spec["model"].get("byte_level"):
            return "bytes"
        return "wordpiece" if spec["model"].get("continuing_subword_prefix") == "##" else "sentencepiece"

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._private_json)

    @cached_property
    def _original(self) -> Any:
        return load(self._original_json)

    def __getstate__(self) -> dict[str, Any]:
        kept = {
            name: value for name, value in vars(self).items() if name not in ("_reference", "_original", "_continuing")
        }
        return {**kept, "_idle": []}


def _default_chat_template(given: Any) -> str | None:
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    return given.get("default") if isinstance(given, dict) else given
