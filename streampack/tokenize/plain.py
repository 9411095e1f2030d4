"""These tokenizers have no tokenizer.json: bytes, and anything with `encode` and `decode`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampack.core.tokens import Tokens, lengths_of, offsets_of
from streampack.errors import ConfigError, DataError
from streampack.tokenize.base import Frame, Tokenizer, usual_roles


class ByteTokenizer(Tokenizer):
    """This tokenizer has one token for each byte of UTF-8, and four control tokens."""

    engine = "the built-in byte tokenizer"
    size = 260
    version = "bytes"

    def __init__(self) -> None:
        self.controls = {"<bos>": 256, "<eos>": 257, "<pad>": 258, "<mask>": 259}
        self.roles = usual_roles(self.controls)
        self.frame = Frame([256], [257], [257], has_types=True)

    def encode(self, texts: list[bytes]) -> Tokens:
        ids = np.frombuffer(b"".join(texts), np.uint8).astype(np.uint32)
        return Tokens(ids, offsets_of(lengths_of(texts)))

    def decode(self, ids: Sequence[int]) -> str:
        names = {token: name.encode() for name, token in self.controls.items()}
        return b"".join(names.get(token) or self.piece(token) for token in ids).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        return bytes([token]) if token < 256 else f"<{token}>".encode()


class ForeignTokenizer(Tokenizer):
    """This wraps an object that follows the protocol in docs/how-to/extending.md."""

    def __init__(self, source: Any) -> None:
        self._source = source
        if not all(hasattr(source, name) for name in ("encode", "decode", "vocab_size")):
            raise ConfigError(
                f"tokenizer: {type(source).__name__} is not a tokenizer. Give a Hub name, a folder, a "
                'tokenizer.json, "bytes", or an object with `encode`, `decode` and `vocab_size`.'
            )
        self.size = source.vocab_size
        self.controls = dict(getattr(source, "special_tokens", {}))
        self.engine = f"{type(source).__module__}.{type(source).__name__}"
        self.roles = usual_roles(self.controls)
        self.frame = Frame()

    def encode(self, texts: list[bytes]) -> Tokens:
        tokens = Tokens.join([np.asarray(self._source.encode(text.decode()), np.int64) for text in texts])
        if tokens.ids.max(initial=0) >= self.size or np.isin(tokens.ids, list(self.controls.values())).any():
            raise DataError(
                f"{self.engine}.encode gave a special token, or an id past its vocab_size of {self.size}. "
                "It must add no special token, and treat their names as plain text."
            )
        return tokens

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._source.decode(list(ids)))
