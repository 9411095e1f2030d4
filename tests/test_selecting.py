"""Filters, transforms and splits."""

import gzip
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pytest
from helpers import check_promises, dataset, documents, make_shards, write_jsonl

from streampack import ConfigError, DataError, PackedDataset
from streampack.corpus import units

RECORDS = [
    {"text": f"t{n}", "meta": {"score": n, "lang": "de" if n % 3 else "en", "title": f"T{n}"}} for n in range(9)
] + [{"text": "bare"}]


@pytest.fixture(params=["records", "jsonl", "shards"])
def source(request, tmp_path):
    if request.param == "records":
        return RECORDS
    return (
        write_jsonl(tmp_path / "a.jsonl", RECORDS)
        if request.param == "jsonl"
        else make_shards(tmp_path, RECORDS, "--no-shuffle")
    )


def test_where_transform_and_nested_text(source):
    where = [["meta.score", ">=", 3], ["meta.lang", "in", ["en"]]]
    assert documents(source, where=where) == ["t3", "t6"]
    assert documents(source, where=where, text_field="meta.title") == ["T3", "T6"]
    assert documents(source, where=[["meta.score", "==", None]]) == ["bare"]

    def shout(record):
        return {"text": record["text"].upper()} if "meta" not in record else None

    assert documents(source, transform=shout) == ["BARE"]
    data = dataset(source, where=where)
    list(data)
    assert [data.stats()[name] for name in ("records", "filtered_records", "documents")] == [10, 8, 2]


@pytest.mark.parametrize("end", [{}, {"steps": 5}, {"steps": 5, "threads": 1}])
@pytest.mark.parametrize(
    "choice",
    [
        {"where": [["idd", ">", 0]]},
        {"transform": lambda record: None},
        {"packing": {"kind": "greedy", "overflow": "drop"}, "seq_len": 3},
    ],
)
def test_keeping_nothing_is_an_error(shards, choice, end):
    with pytest.raises(DataError, match=r"nothing to train on.*400"):
        list(dataset(shards, **choice, **end))


def test_keeping_one_document_is_not(shards, texts):
    for batch in dataset(shards, where=[["id", "==", 7]], packing="none", seq_len=999, steps=3):
        assert [bytes(row[1:-1]).decode() for row in batch["input_ids"].tolist()] == [texts[7]] * 2


def test_filters_keep_the_promises(shards):
    check_promises(shards, seq_len=512, lanes=(2, 2), where=[["id", "<", 60]])


def test_faults_in_a_filter_or_transform_name_the_record():
    with pytest.raises(DataError, match=r"index 0: `where` cannot tell whether text > 3"):
        dataset(RECORDS, where=[["text", ">", 3]])
    with pytest.raises(KeyError) as caught:
        dataset(RECORDS, transform=lambda record: record["meta"] and record, on_error="skip")
    assert "index 9" in caught.value.__notes__[0]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("kind", ["shards", "one gzip file", "uneven files"])
def test_splits_are_disjoint_whole_and_independent_of_the_seed(shards, texts, tmp_path, monkeypatch, kind, is_large):
    monkeypatch.setattr(units, "_SMALL_BYTES", 0 if is_large else 1 << 30)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    if kind == "one gzip file":
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((shards.parent / "raw.jsonl").read_bytes()))
    for start, stop in [(0, 5), (5, 100), (100, 130), (130, 400)] if kind == "uneven files" else ():
        write_jsonl(tmp_path / f"{start}.jsonl", texts[start:stop])
    source = shards if kind == "shards" else tmp_path

    def part(**options):
        return documents(source, holdout=0.2, **options)

    train, validation, some = part(), part(split="validation"), part(subsample=0.5)
    assert sorted(train + validation) == sorted(texts)
    assert train == [text for text in texts if text in set(train)]
    assert len(validation) == pytest.approx(80, abs=12) and len(some) == pytest.approx(160, abs=16)
    assert set(some) < set(train) and set(part(split="validation", subsample=0.5)) < set(validation)
    assert sorted(part(split="validation", shuffle=True, seed=9, lanes=(1, 1))) == sorted(validation)


def test_validation_reads_only_its_share(large_shards, monkeypatch):
    monkeypatch.setattr(units, "_SMALL_BYTES", 0)
    data = dataset(large_shards, split="validation", holdout=0.05, seq_len=4096)
    list(data)
    assert 0 < data.stats()["bytes_read"] < 0.07 * sum(path.stat().st_size for path in large_shards.iterdir())


def test_one_yaml_describes_both_splits(shards, tmp_path):
    path = tmp_path / "config.yaml"
    common = f"source: {shards}\ntokenizer: bytes\nseq_len: 64\nbatch_size: 2\nsteps: 5000\n"
    path.write_text(common + "holdout: 0.1\nsplits: {validation: {seq_len: 128}}")
    train, validation = (PackedDataset.from_config(path, split=split) for split in ("train", "validation"))
    assert len(train) == 5000 and len(validation) < 40
    assert [next(iter(data))["input_ids"].shape[1] for data in (train, validation)] == [64, 128]
    path.write_text(common + f"splits: {{validation: {{source: {write_jsonl(tmp_path / 'v.jsonl', ['held out'])}}}}}")
    assert [batch.num_targets for batch in PackedDataset.from_config(path, split="validation")] == [9]


NOON = datetime(2020, 5, 1, 12)


@pytest.mark.parametrize(
    ("kept", "dropped", "condition"),
    [
        ("900", "10000", ["<", "1e3"]),
        ("900", "10000", ["<", 1000]),
        ("10", "2", [">", "3"]),
        ("2020-05-01", "2019-12-31", [">=", "2020"]),
        ("007", "7", ["==", "007"]),
        ("1234567890123456788", "1234567890123456789", ["not in", [1234567890123456789]]),
        (1234567890123456788, 1234567890123456789, ["!=", "1234567890123456789"]),
        (8, 7, ["not in", ["7"]]),
        (7, 8, ["in", ["n/a", 7]]),
        ("7.0", "n/a", ["in", [7, "none"]]),
        (False, True, ["not in", ["true"]]),
        ("TRUE", "false", ["==", True]),
        (Decimal("0.1"), Decimal("0.2"), ["==", 0.1]),
        (np.float32(0.7), np.float32(0.6), [">=", 0.7]),
        (np.float32(0.7), np.float32(0.6), ["==", 0.7]),
        (b"en", b"fr", ["==", "en"]),
        ("2020-05-01", "2020-05-02", ["==", date(2020, 5, 1)]),
        ("2020-05-01T12:00:00Z", "2020-05-02T00:00:00Z", ["<=", date(2020, 5, 1)]),
        (date(2020, 5, 2), date(2020, 5, 1), ["not in", ["2020-05-01"]]),
        (NOON, NOON.replace(day=2), ["==", "2020-05-01"]),
        (NOON, NOON.replace(hour=10), [">", "2020-05-01T13:00+02:00"]),
        (["ok"], ["ok", "nsfw"], ["not in", ["nsfw"]]),
        (np.array([1, 2]), np.array([3]), ["in", ["2"]]),
        (["a", 1], ["a"], ["==", ["a", "1"]]),
        (None, "b", ["in", [None, "a"]]),
    ],
    ids=str,
)
def test_where_compares_values_as_what_they_spell(kept, dropped, condition):
    records = [{"text": "kept", "f": kept}, {"text": "dropped", "f": dropped}]
    assert documents(records, where=[["f", *condition]]) == ["kept"]


@pytest.mark.parametrize(
    ("value", "condition"),
    [
        (7, ["!=", "seven"]),
        ("no", ["!=", False]),
        (["a"], ["!=", "a"]),
        ("a", ["!=", ["a"]]),
        ({"a": 1}, ["not in", ["a"]]),
        (1588334400, [">", date(2020, 1, 1)]),
        (NOON, ["!=", 2020]),
        (1234567890123456789.0, ["!=", 1234567890123456789]),
    ],
    ids=str,
)
def test_where_stops_where_it_cannot_compare(value, condition):
    with pytest.raises(DataError, match="index 0: `where` cannot tell"):
        dataset([{"text": "a", "f": value}], where=[["f", *condition]])


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "c.yaml").write_text("tokenizer: bytes\nseq_len: 512\nbatch_size: 1\npacking: greedy\n" + text)
        return tmp_path / "c.yaml"

    return write


def texts_in(batches):
    return {segment.text for batch in batches for segment in batches.trace(batch)}


@pytest.mark.parametrize(
    "condition", ["ppl, '==', 1e3", "ppl, '>', 9.5e2", "code, '==', 01234", "day, '<', 2020-05-02", "note, '==', null"]
)
def test_where_in_yaml_on_a_table(saved, config, condition):
    table = saved("a.csv", b"text,ppl,code,day,note\nkept,1000,01234,2020-05-01,\nother,900,668,2020-05-02,x\n")
    assert texts_in(PackedDataset.from_config(config(f"source: {table}\nwhere: [[{condition}]]"))) == {"kept"}


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("seq_len: 8", "seq_len"),
        ("source: {a: {path: x}, a: {path: y}}", "a"),
        ("source: {a: {path: x, weight: 1, weight: 2}}", "weight"),
        ("phases: [{step: 1, weights: {b: 1, 'b': 2}}]", "b"),
    ],
)
def test_a_yaml_key_that_is_given_twice(config, text, key):
    with pytest.raises(ConfigError, match=f"line 5: `{key}` is given twice"):
        PackedDataset.from_config(config(text))


def test_a_yaml_merge_may_be_overridden(config, shards):
    text = f"steps: 2\nsource:\n a: &a {{path: {shards}, weight: 1}}\n b: &b {{<<: *a, weight: 0}}\n c: {{<<: *b}}"
    assert [batch.sources for batch in PackedDataset.from_config(config(text))] == [["a"], ["a"]]


@pytest.fixture
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/0", "a/1", "b/0", "named/train", "named/valid", "named/test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{name} {n}" for n in range(30)])
    (tmp_path / "a.txt").write_text("".join(f"line {n}\nmore {n}\n\n" for n in range(30)))


@pytest.mark.parametrize(
    "text",
    [
        "source: named",
        "source: named\nsplits: {valid: {split: test}}",
        "source: a\nsplits: {train: {holdout: 0.3}, validation: {holdout: 0.2}}",
        "source: a\nholdout: 0.2\nsplits: {validation: {source: b}}",
        "source: {x: {path: a, split: train}, y: {path: b}}\nholdout: 0.2",
        "source: {x: {path: a, holdout: 0.2}, y: {path: named, split: train}}",
        "source: {x: {path: a}, y: {path: a, where: [[id, '<', 20]]}}\nholdout: 0.2",
    ],
)
def test_validation_is_apart_from_training(corpora, config, text):
    path = config(text + "\nsteps: 24")
    train, validation = (texts_in(PackedDataset.from_config(path, split=split)) for split in ("train", "validation"))
    assert train and validation and not train & validation


@pytest.mark.parametrize(
    "text",
    [
        "source: a\nsplits: {validation: {holdout: 0.1}}",
        "source: a\nholdout: 0.1\nsplits: {validation: {holdout: 0.2}}",
        "source: a\nholdout: 0.1\nsplits: {train: {holdout: 0}}",
        "source: a\nholdout: 0.1\nsplit: all",
        "source: named\nsplit: all",
        "source: named\nsplits: {validation: {split: train}}",
        "source: a\nsplits: {validation: {source: a/1.jsonl}}",
        "source: a\nholdout: 0.1\nsplits: {validation: {source: a/1.jsonl, split: validation}}",
        "source: a\nholdout: 0.1\nsplits: {train: {source: [a, b]}}",
        "source: a.txt\ndocument: line\nholdout: 0.2\nsplits: {validation: {document: paragraph}}",
        "source: {x: {path: a, split: all}, y: {path: b}}\nholdout: 0.1",
        "source: {x: {path: named, split: validation}, y: {path: b}}\nholdout: 0.1",
        "source: {x: {path: a}, y: {path: a/1.jsonl}}\nholdout: 0.1",
        "source: {x: {path: a, holdout: 0.1}, y: {path: a, holdout: 0.3}}",
        "source: synthetic://?documents=99\nsplits: {validation: {holdout: 0.1}}",
    ],
)
def test_validation_that_would_overlap_training_is_refused(corpora, config, text):
    with pytest.raises(ConfigError, match=r"trains on|trained on|for training|keep for validation"):
        PackedDataset.from_config(config(text + "\nsteps: 5"), split="validation")


def test_overlapping_sources_are_refused_as_keywords_too(corpora):
    with pytest.raises(ConfigError, match="trains on"):
        dataset({"x": {"path": "a"}, "y": {"path": "a/1.jsonl"}}, holdout=0.1, split="validation")
