"""Give a `tiktoken.Encoding`'s ids, through gigatoken where it knows the split rule."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from streampack.core import keyed
from streampack.core.tokens import Tokens
from streampack.tokenize.base import PROBES, Frame, Tokenizer, usual_roles
from streampack.tokenize.engines import disputed, rules
from streampack.tokenize.engines.accelerator import Accelerator
from streampack.tokenize.engines.base import BYTE_OF_CHARACTER, JOINT, Prepared, added_token
from streampack.tokenize.engines.bpe import Gigatoken
from streampack.tokenize.loading.files import Merge

_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


def _spec_json(vocabulary: dict[str, int], patterns: tuple[str, ...], joint: int) -> bytes:
    """tiktoken merges any two tokens that spell a third, lowest rank first, and takes a whole word as it is."""
    merges = []
    for piece in vocabulary:
        for cut in range(1, len(piece)):
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary:
                merges.append(Merge(piece[:cut], piece[cut:]))
    spec = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": True},
        "added_tokens": [added_token(JOINT.decode(), joint)],
        "pre_tokenizer": rules.pre_tokenizer(patterns),
    }
    return msgspec.json.encode(spec)


class TiktokenTokenizer(Tokenizer):
    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.size = encoding.n_vocab
        self.controls = {name: encoding.encode_single_token(name) for name in encoding.special_tokens_set}
        self.roles = usual_roles(self.controls)
        self.frame = Frame()
        # These two are what tiktoken's own manual builds a new encoding from.
        pattern, ranks = encoding._pat_str, encoding._mergeable_ranks
        pieces = sorted(ranks, key=ranks.get)
        vocabulary = {piece.decode("latin-1").translate(_CHARACTER_OF_BYTE): ranks[piece] for piece in pieces}
        self.version = keyed.digest(pattern, vocabulary, self.controls)
        if (patterns := rules.TIKTOKEN_RULES.get(pattern)) is not None:
            prepared = Prepared(_spec_json(vocabulary, patterns, self.size), disputed.for_rule(patterns), may_cut=True)
            expected = [ids.tolist() for ids in self._reference(list(PROBES)).split()]
            try:
                self.accelerator = Accelerator.tried(Gigatoken, prepared, expected)
            except ImportError:
                self.hint = f"to get the same ids faster, install {Gigatoken.install}"
        self.engine = self.accelerator.name if self.accelerator else "tiktoken"

    def _reference(self, texts: list[bytes]) -> Tokens:
        return Tokens.join([np.array(self._encoding.encode_ordinary(text.decode()), np.uint32) for text in texts])

    def encode(self, texts: list[bytes]) -> Tokens:
        if self.accelerator and texts:
            return self.accelerator.encode(texts, self._reference)
        return self._reference(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._encoding.decode(list(ids)))

    def piece(self, token: int) -> bytes:
        try:
            return bytes(self._encoding.decode_bytes([token]))
        except KeyError:  # its vocabularies have gaps
            return b""
