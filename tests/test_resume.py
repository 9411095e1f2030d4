"""Exact resume: what a state holds, what it survives, and what it refuses."""

import json
import shutil
from itertools import islice, pairwise

import pytest
from helpers import (
    GPT2,
    Integers,
    counting_documents,
    dataset,
    global_rows,
    make_shards,
    plain,
    through_json,
    tokens_of,
    write_id_files,
    write_jsonl,
)
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from streampack import StateError


def state_after(data, num_batches):
    for _ in islice(data, num_batches):
        pass
    return through_json(data.state_dict())


def test_resume_across_buffers_slices_and_epochs(large_shards):
    shape = {"seq_len": 30_000, "batch_size": 4, "steps": 330, "shuffle_mb": 4, "lanes": (2, 1)}
    original, restored = dataset(large_shards, threads=2, **shape), dataset(large_shards, **shape)
    batches = [(batch["input_ids"][:, ::997].tolist(), original.state_dict()) for batch in original]
    assert original.stats()["sources"]["default"]["epochs"] == 2
    for (_, state), (following, _) in pairwise(batches):
        restored.load_state_dict(state)
        assert next(iter(restored))["input_ids"][:, ::997].tolist() == following


def test_a_late_resume_costs_what_an_early_one_does(large_shards):
    def cost(step):
        data = dataset(large_shards, batch_size=8, steps=step + 1)
        data.seek(step)
        state, resumed = data.state_dict(), dataset(large_shards, batch_size=8, steps=step + 1)
        resumed.load_state_dict(state)
        assert [batch.step for batch in resumed] == [step]
        assert len(json.dumps(state)) < 2048 + 64 * 4
        return resumed.stats()["bytes_read"]

    assert 0 < cost(100_000) < 2.5 * cost(10)


def test_a_state_takes_under_64_bytes_a_lane(shards):
    sizes = [
        len(json.dumps(state_after(dataset(shards, batch_size=32, lanes=(columns, 1), steps=500), 500)))
        for columns in (1, 32)
    ]
    assert sizes[0] < 2048 and sizes[1] - sizes[0] < 64 * 31


@pytest.mark.parametrize("end", [{"steps": 30}, {"epochs": 1}])
def test_seek_in_both_directions(shards, end):
    data = dataset(shards, seq_len=256, global_batch_size=4, **end)
    expected = [plain(batch) for batch in data]
    for step in (7, 20, 3, 0, len(expected) // 2):
        data.seek(step)
        assert [plain(batch) for batch in data] == expected[2 * step :]
    with pytest.raises(StateError, match="steps"):
        data.seek(10**6)


def test_a_replay_reports_all_its_progress(shards, monkeypatch):
    updates = []
    monkeypatch.setattr("streampack.lanes.count.Bar.update", lambda bar, amount: updates.append((amount, bar.total)))
    dataset(shards, steps=1000).seek(900)
    assert sum(amount for amount, _ in updates) == updates[0][1] == 900 * 2 * 64


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_loop_that_looks_ahead_saves_the_batch_that_it_used(shards, num_workers):
    data, resumed = dataset(shards, steps=9), dataset(shards, steps=9)
    batches = list(data.loader(num_workers))
    resumed.load_state_dict(data.state_dict(batches[3].to("cpu")))
    assert [plain(batch) for batch in resumed] == [plain(batch) for batch in batches[4:]]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_load_after_iter_takes_effect(shards, num_workers):
    data = dataset(shards, steps=9, threads=1)
    expected, state = [plain(batch) for batch in data], state_after(dataset(shards, steps=9), 2)
    batches = iter(data.loader(num_workers))
    assert len(list(islice(batches, 5))) == 5
    data.load_state_dict(state)
    assert [plain(batch) for batch in batches] == expected[2:]


def test_a_plain_dataloaders_parent_does_not_pretend_to_know(shards):
    data = dataset(shards, steps=50)
    state, batches = data.state_dict(), iter(DataLoader(data, None, num_workers=1))
    batch = next(batches)
    for take in (data.state_dict, lambda: data.state_dict(batch)):
        with pytest.raises(StateError, match=r"loader\("):
            take()
    data.load_state_dict(state)
    with pytest.raises(StateError, match="position changed"):
        list(batches)


@pytest.mark.parametrize("num_workers", [0, 2, 3])
@pytest.mark.parametrize("end", [{"steps": 5}, {"epochs": 1}])
def test_stateful_dataloader(shards, num_workers, end):
    def loader():
        data = dataset(shards, seq_len=3000, global_batch_size=4, lanes=(2, 2), **end)
        return StatefulDataLoader(data, batch_size=None, num_workers=num_workers)

    expected = [plain(batch) for batch in loader().dataset]
    state, found = None, []
    for stint in (0, 1, 2, 3, len(expected)):  # each resumes from the one before
        resumed = loader()
        if state:
            resumed.load_state_dict(state)
        found += [plain(batch) for batch in islice(resumed, stint)]
        state = resumed.state_dict()
    assert found == expected


def test_set_epoch_with_the_current_epoch_keeps_a_loaded_position(shards):
    data, resumed = dataset(shards, steps=9), dataset(shards, steps=9)
    data.set_epoch(4)
    expected = [plain(batch) for batch in data]
    resumed.load_state_dict(data.state_dict(list(data)[2]))
    resumed.set_epoch(4)
    assert [plain(batch) for batch in resumed] == expected[3:]
    resumed.set_epoch(5)
    assert len(list(resumed)) == 9


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"seed \(0, not 1\)"),
        ({"tokenizer": GPT2}, "tokenizer"),
        ({"packing": "greedy"}, "packing"),
        ({"eos": False}, "eos"),
        ({"shuffle": False}, "shuffle"),
        ({"holdout": 0.1}, "holdout"),
        ({"where": [["id", ">", 3]]}, "where"),
        ({"lanes": (1, 1)}, "lanes"),
        ({"rank": 0, "world_size": 3}, "world size"),
    ],
)
def test_a_state_says_what_differs(shards, change, named):
    shape = {"steps": 9, "lanes": (4, 1), "global_batch_size": 4}
    other = dataset(shards, **{"steps": 9, **change})
    before = other.state_dict()
    with pytest.raises(StateError, match=named):
        other.load_state_dict(state_after(dataset(shards, **shape), 2))
    assert other.state_dict() == before


@pytest.mark.parametrize("make", [make_shards, lambda folder, texts: write_jsonl(folder / "a.jsonl", texts).parent])
def test_a_moved_corpus_is_accepted_and_another_is_not(tmp_path, texts, make):
    source = make(tmp_path / "a", texts[:200])
    expected, state = global_rows([dataset(source, steps=9)]), state_after(dataset(source, steps=9), 4)
    moved = dataset(shutil.copytree(source, tmp_path / "moved", copy_function=shutil.copy), steps=9)
    moved.load_state_dict(state)
    assert global_rows([moved]) == expected[8:]
    same_size = make(tmp_path / "b", [*texts[:99], texts[99].replace("9", "8"), *texts[100:200]])
    with pytest.raises(StateError, match="other data"):
        dataset(same_size, steps=9).load_state_dict(state)


def test_states_that_cannot_resume_exactly_are_refused(shards):
    def rank(number, world_size=2, **more):
        return dataset(shards, rank=number, world_size=world_size, global_batch_size=8, steps=9, **more)

    state = state_after(rank(0), 2)
    for bad, message in [
        (state, "no cursor for lane"),
        ([state, state_after(rank(1), 4)], "one moment"),
        ([state_after(rank(number), 3) for number in range(2)], "within a step"),
        ({**state, "version": 99}, "upgrade"),
        ({**state, "step": 5}, "seek"),
        ({**state, "stream": state["stream"][:-9]}, "damaged"),
        ({"step": 3}, "not a streampack state"),
        ([], "empty"),
    ]:
        with pytest.raises(StateError, match=message):
            rank(0, 1).load_state_dict(bad)


def test_the_global_batch_size_is_the_states_unless_given(shards):
    expected = global_rows([dataset(shards, batch_size=8, steps=9)])
    resumed = dataset(shards, batch_size=2, steps=9)
    resumed.load_state_dict(state_after(dataset(shards, batch_size=8, steps=9), 3))
    assert resumed.global_batch_size == 8 and global_rows([resumed]) == expected[24:]


@pytest.mark.parametrize("first_stop", [1, 6, 14, 17])
def test_batch_size_and_seq_len_may_change_with_no_token_lost_or_repeated(tmp_path, first_stop):
    lengths = [5 + number * 7 % 31 for number in range(42)] + [200]
    source, rows, state = write_id_files(tmp_path, counting_documents(lengths), 4), [], None
    for size, seq_len, steps in [(4, 16, first_stop), (2, 7, 3), (6, 23, None)]:
        data = dataset(
            source, tokenizer=Integers(), lanes=(2, 2), global_batch_size=size, batch_size=size, seq_len=seq_len
        )
        if state:
            data.load_state_dict(state)
        rows += global_rows([data], steps)
        state = data.state_dict()
    assert tokens_of(rows) == list(range(10, 10 + sum(lengths)))


def test_an_endless_lane_goes_on_from_its_next_token_at_a_new_seq_len():
    shape = {"tokenizer": Integers(), "shuffle": False, "eos": False, "steps": 9}
    first, second = (
        dataset(counting_documents([900]), seq_len=n, batch_size=b, global_batch_size=b, **shape)
        for n, b in [(10, 2), (7, 4)]
    )
    second.load_state_dict(state_after(first, 3))
    assert tokens_of(global_rows([second])) == list(range(70, 70 + 6 * 28))


def test_a_run_may_be_extended_until_a_finite_pass_takes_its_own_order(shards):
    expected, longer = (
        global_rows([dataset(shards, batch_size=8, steps=200)]),
        dataset(shards, batch_size=8, steps=200),
    )
    longer.load_state_dict(state_after(dataset(shards, batch_size=8), 20))
    assert global_rows([longer]) == expected[160:]
    with pytest.raises(StateError, match="too far on"):
        dataset(shards, batch_size=8).load_state_dict(longer.state_dict())
    with pytest.raises(StateError, match="epochs=1"):
        longer.load_state_dict(state_after(dataset(shards, batch_size=8), 10**6))
