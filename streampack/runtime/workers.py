"""Read rows in worker processes, and still keep the state exact.

Workers divide the lanes and send their rows, and the parent builds the batches. So the parent
knows every cursor, no lane is run twice, and little has to cross between processes.
"""

import errno
import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streampack.delivery.produce import LaneRows, Producer
from streampack.runtime.mailbox import lack_of_shared_memory
from streampack.runtime.playhead import Playhead
from streampack.schedule.stream import Stream

_PLANS_AHEAD = 3  # with fewer, a worker idles while another refills a buffer


class Workers:
    """This runs a DataLoader's processes as the producers of a stream. `options` are the DataLoader's."""

    def __init__(self, playhead: Playhead, count: int, options: dict[str, Any]) -> None:
        playhead.mailbox.require_shared()
        ahead = options.get("prefetch_factor") or _PLANS_AHEAD
        self._playhead = playhead
        self._count = count
        self._running: Any = None
        context = options.get("multiprocessing_context") or _start_method()
        self._loader = DataLoader(
            _InWorker(playhead),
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
            yield iter(lambda: list(islice(running, num_busy)), [])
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


class _InWorker(IterableDataset[LaneRows]):
    def __init__(self, playhead: Playhead) -> None:
        self._playhead = playhead

    def __iter__(self) -> Iterator[LaneRows]:
        stream, worker = self._playhead.catch_up(), get_worker_info()
        assert worker is not None
        cells = stream.schedule.own_cells[worker.id :: worker.num_workers]
        if not cells:
            return
        with stream.setup.reader() as reader:
            yield from Producer(stream, cells, reader).produce()


def _unchanged(sent: Any) -> Any:
    return sent
