"""`row_order` moves rows between the steps of a window, and keeps every promise."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from helpers import (
    Integers,
    check_promises,
    cli,
    counting_documents,
    dataset,
    global_rows,
    plain,
    segments_of,
    through_json,
    tokens_of,
    write_id_files,
    write_jsonl,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from streampack.errors import ConfigError, DataError, StateError
from streampack.schedule import windows

ORDERS = ["shuffled", "balanced"]


@pytest.fixture
def short_windows(monkeypatch):
    """Restoring at every batch takes time in the square of the steps, so those checks use windows of three."""
    monkeypatch.setattr(windows, "WINDOW_STEPS", 3)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Most documents are short, and a few fill several rows of 64."""
    draw = random.Random(0).random
    lengths = [1 + int(draw() * (200 if draw() < 0.05 else 12)) for _ in range(8000)]
    folder = write_id_files(tmp_path_factory.mktemp("uneven"), counting_documents(lengths), 8)
    return {"source": folder, "tokenizer": Integers(), "text_field": "input_ids", "lanes": (4, 1), "batch_size": 8}


def mix_of(shards, weight=1):
    return {"a": {"path": shards, "weight": weight}, "b": {"path": shards, "weight": 2, "subsample": 0.5}}


def state_after(data, num_batches):
    assert len(list(islice(data, num_batches))) == num_batches
    return through_json(data.state_dict())


def contents(rows):
    return Counter((row.source, *row.ids) for row in rows)


def slowest_over_mean(batches):
    """Each row of a batch stands for a rank, and its cost is the sum of the squares of its segments."""
    slowest = mean = 0
    for batch in batches:
        costs = np.zeros(len(batch["input_ids"]))
        for row, columns in segments_of(batch):
            costs[row] += (columns.stop - columns.start) ** 2
        slowest += costs.max()
        mean += costs.mean()
    return slowest / mean


def test_balanced_gives_a_step_rows_of_like_cost(uneven):
    assert slowest_over_mean(dataset(**uneven, steps=64)) > 2
    assert slowest_over_mean(dataset(**uneven, steps=64, row_order="balanced")) < 1.25


def test_shuffled_spreads_a_long_document_over_many_steps():
    books = counting_documents([64 * 16] * 20)

    def steps_of_each_book(row_order):
        rows = global_rows([dataset(books, tokenizer=Integers(), batch_size=4, steps=64, row_order=row_order)])
        return len({(row.step, (max(row.ids) - 10) // len(books[0])) for row in rows}) / 16

    assert steps_of_each_book("stream") < 6 < 12 < steps_of_each_book("shuffled")


@pytest.mark.parametrize("row_order", ORDERS)
def test_a_window_has_the_rows_that_the_stream_has_in_those_steps(uneven, row_order):
    usual = global_rows([dataset(**uneven, steps=128)])
    ordered = global_rows([dataset(**uneven, steps=128, row_order=row_order)])
    assert ordered != usual
    for window in (slice(0, 512), slice(512, 1024)):
        assert contents(ordered[window]) == contents(usual[window])
    assert global_rows([dataset(**uneven, steps=70, row_order=row_order)]) == ordered[: 70 * 8]


CASES = {
    "endless": {"row_order": "balanced", "lanes": (2, 2), "skip_steps": [[4, 5]], "steps": 8},
    "masked": {"row_order": "shuffled", "objective": "mlm", "packing": "best_fit"},
    "finite": {"row_order": "balanced", "steps": None, "subsample": 0.04, "epochs": 2, "seq_len": 96},
    "phases": {
        "steps": 8,
        "phases": [
            {"step": 1, "row_order": "balanced"},
            {"step": 3, "packing": "best_fit", "seq_len": 48},
            {"step": 4, "global_batch_size": 8, "row_order": "shuffled"},
            {"step": 6, "row_order": "stream"},
        ],
    },
}


@pytest.mark.parametrize("case", CASES)
def test_every_promise_holds(shards, short_windows, case):
    check_promises(shards, **{"steps": 7, **CASES[case]})


def test_every_promise_holds_in_a_mix(shards, short_windows):
    phases = [{"step": 3, "weights": {"a": 3, "b": 1}, "ramp_steps": 4}]
    rows = check_promises(mix_of(shards), steps=7, phases=phases, lanes=(2, 1), row_order="balanced")
    usual = global_rows([dataset(mix_of(shards), steps=7, phases=phases, lanes=(2, 1), batch_size=4)])
    assert [row.source for row in rows] == [row.source for row in usual]


@settings(max_examples=10)
@given(
    lengths=st.lists(st.integers(1, 90), min_size=30, max_size=60),
    row_order=st.sampled_from(ORDERS),
    packing=st.sampled_from(["concat", "best_fit", "none"]),
    lanes=st.sampled_from([(1, 1), (2, 1), (2, 2), (4, 1)]),
    size=st.sampled_from([4, 6]),
    epochs=st.integers(1, 3),
    share_done=st.floats(0, 1),
)
def test_a_resumed_pass_gives_every_token_once(
    tmp_path_factory, lengths, row_order, packing, lanes, size, epochs, share_done
):
    documents = counting_documents(lengths)
    folder = write_id_files(tmp_path_factory.mktemp("ids"), documents, 8)
    common = {"tokenizer": Integers(), "text_field": "input_ids", "seq_len": 8, "packing": packing, "lanes": lanes}
    common |= {"global_batch_size": 4, "phases": [{"step": 9, "global_batch_size": size}], "epochs": epochs}
    whole = dataset(folder, **common, row_order=row_order)
    expected = global_rows([whole])
    assert tokens_of(expected) == sorted([token for ids in documents for token in ids] * epochs)

    step = int(share_done * expected[-1].step)
    head = [row for row in expected if row.step < step]
    state = state_after(dataset(folder, **common, row_order=row_order), len(head) // 2)
    ranks = [dataset(folder, **common, row_order=row_order, batch_size=1, rank=rank, world_size=2) for rank in (0, 1)]
    for rank in ranks:
        rank.load_state_dict(state)
    assert head + global_rows(ranks) == expected


@pytest.mark.parametrize("kind", ["endless", "finite", "mix"])
def test_seek_at_and_trace_find_the_ordered_rows(shards, kind):
    source = mix_of(shards) if kind == "mix" else shards
    own = {"row_order": "balanced", "steps": None if kind == "finite" else 140, "batch_size": 4}
    whole, data = dataset(source, **own), dataset(source, **own)
    batches = list(islice(whole, 140))
    for step in (3, 40, 64, 100):
        data.seek(step)
        assert [plain(batch) for batch in islice(data, 30)] == [plain(batch) for batch in batches[step : step + 30]]
        data = data if step < 64 else dataset(source, **own)
    assert plain(*data.at(70)) == plain(batches[70])
    segments = whole.trace(batches[70])
    assert {segment.slot for segment in segments} == {0, 1, 2, 3}
    for segment in segments:
        ids = batches[70]["input_ids"][segment.slot, segment.start : segment.stop]
        assert whole.tokenizer.decode(ids.tolist()) == segment.text


def test_seeking_back_leaves_the_window(shards):
    data = dataset(shards, steps=99, row_order="shuffled")
    first = plain(next(iter(data)))
    data.seek(70)
    data.seek(0)
    data.load_state_dict(data.state_dict())
    assert plain(next(iter(data))) == first


def test_workers_give_the_same_stream(uneven):
    data = dataset(**uneven, steps=70, row_order="balanced")
    assert global_rows([data.loader(num_workers=2)]) == global_rows([dataset(**uneven, steps=70, row_order="balanced")])


def test_a_mix_counts_its_tokens_across_a_resume(shards):
    whole, resumed = (dataset(mix_of(shards), steps=30, row_order="shuffled") for _ in range(2))
    rows = Counter(row.source for row in global_rows([whole]))
    resumed.load_state_dict(state_after(dataset(mix_of(shards), steps=30, row_order="shuffled"), 11))
    list(resumed)
    totals = {name: counts["total_tokens"] for name, counts in resumed.stats()["sources"].items()}
    assert totals == {name: count * 64 for name, count in rows.items()}


@pytest.mark.parametrize("row_order", ORDERS)
def test_a_small_corpus_is_shown_whole_before_it_repeats(tmp_path, row_order):
    documents = counting_documents([15] * 40)  # with EOS, each fills a row
    path = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in documents])
    own = {"tokenizer": Integers(), "text_field": "input_ids", "seq_len": 16, "bos": False, "row_order": row_order}
    source = {"only": {"path": path, "max_epochs": 1}}
    data = dataset(source, steps=20, **own)
    assert tokens_of(global_rows([data])) == [token for ids in documents for token in ids]
    assert data.stats()["sources"]["only"]["epochs"] == 1
    with pytest.raises(DataError, match="max_epochs"):
        list(dataset(source, steps=21, **own))


def test_a_run_that_has_begun_takes_a_row_order_in_a_phase(shards):
    state = state_after(dataset(shards, steps=40), 10)
    assert "window" not in state["stream"] and "row_order" not in state["stream"]
    with pytest.raises(StateError, match="row_order='stream', not 'balanced'") as caught:
        dataset(shards, steps=40, row_order="balanced").load_state_dict(state)
    phases = [json.loads(str(caught.value).partition("add the phase ")[2].rstrip("."))]
    resumed = dataset(shards, steps=40, phases=phases)
    resumed.load_state_dict(state)
    rows = global_rows([resumed])
    assert rows == global_rows([dataset(shards, steps=40, phases=phases)])[20:]
    assert rows != global_rows([dataset(shards, steps=40)])[20:]


@pytest.mark.parametrize(
    "change",
    [
        {"global_batch_size": 4},
        {"seq_len": 32},
        {"weight": 5},
        {"phases": [{"step": 30, "weights": {"a": 1}}]},
        {"phases": [{"step": 30, "row_order": "stream"}]},
    ],
    ids=str,
)
def test_a_change_is_refused_within_a_window_and_taken_between_windows(shards, change):
    def make(weight=1, **own):
        return dataset(mix_of(shards, weight), steps=99, row_order="balanced", lanes=(2, 1), **own)

    with pytest.raises(StateError, match=r"within steps 0 to 63.*a phase at step 64"):
        make(**change).load_state_dict(state_after(make(), 10))
    if "phases" in change:
        change = {"phases": [{**change["phases"][0], "step": 64}]}
    changed = make(**change)
    changed.load_state_dict(state_after(make(), 10 if "phases" in change else 64))
    assert list(changed)[-1].step == 98


def test_a_phase_that_ended_a_window_cannot_be_taken_away(shards):
    own = {"steps": 40, "row_order": "shuffled"}
    state = state_after(dataset(shards, phases=[{"step": 10, "seq_len": 32}], **own), 10)
    with pytest.raises(StateError, match=r'add the phase {"step": 10, "row_order": "shuffled"}'):
        dataset(shards, **own).load_state_dict(state)
    dataset(shards, phases=[{"step": 10, "row_order": "shuffled"}], **own).load_state_dict(state)


@pytest.mark.parametrize("packing", [{"kind": "concat", "contiguous": True}, {"kind": "none", "sort_by_length": True}])
@pytest.mark.parametrize("own", [{"row_order": "balanced"}, {"phases": [{"step": 5, "row_order": "shuffled"}]}])
def test_packings_that_order_their_own_rows_are_refused(shards, packing, own):
    with pytest.raises(ConfigError, match=r"row_order=.*Leave out"):
        dataset(shards, packing=packing, **own)


def test_trace_takes_a_state_from_within_the_first_step_of_a_window(shards, tmp_path, capsys):
    own = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 2, "global_batch_size": 4, "steps": 9}
    own["row_order"] = "balanced"
    (tmp_path / "run.yaml").write_text(json.dumps({"source": str(shards), **own}))
    data = dataset(shards, **own)
    (tmp_path / "state.json").write_text(json.dumps(state_after(data, 1)))
    capsys.readouterr()
    assert cli("trace", tmp_path / "run.yaml", "--state", tmp_path / "state.json", "--step", 5, "--json") == 0
    expected = [segment.text for batch in data.at(5) for segment in data.trace(batch)]
    assert [segment["text"] for segment in json.loads(capsys.readouterr().out)] == expected


def test_stats_foretells_the_wait_with_and_without_balance(tmp_path, capsys):
    draw, seq_len = random.Random(0).random, 16384
    texts = ["x" * int(draw() * (60_000 if draw() < 0.03 else 2000)) + "." for _ in range(5000)]
    path = write_jsonl(tmp_path / "long.jsonl", texts)
    flags = ["--seq-len", seq_len, "--batch-size", 1, "--world-size", 8, "--html", tmp_path / "stats.html"]
    assert cli("stats", path, *flags, "--json") == 0
    foretold = json.loads(capsys.readouterr().out)["slowest_rank_over_mean"]
    for row_order in ("stream", "balanced"):
        batches = dataset(path, seq_len=seq_len, batch_size=8, steps=64, row_order=row_order)
        squares = [[(np.bincount(row) ** 2).sum() for row in batch.segment_ids.numpy()] for batch in batches]
        times = seq_len + np.array(squares) / 53_000
        assert foretold[row_order] == pytest.approx(times.max(axis=1).mean() / times.mean(), abs=0.03)
    assert foretold["balanced"] < 1.03 < 1.1 < foretold["stream"]
    assert "row_order" in (tmp_path / "stats.html").read_text()
