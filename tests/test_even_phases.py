"""Filters and truncation start no repeats early, and a phase changes nothing before its step."""

import gzip
import json
import logging
import random
import re
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import dataset, global_rows, through_json

from streampack import ConfigError, StateError

SEQ_LEN = 512
KINDS = ["jsonl.gz", "jsonl", "parquet"]


@pytest.fixture(autouse=True)
def small_files_get_their_own_lanes(monkeypatch):
    """As those of a large corpus do. Else all lanes would share them in stripes, which no filter makes uneven."""
    monkeypatch.setattr("streampack.lanes.evenness._LARGE_BYTES", 0)
    monkeypatch.setattr("streampack.lanes.evenness._MOST_DEVIATION", 1)
    monkeypatch.setattr("streampack.lanes.evenness._CAREFUL_SHARE", 0.8)


def write(folder, kind, num_files, dice, file_bytes=280_000):
    """Files of like size that differ in the length of their records, and in how many of those are good."""
    folder.mkdir(exist_ok=True)
    files = []
    for file in range(num_files):
        length, share = dice.choice([200, 200, 600]), dice.choice([0.1, 0.5, 1])
        texts = (f"{file:02}{n:05} {dice.randbytes(length).hex()}" for n in range(file_bytes // length // 2))
        files.append([{"text": text, "good": dice.random() < share} for text in texts])
        lines = "".join(json.dumps(record) + "\n" for record in files[-1]).encode()
        path = folder / f"{file}.{kind}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(files[-1]), path)
        else:
            path.write_bytes(gzip.compress(lines, 1) if kind.endswith("gz") else lines)
    return files


def ranks(source, world_size, **given):
    size = given["global_batch_size"] // world_size
    return [dataset(source, rank=rank, world_size=world_size, batch_size=size, **given) for rank in range(world_size)]


def names(datasets, steps=None):
    """The first document of each row, step by step."""
    together = islice(zip(*datasets, strict=True), steps)
    return [bytes(row).decode() for step in together for batch in step for row in batch["input_ids"][:, :7].tolist()]


@pytest.mark.parametrize("seed", range(int(__import__("os").environ.get("SEEDS", 6))))
def test_under_a_hundredth_repeats_before_nine_tenths_of_what_is_kept_is_seen(seed, tmp_path):
    dice = random.Random(seed)
    kind, num_files, size = KINDS[seed % 3], dice.choice([8, 16]), dice.choice([32, 64])
    files = write(tmp_path, kind, num_files, dice)
    gone = dice.sample(range(num_files), dice.choice([1, 3]))
    exclude, where = {"exclude": [f"{file}.{kind}" for file in gone]}, {"where": [["good", "==", True]]}
    changes = dice.choice([[], [exclude], [where], [exclude, where], [where, exclude]])
    kept = {
        record["text"][:7]
        for file, records in enumerate(files)
        for record in records
        if (exclude not in changes or file not in gone) and (where not in changes or record["good"])
    }
    step = dice.choice([0, 3, len(kept) // size // 3])
    phases = [{"step": step + 5 * number, **change} for number, change in enumerate(changes)]
    given = {
        "packing": {"kind": "none", "overflow": "truncate"},
        "seq_len": SEQ_LEN,
        "bos": False,
        "global_batch_size": size,
        "lanes": dice.choice([(4, 1), (8, 1), (4, 2)]),
        "shuffle_mb": dice.choice([None, 0.1]),
        "steps": 3 * sum(map(len, files)) // size,
    }
    planned = names(ranks(tmp_path, dice.choice([1, 2]), phases=phases, **given), given["steps"] // 2)
    seen, repeats = set(), 0
    for name in planned:
        repeats += name in seen
        seen.add(name)
        if len(seen) % 20 == 0 and len(seen & kept) >= 0.9 * len(kept):
            break
    print(seed, kind, step, changes, given['lanes'], given['shuffle_mb'], json.loads(ranks(tmp_path,1,phases=phases,**given)[0].state_dict()['stream'])['sources']['default'][4:], repeats / len(kept))
    assert len(seen & kept) >= 0.9 * len(kept) and repeats < 0.01 * len(kept)

    first, second = ranks(tmp_path, 2, **given), ranks(tmp_path, 4, phases=phases, **given)
    before = names(first, step)
    for rank in second:
        rank.load_state_dict([through_json(one.state_dict()) for one in first])
    found = before + names(second, 20)
    assert found == planned[: len(found)]
