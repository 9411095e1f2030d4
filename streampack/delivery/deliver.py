"""Put the producers' rows in slot order, and tell the state after any of them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from streampack.core import keyed
from streampack.core.rows import FlaggedRows
from streampack.delivery.produce import LaneRows
from streampack.lanes.cursor import SliceStart
from streampack.packing import RowSpec
from streampack.schedule.mixing import slot_numbers
from streampack.schedule.state import State
from streampack.schedule.steps import StepPlan, Turn
from streampack.schedule.stream import Stream
from streampack.schedule.windows import cursor_step

EMPTY = -1  # the source of an empty row
# Enough to share the cost of each operation among batches, and few enough to stay in the CPU's cache.
_DELIVERY_TOKENS = 1 << 17
_NARROWING = 4  # batches that are narrowed have about this many times fewer tokens than their rows have room for


@dataclass(slots=True)
class Delivery:
    """A delivery holds some of this process's rows of one plan, which make a whole number of batches."""

    stream: Stream
    plan: StepPlan
    rows: FlaggedRows
    sources: np.ndarray  # of each row
    steps: np.ndarray
    slots: np.ndarray
    starts_before: dict[int, SliceStart]  # by cell, as the plan began
    starts: dict[int, list[SliceStart]]  # by cell, of the slices that the plan read

    def state_after(self, num_rows: int) -> State:
        per_rank = self.stream.rows_per_rank(self.plan.step)
        step = int(self.steps[num_rows - 1])
        rows_done = int(self.slots[num_rows - 1]) % per_rank + 1
        return self.state_at(step + 1) if rows_done == per_rank else self.state_at(step, rows_done)

    def state_at(self, step: int, rows: int = 0) -> State:
        ticks = self.plan.ticks_at(cursor_step(self.stream.timeline, step))
        starts = dict(self.starts_before)
        for cell, read in self.starts.items():
            if num_begun := bisect_left(read, ticks[cell], key=lambda start: start.tick):
                starts[cell] = read[num_begun - 1]
        return self.stream.state_at(step, rows, ticks, starts, self.plan)


def row_keys(stream: Stream, steps: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return keyed.hashes(stream.key("rows"), slot_numbers(steps, slots))


def deliveries(stream: Stream, produced: Iterator[list[LaneRows]], turn: Turn | None = None) -> Iterator[Delivery]:
    """Yield this process's rows of each plan, a few batches at a time, from what the producers read for it."""
    starts_before = stream.first_starts
    for plan in stream.schedule.plans(turn):
        arrived = next(produced)
        steps, slots = plan.own_slots()
        starts = {cell: read for found in arrived for cell, read in found.starts.items()}
        spec = stream.recipe_at(plan.step).spec
        sources, rows, dtype = _in_slot_order(arrived, len(steps), spec)
        size = _rows_per_delivery(stream.topology.batch_size, spec)
        for first in range(0, len(steps), size):
            own = slice(first, first + size)
            tokens = np.frombuffer(bytearray().join(rows[own]), dtype).reshape(-1, spec.width)
            flagged = FlaggedRows(tokens, partial(row_keys, stream, steps[own], slots[own]))
            yield Delivery(stream, plan, flagged, sources[own], steps[own], slots[own], starts_before, starts)
        starts_before = starts_before | {cell: read[-1] for cell, read in starts.items()}


def _rows_per_delivery(batch_size: int, spec: RowSpec) -> int:
    num_tokens = _DELIVERY_TOKENS * _NARROWING if spec.pad_to else _DELIVERY_TOKENS
    return batch_size * max(1, num_tokens // (batch_size * spec.seq_len))


def _in_slot_order(arrived: list[LaneRows], num_rows: int, spec: RowSpec) -> tuple[np.ndarray, list[Any], np.dtype]:
    """List each row's source and a view of its tokens in slot order, and give their type. Nothing is copied yet."""
    placed = [some for found in arrived for some in found.placed]
    dtype = placed[0].rows.dtype if placed else np.dtype(np.uint32)  # wider in a trace
    sources = np.full(num_rows, EMPTY)
    rows = [spec.padding_segment(spec.width, dtype)] * num_rows
    for some in placed:
        sources[some.indices] = some.source
        for index, row in zip(some.indices.tolist(), some.rows, strict=True):
            rows[index] = row
    return sources, rows, dtype
