"""Run producers in threads, a few draws ahead of the trainer."""

import atexit
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from streampack.storage import Reader
from streampack.stream.produce import Part, Producer
from streampack.stream.schedule import Schedule

_DRAWS_AHEAD = 2


@contextmanager
def running(schedule: Schedule, threads: int, turn: int = 0, num_turns: int = 1) -> Iterator[Iterator[list[Part]]]:
    """The parts of each draw. On leaving, no thread is left."""
    cells = schedule.own_cells
    count = min(max(1, threads), len(cells))
    with schedule.setup.reader() as reader:
        sources = [
            Producer(schedule, cells[number::count], reader).parts(schedule.draws(turn, num_turns))
            for number in range(count)
        ]
        if not threads:
            yield ([part] for part in sources[0])
            return
        workers = [_Thread(source, reader) for source in sources]
        try:
            for worker in workers:
                worker.start()
            yield iter(lambda: [worker.take() for worker in workers], None)
        finally:
            for worker in workers:
                worker.stop()


class _Thread(threading.Thread):
    def __init__(self, parts: Iterator[Part], reader: Reader) -> None:
        super().__init__(name="streampack-lanes", daemon=True)
        self._parts, self._reader = parts, reader
        self._ready: queue.Queue[Any] = queue.Queue(_DRAWS_AHEAD)
        # A daemon that is still inside native code when Python shuts down can abort the process.
        atexit.register(self.stop)

    def run(self) -> None:
        try:
            for part in self._parts:
                self._reader.check()
                self._ready.put(part)
        except BaseException as error:
            self._ready.put(error)

    def take(self) -> Part:
        found = self._ready.get()
        if isinstance(found, BaseException):
            raise found
        return found

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._reader.cancelled.set()
        # The collector may end an iteration from any thread, this one included.
        while self.is_alive() and self is not threading.current_thread():
            with suppress(queue.Empty):
                while True:
                    self._ready.get_nowait()
            self.join(0.01)
