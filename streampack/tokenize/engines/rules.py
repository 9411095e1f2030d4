"""These are the rules by which byte-level vocabularies split text into words, as their publishers spell them."""

from typing import Any

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# cl100k, as Llama 3, OLMo, Phi-4 and GLM have it.
LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
QWEN = LLAMA3.replace("{1,3}", "")
QWEN_3_5 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
TEKKEN = O200K.replace(f"{_CONTRACTION}?", "").replace("{1,3}", "")
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)

# Each of these matches all of any text, so to keep its matches is to split at them.
_EXHAUSTIVE = (LLAMA3, QWEN, QWEN_3_5, O200K, TEKKEN)

# tiktoken's own cl100k, which unlike the one above keeps all the white space at a text's end together.
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
# Each rule that a `tiktoken.Encoding` may have, as gigatoken spells it. GPT-2's is built in, and has had three forms.
TIKTOKEN_RULES: dict[str, tuple[str, ...]] = {
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+": (),
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+": (),
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s": (),
    _CL100K: (_CL100K + "+",),
    **{pattern: (pattern,) for pattern in _EXHAUSTIVE},
}


def pre_tokenizer(patterns: tuple[str, ...]) -> dict[str, Any]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": not patterns}
    return {"type": "Sequence", "pretokenizers": [*map(split_step, patterns), byte_level]} if patterns else byte_level


def split_step(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def patterns_of(steps: list[dict[str, Any]]) -> tuple[str, ...] | None:
    """Return the rule that the steps of a pre-tokenizer spell, if it is one of the above."""
    if steps == [split_step(pattern) for pattern in DEEPSEEK]:
        return DEEPSEEK
    for pattern in _EXHAUSTIVE:
        isolated = split_step(pattern)
        if steps in ([isolated], [{**isolated, "behavior": "Removed", "invert": True}]):
            return (pattern,)
    return None
