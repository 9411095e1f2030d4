"""States that release 0.1 saved resume the same stream, for every format, packing, objective and way to select.

tests/stored/v1/files and released.json were written once, with commit 9401146 first on the path, by
`python tests/test_released.py FOLDER`. Never write them again. This file also runs under tokenizers 1.x.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from helpers import BERT, GPT2, SMOLLM2, cli, dataset, make_texts, needs_h5py, through_json, write_jsonl

STORED = Path(__file__).parent / "stored" / "v1"
TEXTS = make_texts(80, longest=12)
RECORDS = [{"id": n, "text": text, "label": "abc"[n % 3], "other": text[::-1]} for n, text in enumerate(TEXTS)]
ID_LISTS = [list(text.encode()) for text in TEXTS]
CHATS = [
    {"messages": [{"role": ("user", "assistant")[turn % 2], "content": TEXTS[n + turn]} for turn in range(2 + n % 3)]}
    for n in range(70)
]
TEMPLATE = "{% for m in messages %}<bos>{{ m.role }}: {{ m.content }}<eos>{% endfor %}"
FORMATS = "jsonl json json.gz jsonl.zst jsonl.xz jsonl.bz2 csv tsv parquet arrow feather tar tar.gz warc.wet.gz".split()
LARGE_FORMATS = "jsonl.zst jsonl.xz json.zst csv.zst parquet arrow tar.zst wet.zst".split()
# A new run of these gets more even lanes, or a shuffle of its own. Their first states still give the old stream.
DEALT_ANEW = [f"large {name}" for name in ("parquet", "byte ranges", "lines", "holdout", "validation", "chat")]
DEALT_ANEW += ["mix of one corpus"]
NUM_BATCHES = 24  # that are compared after each state


def with_title(record):
    return {"text": f"# {record['id']}\n{record['text']}"} if record["id"] % 5 else None


def streams(stored, scratch):
    """By name: the source, and the settings."""
    files, shards = stored / "files", stored / "zstd/shards"
    raw = files / "jsonl"
    mix = {"a": {"path": shards, "weight": 2}, "b": {"path": raw}, "c": {"path": files / "parquet", "weight": 0.5}}
    truncated = {"tokenizer": SMOLLM2, "packing": {"kind": "best_fit", "overflow": "truncate"}}  # then the default
    classify = {"kind": "classify", "labels": ["a", "b", "c"]}
    large = {"steps": 200, "seq_len": 8192, "shuffle_mb": 1}
    return {
        **{name: (files / name, {"lanes": (2, 1)}) for name in FORMATS},
        **{f"large {name}": (files / f"large.{name}", large) for name in LARGE_FORMATS},
        "large dictionary": (files / "dictionary.parquet", large),
        "large dictionary, filtered": (files / "dictionary.parquet", {**large, "where": [["id", ">", 9]]}),
        "large byte ranges": (scratch / "large.jsonl", large),
        "large lines": (scratch / "large.txt", {**large, "document": "line"}),
        "large paragraphs": (scratch / "large.txt", {**large, "document": "paragraph"}),
        "large holdout": ("synthetic://?documents=40000", {**large, "holdout": 0.1}),
        "large validation": ("synthetic://?documents=40000", {**large, "holdout": 0.1, "split": "validation"}),
        "text files": (files / "txt", {}),
        "paragraphs": (files / "txt", {"document": "paragraph"}),
        "lines": (files / "txt", {"document": "line"}),
        "cp1252": (files / "cp1252.csv", {"encoding": "cp1252", "separator": ";"}),
        "named format": (files / "no-extension", {"format": "jsonl"}),
        "list of files": ([files / "csv/1.csv", files / "jsonl/0.jsonl"], {}),
        "glob": (f"{files}/jsonl*/0.*", {}),
        "hdf5": (files / "ids.h5", {"objective": "mlm"}),
        "ids": (files / "ids.jsonl", {}),
        "saved data set": (files / "saved", {}),
        "saved split": (files / "saved", {"split": "test"}),
        "saved holdout": (files / "saved", {"split": "validation", "holdout": 0.5}),
        "shards of another field": (files / "other-shards", {"where": [["id", "!=", 3]]}),
        "texts in memory": (TEXTS, {}),
        "ids in memory": (ID_LISTS, {}),
        "dicts in memory": (RECORDS, {"text_field": "other"}),
        "synthetic": ("synthetic://?documents=90&length=30&seed=2", {}),
        "where": (raw, {"where": [["id", ">=", 7], ["label", "in", ["a", "c"]]]}),
        "where in a table": (files / "csv", {"where": [["id", "<", 60.5], ["label", "!=", "b"]]}),
        "transform": (raw, {"transform": with_title}),
        "skip": (files / "bad.jsonl", {"on_error": "skip"}),
        "holdout": (shards, {"holdout": 0.3, "subsample": 0.8, "steps": 60}),
        "validation": (raw, {"holdout": 0.5, "split": "validation"}),
        "all": (raw, {"split": "all"}),  # saved with a `holdout`, which CHANGELOG.md says to leave out
        "in order": (shards, {"shuffle": False, "epochs": 2, "drop_last": True}),
        "tokens": (shards, {"num_tokens": 9000, "bos": False, "seed": 3}),
        "contiguous": (shards, {"packing": {"kind": "concat", "contiguous": True}}),
        "endless contiguous": (shards, {"packing": {"kind": "concat", "contiguous": True}, "steps": 30}),
        "best_fit": (shards, {"packing": {"kind": "best_fit", "max_docs": 2, "overflow": "truncate"}}),
        "greedy": (shards, {"packing": "greedy", "steps": 50}),
        "greedy, dropping": (shards, {"packing": {"kind": "greedy", "max_docs": 2, "overflow": "drop"}}),
        "sentences": (shards, {"packing": "sentences"}),
        "sentences by line": (raw, {"packing": {"kind": "sentences", "unit": "line", "across_documents": False}}),
        "window": (shards, {"packing": {"kind": "window", "stride": 40}}),
        "none": (shards, {"packing": {"kind": "none", "pad_to": 8}}),
        "sorted": (shards, {"packing": {"kind": "none", "sort_by_length": True, "overflow": "truncate"}}),
        "shift": (shards, {"tokenizer": GPT2, "seq_len": 16, "objective": {"kind": "causal", "shift": True}}),
        "not isolated": (shards, {"objective": {"kind": "causal", "isolate": False, "loss_on_special": False}}),
        "mlm": (shards, {"objective": "mlm", "steps": 40}),
        "mlm by word": (shards, {"tokenizer": BERT, "seq_len": 16, "objective": {"kind": "mlm", "unit": "word"}}),
        "mlm by span": (shards, {"packing": "greedy", "objective": {"kind": "mlm", "unit": "span", "isolate": True}}),
        "classify": (raw, {"objective": classify}),
        "pairs": (raw, {"tokenizer": BERT, "seq_len": 24, "objective": {**classify, "pair_field": "other"}}),
        "regression": (raw, {"objective": {"kind": "classify", "label_field": "id", "regression": True}}),
        "chat": (files / "chats.jsonl", {"objective": {"kind": "chat", "template": TEMPLATE}, "seq_len": 256}),
        "chat, last turn": (CHATS, {**truncated, "objective": {"kind": "chat", "train_on": "last"}}),
        "chat, all": (CHATS, {**truncated, "objective": {"kind": "chat", "train_on": "all"}, "steps": 30}),
        "large chat": (scratch / "chats.jsonl", {**large, "tokenizer": SMOLLM2, "objective": "chat", "seq_len": 1024}),
        "mix": (mix, {"steps": 50, "skip_steps": [[9, 11], [30, 30]]}),
        "mix, validation": (mix, {"holdout": 0.4, "split": "validation"}),
        "mix of one corpus": ({"x": {"path": raw}, "y": {"path": raw, "subsample": 0.5}}, {"steps": 50}),
        "phases": (
            mix,
            {
                "steps": 50,
                "phases": [
                    {"step": 4, "weights": {"a": 1, "c": 3}, "ramp_steps": 9},
                    {"num_tokens": 5000, "global_batch_size": 8},
                    {"step": 33, "weights": {"b": 1}},
                ],
            },
        ),
        "phases of a pass": (shards, {"phases": [{"step": 5, "global_batch_size": 8}]}),
    }


def write_scratch(folder):
    """Large uncompressed files, whose bytes are the same wherever they are made."""
    write_jsonl(folder / "large.jsonl", large_records())
    (folder / "large.txt").write_bytes("".join(f"{r['text']}\n{r['id']}\n\n" for r in large_records()).encode())
    write_jsonl(folder / "chats.jsonl", CHATS * 200)
    return folder


def large_records():
    """Several buffers of text, which compress to almost nothing."""
    return [{"id": n, "text": f"{n} " + TEXTS[n % 7] * (20 + n % 50)} for n in range(2500)]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return write_scratch(tmp_path_factory.mktemp("scratch"))


def make(stored, scratch, name, **more):
    source, settings = streams(stored, scratch)[name]
    return dataset(source, global_batch_size=4, **{**settings, **more})


def next_digest(data):
    """Hash every key of the next batches but `seq_idx`, which is newer than the stored digests."""
    found = hashlib.sha256()
    for batch in islice(data, NUM_BATCHES):
        for name, value in sorted({**batch, "step": batch.step}.items()):
            if name == "seq_idx":
                continue
            array = np.asarray(value)
            found.update(f"{name} {array.shape}".encode() + array.tobytes())
    assert found.digest() != hashlib.sha256().digest(), "there are no batches"
    return found.hexdigest()[:16]


def marked_names():
    for name, (_, settings) in streams(STORED, STORED).items():
        marks = [] if "tokenizer" in settings else [pytest.mark.bytes_only]
        yield pytest.param(name, marks=[*marks, needs_h5py] if name == "hdf5" else marks)


@pytest.mark.parametrize("name", list(marked_names()))
def test_a_released_state_resumes_the_same_stream(scratch, name):
    stored = json.loads((STORED / "released.json").read_text())[name]
    data = make(STORED, scratch, name)
    assert (next_digest(data) == stored["start"]["digest"]) == (name not in DEALT_ANEW)
    for moment in stored.values():
        data.load_state_dict(moment["state"])
        assert next_digest(data) == moment["digest"]
    # Saved again by this release, it is still the same stream.
    data.load_state_dict(stored["late"]["state"])
    data.load_state_dict(through_json(data.state_dict()))
    assert next_digest(data) == stored["late"]["digest"]


def test_the_sharder_knows_a_released_corpus_as_its_own(tmp_path, capsys):
    shutil.copytree(STORED / "zstd", tmp_path / "zstd")
    assert cli("shard", tmp_path / "zstd/raw.jsonl", "-o", tmp_path / "zstd/shards", "--shard-size", "1KB") == 0
    assert "already complete" in capsys.readouterr().out


def moments(make):
    """The start, within a step, two ranks' own states, the last steps, and a later epoch."""
    data = make()
    states = {"start": data.state_dict()}
    batches = list(data)
    states["within a step"] = data.state_dict(batches[2])
    states["late"] = data.state_dict(batches[-3])
    ranks = [make(rank=rank, world_size=2) for rank in range(2)]
    middle = batches[len(batches) // 2].step
    states["two ranks"] = [rank.state_dict([b for b in rank if b.step < middle][-1]) for rank in ranks]
    data.set_epoch(2)
    states["another epoch"] = data.state_dict(list(islice(data, 2))[-1])
    found = {}
    for moment, state in states.items():
        data.load_state_dict(state)
        found[moment] = {"state": state, "digest": next_digest(data)}
    return found


def write_moments(stored, by_name):
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in by_name.items()]
    (stored / "released.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_files(folder):
    import datasets
    import h5py
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zstandard
    from writers import WRITERS, table, wet

    def save(name, data):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)

    for name in FORMATS:
        for part in range(2):
            rows = RECORDS[part::2]
            save(f"{name}/{part}.{name}", WRITERS[name](rows[:12] if name == "tar" else rows))
    for part in range(8):
        save(f"txt/{part}.txt", "".join(f"{text}\nmore\n\n" for text in TEXTS[part::8]).encode())
    save("cp1252.csv", table(RECORDS, delimiter=";").decode().encode("cp1252", "replace"))
    save("no-extension", WRITERS["jsonl"](RECORDS))
    save("bad.jsonl", WRITERS["jsonl"](RECORDS).replace(b"\n", b"\n{bad\n", 7))
    write_jsonl(folder / "ids.jsonl", [{"input_ids": ids} for ids in ID_LISTS])
    write_jsonl(folder / "chats.jsonl", CHATS)
    with h5py.File(folder / "ids.h5", "w") as file:
        file["input_ids"] = [(ids + [258] * 40)[:40] for ids in ID_LISTS]
        file["attention_masks"] = file["input_ids"][:] != 258
    splits = {"train": datasets.Dataset.from_list(RECORDS[30:]), "test": datasets.Dataset.from_list(RECORDS[:30])}
    datasets.DatasetDict(splits).save_to_disk(folder / "saved", num_shards={"train": 2, "test": 1})
    sharding = ["--text-field", "other", "--shard-size", "4KB", "--workers", 1]
    assert cli("shard", folder / "jsonl", "-o", folder / "other-shards", *sharding) == 0

    large = large_records()
    save("large.jsonl.xz", WRITERS["jsonl.xz"](large))
    for name, write in {**{name: WRITERS[name] for name in ("jsonl", "json", "csv", "tar")}, "wet": wet}.items():
        save(f"large.{name}.zst", zstandard.compress(write(large), 19))
    found = pa.Table.from_pylist(large)
    pq.write_table(found, folder / "large.parquet", row_group_size=300, compression="zstd", use_dictionary=False)
    with pa.ipc.new_stream(
        folder / "large.arrow", found.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as w:
        w.write_table(found, max_chunksize=1000)
    repeated = [{"id": n % 50, "text": large[n * n % 97]["text"]} for n in range(6000)]
    pq.write_table(pa.Table.from_pylist(repeated), folder / "dictionary.parquet", compression="zstd")


if __name__ == "__main__":
    stored = Path(sys.argv[1])
    write_files(stored / "files")
    with tempfile.TemporaryDirectory() as folder:
        scratch = write_scratch(Path(folder))
        names = streams(stored, scratch)
        write_moments(stored, {name: moments(partial(make, stored, scratch, name)) for name in names})
