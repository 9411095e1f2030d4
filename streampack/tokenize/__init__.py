"""Texts to token ids, with the fastest engine that gives the same ids as `tokenizers`."""

import gc
from functools import cache
from typing import Any

from streampack.tokenize.base import Tokenizer
from streampack.tokenize.plain import ByteTokenizer, ForeignTokenizer
from streampack.tokenize.pretrained import PretrainedTokenizer
from streampack.tokenize.ranked import TiktokenTokenizer
from streampack.tokenize.sentencepiece_model import SentencePieceTokenizer, is_sentencepiece
from streampack.tokenize.spec import is_spec_source, load_spec

__all__ = ["Tokenizer", "load_tokenizer"]


def load_tokenizer(source: Any, framing: tuple[str | int, ...] = (), retry_seconds: float = 0) -> Tokenizer:
    """`framing` lists tokens that the user chose as BOS, EOS or PAD."""
    if isinstance(source, Tokenizer):
        return source
    if source == "bytes":
        return ByteTokenizer()
    if is_sentencepiece(source):
        return SentencePieceTokenizer(source)
    if hasattr(source, "encode_ordinary") and hasattr(source, "_mergeable_ranks"):
        return TiktokenTokenizer(source)
    if is_spec_source(source):
        tokenizer = PretrainedTokenizer(load_spec(source, framing, retry_seconds))
        _collect_once()
        return tokenizer
    return ForeignTokenizer(source)


@cache
def _collect_once() -> None:
    """Importing torch leaves a full collection due, which would otherwise stall one of the first steps."""
    gc.collect()
