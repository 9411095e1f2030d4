"""Every setting is in a state's fingerprint and the count's key, or is listed in the manual as free to change."""

import json
import re
from itertools import islice
from typing import get_args

import pytest
from helpers import ROOT, Integers, dataset, global_rows, make_texts, write_jsonl

from streampack import StateError
from streampack.config import Config, Phase, SourceConfig
from streampack.objectives import AnyObjective
from streampack.packing import AnyPacking

TEMPLATE = "{{ note }}{% for m in messages %}<bos>{{ m.content }}<eos>{% endfor %}"
CHAT, CLASSIFY = {"kind": "chat", "template": TEMPLATE, "harmless": ["label"]}, {"kind": "classify"}
PAIRS = {**CHAT, "kind": "preference"}
FIM = {"kind": "causal", "fim": 0.5, "fim_tokens": [256, 257, 258]}
CARD = "---\nconfigs: [{config_name: a, data_files: a.jsonl}, {config_name: b, data_files: b.jsonl}]\n---\n"
RECORDS = [
    {"text": text, "other": text[::-1], "label": n % 2, "prompt": "a", "completion": text, "id": n}
    for n, text in enumerate(make_texts(60, longest=4))
]
PAIR_RECORDS = [{"prompt": "a", "chosen": "b", "rejected": "c", "other": str(n)} for n in range(60)]


def option(setting, first, **changed):
    return {setting: first}, {setting: {**first, **changed}}


# By name, or by kind and name: settings before, and after.
FIXED = {
    "source": ({}, {"source": "b.jsonl"}),
    "path": ({"source": {"x": {"path": "a.jsonl"}}}, {"source": {"x": {"path": "b.jsonl"}}}),
    "tokenizer": ({}, {"tokenizer": Integers()}),
    "seq_len": ({"packing": "greedy"}, {"seq_len": 32}),
    "seed": ({}, {"seed": 1}),
    "shuffle": ({}, {"shuffle": False}),
    "row_order": ({}, {"row_order": "balanced"}),
    "packing": ({}, {"packing": "greedy"}),
    "objective": ({}, {"objective": "mlm"}),
    "bos": ({}, {"bos": False}),
    "eos": ({}, {"eos": "<pad>"}),
    "lanes": ({"source": "{a,b}.jsonl", "lanes": (1, 1)}, {"lanes": (2, 1)}),
    "format": ({}, {"format": "txt"}),
    "text_field": ({}, {"text_field": "other"}),
    "document": ({"format": "txt"}, {"document": "line"}),
    "encoding": ({}, {"encoding": "latin-1"}),
    "separator": ({}, {"separator": ";"}),
    "columns": ({}, {"columns": ["text"]}),
    "escape": ({}, {"escape": "\\"}),
    "subset": ({"source": ".", "subset": "a"}, {"subset": "b"}),
    "dtype": ({"source": "ids.bin", "dtype": "uint16"}, {"dtype": "int16"}),
    "where": ({}, {"where": [["id", ">", 3]]}),
    "transform": ({"transform": lambda record: record}, {"transform": lambda record: {"text": record["other"]}}),
    "special_tokens": ({"special_tokens": "text"}, {"special_tokens": "keep"}),
    "split": ({"holdout": 0.5}, {"split": "validation"}),
    "holdout": ({}, {"holdout": 0.1}),
    "subsample": ({}, {"subsample": 0.9}),
    "concat.contiguous": option("packing", {"kind": "concat"}, contiguous=True),
    **{f"{kind}.max_docs": option("packing", {"kind": kind}, max_docs=1) for kind in ("best_fit", "greedy")},
    **{f"{k}.overflow": option("packing", {"kind": k}, overflow="drop") for k in ("best_fit", "greedy", "none")},
    "none.sort_by_length": option("packing", {"kind": "none"}, sort_by_length=True),
    "sentences.unit": option("packing", {"kind": "sentences"}, unit="line"),
    "sentences.across_documents": option("packing", {"kind": "sentences"}, across_documents=False),
    "window.stride": option("packing", {"kind": "window", "stride": 8}, stride=9),
    "mlm.isolate": option("objective", {"kind": "mlm"}, isolate=True),
    "chat.chat_template_kwargs": option("objective", CHAT, chat_template_kwargs={"note": ""}),
    "causal.fim": option("objective", FIM, fim=0.9),
    "causal.fim_suffix_first": option("objective", FIM, fim_suffix_first=0),
    "causal.fim_tokens": option("objective", FIM, fim_tokens=[258, 257, 256]),
    "classify.label_field": option("objective", CLASSIFY, label_field="id"),
    "classify.pair_field": option("objective", CLASSIFY, pair_field="other"),
    "classify.labels": option("objective", {**CLASSIFY, "labels": [0, 1]}, labels=[1, 0]),
    "classify.regression": option("objective", CLASSIFY, regression=True),
    "chat.template": option("objective", CHAT, template="<pad>" + TEMPLATE),
    "chat.train_on": option("objective", CHAT, train_on="all"),
    "chat.prompt_field": ({"objective": CHAT, "seq_len": 256}, {"objective": {**CHAT, "prompt_field": "other"}}),
    "chat.completion_field": option("objective", CHAT, completion_field="other"),
    **{
        f"preference.{name}": ({"source": "pairs.jsonl", "objective": PAIRS}, {"objective": {**PAIRS, name: value}})
        for name, value in {
            **dict.fromkeys(("prompt_field", "chosen_field", "rejected_field"), "other"),
            "template": "<pad>" + TEMPLATE,
            "chat_template_kwargs": {"note": ""},
            "train_on": "last",
            "share_prompt": True,
        }.items()
    },
}


def all_settings():
    names = {name for schema in (Config, SourceConfig, Phase) for name in schema.__struct_fields__}
    for mode in (*get_args(AnyPacking), *get_args(AnyObjective)):
        names |= {f"{mode.__struct_config__.tag}.{name}" for name in mode.__struct_fields__}
    refused = ("chat.fim", "preference.fim", "preference.isolate", "preference.completion_field")
    return {name for name in names if not name.startswith(refused)}


def listed_as_free():
    """An option stands as `kind.name`, or as `*.name` for every kind that has it."""
    manual = (ROOT / "docs/how-to/resume.md").read_text("utf-8")
    rows = re.search(r"^\| free to change.*\n.*\n((?:\|.*\n)+)", manual, re.MULTILINE)[1].splitlines()
    listed = [name for row in rows for name in re.findall(r"`(.*?)`", row.split("|")[1])]
    found = {name: [own for own in all_settings() if re.fullmatch(name.replace("*", r"\w+"), own)] for name in listed}
    assert all(found.values()), found
    return {own for matches in found.values() for own in matches}


def test_every_setting_is_fixed_or_listed_as_free():
    assert all_settings() - listed_as_free() == FIXED.keys() - {"seq_len"}  # which is free for `concat` alone


@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_setting_is_in_the_state_and_in_the_counts_key(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_jsonl(tmp_path / "a.jsonl", RECORDS), write_jsonl(tmp_path / "b.jsonl", RECORDS[::-1])
    write_jsonl(tmp_path / "pairs.jsonl", PAIR_RECORDS)
    (tmp_path / "ids.bin").write_bytes(b"a\0b\0\1\1")
    (tmp_path / "README.md").write_text(CARD)
    before, after = FIXED[name]
    first, second = (dataset(**{"source": "a.jsonl", **before, **changes}) for changes in ({}, after))
    with pytest.raises(StateError, match=name.rpartition(".")[2] if "labels" in name else None):
        second.load_state_dict(first.state_dict())
    # A function or an object cannot be told to be the same, so its count is not kept at all.
    # A row order changes no count, so both share one.
    expected = {"transform": 0, "tokenizer": 1, "row_order": 1}.get(name, 2)
    assert len(list(tmp_path.glob("cache/streampack/counts/*"))) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"on_error": "skip", "shuffle_mb": 1, "drop_last": True, "pad": 0, "threads": 1, "cache_gb": 1},
        {"objective": {"kind": "causal", "isolate": False, "loss_on_special": False, "ignore_index": -1}},
        {"objective": {"kind": "causal", "max_repeats": 2}},
        {"packing": {"kind": "none", "pad_to": 16}},
    ],
    ids=str,
)
def test_a_free_setting_leaves_the_rows_as_they_were(change):
    first, second = (dataset(RECORDS, **{"packing": "none", "steps": 20, **own}) for own in ({}, change))
    batches = list(first)
    second.load_state_dict(first.state_dict(batches[4]))
    assert [row[2] for row in global_rows([second])] == [row[2] for row in global_rows([batches[5:]])]


@pytest.mark.parametrize("is_file", [True, False])
def test_an_edit_that_keeps_the_size_and_escapes_the_samples_is_noticed(tmp_path, is_file):
    def make(texts):
        return dataset(write_jsonl(tmp_path / "a.jsonl", texts) if is_file else texts, steps=9)

    texts = make_texts(5000)
    data = make(texts)
    state = json.dumps(data.state_dict(list(islice(data, 2))[-1]))
    make(list(texts)).load_state_dict(json.loads(state))
    with pytest.raises(StateError, match="edited"):
        make([*texts[:1002], texts[1002].replace("1", "2"), *texts[1003:]]).load_state_dict(json.loads(state))
