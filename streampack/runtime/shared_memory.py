"""Get memory that worker processes can see, of which a container may have little."""

import os
import shutil

import torch

from streampack.errors import ConfigError

_FOLDER = "/dev/shm"


def _has_room_for(num_bytes: int) -> bool:
    """Tell whether these bytes fit, with as much again left for the node's other ranks and for torch."""
    return not os.path.isdir(_FOLDER) or shutil.disk_usage(_FOLDER).free >= 2 * num_bytes


def try_to_share(tensor: torch.Tensor) -> bool:
    """Move a tensor to shared memory if it fits. An older torch would take more, and die of a bus error."""
    if not tensor.is_shared() and not _has_room_for(tensor.nbytes):
        return False
    try:
        tensor.share_memory_()
    except RuntimeError:
        return False
    return True


def lack_of_shared_memory() -> ConfigError:
    return ConfigError(
        "workers need a few MB of shared memory, and /dev/shm has no room. Make it larger, as with Docker's "
        "`--shm-size=1g`, or use num_workers=0, which needs none."
    )
