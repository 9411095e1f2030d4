"""Run producers in threads, each of which keeps one plan ready and works on the next."""

import atexit
import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from streampack.delivery.produce import LaneRows, Producer
from streampack.schedule.steps import Turn
from streampack.schedule.stream import Stream
from streampack.storage import Reader


@contextmanager
def running(stream: Stream, num_threads: int, turn: Turn | None = None) -> Iterator[Iterator[list[LaneRows]]]:
    """Run the producers for as long as the context lasts, and give what they read for each plan.

    With no threads, the producers work in the caller's thread.
    """
    cells = stream.schedule.own_cells
    with stream.setup.reader() as reader:
        count = max(1, min(num_threads, len(cells)))
        produced = [Producer(stream, cells[number::count], reader).produce(turn) for number in range(count)]
        arriving = _in_threads(produced, reader) if num_threads else ([found] for found in produced[0])
        with closing(arriving):
            yield arriving


def _in_threads(produced: list[Iterator[LaneRows]], reader: Reader) -> Generator[list[LaneRows]]:
    threads = [_Thread(own, reader) for own in produced]
    try:
        for thread in threads:
            thread.start()
        while True:
            yield [thread.take() for thread in threads]
    finally:
        for thread in threads:
            thread.stop()


class _Thread(threading.Thread):
    def __init__(self, produced: Iterator[LaneRows], reader: Reader) -> None:
        super().__init__(name="streampack-lanes", daemon=True)
        self._produced = produced
        self._reader = reader
        self._ready: queue.Queue[Any] = queue.Queue(1)
        # A daemon that is still inside native code when Python shuts down can abort the process.
        atexit.register(self.stop)

    def run(self) -> None:
        with suppress(queue.ShutDown):
            try:
                for found in self._produced:
                    self._reader.check()
                    self._ready.put(found)
            except BaseException as error:
                self._ready.put(error)

    def take(self) -> LaneRows:
        found = self._ready.get()
        if isinstance(found, BaseException):
            raise found
        return found

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._reader.cancelled.set()
        self._ready.shutdown(immediate=True)
        # The collector may end an iteration from any thread, this one included.
        if self.is_alive() and self is not threading.current_thread():
            self.join()
