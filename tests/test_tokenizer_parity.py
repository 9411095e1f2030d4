"""Ids equal those of the installed `tokenizers` on every input. This file also runs under tokenizers 1.x."""

import hashlib
import json
import unicodedata
from functools import cache
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
from helpers import BERT, GPT2, MODERNBERT, ROBERTA, ROOT, SMOLLM2, T5, WORDS, XLMR
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import TRAINED

from streampack.core.tokens import SPECIAL
from streampack.packing.base import with_bos_and_eos
from streampack.tokenize import load_tokenizer
from streampack.tokenize.engines import accelerator, bpe
from streampack.tokenize.engines.base import IS_TOKENIZERS_1

ENGINES = {
    GPT2: "gigatoken",
    ROBERTA: "gigatoken",
    MODERNBERT: "gigatoken",
    **dict.fromkeys(TRAINED, "gigatoken"),
    BERT: "nanotoken",
    "google-bert/bert-base-cased": "nanotoken",
    SMOLLM2: "tokenizers" if IS_TOKENIZERS_1 else "gigatoken",
    XLMR: "tokenizers" if IS_TOKENIZERS_1 else "word cache",
    T5: "tokenizers" if IS_TOKENIZERS_1 else "word cache",
}


def spec_of(family):
    if family in TRAINED:
        return TRAINED[family]()
    return json.loads(Path(hf_hub_download(family, "tokenizer.json")).read_bytes())


def oracle(spec):
    """Plain `tokenizers`, told to read special tokens as text."""
    plain = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if IS_TOKENIZERS_1:
        compiled = plain.compile()
        options = {"add_special_tokens": False, "encode_special_tokens": True}
        return lambda texts: [found.ids for found in compiled.encode_batch(texts, **options)]
    plain.encode_special_tokens = True
    return lambda texts: [found.ids for found in plain.encode_batch_fast(texts, add_special_tokens=False)]


def load(spec, folder):
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return load_tokenizer(folder)


def encode(tokenizer, texts):
    return [ids.tolist() for ids in tokenizer.encode([text.encode() for text in texts]).split()]


# Each family's tests stay in one process, so that it is loaded once.
@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES])
def family(request, tmp_path_factory):
    spec = spec_of(request.param)
    return request.param, load(spec, tmp_path_factory.mktemp("tokenizer")), oracle(spec)


def test_each_family_gets_its_engine(family):
    name, ours, _ = family
    assert ENGINES[name] in ours.engine


@cache
def sweep():
    """Every code point. Planes 4 to 13 hold no character, and 15 and 16 only private ones, so those go by 256."""
    texts = []
    for c in map(chr, [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000)]):
        is_known = unicodedata.category(c) not in ("Lo", "Co", "Cn") or c < "\u2000" or "\U00010000" <= c < "\U0001f000"
        more = ""
        if is_known:
            more = f" 12{c}345 x'{c}the{c}\n\n{c}.. A{c}Aa{c}a"
            more += f" e{c}\u0301 e\u0345{c}\u0334 {c} {c}\u0301 {c}{c} \u0301"
        texts.append(f"a{c}'s {c}1{more}{unicodedata.normalize('NFD', c)}")
    empty = [*range(0x40000, 0xE0000, 256), *range(0xE1000, 0x110000, 256)]
    return texts + ["a" + "".join(map(chr, range(first, first + 256))) + "'s" for first in empty]


def sweep_entry(name):
    """Names all that a sweep's result depends on: the vocabulary, the engines' versions, our code and this file."""
    code = [*sorted((ROOT / "streampack/tokenize").rglob("*.py")), ROOT / "streampack/core/tokens.py", Path(__file__)]
    found = hashlib.sha256(json.dumps(spec_of(name), sort_keys=True).encode())
    found.update(b"".join(path.read_text("utf-8").encode() for path in code))
    engines = ", ".join(f"{library} {version(library)}" for library in ("tokenizers", "gigatoken", "nanotoken"))
    return f"{name}: {engines}, Unicode {unicodedata.unidata_version}, {found.hexdigest()[:16]}\n"


def test_every_code_point(family, pytestconfig):
    name, ours, expected = family
    swept, entry = ROOT / "tests/swept.txt", sweep_entry(name)
    if swept.exists() and entry in swept.read_text():
        pytest.skip("`make sweep` has passed with this very code, vocabulary and engine")
    wrong = []
    for start in range(0, len(sweep()), 20_000):
        texts = sweep()[start : start + 20_000]
        wrong += [
            f"{ord(t[1]):X}" for t, a, b in zip(texts, encode(ours, texts), expected(texts), strict=True) if a != b
        ]
    assert not wrong
    if pytestconfig.getoption("--note-sweeps"):
        with swept.open("a") as file:
            file.write(entry)


FRAGMENTS = [
    *WORDS,
    *" \n\t\r\x00\x0b\x0c\x1c\x1e\x1f\x04\x85\xa0\u2003\u2028\u200b\u200d\u3000\ufeff\ufffd\u0301\u0338\u0345▁İΣſK½²٣",
    *[
        "  ",
        "     ",
        "\r\n",
        "'s",
        "'LL",
        "'ſ",
        "123456",
        "...",
        "\x1e\x00\x1f",
        "##",
        "\u1100\u1161",
        "👩‍👩‍👧",
        "\u088f",
    ],
    *["[unused1]", "|||IP_ADDRESS|||", "<tool_call>", "<|endoftext|>", "[SEP]", "<|im_end|>", "\u0600"],
    *["<think>", "<|Left|>", "<|Right|>", "[K<t", "[\u212a<t", "ool_call>", "<reserved_2>", "<b>", "> </", *"/。中Aa"],
]


@settings(max_examples=150)
@given(
    texts=st.lists(
        st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=25).map("".join), min_size=1, max_size=12
    )
)
def test_generated_text(family, texts):
    _, ours, expected = family
    assert encode(ours, texts) == expected(texts)


@settings(max_examples=40)
@given(parts=st.lists(st.sampled_from(FRAGMENTS), min_size=20, max_size=80))
def test_a_text_may_be_cut_wherever_the_accelerator_cuts(family, parts):
    _, ours, expected = family
    texts = ["".join(parts) + "\u088f"]
    with mock.patch.object(accelerator, "_NEIGHBOURHOOD", 0):
        assert encode(ours, texts) == expected(texts)


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("has_bos", [False, True])
def test_frames_go_into_the_places_that_the_engine_leaves(cores, has_bos, texts, tmp_path):
    spec = spec_of(GPT2)
    with mock.patch.object(bpe, "usable_cores", lambda: cores):
        ours = load(spec, tmp_path)
    for some in (texts, ["long " * 500, "a"], ["a", "disputed \u088f", "b\x1e\x00\x1fc"]):
        encoded = (ours.encode_for_bos if has_bos else ours.encode)([text.encode() for text in some])
        assert [ids.tolist() for ids in encoded.split()] == oracle(spec)(some)
        framed = with_bos_and_eos(encoded, 7 if has_bos else None, 8)
        expected = [[7 | SPECIAL] * has_bos + ids + [8 | SPECIAL] for ids in oracle(spec)(some)]
        assert [ids.tolist() for ids in framed.split()] == expected


def test_long_runs(family):
    _, ours, expected = family
    texts = [character * 20_000 for character in "a \n中1"]
    assert encode(ours, texts) == expected(texts)


def test_no_text_spells_a_control_token(family):
    _, ours, _ = family
    texts = [form.format(name) for name in ours.controls for form in ("{}", "a {} b", "a{}b")]
    texts += [text.replace("<", "＜").replace(">", "＞") for text in texts]  # which NFKC turns back
    unknown = {ours.controls.get("<unk>"), ours.controls.get("[UNK]")}
    found = {token for ids in encode(ours, texts) for token in ids}
    assert len(texts) >= 6
    assert not found & set(ours.controls.values()) - unknown
    assert not set(encode(ours, ["unk [UNK] unk"])[0]) & unknown


def test_unigram_spells_out_a_control_token():
    ours = load_tokenizer(XLMR)
    ids = encode(ours, ["a </s> <unk> b"])[0]
    assert ours.decode(ids) == "a </s> <unk> b"
    assert min(ids) > 3


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec["pre_tokenizer"].update(use_regex=False),
        lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True),
        lambda spec: spec.update(normalizer={"type": "Lowercase"}),
    ],
)
def test_settings_that_a_fast_engine_would_ignore(change, tmp_path):
    spec = spec_of(GPT2)
    change(spec)
    ours, texts = load(spec, tmp_path), ["Hello   river  world's 12\n\n", "a"]
    assert ours.engine.startswith("tokenizers")
    assert encode(ours, texts) == oracle(spec)(texts)


def test_truncation_padding_and_dropout_are_turned_off(tmp_path):
    spec, texts = spec_of(GPT2), ["unbelievable tokenizers " * 20, "a"]
    expected = oracle(spec)(texts)
    spec["truncation"] = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    spec["padding"] = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    spec["model"]["dropout"] = 0.5
    assert encode(load(spec, tmp_path), texts) == expected
