"""Run tasks in this process, in a pool of processes, or on Dask."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from streampack.errors import StreampackError, import_extra

Tasks = Iterable[Callable[[], Any]]
Runner = Callable[[Tasks], Iterator[Any]]  # gives the results in the tasks' order

_TASKS_AHEAD = 4096


@contextmanager
def runner(workers: int, scheduler: str | None = None, tasks_ahead: int = _TASKS_AHEAD) -> Iterator[Runner]:
    """Give a function that runs tasks, and holds no more than `tasks_ahead` beyond the one that it waits for."""
    if scheduler:
        with import_extra("distributed", "dask").Client(scheduler) as client:
            yield partial(_in_order, client.get_executor(pure=False), tasks_ahead)
    elif workers == 1:
        yield in_process
    else:
        others = set(multiprocessing.active_children())
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
        try:
            yield partial(_in_order, pool, tasks_ahead)
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def in_process(tasks: Tasks) -> Iterator[Any]:
    return (task() for task in tasks)


def _in_order(executor: Executor, tasks_ahead: int, tasks: Tasks) -> Iterator[Any]:
    running: deque[Future[Any]] = deque()
    try:
        for task in tasks:
            running.append(executor.submit(task))
            if len(running) > tasks_ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenExecutor:
        raise StreampackError("a worker died, perhaps for lack of memory. Run again with fewer --workers.") from None


def _follow_parent() -> None:
    """End this worker when its parent dies. It would otherwise outlive a killed parent, and go on writing."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
