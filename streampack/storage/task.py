"""A task is work in several threads that all stop together: on an error, on Ctrl-C, or when Python exits."""

import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from streampack.core.retry import Attempts
from streampack.errors import Cancelled


class Task(Attempts):
    """Each of a task's threads calls `check` now and then, which raises once the task is cancelled."""

    def __init__(self) -> None:
        super().__init__()
        _live.add(self)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def map[T](self, work: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
        """Do the work on each item, in threads that an error or Ctrl-C stops promptly."""
        pool = ThreadPoolExecutor(max(1, threads), "streampack-work")
        try:
            return list(pool.map(work, items))
        except BaseException:
            self.cancelled.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


_live: weakref.WeakSet[Task] = weakref.WeakSet()


def _cancel_all() -> None:
    for task in list(_live):
        task.cancelled.set()


# Python joins thread pools before it runs `atexit`, and a read might go on retrying for minutes.
threading._register_atexit(_cancel_all)  # type: ignore[attr-defined]
