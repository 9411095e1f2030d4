"""Run under torchrun: an isolated model, wrapped in each way, gets the gradients of all ranks' documents alone."""

import json

import torch
import torch.distributed as dist
from families import batch_for, documents_of, model_of
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from streampack import isolate

FAMILY = "qwen3"


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


dist.init_process_group("gloo")
reference = model_of(FAMILY)
for rank in range(dist.get_world_size()):
    for ids in documents_of(batch_for(FAMILY, rank=rank, world_size=dist.get_world_size())):
        (reference(input_ids=ids[None]).logits.square().sum() / dist.get_world_size()).backward()

batch, passed = batch_for(FAMILY), []
for name, make in {
    "ddp": lambda model: isolate(DistributedDataParallel(model)),
    "fsdp, before": lambda model: sharded(isolate(model)),
    "fsdp, after": lambda model: isolate(sharded(model)),
}.items():
    model = make(model_of(FAMILY))
    weights = list(model.parameters())  # as an optimizer would take them
    model(**batch).logits[~batch.padding_mask].square().sum().backward()
    for ours, theirs in zip(weights, reference.parameters(), strict=True):
        gradient = ours.grad if name == "ddp" else ours.grad.full_tensor()
        torch.testing.assert_close(gradient, theirs.grad, rtol=1e-3, atol=1e-2)
    passed.append(name)
    del model
if dist.get_rank() == 0:
    print(json.dumps(passed))
dist.destroy_process_group()
