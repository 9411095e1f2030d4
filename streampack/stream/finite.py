"""A finite pass: every row of every lane exactly once, in the fewest steps.

Each cell of the grid has a quota of rows. It reads its own lane first, as in an endless stream. The
rows that other lanes have beyond their cells' quotas then fill what is left, in lane order, so only
the last step has empty slots.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streampack.stream.timeline import Span


class Run(NamedTuple):
    """A range of one lane's ticks."""

    source: int
    lane: int
    start: int
    stop: int

    def num_rows(self, stride: int) -> int:
        return -((self.start - self.stop) // stride)


Queue = deque[Run]


def _take(runs: Queue, num_rows: int, stride: int) -> Queue:
    """Remove up to this many rows from the front."""
    taken = Queue()
    while runs and num_rows > 0:
        run = runs.popleft()
        if run.num_rows(stride) > num_rows:
            middle = run.start + num_rows * stride
            runs.appendleft(run._replace(start=middle))
            run = run._replace(stop=middle)
        taken.append(run)
        num_rows -= run.num_rows(stride)
    return taken


def _num_rows(runs: Queue, stride: int) -> int:
    return sum(run.num_rows(stride) for run in runs)


def rows_taken(span: Span, step: int, columns: int, turns: int) -> np.ndarray:
    """How many rows each cell gives from the span's start up to `step`."""
    turn = np.arange(turns)
    steps = (step - turn + turns - 1) // turns - (span.step - turn + turns - 1) // turns
    return np.tile(steps * (span.global_batch_size // columns), columns)


class Pass:
    def __init__(
        self, lanes: list[Run], columns: int, turns: int, spans: list[tuple[Span, int]], drop_last: bool
    ) -> None:
        """`spans` come with their ticks per row. At each, the rows that are left are shared out anew."""
        self._columns, self._turns, self._spans = columns, turns, spans
        self._own_ticks = np.zeros(columns * turns, np.int64)
        own = lanes[: len(self._own_ticks)]
        self._own_ticks[: len(own)] = [run.stop for run in own]
        self._is_one_source = len(lanes) <= len(self._own_ticks) and not lanes[-1].source
        self._queues: dict[Span, list[Queue]] = {}
        queues: list[Queue] = []
        for (span, stride), following in zip(spans, [*spans[1:], None], strict=True):
            if not queues or self.is_on_own_lanes(span.step):
                queues = self._own_lanes(lanes, self.ticks(span.step))
            full_steps, self._last_rows = divmod(sum(_num_rows(q, stride) for q in queues), span.global_batch_size)
            self._last_step = span.step + full_steps
            queues = self._queues[span] = self._shared_out(queues, span, stride)
            if following is None or following[0].step > self._last_step:
                break
            queues = [queue.copy() for queue in queues]
            for queue, rows in zip(queues, rows_taken(span, following[0].step, columns, turns).tolist(), strict=True):
                _take(queue, rows, stride)
        self.has_empty_rows = self._last_rows > 0 and not drop_last
        self.end_step = self._last_step + self.has_empty_rows

    def _own_lanes(self, lanes: list[Run], ticks: np.ndarray) -> list[Queue]:
        return [
            Queue(run._replace(start=start) for run in lanes[cell :: len(ticks)] if run.stop > start)
            for cell, start in enumerate(ticks.tolist())
        ]

    def _shared_out(self, queues: list[Queue], span: Span, stride: int) -> list[Queue]:
        quotas = rows_taken(span, self._last_step, self._columns, self._turns)
        last = self.is_filled(self._last_step, np.arange(span.global_batch_size), span.global_batch_size)
        quotas[self._last_step % self._turns :: self._turns] += last.reshape(self._columns, -1).sum(axis=1)
        kept = [_take(queue, quota, stride) for queue, quota in zip(queues, quotas.tolist(), strict=True)]
        surplus = Queue(run for queue in queues for run in queue)
        for queue, quota in zip(kept, quotas.tolist(), strict=True):
            queue.extend(_take(surplus, quota - _num_rows(queue, stride), stride))
        return kept

    def is_filled(self, steps: np.ndarray | int, slots: np.ndarray, global_batch_size: int) -> np.ndarray:
        """The last step's rows are spread evenly over its slots, and so over the ranks of any topology."""
        return (steps < self._last_step) | (slots * self._last_rows % global_batch_size < self._last_rows)

    def ticks(self, step: int) -> np.ndarray:
        """How many ticks each cell has given before `step`."""
        stops = [*(min(span.step, step) for span, _ in self._spans[1:]), step]
        return sum(  # type: ignore[return-value]
            rows_taken(span, max(span.step, stop), self._columns, self._turns) * stride
            for (span, stride), stop in zip(self._spans, stops, strict=True)
        )

    def is_on_own_lanes(self, step: int) -> bool:
        """Whether all steps before this one are those of the endless stream."""
        return self._is_one_source and bool((self.ticks(step) <= self._own_ticks).all())

    def reads(self, span: Span, step: int, cell: int, num_rows: int) -> Iterator[Run]:
        """Where the cell's next rows are, from `step` on."""
        stride, queue = dict(self._spans)[span], self._queues[span][cell].copy()
        _take(queue, int(rows_taken(span, step, self._columns, self._turns)[cell]), stride)
        return iter(_take(queue, num_rows, stride))
