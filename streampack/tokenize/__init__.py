"""Turn texts into token ids, with the fastest engine that gives the same ids as `tokenizers`."""

from typing import Any

from streampack.tokenize.base import Tokenizer
from streampack.tokenize.loading.spec import is_spec_source, load_spec
from streampack.tokenize.plain import ByteTokenizer, ForeignTokenizer
from streampack.tokenize.pretrained import PretrainedTokenizer
from streampack.tokenize.ranked import TiktokenTokenizer
from streampack.tokenize.sentencepiece_model import SentencePieceTokenizer, is_sentencepiece

__all__ = ["Tokenizer", "load_tokenizer"]


def load_tokenizer(source: Any, framing: tuple[str | int, ...] = (), retry_seconds: float = 0) -> Tokenizer:
    """Load what the `tokenizer` setting gives. `framing` lists the tokens that the user chose as BOS, EOS or PAD."""
    if isinstance(source, Tokenizer):
        return source
    if source == "bytes":
        return ByteTokenizer()
    if is_sentencepiece(source):
        return SentencePieceTokenizer(source)
    if hasattr(source, "encode_ordinary") and hasattr(source, "_mergeable_ranks"):
        return TiktokenTokenizer(source)
    if is_spec_source(source):
        return PretrainedTokenizer(load_spec(source, framing, retry_seconds))
    return ForeignTokenizer(source)
