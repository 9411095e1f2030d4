"""Hand a tokenizer's ordinary added tokens to gigatoken, which matches them all alike, in one pass.

One that `tokenizers` might match otherwise gets a *stand-in*: an id past the vocabulary, which sends
the text around it to `tokenizers`. So its flags cost nothing until it occurs.
"""

from collections.abc import Callable, Iterator
from typing import Any

from streampack.tokenize.engines.accelerator import CUT
from streampack.tokenize.engines.base import JOINT, added_token

Token = dict[str, Any]


def for_engine(tokens: list[Token], is_doubtful: Callable[[Token], bool], stand_ins: Iterator[int]) -> list[Token]:
    matched_first = {token["content"] for token in tokens if not token["normalized"]}
    beginnings = {text[:stop] for text in matched_first for stop in range(1, len(text) + 1)}

    def may_lose(text: str) -> bool:
        """Tell whether a token of `tokenizers`' first pass could start inside this text."""
        tails = (text[start:] for start in range(len(text)))
        return any(tail in beginnings or tail.startswith(firsts) for tail in tails)

    firsts = tuple(matched_first)
    prepared = []
    for token in tokens:
        text = token["content"]
        needs_stand_in = _has_flags(token) or is_doubtful(token) or (token["normalized"] and may_lose(text))
        prepared.append(added_token(text, next(stand_ins) if needs_stand_in else token["id"]))
    return prepared


def touch_the_joint(tokens: list[Token]) -> bool:
    return any(set(token["content"]) & set(JOINT.decode()) for token in tokens)


def allow_cuts(tokens: list[Token]) -> bool:
    """Tell whether texts may be cut: no added token holds a cut, or looks across one that is beside it."""
    texts = (f"a{token['content']} " if _has_flags(token) else token["content"] for token in tokens)
    return not any(map(CUT.search, texts))


def _has_flags(token: Token) -> bool:
    return bool(token["lstrip"] or token["rstrip"] or token["single_word"])
