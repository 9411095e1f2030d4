"""Under a trainer, update n sees the stream's n-th step, whatever stopped or resumed it."""

import os
import signal
from functools import partial

import lightning
import peft
import pytest
import torch
import transformers
from helpers import dataset, make_texts, tiny_model, write_jsonl
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy

from streampack import ConfigError, StateError
from streampack.integrations.lightning import DataModule
from streampack.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXTS = make_texts(24, longest=6)
stream = partial(dataset, TEXTS, seq_len=32, global_batch_size=4)
# Its passes are 5 or 6 steps long, by the order in which the texts are packed.
uneven_passes = partial(dataset, TEXTS, seq_len=40, global_batch_size=4, packing="greedy")


def rows_by_step(data, epochs=1):
    found = []
    for epoch in range(epochs):
        data.set_epoch(epoch)
        rows = [row for batch in data for row in batch["input_ids"].tolist()]
        found += [rows[at : at + 4] for at in range(0, len(rows), 4)]
    return found


def test_the_passes_are_uneven():
    data, lengths = uneven_passes(), []
    for epoch in range(4):
        data.set_epoch(epoch)
        lengths.append(len(data))
    assert lengths[0] < max(lengths)


class Watched(Trainer):
    def training_step(self, model, batch, *args, **options):
        self.updates.setdefault(self.state.global_step, []).extend(batch["input_ids"].tolist())
        self.hook(self, sum(map(len, self.updates.values())) // 2)
        return super().training_step(model, batch, *args, **options)


def train(folder, data, resume=None, hook=lambda trainer, count: None, model=None, **options):
    options = {"save_strategy": "no", "disable_tqdm": True, "learning_rate": 0.01, **options}
    arguments = transformers.TrainingArguments(folder, report_to=[], use_cpu=True, **options)
    trainer = Watched(model or tiny_model("llama"), arguments, train_dataset=data)
    trainer.updates, trainer.hook = {}, hook
    trainer.train(resume and str(resume))
    return trainer


@pytest.mark.parametrize("options", [{}, {"max_steps": 20}, {"num_train_epochs": 2}])
@pytest.mark.parametrize(
    "end", [{"steps": 4}, {"num_tokens": 500}, {"steps": 7, "skip_steps": [[2, 4]]}, {"epochs": 2}]
)
def test_trainer_goes_through_a_stream_once(tmp_path, end, options):
    expected = rows_by_step(stream(**end), 2 if "epochs" in end and "num_train_epochs" in options else 1)
    trainer = train(tmp_path, stream(**end), save_strategy="steps", **options)
    assert trainer.updates == dict(enumerate(expected))
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{len(expected)}"]
    assert not train(tmp_path, stream(**end), tmp_path / f"checkpoint-{len(expected)}", **options).updates


@pytest.mark.parametrize("options", [{"num_train_epochs": 4}, {"max_steps": 17}])
def test_trainer_resumes_uneven_passes_wherever_it_stopped(tmp_path, options):
    expected = dict(enumerate(rows_by_step(uneven_passes(), 4)[: options.get("max_steps")]))
    assert train(tmp_path, uneven_passes(), save_strategy="steps", save_steps=1, **options).updates == expected
    for update in (4, 5, 6, 10, 11, 12):  # about the ends of the first two passes
        resumed = train(tmp_path, uneven_passes(batch_size=4), tmp_path / f"checkpoint-{update}", **options)
        assert resumed.updates == {number: rows for number, rows in expected.items() if number >= update}


def test_trainer_goes_on_in_a_stream_that_was_extended_and_skips(tmp_path):
    train(tmp_path, stream(steps=4), save_strategy="steps")
    resumed = train(tmp_path, stream(steps=9, skip_steps=[[1, 2], [5, 5]]), tmp_path / "checkpoint-4")
    steps = rows_by_step(stream(steps=9))
    assert resumed.updates == dict(enumerate([steps[4], *steps[6:]], 4))


def on_sigterm(trainer, count, at):
    if count == at:
        (callback,) = (own for own in trainer.callback_handler.callbacks if hasattr(own, "_stock"))
        callback._stock.jit_manager.kill_wait = 0
        os.kill(os.getpid(), signal.SIGTERM)
        while not callback._stock.jit_manager.is_checkpoint_requested:
            pass


def stop_within_an_update(trainer, count, at):
    trainer.control.should_training_stop = count == at


@pytest.mark.parametrize(
    ("hook", "at", "options"),
    [
        *((on_sigterm, at, {"enable_jit_checkpoint": True}) for at in (5, 6)),
        (stop_within_an_update, 5, {"save_strategy": "epoch"}),
    ],
)
def test_a_checkpoint_at_any_moment_loses_nothing_with_lora_and_a_schedule(tmp_path, hook, at, options):
    def run(folder, resume=None, **more):
        model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        return train(folder, stream(steps=6), resume, model=model, lr_scheduler_type="cosine", warmup_steps=2, **more)

    unbroken = run(tmp_path / "unbroken")
    run(tmp_path, hook=partial(hook, at=at), **options)
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    resumed = run(tmp_path, checkpoint)
    assert resumed.updates == {n: rows for n, rows in unbroken.updates.items() if n >= int(checkpoint.name[11:])}
    assert 0 < len(resumed.updates) < 6 and resumed.lr_scheduler.get_last_lr()[0] == 0
    for ours, theirs in zip(resumed.model.parameters(), unbroken.model.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-6)


def test_metrics_that_are_computed_batch_by_batch(tmp_path):
    seen = []

    def compute_metrics(found, compute_result):
        seen.extend(found.label_ids.tolist())
        return {"examples": len(seen)} if compute_result else None

    data = dataset([{"text": "a", "label": n % 2} for n in range(5)], objective="classify")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], batch_eval_metrics=True)
    model = tiny_model("bert", task="AutoModelForSequenceClassification")
    assert Trainer(model, arguments, compute_metrics=compute_metrics).evaluate(data)["eval_examples"] == 5


def test_trainer_stops_where_packed_documents_would_see_each_other(tmp_path, monkeypatch):
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ConfigError, match=r"prompt tuning.*see each other"):
        train(tmp_path, stream(steps=2), model=peft.get_peft_model(tiny_model("llama"), tuning))
    assert train(
        tmp_path, stream(steps=2, packing="none"), model=peft.get_peft_model(tiny_model("llama"), tuning)
    ).updates
    monkeypatch.setattr(Watched, "get_cp_size", lambda self: 2)  # which needs a GPU's attention kernels
    with pytest.raises(ConfigError, match=r"context parallelism.*isolate: false"):
        train(tmp_path, stream(steps=2))


class Module(lightning.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.updates, self.validated, self.fail_at = {}, {}, fail_at

    def training_step(self, batch):
        self.updates.setdefault(self.global_step, []).extend(batch["input_ids"].tolist())
        if sum(map(len, self.updates.values())) == self.fail_at:
            raise RuntimeError("out of memory")
        return self.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated[dataloader_idx] = self.validated.get(dataloader_idx, 0) + batch.num_targets

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.planned = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.planned)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class LikeDeepSpeed(SingleDeviceStrategy):
    """It copies the accumulation when it is set up, and reads a checkpoint only after that."""

    restore_checkpoint_after_setup = True

    def setup(self, trainer):
        self.copied = trainer.accumulate_grad_batches
        super().setup(trainer)


def fit(data, checkpoint=None, module=None, **options):
    options = {"enable_checkpointing": "callbacks" in options, "num_sanity_val_steps": 0, "logger": False, **options}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=1, enable_progress_bar=False, enable_model_summary=False, **options
    )
    source = data if isinstance(data, os.PathLike) or callable(data) else {"train": data}.get
    trainer.fit(module or Module(), datamodule=DataModule(source), ckpt_path=checkpoint)
    return trainer


def updates_of(*args, **options):
    return fit(*args, **options).lightning_module.updates


def from_update(first, steps):
    return dict(list(enumerate(steps))[first:])


@pytest.mark.parametrize("options", [{}, {"max_steps": 20}, {"max_epochs": 3}])
@pytest.mark.parametrize("end", [{"steps": 4}, {"steps": 7, "skip_steps": [[2, 4]]}])
def test_lightning_goes_through_a_stream_once(end, options):
    module = fit(stream(**end), **options).lightning_module
    assert module.updates == dict(enumerate(rows_by_step(stream(**end)))) and module.planned == 4


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(("make", "epochs"), [(uneven_passes, 4), (partial(stream, steps=9), 1)])
def test_lightning_resumes_from_every_update_with_another_batch_size(tmp_path, make, epochs, is_late):
    def options():
        return {"max_epochs": epochs, "strategy": LikeDeepSpeed() if is_late else "auto"}

    expected = rows_by_step(make(), epochs)
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    ending = ModelCheckpoint(tmp_path, "end-{step}", save_top_k=-1)
    assert updates_of(make(), callbacks=[saving, ending], **options()) == from_update(0, expected)
    for path in tmp_path.glob("*.ckpt"):
        update = int(path.stem.rpartition("=")[2])
        assert updates_of(make(batch_size=1 + update % 2 * 3), path, **options()) == from_update(update, expected), path


@pytest.mark.parametrize("options", [{}, {"max_epochs": 1}])
@pytest.mark.parametrize("make", [uneven_passes, partial(stream, steps=5)])
def test_lightning_goes_on_after_fit_has_ended(tmp_path, make, options):
    expected = rows_by_step(make())
    trainer = fit(make(), max_steps=2, **options)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert updates_of(make(), tmp_path / "last.ckpt", max_steps=5, **options) == from_update(2, expected[:5])
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(trainer.lightning_module, datamodule=trainer.datamodule)
    assert trainer.lightning_module.updates == from_update(0, expected[:5])


def test_lightning_goes_on_in_a_stream_that_was_extended(tmp_path):
    fit(stream(steps=3)).save_checkpoint(tmp_path / "last.ckpt")
    assert not updates_of(stream(steps=3), tmp_path / "last.ckpt")
    assert updates_of(stream(steps=6), tmp_path / "last.ckpt") == from_update(3, rows_by_step(stream(steps=6)))


@pytest.mark.parametrize("fail_at", [10, 12])
def test_lightning_repeats_an_update_that_an_exception_broke(tmp_path, fail_at):
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(stream(steps=6), module=Module(fail_at), callbacks=[OnExceptionCheckpoint(tmp_path, "failed")])
    assert updates_of(stream(steps=6), tmp_path / "failed.ckpt") == from_update(2, rows_by_step(stream(steps=6)))


def test_a_strategy_that_copies_the_accumulation_gets_the_right_one(tmp_path, monkeypatch):
    trainer = fit(stream(steps=3, batch_size=1), strategy=LikeDeepSpeed())
    assert trainer.strategy.copied == 4
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    monkeypatch.setattr(LikeDeepSpeed, "handles_gradient_accumulation", True)
    with pytest.raises(StateError, match="global_batch_size=4"):
        fit(stream(steps=6, global_batch_size=None), tmp_path / "last.ckpt", strategy=LikeDeepSpeed())


def test_lightning_takes_several_validation_sets(tmp_path):
    for name in ("train", "valid"):
        write_jsonl(tmp_path / f"named/{name}.jsonl", [name])
    write_jsonl(tmp_path / "other.jsonl", ["another"])
    config = tmp_path / "c.yaml"
    common = f"source: {tmp_path}/named\ntokenizer: bytes\nseq_len: 16\nbatch_size: 1\nsteps: 2\n"
    config.write_text(common)
    assert fit(config).lightning_module.validated == {0: 6}
    config.write_text(common + f"splits: {{validation: {{}}, validation_other: {{source: {tmp_path}/other.jsonl}}}}")
    assert fit(config).lightning_module.validated == {0: 6, 1: 8}
    for several in ([dataset(["a"]), dataset(["bb"])], {"a": dataset(["a"]), "b": dataset(["bb"])}):
        assert fit({"train": stream(steps=2), "validation": several}.get).lightning_module.validated == {0: 2, 1: 3}


def test_lightning_refuses_a_dataset_of_another_rank():
    with pytest.raises(ConfigError, match="rank=0, world_size=1"):
        fit(stream(steps=2, rank=1, world_size=2))
