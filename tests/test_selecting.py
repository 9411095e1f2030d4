"""Filters, transforms and splits."""

import gzip

import pytest
from helpers import check_promises, dataset, documents, make_shards, write_jsonl

from streampack import DataError, PackedDataset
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
