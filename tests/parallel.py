"""Run under torchrun on two ranks: sharded and tensor-parallel models, and a SIGTERM that reaches only one rank."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import tiny_model
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

from streampack import ConfigError, PackedDataset
from streampack.integrations.lightning import DataModule
from streampack.integrations.transformers import Trainer

config, folder = sys.argv[1], Path(sys.argv[2])
report = {}


class Watched(Trainer):
    def training_step(self, model, batch, *args, **options):
        self.rows += batch["input_ids"].tolist()
        if self.args.enable_jit_checkpoint and dist.get_rank() == 1 and batch.step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3.5)
        return super().training_step(model, batch, *args, **options)


def train(name, model, resume=None, position=None, **options):
    options = {"save_strategy": "no", "disable_tqdm": True, "max_grad_norm": 0, **options}
    arguments = transformers.TrainingArguments(folder / name, use_cpu=True, report_to=[], **options)
    trainer = Watched(model, arguments, train_dataset=PackedDataset.from_config(config, **position or {}))
    trainer.rows = report.setdefault(name, [])
    trainer.train(resume)
    dist.barrier()


def loaded(**sizes):
    return transformers.LlamaForCausalLM.from_pretrained(
        folder / "model", distributed_config=DistributedConfig(**sizes)
    )


class Module(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.layer, self.rows = torch.nn.Linear(2, 2), report.setdefault(name, [])

    def configure_model(self):
        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.rows += batch["input_ids"].tolist()
        return self.layer(torch.ones(2)).sum()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(name, sizes, source=config, checkpoint=None, **options):
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, **options}
    saving = ModelCheckpoint(folder / name, "saved", every_n_train_steps=2)
    strategy = ModelParallelStrategy(*sizes, process_group_backend="gloo")
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[saving], **options)
    trainer.fit(Module(name), datamodule=DataModule(source), ckpt_path=checkpoint)


dist.init_process_group("gloo")
train("sigterm", tiny_model("llama"), enable_jit_checkpoint=True)
report["stopped at"] = [path.name for path in (folder / "sigterm").glob("checkpoint-*")]
train("sigterm", tiny_model("llama"), resume=True)

train("Trainer, FSDP2", loaded(fsdp_size=2))
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(Watched, "get_tp_size", lambda self: 2)  # accelerate allows the real thing only on GPUs
    with pytest.raises(ConfigError, match="rank=0, world_size=1"):
        train("refused", tiny_model("llama"))
    train("Trainer, tensor parallel", tiny_model("llama"), position={"rank": 0, "world_size": 1})

fit("Lightning, FSDP2", (2, 1), max_steps=2)
fit("Lightning, FSDP2", (2, 1), checkpoint=folder / "Lightning, FSDP2/saved.ckpt")
fit("Lightning, tensor parallel", (1, 2))
with pytest.raises(ConfigError, match="rank=0, world_size=1"):
    fit("refused", (1, 2), lambda split: PackedDataset.from_config(config))

(folder / f"{dist.get_rank()}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
