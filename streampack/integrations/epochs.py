"""What trainers that count their own batches and epochs have in common."""

from collections.abc import Callable, Iterator
from typing import Any

from streampack.batch import Batch
from streampack.dataset import PackedDataset
from streampack.errors import ConfigError, StateError
from streampack.loader import Loader


class EpochLoader:
    """Its length is a whole pass, even after a load. It has no `state_dict` to be restored from rank 0."""

    def __init__(self, loader: Loader, current_epoch: Callable[[], int] | None = None) -> None:
        self._loader, self._current_epoch = loader, current_epoch
        self.set_epoch = loader.set_epoch

    def __len__(self) -> int:
        return self._loader.dataset.current_schedule().num_batches(from_beginning=True)

    def __iter__(self) -> Iterator[Batch]:
        if self._current_epoch:
            self.set_epoch(self._current_epoch())
        yield from self._loader


def _rows_per_batch(dataset: PackedDataset) -> int:
    return dataset.global_batch_size // dataset.batches_per_step


def save_run(dataset: PackedDataset, accumulation: int) -> dict[str, Any]:
    """Every rank must call it."""
    return {"data": dataset.gather_state_dict(), "rows_per_update": accumulation * _rows_per_batch(dataset)}


def start_run(dataset: PackedDataset, accumulation: int, saved: dict[str, Any] | None) -> int:
    """Load what `save_run` gave, if anything. Gives the accumulation that keeps updates whole and unchanged."""
    if any(phase.global_batch_size for phase in dataset.current_schedule().setup.config.phases):
        raise ConfigError("this trainer's accumulation is fixed, so no phase may change `global_batch_size`")
    if saved:
        dataset.load_state_dict(saved["data"])
        if saved["rows_per_update"] % dataset.global_batch_size:
            raise StateError(f"this trainer must resume with its {saved['rows_per_update']} rows in each update")
        return int(saved["rows_per_update"]) // _rows_per_batch(dataset)
    if accumulation > 1 and accumulation % dataset.batches_per_step:
        raise ConfigError(
            f"the trainer accumulates {accumulation} batches, and a global batch is {dataset.batches_per_step} on "
            "each rank. Leave the trainer's accumulation out: `global_batch_size` sets it."
        )
    return max(accumulation, dataset.batches_per_step)
