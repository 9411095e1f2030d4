"""Put the producers' rows in slot order, and tell the state after any of them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streampack.core import keyed
from streampack.delivery.produce import LaneRows
from streampack.lanes.cursor import SliceStart
from streampack.packing import RowSpec
from streampack.schedule.mixing import slot_numbers
from streampack.schedule.state import State
from streampack.schedule.steps import StepPlan, Turn
from streampack.schedule.stream import Stream

EMPTY = -1  # the source of an empty row
# Rows become batches this many tokens at a time: enough to share the cost of each array operation,
# and few enough to stay in the CPU's cache.
_DELIVERED_TOKENS = 1 << 17
_WIDE_ROW = 1024
_NARROWING = 4  # batches that are narrowed have about this many times fewer tokens than their rows have room for


@dataclass(slots=True)
class Delivery:
    """Some of this process's rows of one plan: a whole number of batches."""

    stream: Stream
    plan: StepPlan
    rows: np.ndarray
    sources: np.ndarray  # of each row
    steps: np.ndarray
    slots: np.ndarray
    starts_before: dict[int, SliceStart]  # by cell, as the plan began
    starts: dict[int, list[SliceStart]]  # by cell, of the slices that the plan read

    def state_after(self, num_rows: int) -> State:
        per_rank = self.plan.shape.global_batch_size // self.stream.setup.topology.world_size
        step = int(self.steps[num_rows - 1])
        rows_done = int(self.slots[num_rows - 1]) % per_rank + 1
        return self.state_at(step + 1) if rows_done == per_rank else self.state_at(step, rows_done)

    def state_at(self, step: int, rows: int = 0) -> State:
        ticks = self.plan.ticks_at(step)
        starts = dict(self.starts_before)
        for cell, read in self.starts.items():
            if num_begun := bisect_left(read, ticks[cell], key=lambda start: start.tick):
                starts[cell] = read[num_begun - 1]
        return self.stream.state_at(step, rows, ticks, starts, self.plan)

    def row_keys(self) -> np.ndarray:
        key = keyed.key(self.stream.setup.config.seed, self.stream.start.epoch, "rows")
        return keyed.hashes(key, slot_numbers(self.steps, self.slots))


def deliveries(stream: Stream, produced: Iterator[list[LaneRows]], turn: Turn | None = None) -> Iterator[Delivery]:
    """`produced` has, for each plan, what each producer read for it."""
    batch_size = stream.setup.config.batch_size
    starts_before = stream.first_starts
    for plan in stream.schedule.plans(turn):
        spec = stream.recipe_at(plan.step).spec
        tokens = _DELIVERED_TOKENS * _NARROWING if spec.pad_to else _DELIVERED_TOKENS
        size = batch_size * max(1, tokens // (batch_size * spec.seq_len))
        arrived = next(produced)
        steps, slots = plan.own_slots()
        starts = {cell: read for found in arrived for cell, read in found.starts.items()}
        sources, groups = _in_slot_order(arrived, len(steps), size, spec)
        for first, rows in zip(range(0, len(steps), size), groups, strict=True):
            own = slice(first, first + size)
            yield Delivery(stream, plan, rows, sources[own], steps[own], slots[own], starts_before, starts)
        starts_before = starts_before | {cell: read[-1] for cell, read in starts.items()}


def _in_slot_order(
    arrived: list[LaneRows], num_rows: int, size: int, spec: RowSpec
) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Each row's source, and the rows, `size` at a time. Wide ones are copied only as they are needed."""
    placed = [some for found in arrived for some in found.placed]
    empty = spec.padding_segment(spec.width, placed[0].rows.dtype if placed else np.uint32)
    sources = np.full(num_rows, EMPTY)
    for some in placed:
        sources[some.indices] = some.source
    firsts = range(0, num_rows, size)
    if spec.width >= _WIDE_ROW:
        views = [empty] * num_rows
        for some in placed:
            for index, row in zip(some.indices.tolist(), some.rows, strict=True):
                views[index] = row
        return sources, (np.concatenate(views[first : first + size]).reshape(-1, spec.width) for first in firsts)
    joined = np.empty((num_rows, spec.width), empty.dtype)
    joined[sources == EMPTY] = empty
    for some in placed:
        joined[some.indices] = some.rows
    return sources, (joined[first : first + size] for first in firsts)
