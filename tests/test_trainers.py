"""Each trainer sees the plain stream and resumes it, and the obvious wrong ways are stopped."""

import json
import shutil

import pytest
import torch
import transformers
import webdataset
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from helpers import ROOT, dataset, global_rows, plain, tiny_model, torchrun
from torch.utils.data import DataLoader

from streampack import ConfigError, DataError, PackedDataset, StateError, check_isolation
from streampack.integrations.transformers import Trainer
from streampack.integrations.webdataset import Pack

TRAINERS = ["transformers", "lightning", "accelerate", "a_titan_style_loop"]
GLOBAL_BATCH = 8


@pytest.fixture(scope="module")
def runs(shards, tmp_path_factory):
    """Two ranks stop in the first epoch; then two ranks, or one, go on. One rank stops and two go on."""
    root = tmp_path_factory.mktemp("trainers")
    config = root / "config.yaml"
    settings = {
        "tokenizer": "bytes",
        "seq_len": 96,
        "batch_size": 2,
        "global_batch_size": GLOBAL_BATCH,
        "lanes": [4, 1],
    }
    config.write_text(json.dumps({"source": str(shards), "subsample": 0.12, "holdout": 0.2, **settings}))

    def run(num_ranks, folder, name, stop, mode):
        torchrun(num_ranks, ROOT / "tests/trainers.py", config, folder, name, stop, mode)
        return {
            trainer: [
                json.loads((folder / f"with_{trainer}-{name}-{rank}.json").read_text()) for rank in range(num_ranks)
            ]
            for trainer in TRAINERS
        }

    (root / "a").mkdir()
    first = run(2, root / "a", "first", 3, "new")
    shutil.copytree(root / "a", root / "b")
    on_two, on_one = run(2, root / "a", "rest", 999, "resume"), run(1, root / "b", "middle", 6, "resume")
    for stale in (root / "b/with_lightning").glob("at-stop-v1.ckpt"):
        stale.replace(stale.with_name("at-stop.ckpt"))
    return config, first, on_two, on_one, run(2, root / "b", "last", 999, "resume")


def steps_of(ranks):
    """Each step's rows, in the order of ranks."""
    size = GLOBAL_BATCH // len(ranks)
    return [
        [row for rank in ranks for row in rank["rows"][at : at + size]] for at in range(0, len(ranks[0]["rows"]), size)
    ]


@pytest.mark.xdist_group("trainers")
@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_ranks_together_see_the_plain_stream_however_it_is_resumed(runs, trainer):
    config, first, on_two, on_one, last = runs
    data, expected = PackedDataset.from_config(config, batch_size=GLOBAL_BATCH), []
    for epoch in range(2):
        data.set_epoch(epoch)
        expected += [batch["input_ids"].tolist() for batch in data]
    assert len(expected) == 14  # so that both stops fall inside the first epoch
    assert steps_of(first[trainer]) + steps_of(on_two[trainer]) == expected
    assert steps_of(first[trainer]) + steps_of(on_one[trainer]) + steps_of(last[trainer]) == expected
    assert on_two[trainer][0]["steps"] == last[trainer][0]["steps"] == len(expected)


@pytest.mark.xdist_group("trainers")
@pytest.mark.parametrize("trainer", TRAINERS[:2])
def test_all_ranks_log_the_same_figures(runs, trainer):
    first, second = (rank["logged"] for rank in runs[1][trainer])
    assert first == second and first[0] > 0


@pytest.mark.xdist_group("trainers")
def test_evaluation_weighs_every_target_once(runs):
    config, first, on_two, _, last = runs
    model, batches = tiny_model("llama"), list(PackedDataset.from_config(config, split="validation"))
    num_targets = sum(batch.num_targets for batch in batches)
    loss = sum(model(**batch).loss.item() * batch.num_targets for batch in batches) / num_targets
    assert first["transformers"][0]["first_loss"] == pytest.approx(loss, rel=1e-5)
    assert on_two["transformers"][0]["last_loss"] == pytest.approx(last["transformers"][0]["last_loss"], rel=1e-4)
    assert on_two["transformers"][0]["last_loss"] < loss
    assert sum(rank["validated"] for rank in on_two["lightning"]) == 2 * num_targets


def arguments(folder, **options):
    return transformers.TrainingArguments(folder, use_cpu=True, max_steps=2, report_to=[], **options)


def test_metrics_see_no_empty_rows(tmp_path):
    data = dataset([{"text": "a", "label": n % 2} for n in range(5)], objective="classify", batch_size=4, shuffle=False)
    model = tiny_model("bert", task="AutoModelForSequenceClassification")
    trainer = Trainer(model, arguments(tmp_path), compute_metrics=lambda found: {"examples": len(found.label_ids)})
    output = trainer.predict(data)
    assert (
        output.label_ids.tolist() == [0, 1, 0, 1, 0] and len(output.predictions) == output.metrics["test_examples"] == 5
    )


def test_the_trainer_refuses_what_it_cannot_do_exactly(shards, tmp_path):
    def train(resume=None, accumulation=1, **settings):
        options = arguments(tmp_path, gradient_accumulation_steps=accumulation)
        Trainer(tiny_model("llama"), options, train_dataset=dataset(shards, **settings)).train(resume)

    with pytest.raises(ConfigError, match="accumulates 3"):
        train(accumulation=3, global_batch_size=4)
    with pytest.raises(ConfigError, match="accumulates 4 batches, and a global batch is 1, then 2"):
        train(accumulation=4, phases=[{"step": 1, "global_batch_size": 4}])
    with pytest.raises(StateError, match=r"streampack\.json"):
        train(str(tmp_path))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_wrappers_that_would_drop_or_regroup_batches_are_stopped(shards, tmp_path, num_workers):
    data = dataset(shards, steps=4)
    with pytest.raises(ConfigError, match="batch_size=None"):
        list(DataLoader(data, num_workers=num_workers))
    with pytest.raises(ConfigError, match=r"integrations\.transformers\.Trainer"):
        transformers.Trainer(
            tiny_model("llama"), arguments(tmp_path, dataloader_num_workers=num_workers), train_dataset=data
        ).train()
    unbatched = DataLoader(data, batch_size=None, num_workers=num_workers)
    for dispatch in (True, False):
        with pytest.raises(ConfigError, match="accelerate would split it again"):
            list(prepare_data_loader(unbatched, "cpu", 2, 0, put_on_device=True, dispatch_batches=dispatch))
    assert Accelerator(cpu=True).prepare(data) is data


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": {"kind": "causal", "shift": True}},
        {"packing": "greedy"},
        {"packing": {"kind": "window", "stride": 40}},
    ],
)
def test_the_pack_stage_gives_the_datasets_rows(shards, texts, options):
    def rows(batches):
        return [row[2:] for row in global_rows([batches]) if row[2]]

    stage = Pack(tokenizer="bytes", seq_len=64, batch_size=3, **options)
    assert rows(stage(iter(texts))) == rows(dataset(texts, batch_size=3, shuffle=False, **options))


def test_the_pack_stage_in_a_webdataset_pipeline(tmp_path, texts):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for number, text in enumerate(texts):
            writer.write({"__key__": str(number), "txt": text})
    stage = Pack(tokenizer="bytes", seq_len=64, batch_size=3, objective="mlm")
    batches = list(webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False).compose(stage))
    ids = torch.cat([batch.original_ids for batch in batches]).flatten()
    assert bytes(ids[ids < 256].tolist()).decode() == "".join(texts)
    with pytest.raises(DataError, match="sample 'k'"):
        list(stage([{"__key__": "k", "jpg": b""}]))


@pytest.mark.parametrize(
    ("kind", "is_isolated"), [("llama", True), ("gpt2", True), ("gpt_neox", True), ("bloom", False), ("mamba", False)]
)
def test_check_isolation(texts, kind, is_isolated):
    model = tiny_model(kind, **({"n_layer": 2, "n_head": 2} if kind == "bloom" else {})).train()
    assert check_isolation(model, next(iter(dataset(texts, seq_len=256)))) == is_isolated
    assert model.training
    assert not check_isolation(
        model, next(iter(dataset(texts, seq_len=256, objective={"kind": "causal", "isolate": False})))
    )
    with pytest.raises(ConfigError, match="two segments"):
        check_isolation(model, next(iter(dataset(texts, packing="none"))))


def test_target_bytes_are_the_texts_bytes(texts):
    data = dataset(texts, tokenizer="openai-community/gpt2", bos=True, packing="greedy", seq_len=256)
    assert sum(batch.target_bytes for batch in data) == len("".join(texts).encode())
    assert sum(batch.target_bytes for batch in DataLoader(data, None, num_workers=1)) == len("".join(texts).encode())


@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def test_a_loader_can_put_batches_on_a_device(shards, device):
    data = dataset(shards, steps=20)
    batches = list(data.loader(pin_memory=True, device=device))
    assert {batch["labels"].device.type for batch in batches} == {device}
    assert [plain(batch) for batch in batches] == [plain(batch) for batch in data]
