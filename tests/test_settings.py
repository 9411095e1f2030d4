"""A setting means the same in whatever form a script hands it over."""

import json
from collections import UserDict, UserList
from types import MappingProxyType

import numpy as np
import pytest
from helpers import cli, dataset, digest, documents, make_texts, write_jsonl

from streampack import ConfigError, PackedDataset

TEXTS = make_texts(40)
SHAPE = {"tokenizer": "bytes", "seq_len": 50, "batch_size": 2, "threads": 0}
BOOKS = [
    {"text": "a", "year": 1950, "shelf": "war and peace"},
    {"text": "b", "year": 1990, "shelf": "poems"},
    {"text": "c", "year": 2020, "shelf": "maps"},
]


def in_other_types(value):
    if isinstance(value, dict):
        return UserDict({np.str_(name): in_other_types(inner) for name, inner in value.items()})
    return UserList(map(in_other_types, value)) if isinstance(value, list) else np.array(value)[()]


def test_other_containers_and_numpy_values_give_the_same_stream(tmp_path):
    first, second = (str(write_jsonl(tmp_path / f"{name}.jsonl", TEXTS)) for name in "ab")
    settings = {
        **SHAPE,
        "source": {"a": {"path": [first], "weight": 2.5, "where": [["id", "in", [1, 2, 3]]]}, "b": {"path": second}},
        "packing": {"kind": "greedy", "max_docs": 2},
        "phases": [{"step": 3, "weights": {"a": 1, "b": 4}}],
        "skip_steps": [[1, 2]],
        "steps": 9,
    }
    expected = digest(PackedDataset(**settings))
    assert digest(PackedDataset(**in_other_types(settings))) == expected
    assert digest(PackedDataset.from_config(in_other_types(settings))) == expected
    assert digest(PackedDataset.from_config(MappingProxyType(settings), skip_steps=np.array([[1, 2]]))) == expected


def test_none_is_a_setting_that_was_not_given(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    absent = dict.fromkeys(("seed", "packing", "phases", "split", "text_field", "shuffle", "steps"))
    assert digest(dataset(TEXTS, objective={"kind": "causal", "shift": None}, **absent)) == digest(dataset(TEXTS))
    mix = {"a": {"path": path, "weight": None, "split": None, "text_field": None}}
    assert documents(mix) == TEXTS
    assert len(PackedDataset.from_config({**SHAPE, "source": path, "steps": 3}, **absent)) == 3
    with pytest.raises(ConfigError, match="seq_len"):
        dataset(TEXTS, seq_len=None)


def test_counts_may_end_with_a_letter():
    assert len(dataset(TEXTS, seq_len=50, num_tokens="1.1b")) == 11_000_000
    assert len(dataset(TEXTS, steps="2k", phases=[{"num_tokens": "128K", "global_batch_size": 4}])) == 3000
    for name, value in (("num_tokens", "10GB"), ("steps", "1.0001k"), ("seq_len", "4k")):
        with pytest.raises(ConfigError, match=name):
            dataset(TEXTS, **{name: value})


def test_every_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    write_jsonl(tmp_path / "raw/0.jsonl", ["kept"]), write_jsonl(tmp_path / "raw/1.jsonl", ["left out"])
    assert documents("~/raw/{0,1}.jsonl", phases=[{"step": 0, "exclude": "~/raw/1.jsonl"}]) == ["kept"]
    assert cli("shard", "~/raw/*.jsonl", "--output", "~/shards", "--workers", 1) == 0
    assert cli("index", "~/raw", "--output", "~/index.json") == 0
    (tmp_path / "run.yaml").write_text(json.dumps({**SHAPE, "source": "~/shards"}))
    (tmp_path / "state.json").write_text(json.dumps(PackedDataset.from_config("~/run.yaml").state_dict()))
    assert cli("preview", "~/run.yaml", "--state", "~/state.json", "--html", "~/rows.html") == 0
    assert {"shards", "index.json", "rows.html"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("year>1950", "bc"),
        ("shelf != maps AND year > 1950", "b"),
        ("shelf == 'war and peace' && year < 2000", "a"),
        ("shelf not in ['maps', 'war and peace']", "b"),
        (["year > 1950", ["shelf", "==", "maps"]], "c"),
        (("year", "<", 1990), "a"),
        ([["year", "in", np.array([1950, 2020])]], "ac"),
    ],
)
def test_where_may_be_spelled_as_text(where, kept):
    assert documents(BOOKS, where=where) == list(kept)
    assert documents(BOOKS, phases=[{"step": 0, "where": {"default": where}}]) == list(kept)


@pytest.mark.parametrize("joint", [" or ", ", ", "; ", " & ", " || ", " "])
def test_a_second_condition_is_never_taken_for_part_of_a_value(tmp_path, capsys, joint):
    path = write_jsonl(tmp_path / "a.jsonl", BOOKS)
    assert cli("stats", path, "--where", f"shelf != maps{joint}year > 1950") == 1
    assert "`and`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["num_workers", "pin_memory", "collate_fn"])
def test_a_dataloaders_argument_is_sent_to_the_loader(name):
    with pytest.raises(ConfigError, match=rf"{name}.*dataset\.loader"):
        dataset(TEXTS, **{name: 1})


def test_half_of_a_surrogate_pair_in_memory_is_replaced():
    assert documents([{"text": "cut \ud83d", "note": b"x"}, "whole"]) == ["cut \ufffd", "whole"]
