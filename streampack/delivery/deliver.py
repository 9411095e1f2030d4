"""Put the producers' rows in slot order, and tell the state after any of them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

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


@dataclass(slots=True)
class Delivery:
    """A delivery holds this process's rows of one plan, which make a whole number of batches."""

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
    """Yield a delivery for each plan that has rows for this process, from what the producers read for it."""
    starts_before = stream.first_starts
    for plan in stream.schedule.plans(turn):
        arrived = next(produced)
        steps, slots = plan.own_slots()
        starts = {cell: read for found in arrived for cell, read in found.starts.items()}
        if len(steps):
            sources, tokens = _in_slot_order(arrived, len(steps), stream.recipe_at(plan.step).spec)
            rows = FlaggedRows(tokens, partial(row_keys, stream, steps, slots))
            yield Delivery(stream, plan, rows, sources, steps, slots, starts_before, starts)
        starts_before = starts_before | {cell: read[-1] for cell, read in starts.items()}


def _in_slot_order(arrived: list[LaneRows], num_rows: int, spec: RowSpec) -> tuple[np.ndarray, np.ndarray]:
    """Merge the producers' rows into one array in slot order, and return each row's source with it."""
    placed = [some for found in arrived for some in found.placed]
    sources = np.full(num_rows, EMPTY)
    tokens = np.empty((num_rows, spec.width), placed[0].rows.dtype if placed else np.uint32)  # wider in a trace
    for some in placed:
        sources[some.indices] = some.source
        tokens[some.indices] = some.rows
    for found in arrived:
        found.placed.clear()  # so that the next plan's slices can take these ones' memory
    tokens[sources == EMPTY] = spec.padding_segment(spec.width, tokens.dtype)
    return sources, tokens
