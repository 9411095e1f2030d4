#!/usr/bin/env python3
"""Train a small Llama on a streampack config. Run it again, on any number of ranks, to resume.

torchrun --nproc-per-node 2 tools/train.py configs/train.yaml --checkpoint checkpoints/run.safetensors
"""

import argparse
import json
import os
import zlib
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from streampack import Batch, PackedDataset, isolate


def total(values: list[float], device: torch.device) -> list[float]:
    summed = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(summed)
    return summed.tolist()


def train_step(model: DistributedDataParallel, batches: list[Batch], device: torch.device) -> float:
    """Weighting by targets makes the gradient that of the whole global batch, however it was divided."""
    num_targets, loss_sum = max(1, *total([sum(batch.num_targets for batch in batches)], device)), 0.0
    for batch in batches:
        with nullcontext() if batch is batches[-1] else model.no_sync():
            loss = model(**batch.to(device)).loss * batch.num_targets / num_targets
            (loss * dist.get_world_size()).backward()  # DDP averages over ranks
        loss_sum += loss.item()
    return total([loss_sum], device)[0]


@torch.no_grad()
def validate(model: torch.nn.Module, datasets: dict[str, PackedDataset], device: torch.device) -> dict:
    """The loss over all targets, and each source's."""
    model.eval()
    sums = {}
    for name, dataset in datasets.items():
        losses = [(model(**batch.to(device)).loss.item(), batch.num_targets) for batch in dataset]
        sums[name] = total([sum(loss * n for loss, n in losses), sum(n for _, n in losses)], device)
    model.train()
    loss_sum, num_targets = map(sum, zip(*sums.values(), strict=True))
    by_source = {f"validation_loss/{name}": own / max(1, targets) for name, (own, targets) in sums.items()}
    return {"validation_loss": loss_sum / num_targets, **(by_source if len(sums) > 1 else {})}


def save(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, data_state: dict) -> None:
    """One file, renamed into place, so that weights and data position never disagree."""
    moments = {
        f"{i}/{name}": value for i, state in optimizer.state_dict()["state"].items() for name, value in state.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({**model.state_dict(), **moments}, path.with_suffix(".partial"), {"data": json.dumps(data_state)})
    path.with_suffix(".partial").replace(path)


def load(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, dataset: PackedDataset) -> None:
    state = optimizer.state_dict()
    with safe_open(path, "pt") as file:
        model.load_state_dict({name: file.get_tensor(name) for name in model.state_dict()})
        for key in file.keys() - model.state_dict().keys():
            index, name = key.split("/")
            state["state"].setdefault(int(index), {})[name] = file.get_tensor(key)
        dataset.load_state_dict(json.loads(file.metadata()["data"]))
    optimizer.load_state_dict(state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--checkpoint", type=Path, required=True, help="on storage that all nodes share")
    parser.add_argument("--every", type=int, default=20, help="steps between validations and checkpoints")
    arguments = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    training = PackedDataset.from_config(arguments.config)
    validation = PackedDataset.from_config(arguments.config, split="validation").by_source()

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = isolate(LlamaForCausalLM(LlamaConfig(vocab_size=training.tokenizer.size, **sizes)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    if arguments.checkpoint.exists():
        load(arguments.checkpoint, model, optimizer, training)
    parallel = DistributedDataParallel(model)

    # groupby reads one batch ahead, so the state is asked for by the last batch that was used.
    for step, group in groupby(training.loader(pin_memory=True), lambda batch: batch.step):
        batches = list(group)
        checksum = sum(zlib.crc32(row.numpy()) for batch in batches for row in batch["input_ids"])
        report = {"step": step, "rows": int(*total([checksum], device)), "loss": train_step(parallel, batches, device)}
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % arguments.every == 0:
            report.update(validate(model, validation, device))
            data_state = training.gather_state_dict(batches[-1])
            if dist.get_rank() == 0:
                save(arguments.checkpoint, model, optimizer, data_state)
        if dist.get_rank() == 0:
            print(json.dumps(report), flush=True)
    del parallel  # if it outlived the process group, freeing it could deadlock with a gloo thread
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
