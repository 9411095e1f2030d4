"""Runs that change course by phases, and mixes whose sources differ."""

import gzip
import json
import logging
import random
import re
import shutil
from collections import Counter
from itertools import islice

import lightning
import pytest
import transformers
from helpers import check_promises, cli, dataset, global_rows, make_shards, through_json, tiny_model, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import FaultServer

from streampack import ConfigError, DataError, StateError
from streampack.integrations.lightning import DataModule
from streampack.integrations.transformers import Trainer

BOS, EOS, PAD, MASK = 256, 257, 258, 259


def records(name, count):
    dice = random.Random(name)
    return [{"text": f"{name}{n:05d} " + "x" * dice.randrange(30), "site": n % 5} for n in range(count)]


def names_in(rows):
    """Of the documents whose names are not cut by a row's end."""
    texts = (bytes(min(token, 255) for token in row[2]).decode("latin-1") for row in rows)
    return [name for text in texts for name in re.findall(r"[a-z]\d{5}", text)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("corpus"), records("a", 3000), "--shard-size", "1KB", "--no-shuffle")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("other") / "b.jsonl", records("b", 500))


CHANGES = [
    {"seq_len": 96},
    {"global_batch_size": 6},
    {"global_batch_size": 2, "seq_len": 200},
    {"packing": "best_fit"},
    {"packing": "greedy", "seq_len": 80},
    {"packing": "concat"},
    {"exclude": ["shard-00001*"]},
    {"where": [["site", "!=", 3]]},
]


@pytest.fixture
def small_slices(monkeypatch):
    """So that a lane of this corpus has many."""
    monkeypatch.setattr("streampack.packing.base.SLICE_BYTES", 300)
    monkeypatch.setattr("streampack.lanes.choice._LEAST_SLICE_BYTES", 300)
    monkeypatch.setattr("streampack.lanes.lane.LEAST_SLICE_ROWS", 2)


@pytest.mark.usefixtures("small_slices")
@settings(max_examples=25)
@given(changes=st.lists(st.sampled_from(CHANGES), min_size=1, max_size=4), gap=st.integers(1, 4), is_mix=st.booleans())
def test_any_phases_give_one_stream_that_resumes_and_seeks_anywhere(corpus, other, changes, gap, is_mix):
    source = {"a": {"path": corpus, "weight": 3}, "b": {"path": other}} if is_mix else corpus
    phases = [{"step": gap * (number + 1), **change} for number, change in enumerate(changes)]
    given = {
        "phases": phases,
        "steps": 20,
        "global_batch_size": 8,
        "lanes": (4, 2),
        "shuffle_mb": 0.01,
        "skip_steps": [[3, 4]],
    }

    def ranks(world_size, threads=0):
        return [
            dataset(source, batch_size=1, rank=rank, world_size=world_size, threads=threads, **given)
            for rank in range(world_size)
        ]

    expected = global_rows(ranks(1))
    assert max(Counter(name for name in names_in(expected) if name[0] == "a").values()) == 1
    two = ranks(2, threads=2)
    batches = [list(rank) for rank in two]
    assert global_rows(batches) == expected
    (resumed,) = ranks(1)
    for step in (gap - 1, gap, 2 * gap, 3 * gap + 1):
        if step in (3, 4):
            continue
        lasts = [[batch for batch in own if batch.step == step][-1] for own in batches]
        resumed.load_state_dict([through_json(rank.state_dict(last)) for rank, last in zip(two, lasts, strict=True)])
        assert global_rows([resumed]) == [row for row in expected if row[0] > step]
    assert global_rows([ranks(1)[0].at(17)]) == [row for row in expected if row[0] == 17]


def test_concat_loses_nothing_at_any_batch_or_length(corpus):
    phases = [{"step": 5, "global_batch_size": 36, "seq_len": 128}]
    data = dataset(corpus, seq_len=8, batch_size=4, global_batch_size=576, lanes=(72, 1), phases=phases, bos=False)
    tokens = Counter(token for batch in data for token in batch["input_ids"][~batch.padding_mask].tolist())
    assert tokens == Counter(b"".join(record["text"].encode() for record in records("a", 3000))) + Counter({EOS: 3000})


@pytest.mark.parametrize("size", [2, 3, 12])
def test_any_global_batch_at_resume_drains_the_lanes_alike(corpus, size):
    first = dataset(corpus, batch_size=8, steps=100, lanes=(8, 1))
    next(iter(first))
    second = dataset(corpus, batch_size=size, global_batch_size=size, seq_len=32, steps=17)
    second.load_state_dict(first.state_dict())
    list(second)
    cursors = json.loads(second.state_dict()["stream"])["sources"]["default"][2]
    assert {start[4] + offset for _, start, offset, _ in cursors} == {64 + 16 * size * 32 // 8}


@pytest.mark.parametrize("lanes", [(1, 1), (4, 1)])
def test_filters_act_at_their_step_deep_in_large_files(tmp_path, lanes):
    for name in "abc":
        padded = [{**record, "text": record["text"].ljust(400, "y")} for record in records(name, 3000)]
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, padded)).encode(), 1))
    phases = [{"step": 30, "where": [["site", "!=", 3]]}, {"step": 32, "exclude": "b.jsonl.gz"}]
    given = {"packing": "greedy", "seq_len": 4096, "batch_size": 8, "steps": 60, "shuffle_mb": 1, "lanes": lanes}
    data = dataset(tmp_path, phases=phases, **given)
    batches = list(data)
    assert {int(name[1:]) % 5 for name in names_in(global_rows([batches[30:]]))} == {0, 1, 2, 4}
    assert {name[0] for name in names_in(global_rows([batches[32:]]))} == {"a", "c"}
    assert max(Counter(names_in(global_rows([batches]))).values()) == 1
    for step in (30, 32):
        resumed = dataset(tmp_path, phases=phases, **given)
        resumed.load_state_dict(through_json(data.state_dict(batches[step])))
        assert global_rows([resumed]) == global_rows([batches[step + 1 :]])


def test_phases_that_cannot_work_are_refused(corpus):
    with pytest.raises(ConfigError, match="matches no file"):
        list(dataset(corpus, steps=9, phases=[{"step": 2, "exclude": ["shard-9.tar"]}]))
    with pytest.raises(DataError, match="nothing to train on"):
        list(dataset(corpus, steps=9000, phases=[{"step": 2, "where": [["site", ">", 9]]}]))
    with pytest.raises(ConfigError, match="counted ahead"):
        dataset(corpus, phases=[{"step": 2, "packing": "greedy"}])
    with pytest.raises(ConfigError, match="no room"):
        dataset(corpus, steps=9, phases=[{"step": 2, "packing": "greedy", "seq_len": 2}])


def test_the_error_for_a_damaged_file_prints_the_phase_that_gets_past_it(tmp_path):
    for name in "abc":
        lines = "".join(json.dumps({"text": record["text"] + "y" * 200}) + "\n" for record in records(name, 4000))
        data = gzip.compress(lines.encode(), mtime=0)
        (tmp_path / f"{name}.jsonl.gz").write_bytes(data[: len(data) * 45 // 100] if name == "b" else data)
    given = {"packing": "greedy", "seq_len": 1024, "batch_size": 8, "steps": 260, "shuffle_mb": 0.25}
    first, batches = dataset(tmp_path, **given), []
    with pytest.raises(DataError, match=r"b\.jsonl\.gz is cut") as caught:
        batches.extend(first)
    phase = json.loads(str(caught.value).partition("`phases`: ")[2])
    second = dataset(tmp_path, phases=[phase], **given)
    second.load_state_dict(first.state_dict(batches[len(batches) // 2]))
    rest = list(second)
    assert global_rows([[b for b in rest if b.step < len(batches)]]) == global_rows([batches[len(batches) // 2 + 1 :]])
    names = names_in(global_rows([batches[: len(batches) // 2 + 1] + rest]))
    first_epoch = names[: len(set(names))]
    assert rest[-1].step == 259 and len(first_epoch) == len(set(first_epoch))
    assert sum(name[0] != "b" for name in first_epoch) == 8000


def test_an_edit_that_a_begun_phase_overrides_is_refused_with_the_phase_to_add(corpus, other):
    phases = [{"step": 2, "weights": {"a": 1, "b": 1}}]
    a, b = {"path": corpus}, {"path": other}
    first = dataset({"a": a, "b": b}, phases=phases, steps=20)
    list(islice(first, 5))
    for mix, expected in [
        ({"a": a, "b": {**b, "weight": 0}}, {"a"}),
        ({"a": a, "b": b, "c": {**b, "subsample": 0.5}}, {*"abc"}),
    ]:
        with pytest.raises(StateError, match="add the phase") as caught:
            dataset(mix, phases=phases, steps=20).load_state_dict(first.state_dict())
        second = dataset(mix, phases=[*phases, json.loads(re.search("{.*}", str(caught.value))[0])], steps=20)
        second.load_state_dict(first.state_dict())
        assert {name for batch in second for name in batch.sources} == expected
    without = dataset({"a": a}, phases=phases, steps=20)
    with pytest.raises(ConfigError, match="'b'"):
        list(without)
    without.load_state_dict(first.state_dict())
    assert len(list(without)) == 15


def test_a_length_that_is_edited_under_a_later_packing_is_refused(corpus):
    given = {"steps": 9, "phases": [{"step": 1, "packing": "greedy"}]}
    first = dataset(corpus, **given)
    list(islice(first, 3))
    with pytest.raises(StateError, match="add the phase"):
        dataset(corpus, seq_len=128, **given).load_state_dict(first.state_dict())


def test_an_index_pins_a_folder(tmp_path):
    for name in ("train-1", "train-2", "valid-1"):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", records(name[0], 50))
    first = dataset(tmp_path / "raw", steps=9)
    batches, held_out = list(first), global_rows([dataset(tmp_path / "raw", split="validation")])
    assert cli("index", tmp_path / "raw", "--output", tmp_path / "raw/pinned.json") == 0
    write_jsonl(tmp_path / "raw/train-3.jsonl", records("z", 50))
    with pytest.raises(StateError, match=r"had 2 files of .* now there are 3"):
        dataset(tmp_path / "raw", steps=9).load_state_dict(first.state_dict())
    second = dataset(shutil.copytree(tmp_path / "raw", tmp_path / "moved") / "pinned.json", steps=9)
    second.load_state_dict(first.state_dict(batches[3]))
    assert global_rows([second]) == global_rows([batches[4:]])
    assert global_rows([dataset(tmp_path / "raw/pinned.json", split="validation")]) == held_out


def test_an_index_of_many_remote_files_costs_no_request_for_any(tmp_path):
    for number in range(100):
        write_jsonl(tmp_path / f"{number}.jsonl", records("a", 3))
    with FaultServer(tmp_path) as server:
        cli("index", f"{server.url}/{{0..99}}.jsonl", "--output", tmp_path / "web.index.json")
        server.requests.clear()
        data = dataset(f"{server.url}/web.index.json", steps=2)
        assert len(server.requests) == 2  # its size, and itself
        assert global_rows([data]) == global_rows([dataset(f"{server.url}/{{0..99}}.jsonl", steps=2)])


def shares(data):
    found = Counter(name for batch in data for name in batch.sources)
    return found["b"] / found.total()


def test_weights_by_size_and_by_epochs(corpus, other, caplog):
    mix = {"a": {"path": corpus}, "b": {"path": other}}
    assert shares(dataset(mix, temperature=1, steps=300)) == pytest.approx(1 / 7, abs=0.01)
    assert shares(dataset(mix, temperature=2, steps=300)) == pytest.approx(1 / (1 + 6**0.5), abs=0.01)
    tokens = sum(len(record["text"]) + 2 for record in records("b", 500))
    assert shares(dataset({**mix, "b": {"path": other, "epochs": 2}}, steps=400)) == pytest.approx(
        2 * tokens / 51200, abs=0.01
    )
    both = dataset({"a": {"path": corpus, "epochs": 1}, "b": {"path": other, "epochs": 3}})
    assert len(both) * 128 == pytest.approx(9 * tokens, rel=0.03)
    caplog.set_level(logging.WARNING, "streampack")
    dataset(mix, steps=84 * tokens // 64)
    assert re.search(r"planned epochs.* b 84\b", caplog.text)
    with pytest.raises(ConfigError, match=r"about 84\.0 times, and its max_epochs is 4"):
        dataset({**mix, "b": {"path": other, "max_epochs": 4}}, steps=84 * tokens // 64)


CHAT = {"kind": "chat", "template": "{% for m in messages %}<bos>{{ m.content }}<eos>{% endfor %}"}


def test_chats_and_text_share_a_step(other, tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "q" * n, "completion": "A" * n} for n in range(1, 20)])
    mix = {"text": {"path": other}, "chats": {"path": chats, "objective": CHAT}}
    for batch in dataset(mix, steps=5):
        learnt = dict(zip(batch.sources, map(set, batch["labels"].tolist()), strict=True))
        assert learnt["chats"] == {-100, ord("A"), EOS} and ord("b") in learnt["text"]
    check_promises(mix, steps=5)


def test_fill_in_the_middle(other):
    objective = {"kind": "causal", "fim": 0.6, "fim_tokens": ["<bos>", "<pad>", "<mask>"]}
    texts = [f"{n} é中 and some more" for n in range(400)]
    data = dataset(texts, objective=objective, packing="none", bos=False, shuffle=False, batch_size=1)
    orders = Counter()
    for text, batch in zip(texts, data, strict=True):
        row = "".join(map(chr, batch["input_ids"][~batch.padding_mask].tolist()))
        found = re.fullmatch(f"{chr(BOS)}(.*){chr(PAD)}(.*){chr(MASK)}(.*){chr(EOS)}", row, re.DOTALL)
        parts = [found[1], found[3], found[2]] if found else [row[:-1]]
        assert "".join(part.encode("latin-1").decode() for part in parts) == text
        orders["plain" if not found else "prefix first" if found[1] else "suffix first"] += 1
    assert 130 < orders["plain"] < 190 and min(orders.values()) > 80
    check_promises(other, objective=objective, steps=6)
    with pytest.raises(ConfigError, match="fim_tokens"):
        dataset(texts, objective={"kind": "causal", "fim": 0.5})


def test_a_transform_may_return_several_records():
    data = dataset(["a00001 a00002", "", "a00003"], transform=lambda r: [{"text": word} for word in r["text"].split()])
    assert sorted(names_in(global_rows([data]))) == ["a00001", "a00002", "a00003"]
    assert [data.stats()[name] for name in ("records", "documents", "filtered_records")] == [3, 3, 1]


def test_each_source_has_its_own_validation_and_token_count(corpus, other):
    mix = {"a": {"path": corpus, "weight": 3}, "b": {"path": other}}
    validation = dataset(mix, holdout=0.1, split="validation", packing="greedy")
    apart = {name: names_in(global_rows([own])) for name, own in validation.by_source().items()}
    assert {name: {found[0] for found in own} for name, own in apart.items()} == {"a": {"a"}, "b": {"b"}}
    assert sorted(apart["a"] + apart["b"]) == sorted(names_in(global_rows([validation])))
    first, second = dataset(mix, batch_size=4, steps=5), dataset(mix, batch_size=2, rank=1, world_size=2, steps=10)
    list(first)
    second.load_state_dict(first.state_dict())
    list(second)
    assert [own["total_tokens"] for own in second.stats()["sources"].values()] == [30 * 64, 10 * 64]


def test_a_mix_holds_what_its_weights_call_for(large_shards):
    mix = {f"s{number}": {"path": large_shards} for number in range(20)}
    for more, most_mb in [({}, 40), ({"shuffle_mb": 8}, 8)]:
        state = dataset(mix, packing="best_fit", seq_len=2048, batch_size=8, steps=9, **more).state_dict()
        grids = [source[1] for source in json.loads(state["stream"])["sources"].values()]
        assert sum(columns * depth * max(buffer, piece) for columns, depth, buffer, piece, *_ in grids) <= most_mb << 20


def test_trainer_and_lightning_report_each_sources_loss(corpus, other, tmp_path):
    mix = {"a": {"path": corpus}, "b": {"path": other}}
    validation = dataset(mix, holdout=0.02, split="validation")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    metrics = Trainer(tiny_model("llama"), arguments, eval_dataset=validation.by_source()).evaluate()
    assert metrics["eval_a_loss"] != metrics["eval_b_loss"]

    class Sources(lightning.LightningModule):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            seen.update((dataloader_idx, name) for name in batch.sources if name)

    seen = set()
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    trainer.validate(Sources(), datamodule=DataModule({"validation": validation}.get, by_source=True))
    assert seen == {(0, "a"), (1, "b")}
