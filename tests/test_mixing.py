"""Mixes, phases and skipped steps."""

import json
from collections import Counter

import pytest
from helpers import Integers, check_promises, dataset, global_rows, tokens_of, write_id_files

from streampack import ConfigError, DataError, StateError

FIRST_ID = {"long": 10, "short": 300_000, "tiny": 600_000}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Each source is consecutive integers from its own range."""
    shapes = {"long": (200, 400, 4), "short": (8000, 3, 2), "tiny": (6, 9, 1)}
    return {
        name: write_id_files(
            tmp_path_factory.mktemp(name),
            [
                list(range(first, first + length))
                for first in range(FIRST_ID[name], FIRST_ID[name] + count * length, length)
            ],
            files,
        )
        for name, (count, length, files) in shapes.items()
    }


def mix(paths, **weights):
    return {name: {"path": paths[name], "weight": weight} for name, weight in weights.items()}


def make(source, **settings):
    return dataset(
        source, **{"tokenizer": Integers(), "seq_len": 8, "batch_size": 8, "steps": 40, "eos": False, **settings}
    )


def test_weights_are_shares_of_tokens_in_every_step(paths):
    weights = {"long": 0.699, "short": 0.3, "tiny": 0.001}
    data, tokens = make(mix(paths, **weights), steps=1000), Counter()
    for batch in data:
        assert all(abs(batch.sources.count(name) - 8 * weight) < 1 for name, weight in weights.items())
        assert [int(row[0]) // 300_000 for row in batch["input_ids"]] == [
            list(FIRST_ID).index(name) for name in batch.sources
        ]
        tokens.update(batch.sources * 8)
    assert all(abs(tokens[name] / 64_000 - weight) < 0.0005 for name, weight in weights.items())
    assert {name: counts["tokens"] for name, counts in data.stats()["sources"].items()} == tokens


def test_every_rank_sees_every_source_and_every_lane_is_read(paths, shards):
    source = mix(paths, long=3, short=1, tiny=0)
    ranks = [make(source, rank=rank, world_size=8, batch_size=1, steps=100) for rank in range(8)]
    assert all({name for batch in rank for name in batch.sources} == {"long", "short"} for rank in ranks)
    data = make(
        {"web": {"path": shards, "weight": 0.01}, "more": {"path": shards}}, tokenizer="bytes", lanes=(4, 2), steps=1000
    )
    list(data)
    for _, _, cursors, _ in json.loads(data.state_dict()["stream"])["sources"].values():
        assert [lane for lane, _, offset, _ in cursors if offset] == list(range(8))


def test_a_small_source_repeats_reshuffled_up_to_its_max_epochs(paths):
    data = make(mix(paths, long=1, tiny=1), seq_len=9, steps=9)
    firsts = [row[2][0] for row in global_rows([data]) if row[1] == "tiny"]
    epochs = [firsts[start : start + 6] for start in range(0, 36, 6)]
    assert len({tuple(sorted(epoch)) for epoch in epochs}) == 1 < len(set(map(tuple, epochs)))
    assert [data.stats()["sources"]["tiny"][name] for name in ("epochs", "documents", "tokens")] == [6, 36, 324]
    limited = {**mix(paths, long=1), "tiny": {"path": paths["tiny"], "max_epochs": 6}}
    assert len(list(make(limited, seq_len=9, steps=9))) == 9
    with pytest.raises(DataError, match=r"'tiny'.*max_epochs"):
        list(make(limited, seq_len=9, steps=10))


def test_each_source_has_its_own_reading_settings(shards, tmp_path):
    (tmp_path / "a.csv").write_text("body,score\nzzz,1\nbad,0\n")
    source = {
        "table": {"path": tmp_path / "a.csv", "text_field": "body", "where": [["score", ">", 0]]},
        "web": {"path": shards},
    }
    rows = check_promises(source, steps=6, seq_len=20)
    assert {token for row in rows if row[1] == "table" for token in row[2]} == {256, ord("z"), 257}


PHASES = [
    {"step": 3, "weights": {"short": 1, "tiny": 1}, "ramp_steps": 2},
    {"num_tokens": 4 * 8 * 6, "global_batch_size": 8},
]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_mixes_with_phases_and_skips_keep_the_promises(paths, packing):
    options = {"tokenizer": Integers(), "seq_len": 8, "steps": 16, "phases": PHASES, "skip_steps": [[1, 1], [12, 14]]}
    rows = check_promises(mix(paths, long=2, short=1, tiny=1), packing=packing, **options)
    assert Counter(row[0] for row in rows) == {
        0: 4,
        2: 4,
        3: 4,
        4: 4,
        5: 4,
        **dict.fromkeys([6, 7, 8, 9, 10, 11, 15], 8),
    }


def test_a_ramp_moves_the_weights_linearly(paths):
    phases = [{"step": 10, "weights": {"short": 1}, "ramp_steps": 20}]
    for batch in make(mix(paths, long=1, short=0), batch_size=40, phases=phases):
        assert abs(batch.sources.count("short") - 40 * min(1, max(0, (batch.step - 10) / 20))) < 1


def test_a_finite_pass_with_a_growing_batch_has_every_token_once(paths):
    phases = [{"step": 3, "global_batch_size": 8}, {"step": 5, "global_batch_size": 24}]
    data = make(paths["short"], steps=None, batch_size=4, seq_len=50, phases=phases)
    rows = global_rows([data])
    assert tokens_of(rows) == list(range(300_000, 324_000)) and len(rows) == 4 * len(data)


def test_only_phases_that_have_begun_bind_a_state(paths):
    def resumed(phases):
        data = make(mix(paths, long=1, short=1, tiny=1), batch_size=4, phases=phases)
        data.load_state_dict(state)
        return data

    first = make(mix(paths, long=1, short=1, tiny=1), batch_size=4, phases=PHASES)
    state = first.state_dict(list(first)[4])
    assert {name for batch in resumed([PHASES[0], {"step": 5, "weights": {"long": 1}}]) for name in batch.sources} == {
        "long"
    }
    for phases in ([], [{**PHASES[0], "step": 2}]):
        with pytest.raises(StateError, match="phases"):
            resumed(phases)


def test_sources_come_and_go_with_nothing_lost_or_repeated(paths):
    rows, state = [], None
    for stint, weights in enumerate([{"long": 1}, {"long": 1, "short": 3}, {"short": 1}, {"long": 5, "short": 1}]):
        source = mix(paths, **weights) if stint else paths["long"]
        ranks = [
            make(source, rank=rank, world_size=2, batch_size=4, steps=9 * stint + 9, lanes=(1, 1)) for rank in range(2)
        ]
        for rank in ranks if state else ():
            rank.load_state_dict(state)
        rows += global_rows(ranks)
        state = [rank.state_dict() for rank in ranks]
    for name in ("long", "short"):
        found = [row[2] for row in rows if row[1].replace("default", "long") == name]
        assert found == [row[2] for row in global_rows([make(paths[name], lanes=(1, 1))])][: len(found)]


def test_skipped_steps_are_passed_over_and_kept_in_the_state(paths):
    source = mix(paths, long=1, short=1)
    skipping, resumed = make(source, skip_steps=[[5, 9]]), make(source)
    expected = [row for row in global_rows([make(source)]) if not 5 <= row[0] <= 9]
    assert global_rows([skipping]) == expected
    resumed.load_state_dict(skipping.state_dict(next(iter(skipping))))
    assert len(resumed) == 34 and global_rows([resumed]) == expected[8:]


def test_validation_passes_once_over_each_sources_share(paths):
    options = {"split": "validation", "holdout": 0.05, "steps": None, "seq_len": 400}
    rows = check_promises(mix(paths, long=1, short=9), tokenizer=Integers(), **options)
    for name in ("long", "short"):
        assert (
            tokens_of(row for row in rows if row[1] == name)
            == tokens_of(global_rows([make(paths[name], **options)]))
            != []
        )


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"steps": None}, "set `steps` or `num_tokens`"),
        ({"phases": [{"step": 1, "weights": {"lnog": 1}}]}, "'lnog'"),
        ({"phases": [{"weights": {"long": 1}}]}, "`step` or at `num_tokens`"),
        (
            {"phases": [{"step": 5, "global_batch_size": 16}, {"step": 2, "global_batch_size": 8}]},
            "before the one above",
        ),
        ({"phases": [{"step": 5, "global_batch_size": 12}]}, "multiple"),
        ({"packing": {"kind": "concat", "contiguous": True}}, "contiguous"),
        ({"skip_steps": [[3, 2]]}, "first <= last"),
    ],
)
def test_recipes_that_make_no_sense_are_refused(paths, options, remedy):
    with pytest.raises(ConfigError, match=remedy):
        make(mix(paths, long=1, short=1), **options)
