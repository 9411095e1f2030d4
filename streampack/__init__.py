"""Stream compressed text shards into packed PyTorch batches. Start at `PackedDataset`.

storage -> formats -> lane: [ units -> buffer -> slices -> tokenize -> pack ] -> rows -> objective -> batch
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampack.errors import ConfigError, DataError, StateError, StorageError, StreampackError

# These import numpy or torch, which the command line starts without.
_MODULES = {
    "Batch": "batch",
    "CustomFormat": "custom",
    "CustomObjective": "custom",
    "PackedDataset": "dataset",
    "Rows": "custom",
    "Settings": "config.keywords",
    "StateDict": "schedule.state",
    "Stats": "delivery.progress",
    "check_isolation": "isolation.check",
    "isolate": "isolation.models",
}

if TYPE_CHECKING:
    from streampack.batch import Batch
    from streampack.config.keywords import Settings
    from streampack.custom import CustomFormat, CustomObjective, Rows
    from streampack.dataset import PackedDataset
    from streampack.delivery.progress import Stats
    from streampack.isolation.check import check_isolation
    from streampack.isolation.models import isolate
    from streampack.schedule.state import StateDict
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'streampack' has no attribute {name!r}")
        return getattr(import_module(f"streampack.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Batch",
    "ConfigError",
    "CustomFormat",
    "CustomObjective",
    "DataError",
    "PackedDataset",
    "Rows",
    "Settings",
    "StateDict",
    "StateError",
    "Stats",
    "StorageError",
    "StreampackError",
    "check_isolation",
    "isolate",
]
