"""What is in a file reaches the batch as it was meant: whole, with its own marks, and in bounded memory."""

import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import BOS, EOS, check_promises, cli, dataset, documents, make_shards, make_texts, python, segments_of
from writers import COMPRESS, arrow, jsonl, parquet, tar

from streampack import ConfigError, DataError


@pytest.mark.parametrize("inner", ["jsonl", "txt"])
@pytest.mark.parametrize("extension", COMPRESS)
def test_any_flipped_bit_or_cut_gives_the_right_documents_or_an_error(saved, extension, inner):
    texts, dice = make_texts(40, longest=8), random.Random(extension)
    lines = [jsonl([{"text": text}]) if inner == "jsonl" else f"{text}\n".encode() for text in texts]
    streams = [COMPRESS[extension](b"".join(lines[first : first + 10])) for first in range(0, 40, 10)]
    whole = b"".join(streams)
    # A file that is cut exactly between two streams is a valid, shorter file.
    joints = [len(b"".join(streams[:count])) for count in range(1, 4)]
    near_joints = [joint + offset for joint in [*joints, len(whole)] for offset in range(-12, 12) if offset]
    places = sorted({*dice.sample(range(len(whole)), 60), *(at for at in near_joints if at < len(whole))})
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << dice.randrange(8)]) + whole[at + 1 :] for at in places + joints]
    errors = 0
    for number, data in enumerate([whole, *flipped, *(whole[:at] for at in places if at not in joints)]):
        path = saved(f"{number}/a.{inner}.{extension}", data)
        try:
            assert documents(path, document="line", on_error="skip") == texts, number
        except DataError as error:
            assert number and path.name in str(error)
            errors += 1
    assert errors > len(places)


@pytest.mark.parametrize("extension", ["xz", "bz2", "gz"])
def test_zeros_between_streams_are_padding_and_other_bytes_are_not(saved, extension):
    first, second = (COMPRESS[extension](jsonl([{"text": text}])) for text in "ab")
    assert documents(saved(f"a.jsonl.{extension}", first + bytes(4) + second + bytes(40_000))) == ["a", "b"]
    with pytest.raises(DataError, match="damaged"):
        documents(saved(f"b.jsonl.{extension}", first + b"rubbish after the end"))
    with pytest.raises(DataError, match="damaged"):
        documents(saved("c.tar", tar([(f"a.txt.{extension}", first + second[:-9])])))


def sources_of(rows, saved, tmp_path):
    files = [
        saved(f"a.{name}", write(rows)) for name, write in [("jsonl", jsonl), ("parquet", parquet), ("arrow", arrow)]
    ]
    return [rows, *files, make_shards(tmp_path / "made", rows, "--no-shuffle")]


def first_batch(source, **settings):
    return next(iter(dataset(source, **{"seq_len": 16, "batch_size": 1, "shuffle": False, **settings})))


@pytest.mark.parametrize("text", [{}, {"text": "the same as text"}])
@pytest.mark.parametrize(
    "marks",
    [
        {"labels": [-100, -100, 12, -100, 14]},
        {"labels": [-100, 12, -100, 14, -100]},
        {"completion_mask": [0, 0, 1, 0, 1]},
        {"assistant_masks": [0, 0, 1, 0, 1]},
        {"loss_mask": [False, False, True, False, True]},
        {"loss_mask": [0.0, 0.0, 1.0, 1.0, 1.0], "labels": [10, 11, 12, -100, 14]},
    ],
    ids=str,
)
def test_tokenized_records_keep_their_loss_marks(saved, tmp_path, marks, text):
    for source in sources_of([{**text, "input_ids": [10, 11, 12, 13, 14], **marks}], saved, tmp_path):
        for options in ({}, {"packing": "best_fit"}, {"packing": "none"}, {"text_field": "input_ids"}):
            labels = first_batch(source, **options)["labels"][0, :7]
            assert labels.tolist() == [-100, -100, -100, 12, -100, 14, EOS]


@pytest.mark.parametrize(
    ("ids", "mask", "expected"),
    [
        ([BOS, 10, 11, EOS], [0, 0, 1, 0], [-100, -100, 11, -100]),
        ([BOS, 10, 11, EOS], [0, 0, 0, 1], [-100, -100, -100, EOS]),
        ([10, 11], [1, 0], [BOS, 10, -100, -100]),
    ],
)
def test_bos_and_eos_follow_the_marks(ids, mask, expected):
    records = [{"input_ids": [9]}, {"input_ids": ids, "loss_mask": mask}]
    labels = first_batch(records, objective={"kind": "causal", "isolate": False})["labels"]
    assert labels[0, 3:7].tolist() == expected


def test_masking_selects_no_token_that_a_record_rules_out():
    record = {"input_ids": [10, 11, 12, 13], "loss_mask": [0, 1, 1, 0]}
    labels = first_batch([record], objective={"kind": "mlm", "probability": 1})["labels"]
    assert labels[labels != -100].tolist() == [11, 12]


@pytest.mark.parametrize("packing", ["concat", "best_fit", "none"])
@pytest.mark.parametrize(
    "bounds",
    [
        {"position_ids": [0, 1, 2, 0, 1, 0, 0], "attention_mask": [1, 1, 1, 1, 1, 1, 0]},
        {"seq_lengths": [3, 2, 1], "attention_mask": [1, 1, 1, 1, 1, 1, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 3, 0]},
    ],
    ids=str,
)
def test_packed_records_keep_their_boundaries(saved, tmp_path, bounds, packing):
    for source in sources_of([{"input_ids": [10, 11, EOS, 20, EOS, 30, 0], **bounds}], saved, tmp_path):
        data = dataset(source, seq_len=16, batch_size=3, packing=packing, bos=False)
        (batch,) = data
        found = [(batch["input_ids"][at].tolist(), batch["labels"][at][0].item()) for at in segments_of(batch)]
        assert sorted(found) == [([10, 11, EOS], -100), ([20, EOS], -100), ([30, EOS], -100)]
        assert len(data.trace(batch)) == 3


def test_marked_and_packed_records_keep_the_promises():
    records = [{"input_ids": [n] * 6, "seq_lengths": [2, 4], "loss_mask": [0, 1, 0, 0, 1, 1]} for n in range(10, 50)]
    rows = check_promises(records, seq_len=16, packing="greedy")
    assert sum(10 <= label < 50 for row in rows for label in row[3]) == 3 * 40


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"labels": [1, 2, 3]}, "not its token ids"),
        ({"labels": [10, 11]}, "`labels` is not a number for each"),
        ({"loss_mask": [1, 0.5, 1]}, "weighs"),
        ({"seq_lengths": [1, 1]}, "add up"),
    ],
)
def test_marks_that_make_no_sense_are_loud(marks, message):
    with pytest.raises(DataError, match=message):
        dataset([{"input_ids": [10, 11, 12], **marks}])


def test_a_text_is_still_used_where_its_ids_add_nothing():
    assert documents(
        [{"text": "a", "input_ids": [9], "labels": [9]}, {"text": "b", "input_ids": [9], "labels": 1}]
    ) == ["a", "b"]


def test_sharding_by_another_field_keeps_the_one_called_text(tmp_path):
    shards = make_shards(tmp_path, [{"text": "whole", "summary": "short"}], "--text-field", "summary")
    assert cli("shard", shards, "-o", tmp_path / "again", "--workers", 1) == 0
    for source in (shards, tmp_path / "again"):
        for field in ("text", "summary"):
            assert documents(source, text_field=field) == ["short"]
            assert documents(source, text_field=field, where=[["text", "==", "whole"]]) == ["short"]
            assert documents(source, text_field=field, transform=lambda record: record) == ["short"]
        assert documents(source, transform=lambda record: {"text": record["text"]}) == ["whole"]


MEASURE = """
import sys, psutil, pyarrow.parquet, pandas, resource, streampack.dataset
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
where = [["id", ">=", 0]] if sys.argv[2] == "filtered" else None
next(iter(streampack.PackedDataset(sys.argv[1], tokenizer="bytes", seq_len=64, batch_size=1, steps=9, where=where)))
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> (20 if sys.platform == "darwin" else 10))
"""


@pytest.mark.parametrize(("length", "rows", "kind"), [(3000, 300_000, "plain"), (300_000, 3000, "filtered")])
def test_memory_follows_the_buffer_where_parquet_stores_each_text_once(tmp_path, length, rows, kind):
    texts = pa.array([f"{number} " + "a" * length for number in range(3)])
    column = pa.DictionaryArray.from_arrays(pa.array([row % 3 for row in range(rows)]), texts)
    pq.write_table(pa.table({"text": column, "id": [1] * rows}), tmp_path / "a.parquet", store_schema=False)
    assert int(python("-c", MEASURE, tmp_path / "a.parquet", kind)) < 250  # MB, of the 900 that it holds


def test_repeated_texts_in_parquet_are_all_delivered(saved, tmp_path):
    texts = [f"{row % 3} " + "a" * 100_000 for row in range(400)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    batches = dataset(tmp_path / "a.parquet", seq_len=100_004, batch_size=1, shuffle=False)
    assert [batch["input_ids"][0, 1].item() for batch in batches] == [ord(text[0]) for text in texts]


@pytest.mark.parametrize("loader", ["data", "data.loader(1)", "torch.utils.data.DataLoader(data, None, num_workers=1)"])
def test_a_script_may_end_while_it_holds_an_iterator(shards, loader):
    made = f"streampack.PackedDataset({str(shards)!r}, tokenizer='bytes', seq_len=8, batch_size=1)"
    script = f"import torch, streampack; data = {made}; batches = iter({loader}); next(batches)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_no_error_is_longer_than_a_screen(saved):
    long = "x" * 100_000
    for make in (
        lambda: dataset(["a"], tokenizer=saved("t.bin", b"\xff" * 100_000)),
        lambda: dataset(["a"], packing=long),
        lambda: dataset([{long: "a"}]),
        lambda: dataset([{"text": "a", "label": long}], objective="classify"),
    ):
        with pytest.raises((ConfigError, DataError)) as caught:
            make()
        assert len(str(caught.value)) < 24 * 80 and caught.value.__cause__ is None
