"""Find this process's place among the ranks, and make the one exchange between them."""

import json
import os
from typing import Any

import torch
import torch.distributed as dist

from streampack.config import Config
from streampack.errors import ConfigError, StateError


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_position(config: Config) -> tuple[int, int]:
    """Find the data-parallel rank and world size in the settings, torch.distributed or the environment."""
    if (config.rank is None) != (config.world_size is None) and config.world_size != 1:
        raise ConfigError("`rank` and `world_size` go together: give both or neither")
    if config.world_size and config.process_group is not None:
        raise ConfigError("give either `process_group`, or `rank` and `world_size`")
    if config.world_size:
        rank, world_size = config.rank or 0, config.world_size
    elif config.process_group is not None or is_distributed():
        rank, world_size = dist.get_rank(config.process_group), dist.get_world_size(config.process_group)
    else:
        rank, world_size = _from_environment()
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank={rank} is not in a world of {world_size}; ranks count from 0")
    return rank, world_size


def _from_environment() -> tuple[int, int]:
    world_size = os.environ.get("WORLD_SIZE", "1")
    rank = os.environ.get("RANK") or ("0" if world_size == "1" else None)
    if rank is None or not (rank.isdigit() and world_size.isdigit()):
        raise ConfigError(f"RANK={rank} and WORLD_SIZE={world_size} are no position: set `rank` and `world_size`")
    return int(rank), int(world_size)


def confirm_position(rank: int, world_size: int) -> None:
    """Raise ConfigError if torch.distributed now contradicts a position that was inferred earlier."""
    if not is_distributed() or (dist.get_rank(), dist.get_world_size()) == (rank, world_size):
        return
    raise ConfigError(
        f"this dataset was made as rank {rank} of {world_size}, and torch.distributed now says rank {dist.get_rank()} "
        f"of {dist.get_world_size()}, so ranks would train on the same batches. Make the dataset after "
        "`init_process_group`, or give it `rank` and `world_size`."
    )


def gather(value: Any, group: Any, world_size: int) -> list[Any]:
    """Collect every rank's value as JSON, since `all_gather_object` would unpickle what other machines send."""
    if world_size == 1:
        return [value]
    if not is_distributed():
        raise StateError(
            "`gather_state_dict` needs torch.distributed. Without it, save each rank's `state_dict()` and "
            "pass the list of them to `load_state_dict`."
        )
    device = "cpu" if "gloo" in dist.get_backend(group) else torch.accelerator.current_accelerator()
    data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)
    longest = torch.tensor(len(data), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    data = torch.nn.functional.pad(data, (0, int(longest) - len(data)), value=ord(" "))
    gathered = [torch.empty_like(data) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, data, group)
    return [json.loads(found.cpu().numpy().tobytes()) for found in gathered]
