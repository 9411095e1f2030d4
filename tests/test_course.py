"""Random corpora, filters, phases and topologies, where no two tokens are alike, so that any loss or repeat shows."""

import random
import re
from collections import Counter
from itertools import count, islice
from typing import NamedTuple

import pytest
from helpers import Integers, dataset, global_rows, through_json, write_jsonl

from streampack.lanes.lane import Lanes
from streampack.packing import BestFit, OnePerRow, Packing
from streampack.packing.whole import WholeDocuments

BOS, EOS, FIRST_ID = 1, 2, 10
LATER_EPOCH = 500_000  # is added to each token that a lane reads after its first epoch
PACKINGS = [
    "concat",
    "greedy",
    "best_fit",
    {"kind": "none", "pad_to": "seq_len"},
    {"kind": "sentences", "unit": "line"},
]


class Numerals(Integers):
    def encode(self, text):
        return [max(FIRST_ID, int(numeral) % LATER_EPOCH) for numeral in re.findall(r"\d+", text)]


class Document(NamedTuple):
    file: str
    site: int
    ids: list[int]

    def passes(self, phase):
        sites = [site for _, _, site in phase.get("where", [])]
        return self.file not in phase.get("exclude", []) and self.site not in sites


def write_corpus(folder, dice):
    ids, documents = count(FIRST_ID), []
    for file in (f"{number}.jsonl" for number in range(dice.randint(8, 12))):
        lengths = [dice.choice([1, 3, 7, 12, 50]) for _ in range(dice.randint(8, 14))]
        own = [Document(file, dice.randrange(6), list(islice(ids, length))) for length in lengths]
        texts = ["".join(dice.choice("  \n") + str(token) for token in one.ids) for one in own]
        write_jsonl(folder / file, [{"text": text, "site": one.site} for text, one in zip(texts, own, strict=True)])
        documents += own
    return documents


def draw_change(dice):
    changes = {
        "exclude": [f"{dice.randrange(8)}.jsonl"],
        "where": [["site", "!=", dice.randrange(6)]],
        "seq_len": dice.randint(12, 60),
        "packing": dice.choice(PACKINGS),
    }
    return dict(dice.sample(list(changes.items()), dice.choice([1, 1, 2, 4])))


def draw_settings(dice, monkeypatch):
    """Draw settings, and shrink slices and buffers so that a lane of a tiny corpus may have several."""
    slice_bytes = dice.choice([200, 700, 10_000])
    for packing in (Packing, WholeDocuments, BestFit, OnePerRow):
        monkeypatch.setattr(packing, "slice_bytes", lambda *_: slice_bytes)
    monkeypatch.setattr("streampack.lanes.choice.CHUNK_BYTES", 100)
    monkeypatch.setattr("streampack.lanes.choice.SMALL_BYTES", dice.choice([0, 1 << 20]))
    return {
        "tokenizer": Numerals(),
        "objective": {"kind": "causal", "shift": dice.random() < 0.5},
        "packing": dice.choice(PACKINGS),
        "seq_len": dice.randint(16, 32),
        "batch_size": 1,
        "global_batch_size": 4,
        "lanes": dice.choice([(1, 1), (2, 1), (1, 2), (4, 1)]),
        "shuffle_mb": dice.choice([0.002, 1]),
        "seed": dice.randrange(100),
    }


def run(folder, dice, settings, state=None):
    """Run on a random topology, and give its rows and each rank's state after each step."""
    world_size, threads = dice.choice([1, 2, 4]), dice.choice([0, 2])
    batches, states = [], {}
    for rank in range(world_size):
        data = dataset(folder, rank=rank, world_size=world_size, threads=threads, **settings)
        if state:
            data.load_state_dict(through_json(state))
        batches.append(list(data))
        assert data.stats()["passed_over_documents"] == data.stats()["passed_over_tokens"] == 0
        for batch in {batch.step: batch for batch in batches[-1] if batch.step < 20}.values():
            states.setdefault(batch.step + 1, []).append(data.state_dict(batch))
    return global_rows(batches), states


def steps_and_ids(rows):
    return [(row[0], token) for row in rows for token in row[2] if token >= FIRST_ID]


@pytest.fixture
def marked_epochs(monkeypatch):
    tokenize = Lanes.tokenize

    def marking(lanes, chunk, recipe, epoch):
        tokens, owners = tokenize(lanes, chunk, recipe, epoch)
        return tokens.only(tokens.ids + LATER_EPOCH * bool(epoch), tokens.lengths), owners

    monkeypatch.setattr(Lanes, "tokenize", marking)


@pytest.mark.parametrize("seed", range(8))
def test_a_finite_pass_gives_each_kept_document_once(tmp_path, monkeypatch, seed):
    dice = random.Random(seed)
    documents, settings = write_corpus(tmp_path, dice), draw_settings(dice, monkeypatch)
    first = {"step": 0, **draw_change(dice)}
    later = {"step": dice.randint(1, 5), "global_batch_size": 8}
    if first.get("packing", settings["packing"]) == settings["packing"] == "concat":
        later["seq_len"] = dice.randint(12, 40)
    settings["phases"] = [first, later]
    rows, states = run(tmp_path, dice, settings)
    kept = [token for document in documents if document.passes(first) for token in document.ids]
    assert sorted(token for _, token in steps_and_ids(rows)) == kept
    step = dice.choice(list(states))
    assert run(tmp_path, dice, settings, states[step])[0] == [row for row in rows if row[0] >= step]


@pytest.mark.usefixtures("marked_epochs")
@pytest.mark.parametrize("seed", range(12))
def test_a_phase_acts_at_its_step_and_passes_over_nothing(tmp_path, monkeypatch, seed):
    dice = random.Random(seed)
    documents, settings = write_corpus(tmp_path, dice), draw_settings(dice, monkeypatch)
    phases = [{"step": step, **draw_change(dice)} for step in sorted(dice.sample(range(1, 10), dice.randint(1, 4)))]
    settings |= {"phases": phases, "steps": 90, "row_order": dice.choice(["stream", "stream", "shuffled"])}
    rows, states = run(tmp_path, dice, settings)

    seen = Counter(token for _, token in steps_and_ids(rows) if token < LATER_EPOCH)
    assert max(seen.values()) == 1
    assert {token for one in documents if all(map(one.passes, phases)) for token in one.ids} <= seen.keys()
    for phase in phases:
        unwanted = {token for document in documents if not document.passes(phase) for token in document.ids}
        assert unwanted.isdisjoint(token % LATER_EPOCH for step, token in steps_and_ids(rows) if step >= phase["step"])

    settings["steps"] = 20
    step = dice.choice(phases)["step"] + dice.randrange(3)
    assert run(tmp_path, dice, settings, states[step])[0] == [row for row in rows if step <= row[0] < 20]
    sought = dataset(tmp_path, **settings).at(step)
    assert global_rows([sought]) == [row for row in rows if row[0] == step]
    if settings["row_order"] == "stream":  # where no window is open, a phase may be added at any step
        begun = dice.randrange(len(phases))
        step = phases[begun]["step"]
        _, unplanned = run(tmp_path, dice, {**settings, "phases": phases[:begun], "steps": step})
        assert run(tmp_path, dice, settings, unplanned[step])[0] == [row for row in rows if step <= row[0] < 20]


def test_a_document_goes_on_through_a_phase_with_no_new_bos_or_eos():
    phases = [{"step": 1, "packing": "greedy"}, {"step": 2, "packing": "concat", "seq_len": 4}]
    texts = ["10 11 12 13 14 15 16 17 18 19", "20 21"]
    data = dataset(texts, tokenizer=Numerals(), seq_len=5, batch_size=1, steps=3, shuffle=False, bos=1, phases=phases)
    rows = [batch["input_ids"][0].tolist() for batch in data]
    assert rows == [[BOS, 10, 11, 12, 13], [14, 15, 16, 17, 18], [19, EOS, BOS, 20]]
    (rest, _) = data.trace(data.at(2)[0])
    assert (rest.token_start, rest.token_stop) == (9, 10)


def test_longer_rows_take_whole_what_would_have_been_truncated_and_no_cut_end():
    texts = ["10 11 12 13 14 15", "20 21 22 23 24 25"]
    settings = {"packing": {"kind": "greedy", "overflow": "truncate"}, "phases": [{"step": 1, "seq_len": 7}]}
    data = dataset(texts, tokenizer=Numerals(), seq_len=4, batch_size=1, steps=2, shuffle=False, bos=False, **settings)
    assert [batch["input_ids"][0].tolist() for batch in data] == [[10, 11, 12, EOS], [20, 21, 22, 23, 24, 25, EOS]]


@pytest.mark.usefixtures("marked_epochs")
@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_file_that_is_gone_costs_only_the_slice_at_hand(tmp_path, monkeypatch, packing):
    dice = random.Random(0)
    documents, settings = write_corpus(tmp_path, dice), draw_settings(dice, monkeypatch)
    for kind in (Packing, BestFit):
        monkeypatch.setattr(kind, "slice_bytes", lambda *_: 700)
    settings |= {"packing": packing, "lanes": (1, 1), "shuffle_mb": 1, "seq_len": 16, "steps": 30}
    phases = [{"step": 5, "exclude": ["1.jsonl"]}, {"step": 8, "where": [["site", "!=", 2]]}]
    first, second, third = (dataset(tmp_path, phases=own, **settings) for own in ([], phases, phases))
    before = list(islice(first, 5 * 4))
    (tmp_path / "1.jsonl").rename(tmp_path / "away")
    second.load_state_dict(through_json(first.state_dict()))
    after = list(second)
    ids = [token for _, token in steps_and_ids(global_rows([before + after]))]
    first_epoch = [token for token in ids if token < LATER_EPOCH]
    assert len(first_epoch) == len(set(first_epoch))
    kept = {token for one in documents if all(map(one.passes, phases)) for token in one.ids}
    assert len(kept - set(first_epoch)) <= second.stats()["passed_over_tokens"] < len(kept) / 4
    for step in (6, 9):  # first without the file, and then with it
        done = 4 * (step - 5)
        third.load_state_dict(through_json(second.state_dict(after[done - 1])))
        assert global_rows([third]) == global_rows([after[done:]])
        if step == 6:
            (tmp_path / "away").rename(tmp_path / "1.jsonl")
