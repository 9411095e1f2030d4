"""Stream compressed text shards into packed PyTorch batches.

storage -> formats -> lane: [ units -> shuffle buffer -> tokenize -> pack ] -> rows -> objective -> batch
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampack.errors import ConfigError, DataError, StateError, StorageError, StreampackError

if TYPE_CHECKING:
    from streampack.batch import Batch
    from streampack.dataset import PackedDataset
    from streampack.integrations.isolation import check_isolation

__all__ = [
    "Batch",
    "ConfigError",
    "DataError",
    "PackedDataset",
    "StateError",
    "StorageError",
    "StreampackError",
    "check_isolation",
]

# These import torch, which the command line starts without.
_MODULES = {"Batch": "batch", "PackedDataset": "dataset", "check_isolation": "integrations.isolation"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'streampack' has no attribute {name!r}")
    return getattr(import_module(f"streampack.{_MODULES[name]}"), name)
