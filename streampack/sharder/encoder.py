"""Turn documents into the ids that a token file stores, as a `causal` dataset would."""

import os
import pkgutil
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np

from streampack.config import make_config
from streampack.core import records
from streampack.core.records import BadRecord, Record
from streampack.core.tokenized import Ids, documents_in
from streampack.core.tokens import CONTEXT, ID_MASK, SPECIAL, Tokens
from streampack.errors import ConfigError, DataError
from streampack.lanes.recipe import Recipe, tokenizer_of
from streampack.packing.base import with_bos_and_eos

_OBJECT_NAME = re.compile(r"[\w.]+:[\w.]+")
_REMEDY = "Give such records to a dataset as they are, or leave them out with --where"


@dataclass(frozen=True)
class Encoder:
    """An encoder is sent to a worker without its tokenizer, which each process loads once."""

    tokenizer: str
    bos: bool | int | str | None
    eos: bool | int | str | None
    special_tokens: str | None
    digest: str = ""  # of the tokenizer that the job began with; empty in that job's own process

    def __reduce__(self) -> tuple[Any, ...]:
        name = os.path.abspath(self.tokenizer) if os.path.exists(self.tokenizer) else self.tokenizer
        digest = self.digest or self.recipe.tokenizer.digest  # a scheduler passes it on without loading it
        return _received, (name, self.bos, self.eos, self.special_tokens, digest)

    @cached_property
    def recipe(self) -> Recipe:
        settings = {"bos": self.bos, "eos": self.eos, "special_tokens": self.special_tokens}
        shape = {"seq_len": 2048, "batch_size": 1}  # which no stored id depends on
        config = make_config({"source": "", "tokenizer": _imported(self.tokenizer), **settings, **shape})
        (source,) = config.sources().values()
        recipe = Recipe.fit(config, tokenizer_of(config), source, config.packing, config.seq_len)
        if self.digest not in ("", recipe.tokenizer.digest):
            raise ConfigError(f"{self.tokenizer} is another tokenizer on a worker. Give every machine the same one.")
        return recipe

    @property
    def dtype(self) -> Literal["uint16", "int32"]:
        """The ids are stored in the narrowest type of Megatron's that holds them all."""
        return "uint16" if self.recipe.tokenizer.size <= 1 << 16 else "int32"

    def document(self, record: Record, text_field: str) -> bytes:
        """Give a record's document. One that a token file cannot keep is an error even where bad ones are skipped."""
        try:
            document = self.recipe.objective.document(record, text_field, self.recipe.tokenizer)
        except BadRecord:
            if _is_conversation(record, text_field):
                raise DataError(
                    f"it is a conversation, whose loss marks a token file cannot keep. {_REMEDY}."
                ) from None
            raise
        if isinstance(document, Ids) and (np.frombuffer(document, np.uint32) & CONTEXT).any():
            raise DataError(f"it marks tokens that have no loss, which a token file cannot keep. {_REMEDY}.")
        if isinstance(document, Ids) and (np.frombuffer(document, np.uint32) & SPECIAL).any():
            spec = self.recipe.spec
            if any((ids & SPECIAL).any() for ids in documents_in(document, spec.bos, spec.eos)):
                raise DataError(f"it marks special tokens inside it, which a token file cannot keep. {_REMEDY}.")
        return document

    def plain_documents(self, chunk: list[Any], text_field: str) -> list[bytes] | None:
        return self.recipe.objective.plain_documents(chunk, text_field, self.recipe.tokenizer)

    def encode(self, documents: list[bytes], counts: Counter[str]) -> Tokens:
        """Give the ids of the documents that have any, with their BOS and EOS."""
        tokens, _ = self.recipe.tokenize(documents, counts)
        tokens = with_bos_and_eos(tokens, self.recipe.spec.bos, self.recipe.spec.eos)
        return Tokens((tokens.ids & ID_MASK).astype(np.dtype(self.dtype).newbyteorder("<")), tokens.offsets)


@lru_cache(1, typed=True)
def _received(*fields: Any) -> Encoder:
    return Encoder(*fields)


def _imported(name: str) -> Any:
    """Give the object that `module:name` means, and any other tokenizer's name as it is."""
    if not _OBJECT_NAME.fullmatch(name) or os.path.exists(name):
        return name
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"tokenizer: cannot import {name}: {error}. Put its module's folder on PYTHONPATH.") from None
    return found() if isinstance(found, type) else found


def _is_conversation(record: Record, text_field: str) -> bool:
    value = records.lookup(record, text_field)
    if value is None or value is records.MISSING:
        return any(record.get(name) is not None for name in records.CHAT_FIELDS)
    return isinstance(value, list | np.ndarray) and any(isinstance(turn, dict) for turn in value)
