"""A finite pass gives every row of every lane exactly once, in the fewest steps.

Each cell of the grid has a quota of rows. It reads its own lane first, as in an endless stream. The
rows that other lanes have beyond their cells' quotas then fill what is left, in lane order, so only
the last step has empty slots.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streampack.core.tokens import divide_up
from streampack.lanes.count import LaneCount
from streampack.schedule.cells import Cells
from streampack.schedule.timeline import StepShape

Strides = list[int]  # the ticks in a row of each source


class TickRange(NamedTuple):
    """This is a run of one lane's ticks."""

    source: int
    lane: int
    start: int
    stop: int

    def num_rows(self, strides: Strides) -> int:
        return int(divide_up(self.stop - self.start, strides[self.source]))


Queue = deque[TickRange]  # what a cell has still to read


def _take(queue: Queue, num_rows: int, strides: Strides) -> Queue:
    """Remove up to this many rows from the front of a queue, and return them."""
    taken = Queue()
    while queue and num_rows > 0:
        ticks = queue.popleft()
        if ticks.num_rows(strides) > num_rows:
            middle = ticks.start + num_rows * strides[ticks.source]
            queue.appendleft(ticks._replace(start=middle))
            ticks = ticks._replace(stop=middle)
        taken.append(ticks)
        num_rows -= ticks.num_rows(strides)
    return taken


def _num_rows(queue: Queue, strides: Strides) -> int:
    return sum(ticks.num_rows(strides) for ticks in queue)


class Pass:
    """A pass serves the lanes of all sources from one grid of cells. At each shape, it shares out anew what is left."""

    def __init__(
        self,
        counts: list[list[LaneCount]],
        lanes: list[TickRange],
        cells: Cells,
        strides: dict[StepShape, Strides],
        drop_last: bool,
    ) -> None:
        self.counts = counts  # by source and lane
        self.cells = cells
        self._lanes = lanes
        self._strides = strides
        self._queues: dict[StepShape, list[Queue]] = {}  # each cell's, as that shape begins
        self._last_step = 0  # the first that is not full
        self._last_rows = 0  # in that step
        self._plan()
        self.has_empty_rows = self._last_rows > 0 and not drop_last
        self.end_step = self._last_step + 1 if self.has_empty_rows else self._last_step

    def _plan(self) -> None:
        queues: list[Queue] = []
        for shape, following in pairwise([*self._strides, None]):
            assert shape is not None
            strides = self._strides[shape]
            if not queues or self.is_on_own_lanes(shape.step):
                queues = self._own_lanes(self.ticks(shape.step))
            num_rows = sum(_num_rows(queue, strides) for queue in queues)
            full_steps, self._last_rows = divmod(num_rows, shape.global_batch_size)
            self._last_step = shape.step + full_steps
            self._queues[shape] = self._shared_out(queues, shape)
            if following is None or following.step > self._last_step:
                return
            queues = [self._queue_at(shape, following.step, cell) for cell in range(len(self.cells))]

    def _own_lanes(self, first_ticks: np.ndarray) -> list[Queue]:
        queues = []
        for cell, start in enumerate(first_ticks.tolist()):
            own = self._lanes[cell :: len(self.cells)]
            queues.append(Queue(ticks._replace(start=start) for ticks in own if ticks.stop > start))
        return queues

    def _shared_out(self, queues: list[Queue], shape: StepShape) -> list[Queue]:
        size, strides = shape.global_batch_size, self._strides[shape]
        slots = np.arange(size)
        (last_cells,) = self.cells.of_slots(0, np.array([self._last_step]), slots, size)
        in_last_step = np.bincount(last_cells[self.is_filled(self._last_step, slots, size)], minlength=len(self.cells))
        quotas = (self.cells.rows_given(shape.step, self._last_step, size) + in_last_step).tolist()
        kept = [_take(queue, quota, strides) for queue, quota in zip(queues, quotas, strict=True)]
        surplus = Queue(ticks for queue in queues for ticks in queue)
        for queue, quota in zip(kept, quotas, strict=True):
            queue.extend(_take(surplus, quota - _num_rows(queue, strides), strides))
        return kept

    def _queue_at(self, shape: StepShape, step: int, cell: int) -> Queue:
        queue = self._queues[shape][cell].copy()
        given = self.cells.rows_given(shape.step, step, shape.global_batch_size)
        _take(queue, int(given[cell]), self._strides[shape])
        return queue

    def is_filled(self, steps: np.ndarray | int, slots: np.ndarray, size: int) -> np.ndarray:
        """Tell which slots have a row. The last step's rows are spread evenly over the ranks of any topology."""
        is_filled_at_last = slots * self._last_rows % size < self._last_rows
        return (steps < self._last_step) | ((steps == self._last_step) & is_filled_at_last)

    def ticks(self, step: int) -> np.ndarray:
        """Count the ticks that each cell has given before `step`, while it reads its own lane of a lone source."""
        total = np.zeros(len(self.cells), np.int64)
        for shape, following in pairwise([*self._strides, None]):
            if shape is None or shape.step >= step:
                break
            stop = min(step, following.step) if following else step
            total += self.cells.rows_given(shape.step, stop, shape.global_batch_size) * self._strides[shape][0]
        return total

    def is_on_own_lanes(self, step: int) -> bool:
        """Tell whether all steps before this one are those of the endless stream."""
        if len(self.counts) > 1 or len(self._lanes) > len(self.cells):
            return False
        own_ticks = np.zeros(len(self.cells), np.int64)
        own_ticks[: len(self._lanes)] = [ticks.stop for ticks in self._lanes]
        return bool((self.ticks(step) <= own_ticks).all())

    def reads(self, shape: StepShape, step: int, cell: int, num_rows: int) -> list[TickRange]:
        """Find the ticks that hold a cell's next rows, from `step` on."""
        return list(_take(self._queue_at(shape, step, cell), num_rows, self._strides[shape]))
