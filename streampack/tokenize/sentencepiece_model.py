"""Run a SentencePiece `.model` file or processor on that library."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import Tokens
from streampack.errors import ConfigError, import_extra
from streampack.tokenize.base import PROBES, Frame, Tokenizer, sentencepiece_bytes, usual_roles


def is_sentencepiece(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return ".model" in path.suffixes and path.suffix != ".json" and path.is_file()  # or tokenizer.model.v3
    return hasattr(source, "serialized_model_proto")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, source: Any) -> None:
        library = import_extra("sentencepiece", "sentencepiece")
        is_file = isinstance(source, str | os.PathLike)
        model = Path(source).expanduser().read_bytes() if is_file else source.serialized_model_proto()
        self._processor = processor = library.SentencePieceProcessor()  # our own, which neither samples nor frames
        try:
            processor.load_from_serialized_proto(model)
        except RuntimeError, OSError, ValueError:
            raise ConfigError(
                f"tokenizer: {source!s:.200} is not a SentencePiece model. If it lists ranks, as Llama 3's does, "
                "give the tokenizer.json beside it, or a `tiktoken.Encoding`."
            ) from None
        self.engine = f"sentencepiece {library.__version__}"
        self.version = keyed.digest(model, self.engine)
        self.size = processor.vocab_size()
        self._pieces: list[str] = processor.id_to_piece(list(range(self.size)))
        self.controls = {piece: token for token, piece in enumerate(self._pieces) if processor.is_control(token)}
        named = {"bos": processor.bos_id(), "eos": processor.eos_id(), "pad": processor.pad_id()}
        self.roles = usual_roles(self.controls) | {role: token for role, token in named.items() if token >= 0}
        adds_bos = not is_file and named["bos"] in source.encode("", out_type=int)
        self.frame = Frame([named["bos"]] if adds_bos else [])

    @cached_property
    def digest(self) -> str:
        return keyed.digest(self._pieces, self.encode(list(PROBES)).ids.tolist())

    def encode(self, texts: list[bytes]) -> Tokens:
        return Tokens.join([np.array(self._processor.encode(text), np.uint32) for text in texts])

    def decode(self, ids: Sequence[int]) -> str:
        """Decode with the control tokens shown, which the library would leave out."""
        return b"".join(map(self.piece, ids)).decode(errors="replace").removeprefix(" ")

    def piece(self, token: int) -> bytes:
        return sentencepiece_bytes(self._pieces[token])
