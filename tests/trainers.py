"""Run under torchrun: train with each trainer, and write down the rows that reached the model.

Arguments: the config, a folder, a name for the run, the optimizer step to stop at, and whether to resume.
"""

import json
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from helpers import tiny_model
from lightning.pytorch.callbacks import ModelCheckpoint

from streampack import PackedDataset
from streampack.integrations.checkpoint import Checkpointable
from streampack.integrations.lightning import DataModule
from streampack.integrations.transformers import Trainer

config, root, run, stop, resume = (
    sys.argv[1],
    Path(sys.argv[2]),
    sys.argv[3],
    int(sys.argv[4]),
    sys.argv[5] == "resume",
)
EPOCHS = 2


def with_transformers(model, folder, report):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = state.global_step == stop

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        learning_rate=1e-3,
        logging_steps=3,
    )
    training, validation = (PackedDataset.from_config(config, split=split) for split in ("train", "validation"))
    trainer = Trainer(model, arguments, train_dataset=training, eval_dataset=validation, callbacks=[Stop()])
    # On a model of its own: accelerate never wraps one in DDP that it first met in evaluation.
    report["first_loss"] = Trainer(tiny_model("llama"), arguments).evaluate(validation)["eval_loss"]
    trainer.train(resume_from_checkpoint=resume)
    report["logged"] = [line["data/wait_seconds"] for line in trainer.state.log_history if "loss" in line]
    report.update(steps=trainer.state.global_step, last_loss=trainer.evaluate()["eval_loss"])


def with_lightning(model, folder, report):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_):
            report["logged"] = [float(self.trainer.callback_metrics.get("data/wait_seconds", 0))]

        def validation_step(self, batch):
            report["validated"] = report.get("validated", 0) + batch.num_targets

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    saving = ModelCheckpoint(folder, "at-stop", every_n_train_steps=stop)
    options = {
        "accelerator": "cpu",
        "strategy": "ddp",
        "logger": False,
        "log_every_n_steps": 3,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    trainer = lightning.Trainer(
        devices=dist.get_world_size(), max_epochs=EPOCHS, max_steps=stop, callbacks=[saving], **options
    )
    trainer.fit(Module(), datamodule=DataModule(config), ckpt_path=folder / "at-stop.ckpt" if resume else None)
    report["steps"] = trainer.global_step


def own_loop(dataset, loader, train, save, report):
    steps = report["steps"] = dataset.state_dict()["step"] + dataset.epoch * report["steps_an_epoch"]
    for epoch in range(dataset.epoch, EPOCHS):
        dataset.set_epoch(epoch)
        for number, batch in enumerate(loader, 1):
            train(batch)
            if number % dataset.batches_per_step == 0:
                steps = report["steps"] = steps + 1
                if steps == stop:
                    return save()
    return None


def with_accelerate(model, folder, report):
    accelerator, dataset = Accelerator(cpu=True), PackedDataset.from_config(config)
    report["steps_an_epoch"] = len(dataset) // dataset.batches_per_step
    model, loader = accelerator.prepare(model.train(), dataset.loader(device=accelerator.device))
    accelerator.register_for_checkpointing(Checkpointable(dataset))
    if resume:
        accelerator.load_state(folder)
    own_loop(
        dataset,
        loader,
        lambda batch: accelerator.backward(model(**batch).loss),
        lambda: accelerator.save_state(folder),
        report,
    )


def with_a_titan_style_loop(model, folder, report):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("dp", "tp"))
    dataset = PackedDataset.from_config(
        config, process_group=mesh.get_group("dp"), objective={"kind": "causal", "shift": True}
    )
    report["steps_an_epoch"] = len(dataset) // dataset.batches_per_step
    state = {"data": Checkpointable(dataset)}
    if resume:
        dcp.load(state, checkpoint_id=folder)

    def train(batch):
        logits = model.train()(input_ids=batch["inputs"], position_ids=batch["position_ids"], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum").backward()

    own_loop(dataset, dataset.loader(), train, lambda: dcp.save(state, checkpoint_id=folder), report)


dist.init_process_group("gloo")
for trainer in (with_transformers, with_lightning, with_accelerate, with_a_titan_style_loop):
    model, report = tiny_model("llama"), {"rows": []}

    def watch(module, args, inputs, rows=report["rows"]):
        rows += inputs["input_ids"].tolist() if module.training else []

    model.register_forward_pre_hook(watch, with_kwargs=True)
    trainer(model, root / trainer.__name__, report)
    (root / f"{trainer.__name__}-{run}-{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
dist.destroy_process_group()
