"""An endless stream shows nearly every document before it repeats any, and ranks repeat little work."""

import gzip
import json
import logging
import random
from collections import Counter
from functools import cache
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import check_promises, cli, dataset, documents, global_rows, make_shards

KEPT = [["good", "==", True]]


@cache
def records(file, count=2500):
    """One to a row of 512. Later files keep more under the filter, and odd ones compress far better."""
    dice = random.Random(file)
    texts = (dice.randbytes(200).hex() if file % 2 else dice.randbytes(20).hex() * 10 for _ in range(count))
    return [{"text": f"{file} {n} {text}", "good": dice.random() < 0.1 + file / 9} for n, text in enumerate(texts)]


def write(folder, kind, num_files=8, count=2500):
    files = [records(file, count) for file in range(num_files)]
    if kind == "shards":
        return make_shards(folder, [record for own in files for record in own], "--no-shuffle")
    for number, own in enumerate(files):
        lines = "".join(json.dumps(record) + "\n" for record in own).encode()
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(own), folder / f"{number}.parquet", row_group_size=300)
        else:
            (folder / f"{number}.{kind}").write_bytes(gzip.compress(lines, 1) if kind.endswith("gz") else lines)
    return folder


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize(
    ("kind", "where"), [("jsonl.gz", None), *((k, KEPT) for k in ("jsonl.gz", "jsonl", "parquet", "shards"))]
)
def test_nothing_repeats_before_nearly_all_is_seen(kind, where, size, tmp_path):
    total = sum(record["good"] or not where for file in range(8) for record in records(file))
    data = dataset(
        write(tmp_path, kind), where=where, packing="none", seq_len=512, batch_size=size, steps=total // size
    )
    rows = [row.numpy().tobytes()[:160] for batch in data for row in batch["input_ids"]]
    assert max(Counter(rows[: total * 9 // 10]).values()) == 1
    assert len(set(rows)) > 0.98 * total


def test_stats_predicts_the_epochs(tmp_path, capsys):
    total = sum(record["good"] for file in range(8) for record in records(file))
    flags = ["--packing", "none", "--seq-len", 512, "--steps", total // 8, "--where", "good == true", "--json"]
    cli("stats", write(tmp_path, "jsonl.gz"), *flags)
    assert json.loads(capsys.readouterr().out)["sources"]["default"]["planned_epochs"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("num_files", [7, 9])
def test_many_ranks_on_few_files_transform_each_record_at_most_twice(num_files, tmp_path):
    calls = Counter()
    given = {"seq_len": 512, "batch_size": 8, "global_batch_size": 128, "steps": 2, "world_size": 16}
    folder = write(tmp_path, "jsonl.gz", num_files)
    ranks = [
        dataset(folder, rank=rank, transform=lambda r: calls.update([r["text"]]) or r, **given) for rank in range(16)
    ]
    calls.clear()
    global_rows(ranks)
    assert max(calls.values()) == 2


def test_the_logged_remedy_works_in_a_mix(tmp_path, caplog):
    mix = {"a": {"path": write(tmp_path, "jsonl.gz", 3)}, "tiny": {"path": tmp_path / "0.jsonl.gz", "subsample": 0.01}}
    given = {"batch_size": 1, "steps": 3, "rank": 0, "world_size": 64}
    dataset(mix, **given)
    assert "lanes=(64, 1)" in caplog.text
    caplog.clear()
    assert len(list(dataset(mix, lanes=(64, 1), **given))) == 3
    assert "share lanes" not in caplog.text


def test_stripes_keep_the_promises_and_give_each_document_once(tmp_path):
    folder = write(tmp_path, "jsonl.gz", 2, count=12)
    check_promises(folder, lanes=(4, 2), seq_len=700, steps=12)
    expected = sorted(record["text"] for file in range(2) for record in records(file, 12))
    assert sorted(documents(folder, lanes=(1, 5), shuffle=True, packing="greedy", seq_len=512)) == expected


def test_two_sources_over_the_same_files_are_shuffled_apart(tmp_path):
    folder = write(tmp_path, "jsonl")
    batches = dataset({"a": {"path": folder}, "b": {"path": folder}}, packing="none", seq_len=512, steps=300)
    rows = [row.numpy().tobytes() for batch in batches for row in batch["input_ids"]]
    assert len(set(rows)) > 0.9 * len(rows)


def test_records_before_a_cursor_are_not_transformed(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "streampack")
    calls = []
    given = {"seq_len": 4096, "batch_size": 8, "steps": 200, "shuffle_mb": 0.25}
    folder = write(tmp_path, "jsonl.gz", 3)
    first, second = (dataset(folder, transform=lambda record: calls.append(1) or record, **given) for _ in range(2))
    batches = list(islice(first, 71))
    second.load_state_dict(first.state_dict(batches[69]))
    calls.clear()
    assert global_rows([second], 1) == global_rows([batches[70:]])
    assert 0 < len(calls) < 2500  # of over 5,000 before it


@pytest.mark.parametrize("held", [24, 0])
def test_lanes_of_one_process_share_a_files_reading_or_fall_back_to_their_own(held, tmp_path, monkeypatch):
    folder, given = write(tmp_path, "jsonl.gz", 3), {"lanes": (4, 1), "seq_len": 4096, "steps": 40}
    expected = global_rows([dataset(folder, batch_size=1, rank=rank, world_size=4, **given) for rank in range(4)])
    monkeypatch.setattr("streampack.lanes.shared_unit._CHUNKS_PER_LANE", held)
    assert global_rows([dataset(folder, batch_size=4, threads=2, **given)]) == expected
    data = dataset(folder, batch_size=4, **given)
    assert global_rows([data]) == expected
    stored = sum(path.stat().st_size for path in folder.iterdir())
    assert (data.stats()["bytes_read"] < 2 * stored) == bool(held)
