"""Worker processes that keep the state exact.

Workers divide the lanes and send compact rows, and the parent builds the batches. So the parent
knows every cursor, no lane is run twice, and little has to cross between processes.
"""

import errno
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streampack.batch import Batch
from streampack.errors import ConfigError, StateError
from streampack.shared_memory import lack_of_shared_memory, try_to_share
from streampack.stream.produce import Part, Producer

if TYPE_CHECKING:
    from streampack.dataset import PackedDataset

log = logging.getLogger("streampack")

_SLOT_TOKENS = 1 << 20  # for all workers together: those of a usual draw
_PARTS_AHEAD = 4  # with fewer, a worker idles while another refills a buffer
_OPTIONS = ("persistent_workers", "multiprocessing_context", "prefetch_factor", "worker_init_fn", "timeout")


class Loader:
    """Not a DataLoader, on purpose: frameworks take one apart and shard its batches again."""

    def __init__(
        self,
        dataset: "PackedDataset",
        num_workers: int,
        pin_memory: bool = False,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        for name in options.keys() - _OPTIONS:
            raise ConfigError(f"loader() takes no `{name}`; its options are pin_memory, device, {', '.join(_OPTIONS)}")
        if num_workers < 0:
            raise ConfigError(f"loader(num_workers={num_workers}): give a count, or 0 for background threads")
        self.dataset, self.num_workers = dataset, num_workers
        self._num_iterations = 0
        self._parts: Any = None
        self._device = None if device is None else torch.device(device)
        self._pin_memory = pin_memory
        if num_workers:
            options["prefetch_factor"] = options.get("prefetch_factor") or _PARTS_AHEAD
            # One slot for each part that a worker may have on its way, and for those being read and written.
            self._slots = _Slots(num_workers, options["prefetch_factor"] + 2)
            self._workers = DataLoader(
                _Parts(dataset, self._slots),
                None,
                num_workers=num_workers,
                collate_fn=_unchanged,
                generator=torch.Generator(),  # so that starting workers does not move the trainer's random state
                **options,
            )

    def __iter__(self) -> Iterator[Batch]:
        self._num_iterations += 1
        batches = iter(self.dataset) if not self.num_workers else self.dataset.iterate(self._producing)
        batches = self._while_latest(batches, self._num_iterations) if self.num_workers else batches
        if self._device is not None:
            return _on_device(batches, self._device)
        return (batch.pin_memory() for batch in batches) if self._pin_memory else batches

    def _while_latest(self, batches: Any, number: int) -> Iterator[Batch]:
        """A later iteration takes over the workers' slots, and with them this one's rows."""
        with closing(batches):
            while number == self._num_iterations:
                if (batch := next(batches, None)) is None:
                    return
                yield batch
        raise StateError("a newer iteration of this loader has begun; use one iterator at a time")

    @contextmanager
    def _producing(self) -> Iterator[Iterator[list[Part]]]:
        count = min(self.num_workers, len(self.dataset.current_schedule().own_cells))
        self._stop_workers(self._parts)
        try:
            parts = self._parts = iter(self._workers)
        except OSError as error:  # its queues' locks are there too
            raise lack_of_shared_memory() if error.errno == errno.ENOSPC else error from None
        try:
            yield iter(lambda: list(map(self._slots.take, islice(parts, count))), [])
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                self._workers._iterator = None
            raise
        finally:
            self._stop_workers(parts)

    def _stop_workers(self, parts: Any) -> None:
        """Now, not when it is collected: a traceback may keep it. Persistent workers stay."""
        if parts is not None and parts is not self._workers._iterator:
            parts._shutdown_workers()

    def __len__(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.dataset.state_dict()

    def load_state_dict(self, states: Any) -> None:
        self.dataset.load_state_dict(states)


class _Slots:
    """Shared memory that workers use in rotation. A pipe would cost as much as reading the rows did."""

    def __init__(self, num_workers: int, depth: int) -> None:
        self._memory = torch.zeros((num_workers, depth, _SLOT_TOKENS // num_workers), dtype=torch.int32)
        if not try_to_share(self._memory):
            log.warning("/dev/shm is small, so workers send their rows through pipes; a larger one is faster")
            self._memory = torch.zeros((num_workers, depth, 0), dtype=torch.int32)

    def put(self, part: Part, worker: int, number: int) -> tuple[Part, int, int]:
        """Moves the rows that fit into a slot, and leaves their shapes in their place."""
        slot = number % self._memory.shape[1]
        free = self._memory[worker, slot].numpy().view(np.uint32)
        for index, (source, where, rows) in enumerate(part.rows):
            if rows.size <= len(free):
                free[: rows.size].reshape(rows.shape)[:], free = rows, free[rows.size :]
                part.rows[index] = source, where, rows.shape  # type: ignore[assignment]
        return part, worker, slot

    def take(self, sent: tuple[Part, int, int]) -> Part:
        part, worker, slot = sent
        used = self._memory[worker, slot].numpy().view(np.uint32)
        for index, (source, where, rows) in enumerate(part.rows):
            if isinstance(rows, tuple):
                part.rows[index], used = (source, where, used[: prod(rows)].reshape(rows)), used[prod(rows) :]
        return part


class _Parts(IterableDataset[tuple[Part, int, int]]):
    def __init__(self, dataset: "PackedDataset", slots: _Slots) -> None:
        self._dataset, self._slots = dataset, slots

    def __iter__(self) -> Iterator[tuple[Part, int, int]]:
        schedule, worker = self._dataset.current_schedule(), get_worker_info()
        assert worker is not None
        if cells := schedule.own_cells[worker.id :: worker.num_workers]:
            with schedule.setup.reader() as reader:
                for number, part in enumerate(Producer(schedule, cells, reader).parts(schedule.draws())):
                    yield self._slots.put(part, worker.id, number)


def _on_device(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """On CUDA, a stream of its own copies each batch while the last step's kernels still run."""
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


def _unchanged(part: Any) -> Any:
    return part
