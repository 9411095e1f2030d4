"""Trainers follow a batch-size ramp, one step to an update, and log the data beside the loss."""

import time
from functools import partial
from itertools import groupby, islice

import pytest
import torch
import transformers
from helpers import dataset, make_texts, tiny_model, write_jsonl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from test_trainer_updates import TEXTS, LikeDeepSpeed, Module, fit, from_update, stream, train, updates_of

from streampack import ConfigError, StateError
from streampack.runtime.loader import Loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# No size divides the batches that came before it.
SIZES = [{"step": 1, "global_batch_size": 6}, {"step": 3, "global_batch_size": 8}, {"step": 6, "global_batch_size": 4}]
ramp = partial(stream, global_batch_size=2, phases=SIZES, steps=8, skip_steps=[[4, 4]])
ramped_pass = partial(dataset, TEXTS, seq_len=32, phases=SIZES[:1])


def steps_of(data, epochs=1):
    found = []
    for epoch in range(epochs):
        data.set_epoch(epoch)
        found += [list(batches) for _, batches in groupby(data, lambda batch: batch.step)]
    return found


def rows_of(steps):
    return [[row for batch in batches for row in batch["input_ids"].tolist()] for batches in steps]


def test_trainer_gives_the_weights_of_a_plain_loop_through_a_resume(tmp_path):
    model, steps = tiny_model("llama"), steps_of(ramp())
    for number, batches in enumerate(steps):
        num_targets = sum(batch.num_targets for batch in batches)
        sum(model(**batch).loss * batch.num_targets / num_targets for batch in batches).backward()
        torch.optim.SGD(model.parameters(), 0.01 * (1 - number / len(steps))).step()
        model.zero_grad()
    begun = []

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            begun.append((state.global_step, args.gradient_accumulation_steps))

    options = {"optim": "sgd", "max_grad_norm": 0}
    hook = lambda trainer, count: count == 1 and trainer.add_callback(Counting())  # noqa: E731
    trainers = {0: train(tmp_path, ramp(), hook=hook, save_strategy="steps", save_steps=1, **options)}
    assert begun == list(enumerate(map(len, steps)))[1:]
    for update, more in [(1, {}), (2, {"ignore_data_skip": True}), (4, {})]:
        trainers[update] = train(tmp_path, ramp(batch_size=1), tmp_path / f"checkpoint-{update}", **options, **more)
    for update, trainer in trainers.items():
        assert trainer.updates == from_update(update, rows_of(steps)) and trainer.state.epoch == 1
        for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
            assert torch.allclose(ours, theirs, atol=1e-6)


def test_a_loop_of_ones_own_follows_a_ramp_past_skipped_steps():
    data = ramp(skip_steps=[[2, 3]])
    batches = iter(data)
    steps = iter(lambda: [batch.step for batch in islice(batches, data.batches_per_step)], [])
    assert list(steps) == [[0], [1] * 3, [4] * 4, [5] * 4, [6] * 2, [7] * 2]


def test_each_pass_has_the_ramp(tmp_path):
    expected = rows_of(steps_of(ramped_pass(), 2))
    trainer = train(tmp_path, ramped_pass(), num_train_epochs=2, save_strategy="steps", save_steps=2)
    assert trainer.updates == from_update(0, expected) and trainer.state.max_steps == len(expected)
    resumed = train(tmp_path, ramped_pass(), tmp_path / "checkpoint-2", num_train_epochs=2)
    assert resumed.updates == from_update(2, expected) and resumed.state.max_steps == len(expected)
    assert updates_of(ramped_pass(), max_epochs=2) == from_update(0, expected)


def test_a_ramp_that_is_added_at_resume(tmp_path):
    fit(stream(steps=4, global_batch_size=2), accumulate_grad_batches=2).save_checkpoint(tmp_path / "last.ckpt")
    longer = partial(stream, steps=7, global_batch_size=2)
    with pytest.raises(StateError, match=r'"step": 4, "global_batch_size": 4'):
        fit(longer(phases=[{"step": 6, "global_batch_size": 6}]), tmp_path / "last.ckpt")
    phases = [{"step": 4, "global_batch_size": 4}, {"step": 6, "global_batch_size": 6}]
    updates = updates_of(longer(phases=phases), tmp_path / "last.ckpt")
    assert {number: len(rows) for number, rows in updates.items()} == {2: 4, 3: 4, 4: 6}


@pytest.mark.parametrize("is_late", [False, True])
def test_lightning_weighs_and_schedules_a_ramp_through_a_resume(tmp_path, is_late):
    expected = rows_of(steps_of(ramp()))
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    modules = {0: fit(ramp(), callbacks=[saving]).lightning_module}
    for update in range(1, len(expected)):
        data, strategy = ramp(batch_size=1 + update % 2), LikeDeepSpeed() if is_late else "auto"
        modules[update] = fit(data, tmp_path / f"step={update}.ckpt", strategy=strategy).lightning_module
    for update, module in modules.items():
        assert module.updates == from_update(update, expected) and module.planned == 7
        # Each update's gradient is 1, if its batches are averaged and it starts from none.
        assert module.weight.item() == pytest.approx(1 - sum(0.1 * (1 - number / 7) for number in range(7)))


def test_a_ramp_is_refused_where_it_would_not_be_followed(monkeypatch):
    manual = Module()
    manual.automatic_optimization = False
    with pytest.raises(ConfigError, match="manual optimization"):
        fit(ramp(), module=manual)
    monkeypatch.setattr(LikeDeepSpeed, "handles_gradient_accumulation", True)
    with pytest.raises(ConfigError, match="fixes its accumulation"):
        fit(ramp(), strategy=LikeDeepSpeed())


class Logger(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.lines.append(metrics)


def logged_by_lightning(folder, data, epochs=1):
    logger = Logger(folder)
    logger.lines = []
    fit(data, logger=logger, log_every_n_steps=2, max_epochs=epochs)
    return logger.lines


def logged_by_trainer(folder, data, epochs=1):
    history = train(folder, data, logging_steps=2, num_train_epochs=epochs).state.log_history
    assert all(("loss" in line) == ("data/padding" in line) for line in history)
    return [line for line in history if "loss" in line]


@pytest.mark.parametrize("logged_by", [logged_by_trainer, logged_by_lightning])
def test_each_line_of_the_log_tells_of_the_batches_since_the_last(tmp_path, monkeypatch, logged_by):
    mix = {name: {"path": write_jsonl(tmp_path / f"{name}.jsonl", make_texts(40, longest=3))} for name in "ab"}
    make = partial(dataset, mix, seq_len=48, packing="greedy", steps=4, phases=SIZES[:1])
    steps, draw = steps_of(make()), Loader.__iter__
    monkeypatch.setattr(Loader, "__iter__", lambda self: (time.sleep(0.01) or batch for batch in draw(self)))
    for line, (first, second) in zip(logged_by(tmp_path, make()), [steps[:2], steps[2:]], strict=True):
        rows = [row for batch in first + second for row in zip(batch.sources, batch.padding_mask, strict=True)]
        tokens = {name: sum(int((~mask).sum()) for source, mask in rows if source == name) for name in mix}
        assert line["data/padding"] == pytest.approx(1 - sum(tokens.values()) / 48 / len(rows))
        assert line["data/wait_seconds"] >= 0.01 * len(first + second)
        for name in mix:
            assert line[f"data/share/{name}"] == pytest.approx(tokens[name] / sum(tokens.values()))
            assert line[f"data/epochs/{name}"] == 1


@pytest.mark.parametrize("logged_by", [logged_by_trainer, logged_by_lightning])
def test_the_log_counts_the_trainers_epochs(tmp_path, logged_by):
    data = stream()
    (name,) = data.stats()["sources"]
    lines = logged_by(tmp_path, data, epochs=2)
    assert [line[f"data/epochs/{name}"] for line in (lines[0], lines[-1])] == [1, 2]
    assert {line[f"data/share/{name}"] for line in lines} == {1}
