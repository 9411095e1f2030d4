"""`dataset.loader()` gives the dataset's batches from workers, in pinned memory or on a device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypedDict

import torch

from streampack.batch import Batch
from streampack.errors import ConfigError, StateError
from streampack.runtime.playhead import Playhead
from streampack.runtime.workers import Workers
from streampack.schedule import state
from streampack.schedule.state import StateDict


class LoaderOptions(TypedDict, total=False):
    """These are the options of `dataset.loader()`. All but `device` are as for a DataLoader."""

    pin_memory: bool
    device: torch.device | str | None
    persistent_workers: bool
    multiprocessing_context: Any
    prefetch_factor: int | None
    worker_init_fn: Callable[[int], None] | None
    timeout: float


class Loader:
    """A loader gives a dataset's batches. It is no DataLoader, which a framework would take apart and shard again."""

    def __init__(self, dataset: Any, playhead: Playhead, num_workers: int, options: LoaderOptions) -> None:
        if unknown := [name for name in options if name not in LoaderOptions.__annotations__]:
            known = ", ".join(LoaderOptions.__annotations__)
            raise ConfigError(f"loader() takes no `{unknown[0]}`; its options are {known}")
        if num_workers < 0:
            raise ConfigError(f"loader(num_workers={num_workers}): give a count, or 0 for background threads")
        self.dataset = dataset
        self.num_workers = num_workers
        self._playhead = playhead
        self._device = options.get("device")
        self._pin_memory = options.get("pin_memory", False)
        self._num_iterations = 0
        for_workers = {name: value for name, value in options.items() if name not in ("device", "pin_memory")}
        self._workers = Workers(playhead, num_workers, for_workers) if num_workers else None

    def __iter__(self) -> Iterator[Batch]:
        self._num_iterations += 1
        if self._workers:
            batches = self._while_latest(self._playhead.iterate(self._workers.producing), self._num_iterations)
        else:
            batches = self._playhead.iterate()
        if self._device is not None:
            return _on_device(batches, torch.device(self._device))
        return (batch.pin_memory() for batch in batches) if self._pin_memory else batches

    def _while_latest(self, batches: Any, number: int) -> Iterator[Batch]:
        """Give the batches until a later iteration takes over the workers' shared memory, which holds their rows."""
        with closing(batches):
            while number == self._num_iterations:
                batch = next(batches, None)
                if batch is None:
                    return
                yield batch
        raise StateError("a newer iteration of this loader has begun; use one iterator at a time")

    def __len__(self) -> int:
        return self._playhead.next_stream().schedule.num_batches()

    def set_epoch(self, epoch: int) -> None:
        self._playhead.set_epoch(epoch)

    def state_dict(self) -> StateDict:
        return state.encode(self._playhead.state())

    def load_state_dict(self, states: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        self._playhead.load(states)


def _on_device(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Move each batch to a device. On CUDA, a stream of its own copies while the last step's kernels still run."""
    if device.type != "cuda":
        yield from (batch.to(device) for batch in batches)
        return
    copying = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copying):
            batch = batch.pin_memory().to(device)
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        batch.record_stream(computing)
        yield batch
