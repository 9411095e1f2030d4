"""Small vocabularies in the spelling of each published family, trained here with nothing but Python.

They are trained without splitting, so their tokens span every kind of boundary, and an engine that splits a
text in another place gives other ids.
"""

import random
from collections import Counter
from functools import cache
from itertools import pairwise

from helpers import WORDS

from streampack.tokenize.engines import rules
from streampack.tokenize.engines.base import BYTE_OF_CHARACTER

SPELLING = {byte: chr(character) for character, byte in BYTE_OF_CHARACTER.items()}
ODD_WORDS = [*" \n\t/.,'中文。ひé1", "  ", "\n\n", "\r\n", "'s", "'LL", "123", "45", "Ab", "aB", "AB", "> </"]


def trained_merges(symbols, count=250):
    merges = []
    for _ in range(count):
        best, _ = Counter(pairwise(symbols)).most_common(1)[0]
        merges.append(list(best))
        merged = []
        for symbol in symbols:
            if merged and (merged[-1], symbol) == best:
                merged[-1] += symbol
            else:
                merged.append(symbol)
        symbols = merged
    return merges


def training_text():
    pick = random.Random(0)
    return "".join(pick.choice(ODD_WORDS) + pick.choice([*WORDS[:20], *ODD_WORDS, *ODD_WORDS]) for _ in range(1500))


def with_merges(pieces, merges, **options):
    vocab = {piece: token for token, piece in enumerate(dict.fromkeys([*pieces, *map("".join, merges)]))}
    return {"type": "BPE", "vocab": vocab, "merges": merges, **options}


@cache
def byte_level_model():
    """Its first merges join any character to its neighbours in the sweep, wherever a rule lets them meet."""
    neighbours = "aAe1 '.\n"
    joins = [(ord(left), lead) for left in neighbours for lead in range(0xC2, 0xF5)]
    joins += [(last, ord(right)) for last in range(0x80, 0xC0) for right in neighbours + "t3"]
    merges = [[SPELLING[left], SPELLING[right]] for left, right in joins]
    merges += [m for m in trained_merges([SPELLING[byte] for byte in training_text().encode()]) if m not in merges]
    return with_merges([SPELLING[byte] for byte in range(256)], merges)


@cache
def fallback_model(has_tab_byte):
    text = training_text().replace(" ", "▁")
    spelt = ["\t" if byte == 9 and not has_tab_byte else f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["<unk>", "<s>", "</s>", *spelt, *sorted(set(text))]
    return with_merges(pieces, trained_merges(list(text)), unk_token="<unk>", fuse_unk=True, byte_fallback=True)


MIXED_FLAGS = {
    "<tool_call>": {},
    "<think>": {"normalized": True},
    "<|Left|>": {"lstrip": True},
    "<|Right|>": {"rstrip": True},
    "|||IP_ADDRESS|||": {"single_word": True},
    "[K<t": {"normalized": True},  # `tokenizers` gives its end to a <tool_call> that starts there
    **{f"<reserved_{number}>": {"normalized": number % 2 == 0} for number in range(300)},
}


def spec_with(model, normalizer, pre_tokenizer, more_tokens=()):
    special = {name: {"special": True} for name in ("<unk>", "<s>", "</s>")}
    plain = dict.fromkeys(("special", "lstrip", "rstrip", "single_word", "normalized"), False)
    ids, added = dict(model["vocab"]), []
    for name, flags in (special | MIXED_FLAGS | {name: {} for name in more_tokens}).items():
        added.append({"id": ids.setdefault(name, len(ids)), "content": name, **plain, **flags})
    stages = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "post_processor": None, "decoder": None}
    return {"version": "1.0", "added_tokens": added, **stages, "model": model}


def byte_level(*patterns, normalizer=None, ignore_merges=False, **split):
    steps = [rules.split_step(pattern) | split for pattern in patterns]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False})
    model = {**byte_level_model(), "ignore_merges": ignore_merges}
    return spec_with(model, normalizer, {"type": "Sequence", "pretokenizers": steps})


def metaspace(scheme):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return spec_with(fallback_model(True), None, step)


REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND_AND_REPLACE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}
AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}

TRAINED = {
    "Llama 3 and GLM": lambda: byte_level(rules.LLAMA3, ignore_merges=True),
    "OLMo and Phi-4": lambda: byte_level(rules.LLAMA3, behavior="Removed", invert=True),
    "Qwen": lambda: byte_level(rules.QWEN, normalizer={"type": "NFC"}),
    "Qwen 3.5": lambda: byte_level(rules.QWEN_3_5, normalizer={"type": "NFC"}),
    "o200k": lambda: byte_level(rules.O200K, ignore_merges=True),
    "Tekken": lambda: byte_level(rules.TEKKEN, ignore_merges=True),
    "DeepSeek": lambda: byte_level(*rules.DEEPSEEK, normalizer={"type": "Sequence", "normalizers": []}),
    "Llama 2 and Phi-3": lambda: spec_with(fallback_model(True), PREPEND_AND_REPLACE, None),
    "Mistral": lambda: metaspace("first"),
    "Mistral, always": lambda: metaspace("always"),
    "Gemma": lambda: spec_with(fallback_model(False), REPLACE, AT_SPACES, ["\n", "\n\n", "▁▁", "<b>"]),
}
