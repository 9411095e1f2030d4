"""Read rows in worker processes, and still keep the state exact.

Workers divide the lanes and send compact rows, and the parent builds the batches. So the parent
knows every cursor, no lane is run twice, and little has to cross between processes.
"""

import errno
import logging
import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streampack.delivery.produce import LaneRows, Producer
from streampack.runtime.playhead import Playhead
from streampack.runtime.shared_memory import lack_of_shared_memory, try_to_share
from streampack.schedule.stream import Stream

log = logging.getLogger("streampack")

_TRAY_TOKENS = 9 << 18  # for all workers together: more than a usual plan has


class Workers:
    """This runs a DataLoader's processes as the producers of a stream. `options` are the DataLoader's."""

    def __init__(self, playhead: Playhead, count: int, options: dict[str, Any]) -> None:
        playhead.mailbox.require_shared()
        ahead = options.get("prefetch_factor") or 1
        self._playhead = playhead
        self._count = count
        # One tray for each plan that a worker may have on its way, and for those being read and written.
        self._trays = _Trays(count, ahead + 2)
        self._running: Any = None
        context = options.get("multiprocessing_context") or _start_method()
        self._loader = DataLoader(
            _InWorker(playhead, self._trays),
            batch_size=None,
            num_workers=count,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # so that starting workers does not move the trainer's random state
            **{**options, "prefetch_factor": ahead, "multiprocessing_context": context},
        )

    @contextmanager
    def producing(self, stream: Stream) -> Iterator[Iterator[list[LaneRows]]]:
        num_busy = min(self._count, len(stream.schedule.own_cells))
        self._stop(self._running)
        self._playhead.try_own_code()
        try:
            with warnings.catch_warnings():
                # A worker runs only lanes, which make their locks, engines and connections anew after a fork.
                warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
                running = self._running = iter(self._loader)
        except OSError as error:  # its queues' locks are in shared memory too
            raise lack_of_shared_memory() if error.errno == errno.ENOSPC else error from None
        try:
            yield iter(lambda: list(map(self._trays.take, islice(running, num_busy))), [])
        except BaseException as error:
            if not isinstance(error, GeneratorExit):  # persistent workers that have failed must not be used again
                self._loader._iterator = None
            raise
        finally:
            self._stop(running)

    def _stop(self, running: Any) -> None:
        """Stop an iterator's workers now, since a traceback may keep it from being collected. Persistent ones stay."""
        if running is not None and running is not self._loader._iterator:
            running._shutdown_workers()


def _start_method() -> str | None:
    """Choose fork on Linux, unless the program chose spawn. Python's default would run the script again."""
    is_spawning = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not is_spawning else None


class _Sent(NamedTuple):
    found: LaneRows
    worker: int
    tray: int
    shapes: dict[int, tuple[int, ...]]  # of the rows that are on the tray, by their place in `found.placed`


class _Trays:
    """Workers put their rows on these trays of shared memory in rotation, which costs the parent less than a pipe."""

    def __init__(self, num_workers: int, num_trays: int) -> None:
        self._num_trays = num_trays
        self._memory = torch.zeros((num_workers, num_trays, _TRAY_TOKENS // num_workers), dtype=torch.int32)
        if not try_to_share(self._memory):
            log.warning("/dev/shm is small, so workers send their rows through pipes; a larger one is faster")
            self._memory = torch.zeros((num_workers, num_trays, 0), dtype=torch.int32)

    def _tray(self, worker: int, tray: int) -> np.ndarray:
        return self._memory[worker, tray].numpy().view(np.uint32)

    def put(self, found: LaneRows, worker: int, number: int) -> _Sent:
        """Move the rows that fit onto a tray. The others go through the pipe."""
        sent = _Sent(found, worker, number % self._num_trays, {})
        free = self._tray(worker, sent.tray)
        for place, some in enumerate(found.placed):
            if some.rows.size <= len(free):
                free[: some.rows.size].reshape(some.rows.shape)[:] = some.rows
                free = free[some.rows.size :]
                sent.shapes[place] = some.rows.shape
                found.placed[place] = some._replace(rows=some.rows[:0])
        return sent

    def take(self, sent: _Sent) -> LaneRows:
        used, placed = self._tray(sent.worker, sent.tray), sent.found.placed
        for place, shape in sent.shapes.items():
            placed[place] = placed[place]._replace(rows=used[: prod(shape)].reshape(shape))
            used = used[prod(shape) :]
        return sent.found


class _InWorker(IterableDataset[_Sent]):
    def __init__(self, playhead: Playhead, trays: _Trays) -> None:
        self._playhead = playhead
        self._trays = trays

    def __iter__(self) -> Iterator[_Sent]:
        stream, worker = self._playhead.catch_up(), get_worker_info()
        assert worker is not None
        cells = stream.schedule.own_cells[worker.id :: worker.num_workers]
        if not cells:
            return
        with stream.setup.reader() as reader:
            for number, found in enumerate(Producer(stream, cells, reader).produce()):
                yield self._trays.put(found, worker.id, number)


def _unchanged(sent: Any) -> Any:
    return sent
