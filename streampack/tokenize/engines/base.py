"""The `tokenizers` library defines the right ids, and faster engines run the cases that they get right.

A fast engine accepts more than it implements, so each comes with a list of what the differential
tests cover. Anything else stays with `tokenizers`.
"""

from abc import ABC, abstractmethod
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tokenizers

from streampack.core.tokens import Tokens, lengths_of, offsets_of

IS_TOKENIZERS_1 = hasattr(tokenizers.Tokenizer, "compile")

# Many texts are tokenized as one, with this added token between them, which costs one call in place of many.
JOINT = b"\x1e\x00\x1f"

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# How byte-level vocabularies spell each byte.
BYTE_OF_CHARACTER = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256)
)


def load(spec_json: bytes) -> Any:
    loaded: Any = tokenizers.Tokenizer.from_str(spec_json.decode())
    return loaded.compile() if IS_TOKENIZERS_1 else loaded


class Reference:
    """The reference is the installed `tokenizers`, whether 0.23 or 1.x."""

    name = f"tokenizers {tokenizers.__version__}"

    def __init__(self, spec_json: bytes) -> None:
        self.tokenizer = load(spec_json)
        if not IS_TOKENIZERS_1:
            self.tokenizer.encode_special_tokens = True

    def encode(self, texts: list[bytes]) -> Tokens:
        strings = [text.decode() for text in texts]
        if IS_TOKENIZERS_1:
            found = self.tokenizer.encode_batch(strings, add_special_tokens=False, encode_special_tokens=True)
            return Tokens.join([np.from_dlpack(encoding.ids_dlpack) for encoding in found])
        found = self.tokenizer.encode_batch_fast(strings, add_special_tokens=False)
        offsets = offsets_of(lengths_of(found))
        return Tokens(np.fromiter(chain.from_iterable(e.ids for e in found), np.uint32, offsets[-1]), offsets)

    def encode_one(self, text: bytes) -> list[int]:
        """Encode one text without starting the library's thread pool."""
        options = {"encode_special_tokens": True} if IS_TOKENIZERS_1 else {}
        return list(self.tokenizer.encode(text.decode(), add_special_tokens=False, **options).ids)


class Prepared(NamedTuple):
    recipe: Any  # to build the engine from
    disputed: str = ""  # code points that it must not be trusted with
    may_cut: bool = False  # whether a text's ids are those of its pieces, end to end


class FastEngine(ABC):
    """One instance serves one thread at a time, and caches words."""

    library: ClassVar[str]
    note: ClassVar[str] = ""
    install: ClassVar[str] = ""
    gains_from_threads: ClassVar[bool] = True  # if it holds the GIL, a second instance only has a colder cache
    leaves_spares: ClassVar[bool] = False  # whether it gives `SpacedTokens`
    bounds_its_cache: ClassVar[bool] = False  # if not, it is replaced after a fixed amount of text

    @staticmethod
    @abstractmethod
    def prepare(spec: dict[str, Any], reference: Reference) -> Prepared | None:
        """Adapt a tokenizer.json to this engine, or return None if the differential tests do not cover it."""

    @abstractmethod
    def __init__(self, recipe: Any) -> None: ...

    def sibling(self) -> Self | None:
        """Return an instance for another thread that shares this one's tables, if there can be one."""
        return None

    @abstractmethod
    def encode(self, texts: list[bytes], joined: bytes) -> tuple[Tokens, list[int]]:
        """Return the ids, and the indices of any texts that it could not do. `joined` holds the same texts."""


def join(texts: list[bytes]) -> bytes:
    return JOINT.join([*texts, b""])


def ordinary_added_tokens(spec: dict[str, Any]) -> list[dict[str, Any]]:
    return [token for token in spec["added_tokens"] if not token["special"]]


def added_token(content: str, token: int) -> dict[str, Any]:
    flags = dict.fromkeys(("special", "lstrip", "rstrip", "single_word", "normalized"), False)
    return {"id": token, "content": content, **flags}


def first_spare_id(spec: dict[str, Any]) -> int:
    pieces = spec["model"]["vocab"]
    last = max(pieces.values()) if isinstance(pieces, dict) else len(pieces) - 1
    return int(max([last, *(token["id"] for token in spec["added_tokens"])])) + 1


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List the steps of a normalizer or a pre-tokenizer, which may be none, one or a sequence."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage["normalizers"] if "normalizers" in stage else stage["pretokenizers"]
    return [step for one in inner for step in steps_of(one)]
