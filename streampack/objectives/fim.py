"""Fill in the middle: cut a document in three, and move the middle to its end."""

from collections.abc import Sequence

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import SPECIAL, Tokens
from streampack.errors import ConfigError
from streampack.tokenize import Tokenizer

# Those before the prefix, the suffix and the middle.
_USUAL_SENTINELS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
)
_CONTINUATION_MASK, _CONTINUATION = 0xC0, 0x80  # of a byte inside a UTF-8 character


def sentinels(tokenizer: Tokenizer, given: Sequence[str | int] | None) -> list[int]:
    if given:
        return [int(tokenizer.resolve("fim_tokens", token, "") or 0) for token in given]
    known = {*tokenizer.controls, *tokenizer.added}
    for names in _USUAL_SENTINELS:
        if known.issuperset(names):
            return sentinels(tokenizer, names)
    raise ConfigError(
        "`fim`: the tokenizer has no usual sentinels. Name its prefix, suffix and middle in `fim_tokens`."
    )


def draws(key: int, origins: np.ndarray) -> np.ndarray:
    """Draw four numbers for each document: whether it is rearranged, in which order, and where its two cuts lie."""
    return np.stack([keyed.uniform(keyed.key(key, purpose), origins) for purpose in ("fim", "order", 1, 2)], axis=1)


def thirds(text: bytes, shares: Sequence[float]) -> list[bytes]:
    """Cut a text in three between characters, not tokens, as an editor's cursor does."""
    cuts = []
    for share in sorted(shares):
        cut = int(share * (len(text) + 1))
        while cut < len(text) and text[cut] & _CONTINUATION_MASK == _CONTINUATION:
            cut += 1
        cuts.append(cut)
    return [text[: cuts[0]], text[cuts[0] : cuts[1]], text[cuts[1] :]]


def rearranged(parts: Sequence[np.ndarray], tokens: list[int], is_suffix_first: bool) -> np.ndarray:
    prefix, middle, suffix = parts
    before_prefix, before_suffix, before_middle = ([token | SPECIAL] for token in tokens)
    order = [before_prefix, prefix, before_suffix, suffix, before_middle, middle]
    if is_suffix_first:  # the prefix runs straight on into the middle
        order = [before_prefix, before_suffix, suffix, before_middle, prefix, middle]
    return Tokens.join(order).ids  # type: ignore[arg-type]
