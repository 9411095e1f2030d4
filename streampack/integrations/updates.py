"""Divide the batches of a pass into a trainer's updates, whose size may change along a ramp."""

from math import ceil
from typing import Any, Self

from streampack.schedule.stream import Stream


class Updates:
    """Each update of this pass has `size` batches, or if that is None, the batches of one step."""

    def __init__(self, stream: Stream, size: int | None) -> None:
        self.stream = stream
        self._size = size
        schedule = stream.schedule
        self.batches_left = schedule.num_batches()
        self.batches_done = schedule.num_batches(from_beginning=True) - self.batches_left
        if size:
            self.batches_done -= self.batches_done % size  # an unfinished update comes again
            self.num_done, self.num_left = self.batches_done // size, ceil(self.batches_left / size)
        else:
            self.num_done = self._count_steps(0, min(schedule.first_step, schedule.end_step))
            self.num_left = self._count_steps(schedule.first_step, schedule.end_step)
        self.num_batches = self.batches_done + self.batches_left
        self.num_updates = self.num_done + self.num_left
        self._ramp = [] if size else self._plan_ramp()

    def _count_steps(self, step: int, end: int) -> int:
        timeline, count = self.stream.timeline, 0
        while step < end:
            stop = timeline.next_change(step, end)
            count += 0 if timeline.is_skipped(step) else stop - step
            step = stop
        return count

    def _plan_ramp(self) -> list[Accumulation]:
        timeline, schedule, topology = self.stream.timeline, self.stream.schedule, self.stream.topology
        rows_per_batch = topology.batch_size * topology.world_size
        ramp = []
        for shape in timeline.shapes_from(schedule.first_step):
            rows_left = timeline.count_rows(max(shape.step, schedule.first_step), schedule.end_step)
            size = max(1, shape.global_batch_size // rows_per_batch)
            ramp.append(Accumulation(size, self.num_batches - rows_left // rows_per_batch, self))
        return ramp

    def accumulation(self, batch: int) -> int:
        """Return the size of the update that has this batch of the pass. `batch % size` is its place in it."""
        return self._size or next(size for size in reversed(self._ramp) if size.first_batch <= batch)


class Accumulation(int):
    """This is the number of batches in an update on a ramp, for a trainer that takes all updates to be alike.

    Such a trainer finds a batch's place in its update as `batch % accumulation`, and the updates of a pass as
    `batches / accumulation`. With a plain int, both would be wrong once the size has changed.
    """

    first_batch: int  # of the pass, from which updates have this size
    _updates: Updates

    def __new__(cls, size: int, first_batch: int, updates: Updates) -> Self:
        made = super().__new__(cls, size)
        made.first_batch, made._updates = first_batch, updates
        return made

    def __rmod__(self, batch: int) -> int:
        return (batch - self.first_batch) % int(self)

    def __rtruediv__(self, count: int) -> float:
        return self._updates.num_updates if count == self._updates.num_batches else count / int(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # a checkpoint holds the trainer's arguments
