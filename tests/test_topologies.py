"""One stream on any topology, and every token once."""

import json
import tracemalloc
import warnings
from collections import Counter

import pytest
import torch
from helpers import (
    Integers,
    check_promises,
    counting_documents,
    dataset,
    global_rows,
    plain,
    rows_of,
    tiny_model,
    tokens_of,
    write_id_files,
    write_jsonl,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from streampack import ConfigError, StateError
from streampack.lanes import count
from streampack.lanes.recipe import Recipe


@pytest.mark.parametrize("end", [{"steps": 12}, {"epochs": 1}])
def test_every_world_size_and_micro_batch(shards, end):
    def rows(world_size, batch_size, threads=0):
        shape = {"world_size": world_size, "batch_size": batch_size, "global_batch_size": 24, "threads": threads}
        return global_rows([dataset(shards, rank=rank, **shape, **end) for rank in range(world_size)])

    expected = rows(1, 24)
    for topology in [(1, 1), (1, 8, 5), (2, 4, 1), (3, 8), (3, 2, 2), (4, 3), (6, 2), (8, 3), (8, 1), (12, 2), (24, 1)]:
        assert rows(*topology) == expected


@settings(max_examples=60)
@given(data=st.data())
def test_any_corpus_topology_and_stopping_point(tmp_path_factory, data):
    lengths = data.draw(st.lists(st.integers(1, 60), min_size=6, max_size=40))
    num_files, size = data.draw(st.integers(1, 6)), data.draw(st.sampled_from([2, 6, 12]))
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    columns = data.draw(st.sampled_from([n for n in divisors if n <= num_files]))
    source = write_id_files(tmp_path_factory.mktemp("ids"), counting_documents(lengths), num_files)
    end = data.draw(st.sampled_from([{"epochs": 1}, {"epochs": 3}, {"steps": 25}]))
    options = {
        "lanes": (columns, data.draw(st.integers(1, num_files // columns))),
        "seq_len": data.draw(st.integers(3, 20)),
        "seed": data.draw(st.integers(0, 9)),
        "packing": data.draw(st.sampled_from(["concat", "best_fit"])),
    }

    def ranks():
        world_size = data.draw(st.sampled_from(divisors))
        batch_size = data.draw(st.sampled_from([n for n in divisors if size // world_size % n == 0]))
        shape = {"world_size": world_size, "batch_size": batch_size, "global_batch_size": size}
        return [
            dataset(source, tokenizer=Integers(), rank=rank, **shape, **options, **end) for rank in range(world_size)
        ]

    expected, before, after = global_rows(ranks()), ranks(), ranks()
    num_steps = len(expected) // size
    head = global_rows(before, data.draw(st.integers(0, num_steps)) * len(before[0]) // num_steps)
    for rank in after:
        rank.load_state_dict([other.state_dict() for other in before])
    assert head + global_rows(after) == expected
    if "epochs" in end:
        assert tokens_of(expected) == sorted(list(range(10, 10 + sum(lengths))) * end["epochs"])
        assert all(row[2] for row in expected[:-size]) and any(row[2] for row in expected[-size:])


@pytest.mark.parametrize("end", [{"steps": 10}, {"epochs": 1}, {"epochs": 2, "drop_last": True}])
def test_the_promises_on_shards(shards, end):
    check_promises(shards, seq_len=700, lanes=(2, 2), **end)


@pytest.mark.parametrize(
    ("context", "num_workers", "persistent"),
    [
        ("fork", 1, False),
        ("fork", 2, True),
        ("fork", 3, False),
        ("fork", 8, True),
        ("spawn", 2, True),
        ("forkserver", 2, False),
    ],
)
def test_workers_change_nothing(shards, context, num_workers, persistent):
    options = {"num_workers": num_workers, "multiprocessing_context": context, "persistent_workers": persistent}
    shape = {"global_batch_size": 8, "batch_size": 1, "rank": 1, "world_size": 2, "lanes": (4, 2), "seq_len": 256}
    reference, data = dataset(shards, **shape), dataset(shards, threads=1, **shape)
    loaders = [data.loader(**options), DataLoader(data, batch_size=None, **options)]
    for epoch in range(2 if context == "fork" or persistent else 1):
        reference.set_epoch(epoch)
        expected = [plain(batch) for batch in reference]
        for loader in loaders:
            data.set_epoch(epoch)
            assert [plain(batch) for batch in loader] == expected
    if persistent:  # they see a load too, even one from within a step
        batches = iter(reference)
        state = reference.state_dict([next(batches) for _ in range(5)][-1])
        for loader in loaders:
            data.load_state_dict(state)
            assert [plain(batch) for batch in loader] == expected[5:]
            assert [plain(batch) for batch in loader] == expected  # the pass after a resumed one is whole


@pytest.mark.parametrize("persistent", [False, True])
def test_a_peek_through_workers_disturbs_no_later_iteration(large_shards, persistent):
    data = dataset(large_shards, seq_len=2048, batch_size=8, steps=500)
    expected, loader = [int(batch["input_ids"].sum()) for batch in data], data.loader(2, persistent_workers=persistent)
    peeking = iter(loader)
    next(peeking)
    assert [int(batch["input_ids"].sum()) for batch in loader] == expected
    with pytest.raises(StateError, match="one iterator at a time"):
        next(peeking)


def test_a_real_tokenizer_travels_to_spawned_workers(shards):
    data = dataset(shards, tokenizer="openai-community/gpt2", steps=6)
    assert [plain(batch) for batch in data.loader(1, multiprocessing_context="spawn")] == [
        plain(batch) for batch in data
    ]


def test_the_position_comes_from_the_environment(shards, monkeypatch):
    expected = global_rows([dataset(shards, rank=1, world_size=2)])
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert global_rows([dataset(shards)]) == global_rows([dataset(shards)]) == expected


def test_a_finite_pass_starts_as_the_endless_stream_does(shards):
    finite, endless = (global_rows([dataset(shards, batch_size=8, **end)], 40) for end in ({}, {"steps": 40}))
    assert finite == endless


def test_only_the_last_step_has_empty_rows_and_they_are_spread_evenly():
    shape = {"tokenizer": Integers(), "seq_len": 10, "batch_size": 4, "world_size": 3}
    ranks = [dataset(counting_documents([9] * 17), rank=rank, **shape) for rank in range(3)]
    assert [[sum(map(bool, batch.sources)) for batch in rank] for rank in ranks] == [[4, 2], [4, 1], [4, 2]]
    assert len(dataset(counting_documents([9] * 17), rank=0, drop_last=True, **shape)) == 1


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_batch_with_no_targets_has_a_loss_of_zero(kind):
    model, (batch,) = tiny_model(kind), dataset(["short"], rank=1, world_size=2)
    loss = model(**batch).loss
    loss.backward()
    assert (batch.num_targets, loss.item()) == (0, 0)
    assert all(not parameter.grad.any() for parameter in model.parameters())


@pytest.fixture
def tokenized_bytes(monkeypatch):
    """Counts across forked workers too."""
    totals, tokenize = torch.zeros(9, dtype=torch.int64).share_memory_(), Recipe.tokenize

    def counting(self, documents, *more):
        worker = torch.utils.data.get_worker_info()
        totals[worker.id + 1 if worker else 0] += sum(map(len, documents))
        return tokenize(self, documents, *more)

    def measure(*iterables):
        totals.zero_()
        for _ in (batch for batches in iterables for batch in batches):
            pass
        return int(totals.sum())

    monkeypatch.setattr(Recipe, "tokenize", counting)
    return measure


def test_ranks_and_workers_do_not_repeat_each_others_work(large_shards, tokenized_bytes):
    shape = {"seq_len": 4096, "global_batch_size": 8, "steps": 300, "batch_size": 4}
    alone, data = tokenized_bytes(dataset(large_shards, **shape)), dataset(large_shards, **shape)
    assert tokenized_bytes(*(dataset(large_shards, rank=rank, world_size=2, **shape) for rank in range(2))) == alone
    assert tokenized_bytes(data.loader(2, multiprocessing_context="fork")) == alone
    assert tokenized_bytes(DataLoader(data, None, num_workers=3, multiprocessing_context="fork")) == alone > 0


def test_ranks_that_share_lanes_are_told_the_remedy(tmp_path, texts, caplog):
    dataset(write_jsonl(tmp_path / "a.jsonl", texts), rank=0, world_size=4)
    assert "4.0 times" in caplog.text and "streampack shard" in caplog.text


def test_counts_are_cached_until_the_file_changes(tmp_path, texts, tokenized_bytes, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", texts)

    def constructing():
        dataset(path)
        yield

    assert tokenized_bytes(constructing()) > 0
    monkeypatch.setattr(count, "MOST_UNCOUNTED_BYTES", 10)
    assert tokenized_bytes(constructing()) == 0
    write_jsonl(path, [text.upper() for text in texts])
    with pytest.raises(ConfigError, match=r"`steps` or `num_tokens`.*streampack stats"):
        dataset(path)


def test_most_of_the_corpus_comes_before_any_document_repeats(large_shards, large_texts):
    seen = set()
    for batch in dataset(large_shards, packing="none", seq_len=9000, batch_size=8, steps=10**6):
        names = [bytes(row[2][1:7]).partition(b":")[0] for row in rows_of(batch)]
        if not seen.isdisjoint(names):
            break
        seen.update(names)
    assert len(seen) >= 0.9 * len(large_texts)


def test_planning_one_rank_of_a_huge_corpus_takes_little_memory(tmp_path):
    entry = {
        "num_bytes": 10**8,
        "num_blocks": 1000,
        "num_documents": 50_000,
        "text_bytes": 1000 << 18,
        "table_crc32": 0,
    }
    entries = [{"name": f"shard-{n:06d}.tar.zst", "sha256": f"{n:064d}", **entry} for n in range(10_000)]
    (tmp_path / "manifest.json").write_text(
        json.dumps({"format": "streampack", "version": 1, "text_field": "text", "shards": entries})
    )
    tracemalloc.start()
    data = dataset(tmp_path, batch_size=8, global_batch_size=4096, rank=511, world_size=512, steps=10**6)
    with pytest.raises(Exception, match=r"shard-\d+.tar.zst is missing"):
        next(iter(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20
    assert len(json.loads(data.state_dict()["stream"])["sources"]) == 1


def test_an_unchanged_second_pass_warns_once(shards):
    data = dataset(shards, steps=3)
    next(iter(data))  # a peek is no pass
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        passes = [global_rows([data]) for _ in range(3)]
        data.set_epoch(1)
        assert passes[0] == passes[1] == passes[2] != global_rows([data])
    assert Counter("set_epoch" in str(warning.message) for warning in caught)[True] == 1
