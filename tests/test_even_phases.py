"""Filters and truncation start no repeats early, and a phase changes nothing before its step."""

import gzip
import json
import logging
import random
import re
from collections import Counter
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import EOS, dataset, global_rows, make_shards, through_json, write_jsonl
from other_writers import write_mds

from streampack import ConfigError, StateError
from streampack.lanes.worth import STUDY

SEQ_LEN = 512
KINDS = ["jsonl.gz", "jsonl", "parquet"]
MDS_COLUMNS = {"good": "int", "tokens": "bytes"}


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


def names(datasets):
    """For each step, the first document of each row."""
    for step in zip(*datasets, strict=True):
        yield [bytes(row).decode() for batch in step for row in batch["input_ids"][:, :7].tolist()]


@pytest.mark.parametrize("seed", [1, 5, 9, 12, 14])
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
    planned = ranks(tmp_path, dice.choice([1, 2]), phases=phases, **given)
    found, unseen = [], set(kept)
    for own in names(planned):
        found += own
        unseen.difference_update(own)
        if len(unseen) <= 0.1 * len(kept):
            break
    assert len(unseen) <= 0.1 * len(kept) and len(found) - len(set(found)) < 0.01 * len(kept)

    first, second = ranks(tmp_path, 2, **given), ranks(tmp_path, 2 if seed % 2 else 4, phases=phases, **given)
    before = list(islice(names(first), step))
    for rank in second:
        rank.load_state_dict([through_json(one.state_dict()) for one in first])
    assert list(islice(chain(*before, chain.from_iterable(names(second))), len(found))) == found


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write(folder, "jsonl.gz", 8, random.Random(1))
    return folder


def test_unequal_lanes_resume_and_seek_anywhere_from_each_ranks_own_state(corpus):
    phases = [{"step": 3, "exclude": ["1.jsonl.gz", "2.jsonl.gz"]}]
    given = {"global_batch_size": 16, "seq_len": 8192, "lanes": (8, 1), "steps": 16, "phases": phases}
    (whole,) = ranks(corpus, 1, **given)
    assert json.loads(whole.state_dict()["stream"])["widths"]["default"][0][2].count(0) == 2
    expected = global_rows([whole])
    first, second = ranks(corpus, 2, **given), ranks(corpus, 2, **given)
    batches = [list(rank) for rank in first]
    assert global_rows(batches) == expected
    for step in (1, 5, 13):
        for old, new, own in zip(first, second, batches, strict=True):
            new.load_state_dict(through_json(old.state_dict(own[step])))
        assert global_rows(second) == [row for row in expected if row[0] > step]
    assert global_rows([rank.at(7) for rank in second]) == [row for row in expected if row[0] == 7]
    unphased = {"global_batch_size": 16, "batch_size": 16, "seq_len": 8192, "phases": [{**phases[0], "step": 0}]}
    endless = dataset(corpus, steps=2, lanes=(8, 1), **unphased)
    list(endless)
    with pytest.raises(StateError, match="unequal rates"):
        dataset(corpus, **unphased).load_state_dict(endless.state_dict())


def test_even_lanes_keep_their_slots_when_a_filter_leaves_them_even(corpus):
    phases = [{"step": 2, "where": [["text", "!=", "nothing"]]}]
    data = dataset(corpus, batch_size=8, steps=9, lanes=(8, 1), phases=phases)
    assert "widths" not in json.loads(data.state_dict()["stream"])


@pytest.mark.parametrize(
    "change",
    [
        {"weights": {"a": 1, "b": 9}},
        {"weights": {"a": 1, "b": 1, "c": 5}, "ramp_steps": 2},
        {"seq_len": 128},
        {"packing": "greedy"},
        {"where": [["good", "==", True]]},
    ],
)
def test_the_final_config_run_anew_gives_the_steps_of_a_run_that_gained_a_phase(corpus, change):
    mix = {"a": {"path": corpus, "weight": 9}, "b": {"path": corpus / "0.jsonl.gz"}}
    later = {**mix, "c": {"path": corpus, "weight": 0}} if "ramp_steps" in change else mix
    given = {"batch_size": 16, "steps": 8}
    first = dataset(mix, **given)
    before = list(islice(first, 3))
    resumed, anew = (dataset(later, phases=[{"step": 4, **change}], **given) for _ in range(2))
    resumed.load_state_dict(first.state_dict())
    assert global_rows([before + list(resumed)]) == global_rows([anew])


@pytest.mark.parametrize("kind", ["parquet", "shards"])
def test_a_later_where_leaves_each_lane_its_stripe(kind, tmp_path):
    (records,) = write(tmp_path, "parquet", 1, random.Random(0))
    records = [{**record, "text": record["text"][: 9 + n % 300]} for n, record in enumerate(records)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "0.parquet")
    source = make_shards(tmp_path, records) if kind == "shards" else tmp_path / "0.parquet"
    given = {"batch_size": 4, "lanes": (4, 1), "steps": 3}
    phases = [{"step": 3, "where": [["good", "==", True]]}]
    assert global_rows([dataset(source, phases=phases, **given)]) == global_rows([dataset(source, **given)])


def test_a_ramp_that_is_added_at_resume_logs_the_lanes_that_repeat_the_run(corpus, caplog):
    caplog.set_level(logging.WARNING, "streampack")
    first = dataset(corpus, steps=5)
    before = list(islice(first, 2))
    given = {"steps": 5, "phases": [{"step": 3, "global_batch_size": 16}]}
    resumed = dataset(corpus, **given)
    resumed.load_state_dict(first.state_dict())
    lanes = tuple(map(int, re.search(r"add lanes=\((\d+), (\d+)\)", caplog.text).groups()))
    rows = global_rows([before + list(resumed)])
    assert rows == global_rows([dataset(corpus, lanes=lanes, **given)]) != global_rows([dataset(corpus, **given)])


def test_a_ramp_has_the_lanes_of_its_largest_batch_and_limits_the_ranks_only_while_it_lasts(corpus):
    def grid(data):
        return json.loads(data.state_dict()["stream"])["sources"]["default"][1]

    given = {"batch_size": 1, "global_batch_size": 2, "steps": 5, "phases": [{"step": 2, "global_batch_size": 8}]}
    first = dataset(corpus, **given)
    assert grid(first) == grid(dataset(corpus, batch_size=8, steps=5))
    batches = list(first)
    many = [dataset(corpus, rank=rank, world_size=8, **given) for rank in range(8)]
    with pytest.raises(ConfigError, match="not a multiple"):
        list(many[0])
    for rank in many:
        rank.load_state_dict(first.state_dict(batches[3]))
    assert global_rows(many) == global_rows([batches[4:]])


def write_ids(folder, kind):
    """Documents of many lengths, with a field that a `where` can look at."""
    dice = random.Random(0)
    rows = [(np.array([*dice.randbytes(dice.randint(5, 900)), EOS], np.uint16), n % 2) for n in range(900)]
    if kind == "mds":
        write_mds(folder, [{"good": good, "tokens": ids.tobytes()} for ids, good in rows], MDS_COLUMNS)
    for good in (0, 1) if kind == "npy" else ():
        (folder / f"good={good}").mkdir(parents=True)
        np.save(folder / f"good={good}/ids.npy", np.concatenate([ids for ids, own in rows if own == good]))
    if kind == "parquet":  # whose text is no plain column of strings
        folder.mkdir()
        texts = pa.array([ids.tobytes().hex()[:300] for ids, _ in rows]).dictionary_encode()
        pq.write_table(pa.table({"text": texts, "good": [good for _, good in rows]}), folder / "0.parquet")
    return {"dtype": "uint16"} if kind == "mds" else {}


@pytest.mark.parametrize("kind", ["npy", "mds", "parquet"])
def test_a_where_that_is_added_at_resume_moves_no_document_to_another_slice_or_stripe(kind, tmp_path):
    given = {"packing": "greedy", "seq_len": 1024, "batch_size": 4, "lanes": (4, 1), "steps": 12}
    given |= write_ids(tmp_path / kind, kind)
    phases = [{"step": 6, "where": [["good", "==", 1]]}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("streampack.lanes.choice.SMALL_BYTES", 0)
        first, resumed, anew = (dataset(tmp_path / kind, phases=own, **given) for own in ([], phases, phases))
        batches = list(first)
    resumed.load_state_dict(first.state_dict(batches[5]))
    assert global_rows([batches[:6] + list(resumed)]) == global_rows([anew]) != global_rows([batches])


@pytest.mark.parametrize("change", [{"exclude": ["[0-5].jsonl.gz"]}, {"where": [["good", "==", True]]}])
def test_a_sources_epochs_are_of_what_step_0_keeps(corpus, change):
    given = {"seq_len": 4096, "phases": [{"step": 0, **change}]}
    one_pass = len(dataset(corpus, **given))
    assert len(dataset({"web": {"path": corpus, "epochs": 2}}, **given)) == pytest.approx(2 * one_pass, rel=0.1)
    with pytest.raises(ConfigError, match="max_epochs"):
        dataset({"web": {"path": corpus, "max_epochs": 1}}, steps=int(1.4 * one_pass), **given)


def test_a_pass_takes_a_filter_part_way_by_the_remedy_that_it_prints(corpus):
    given = {"packing": "greedy", "seq_len": 2048, "batch_size": 8, "bos": False}
    phases = [{"step": 5, "exclude": ["1.jsonl.gz"]}]
    first = dataset(corpus, **given)
    before = list(islice(names([first]), 5))
    with pytest.raises(ConfigError, match="a state of the pass goes on"):
        dataset(corpus, phases=phases, **given)
    resumed = dataset(corpus, phases=phases, steps=30, **given)
    resumed.load_state_dict(first.state_dict())
    after = list(chain(*names([resumed])))
    assert len({*chain(*before), *after}) == 240 and not any(name.startswith("01") for name in after)


def early_repeats(found, kept, times):
    """The share of what is kept that comes once more, before nine tenths of it has come this many times."""
    counts, num_seen, num_early = Counter(), 0, 0
    for name in filter(kept.__contains__, found):
        counts[name] += 1
        num_seen += counts[name] == times
        num_early += counts[name] > times
        if num_seen >= 0.9 * len(kept):
            return num_early / len(kept)
    return 1


def write_numbered(folder, num_files, each, is_good):
    for file in range(num_files):
        records = [{"text": f"{file:03}{n:04} {'.' * 200}", "good": is_good(file)} for n in range(each)]
        write_jsonl(folder / f"{file:03}.jsonl", records)
    return {f"{file:03}{n:04}" for file in filter(is_good, range(num_files)) for n in range(each)}


ONE_A_ROW = {"packing": {"kind": "none", "overflow": "truncate"}, "seq_len": 8, "bos": False, "global_batch_size": 16}
GOOD = [["good", "==", True]]


@pytest.mark.parametrize(("step", "row_order"), [(0, "stream"), (128, "stream"), (64, "shuffled")])
def test_later_epochs_stay_even_too_and_through_a_resume_that_lengthens_the_run(tmp_path, step, row_order):
    kept = write_numbered(tmp_path, 8, 200, lambda file: file not in (2, 3))
    given = {**ONE_A_ROW, "lanes": (4, 1), "row_order": row_order, "phases": [{"step": step, "where": GOOD}]}
    expected = list(names(ranks(tmp_path, 1, steps=270, **given)))
    if row_order == "stream":  # whose windows are as long as this corpus's epochs
        assert max(early_repeats(chain(*expected), kept, times) for times in (1, 2, 3)) < 0.01
    first, second, third = (ranks(tmp_path, 4, steps=steps, **given) for steps in (70, 270, 270))
    found = list(names(first))
    for rank in second:
        rank.load_state_dict([one.state_dict() for one in first])
    found += islice(names(second), 95)
    for old, new in zip(second, third, strict=True):
        new.load_state_dict(through_json(old.state_dict()))
    assert found + list(names(third)) == expected


@pytest.mark.parametrize("has_small_files", [True, False])
def test_a_where_that_keeps_few_of_many_files_starts_no_repeats(tmp_path, monkeypatch, has_small_files):
    """Small files are all probed. Of large ones only some are, and the others are like their neighbours."""
    monkeypatch.setattr("streampack.schedule.widths._MANY_UNITS", 10)
    monkeypatch.setattr("streampack.schedule.widths.STUDY", STUDY._replace(num_units=50))
    if not has_small_files:
        monkeypatch.setattr("streampack.lanes.worth.LEAST_UNIT_BYTES", 1)
    kept = write_numbered(tmp_path, 200, 30, lambda file: file % 15 == 4 if has_small_files else 22 < file < 59)
    data = ranks(tmp_path, 1, lanes=(8, 1), steps=80, phases=[{"step": 1, "where": GOOD}], **ONE_A_ROW)
    assert early_repeats(chain(*names(data)), kept, 1) < 0.01
