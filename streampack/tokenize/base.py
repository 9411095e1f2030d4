"""This is all that the rest of streampack knows about a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import Tokens
from streampack.errors import ConfigError

if TYPE_CHECKING:
    from streampack.tokenize.engines.accelerator import Accelerator

# The usual names of each special token, for tokenizers whose files give it no role.
USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "[CLS]"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[SEP]"),
    "pad": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "mask": ("<mask>", "[MASK]", "<|mask|>"),
}

# Texts on which engines, and settings that an engine might ignore, tell themselves apart.
# They are part of a tokenizer's fingerprint: changing one invalidates saved states.
PROBES = (
    b"Hello, World! It's 12345.678 o'clock; THEY'LL say \"don't\"...",
    b"  two  spaces,\ttabs\r\n\r\nand lines \n\n  def f(x):\n        return x**2  ",
    "Ünïcödé e\u0301 ﬁn \u00a0x 中文，日本語。 한국어 Привет مرحبا हिन्दी ½ 🙂".encode(),
    b"unbelievableness" * 10,
    b"a",
    b" ",
)


@dataclass
class Frame:
    """A frame is the special tokens that a tokenizer puts around one text, or between a pair."""

    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)
    has_types: bool = False  # whether the second text of a pair has token type 1


class Tokenizer(ABC):
    """A tokenizer turns texts into ids and back, and knows which ids are special."""

    engine: str
    accelerator: Accelerator | None = None
    hint = ""  # how to get a faster engine, if there is one
    size: int  # one more than the largest id
    controls: dict[str, int]  # tokens that no text may produce
    roles: dict[str, int]  # ids of "bos", "eos", "pad" and "mask", where known
    frame: Frame
    version: str | None = None  # changes with anything that could change an id; None if that cannot be told
    chat_template: str | None = None
    tool_template: str | None = None  # if conversations with tools have their own
    added: Sequence[str] = ()  # the added tokens that are not control tokens, which any text may produce
    stripping: Mapping[int, tuple[bool, bool]] = {}  # which control tokens swallow white space, left and right
    first_position = 0  # RoBERTa's position ids start after its PAD id
    local_attention = 0  # the window of ModernBERT's local layers
    sliding_window = 0  # that of a causal model's local layers

    @abstractmethod
    def encode(self, texts: list[bytes]) -> Tokens:
        """Return the ids of UTF-8 texts, with no special token added or recognised. Any thread may call this."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode_for_bos(self, texts: list[bytes]) -> Tokens:
        """Encode texts, and leave a spare place for a BOS before each if the engine can."""
        if not (self.accelerator and self.accelerator.leaves_spares):
            return self.encode(texts)
        doubled = [b""] * (2 * len(texts))
        doubled[1::2] = texts
        return self.encode(doubled).after_empty_ones()

    def ids(self, text: str) -> list[int]:
        """Return one text's ids, with no special token added or recognised."""
        return list(self.encode([text.encode()]).ids.tolist())

    def prepare_for(self, threads: int) -> None:
        """Get ready for several threads to tokenize at once."""
        if self.accelerator:
            self.accelerator.prepare_for(threads)

    def encode_runs(self, texts: list[bytes], firsts: list[int]) -> Tokens:
        """Encode texts that each follow a control token, except those at `firsts`, which start a conversation."""
        return self.encode(texts)

    def encode_with_controls(self, text: str) -> list[int] | None:
        """Encode a text that names control tokens as the tokenizer's own library would, or return None."""
        return None

    def token_id(self, token: str) -> int | None:
        if token in self.controls:
            return self.controls[token]
        ids = self.encode([token.encode()]).ids
        return int(ids[0]) if len(ids) == 1 and self.decode(ids.tolist()).strip() == token.strip() else None

    def resolve(self, setting: str, given: str | int | None, role: str) -> int | None:
        """Return the id that a setting names by text or by number, or else the id that has the role."""
        if given is None:
            return self.roles.get(role)
        found = self.token_id(given) if isinstance(given, str) else given
        if found is None or not 0 <= found < self.size:
            raise ConfigError(
                f"{setting}={given!r} is not one of the tokenizer's {self.size:,} tokens. "
                f"Its special ones are {list(self.controls)[:20]}."
            )
        return found

    @cached_property
    def digest(self) -> str:
        """The digest is equal for the same tokenizer, whichever way it was given."""
        return keyed.digest(self.size, self.encode(list(PROBES)).ids.tolist())

    @cached_property
    def pieces(self) -> list[bytes]:
        """List the text of every id, which is empty for a control token."""
        controls = set(self.controls.values())
        return [b"" if token in controls else self.piece(token) for token in range(self.size)]

    def piece(self, token: int) -> bytes:
        """Return an id's text, with a leading space where it starts a word."""
        return self.decode([token]).encode()

    @cached_property
    def piece_bytes(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces])


def usual_roles(controls: Mapping[str, int]) -> dict[str, int]:
    return {role: controls[name] for role, names in USUAL_NAMES.items() for name in reversed(names) if name in controls}


def sentencepiece_bytes(piece: str) -> bytes:
    is_byte = len(piece) == 6 and piece.startswith("<0x")
    return bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()
