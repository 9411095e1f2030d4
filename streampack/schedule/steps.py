"""Plan which cell fills each slot of each step, and which of those slots are this process's.

Steps are planned many at a time, so that the work on rows can be done an array at a time. Under a
`row_order`, a plan is a whole window, even where only some of its steps are to be given.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streampack.core.tokens import offsets_of
from streampack.schedule import mixing
from streampack.schedule.cells import Cells
from streampack.schedule.finite import Pass, Strides
from streampack.schedule.timeline import StepShape, Timeline
from streampack.schedule.windows import cursor_step, window_at

_PLAN_TOKENS = 1 << 21
_MOST_PLAN_TOKENS = 1 << 22
_ROWS_PER_CELL = 8  # that a plan should reach, so that a visit to a lane is worth its cost
_PLAN_GROWTH = 4  # the first plans are short, so that the first batch comes soon


class Topology(NamedTuple):
    """A topology says where this process stands among the ranks, and how much it takes at once."""

    rank: int
    world_size: int
    batch_size: int
    threads: int


class Turn(NamedTuple):
    """Of each `period` batches of a rank, a plain DataLoader's worker builds the one at `place`."""

    place: int
    period: int


@dataclass
class StepPlan:
    """A plan covers consecutive steps of one shape, over the slots of all the cells that this rank reads."""

    step: int
    shape: StepShape
    first_slot: int
    cells: np.ndarray  # [steps, slots]; an empty slot has the number of cells
    is_own: np.ndarray  # [steps, slots]
    ticks: np.ndarray  # each cell's, before the first step
    strides: np.ndarray  # the ticks in a row of each cell
    changes: dict[int, np.ndarray]  # each cell's tick as each stage began, since the stream's start
    tokens: np.ndarray  # that each source had given before the first step
    rows: np.ndarray  # [steps, sources], over all ranks

    def tokens_at(self, step: int) -> np.ndarray:
        return self.tokens + self.rows[: step - self.step].sum(axis=0) * self.shape.seq_len

    @property
    def stop_step(self) -> int:
        return self.step + len(self.cells)

    def own_slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the step and the slot of each of this process's rows."""
        return self.steps_and_slots(np.flatnonzero(self.is_own))

    def places_by_cell(self) -> list[np.ndarray]:
        """List the places that each cell fills, in order. A place is an index into the flattened `cells`."""
        places = np.argsort(self.cells, axis=None, kind="stable")
        edges = offsets_of(self.rows_per_cell(self.stop_step)).tolist()
        return [places[start:stop] for start, stop in pairwise(edges)]

    def steps_and_slots(self, places: Any) -> tuple[Any, Any]:
        """Give the step and the slot of a place, or of each in an array."""
        steps, slots = divmod(places, self.cells.shape[1])
        return steps + self.step, slots + self.first_slot

    def rows_per_cell(self, stop_step: int) -> np.ndarray:
        cells = self.cells[: stop_step - self.step].ravel()
        return np.bincount(cells, minlength=len(self.ticks) + 1)[:-1]

    def ticks_at(self, step: int) -> np.ndarray:
        return self.ticks + self.rows_per_cell(step) * self.strides


@dataclass
class Schedule:
    """A schedule plans the steps from `first_step`, of which each rank has had `rows_done` rows, to `end_step`."""

    timeline: Timeline
    cells: Cells
    strides_at: Callable[[int], Strides]
    topology: Topology
    mix_key: int
    first_step: int
    rows_done: int
    first_ticks: np.ndarray  # of each cell, at the `cursor_step` of the first step
    first_tokens: np.ndarray  # of each source
    end_step: int
    finite: Pass | None

    def __post_init__(self) -> None:
        self.own_cells = self.cells.of_share(self.topology.rank, self.topology.world_size)

    def num_batches(self, from_beginning: bool = False) -> int:
        """Count the batches that this rank has left, or all of its batches if `from_beginning` is true."""
        first_step = 0 if from_beginning else self.first_step
        rows = self.timeline.count_rows(first_step, self.end_step) // self.topology.world_size
        if not from_beginning and first_step < self.end_step and not self.timeline.is_skipped(first_step):
            rows -= self.rows_done
        return rows // self.topology.batch_size

    def followed_cells(self, plan: StepPlan) -> set[int]:
        """Find the cells that a later widening will give this rank. It keeps up with them, so as not to stall then."""
        later = self.cells.widened(self.topology.rank, self.topology.world_size, plan.stop_step)
        return later & set(plan.cells.ravel().tolist()) if later and plan.is_own.any() else set()

    def plans(self, turn: Turn | None = None) -> Iterator[StepPlan]:
        step, ticks = cursor_step(self.timeline, self.first_step), self.first_ticks
        most_steps = 1
        batches_before = 0
        tokens = self.first_tokens
        changes: dict[int, np.ndarray] = {}
        while step < self.end_step:
            if step in self.timeline.stages:
                changes = {**changes, step: ticks}
            plan = self._plan(step, ticks, most_steps, changes, tokens)
            tokens = plan.tokens_at(plan.stop_step)
            if turn and turn.period > 1:
                numbers = batches_before + np.arange(np.count_nonzero(plan.is_own)) // self.topology.batch_size
                batches_before += len(numbers) // self.topology.batch_size
                plan.is_own[plan.is_own.copy()] = numbers % turn.period == turn.place
            yield plan
            most_steps = min(most_steps * _PLAN_GROWTH, _MOST_PLAN_TOKENS)
            step, ticks = plan.stop_step, plan.ticks_at(plan.stop_step)

    def _plan(
        self, step: int, ticks: np.ndarray, most_steps: int, changes: dict[int, np.ndarray], tokens: np.ndarray
    ) -> StepPlan:
        rank, world_size = self.topology.rank, self.topology.world_size
        shape = self.timeline.shape(step)
        size = shape.global_batch_size
        slots = self.cells.slots_around(rank, world_size, size)
        if window := window_at(self.timeline, step):
            steps = np.arange(step, window.stop)
        else:
            num_steps = min(most_steps, max(1, self._plan_tokens(shape) // (len(slots) * shape.seq_len)))
            steps = np.arange(step, min(step + num_steps, self.timeline.next_change(step, self.end_step)))

        is_own = np.zeros((len(steps), len(slots)), bool)
        first = size * rank // world_size - slots[0]
        is_own[self._are_given(steps), first : first + size // world_size] = True
        is_own[steps == self.first_step, : first + self.rows_done] = False
        strides = np.array(self.strides_at(step))[self.cells.sources]
        if len(tokens) > 1 and not self.finite:
            rows = mixing.rows_by_source(self.mix_key, self.timeline.weights(steps), steps, size)
        else:
            rows = np.zeros((len(steps), len(tokens)), np.int64)  # only a mix needs them counted
        if step < self.first_step:  # the state has counted the steps of its window that are done
            tokens = tokens - rows[: self.first_step - step].sum(axis=0) * shape.seq_len
        cells = self._cells_of(steps, slots, size, rows)
        return StepPlan(step, shape, int(slots[0]), cells, is_own, ticks, strides, changes, tokens, rows)

    def _are_given(self, steps: np.ndarray) -> np.ndarray:
        """Tell which of these steps are neither done, skipped nor past the end."""
        are_given = (self.first_step <= steps) & (steps < self.end_step)
        for first, last in self.timeline.skips:
            are_given &= (steps < first) | (last < steps)
        return are_given

    def _plan_tokens(self, shape: StepShape) -> int:
        return min(max(_PLAN_TOKENS, _ROWS_PER_CELL * len(self.own_cells) * shape.seq_len), _MOST_PLAN_TOKENS)

    def _cells_of(self, steps: np.ndarray, slots: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
        """Choose the cell that fills each slot of these steps."""
        if self.finite:
            cells = self.cells.of_slots(0, steps, slots, size)
            return np.where(self.finite.is_filled(steps[:, None], slots, size), cells, len(self.cells))
        if len(self.timeline.source_names) == 1:
            return self.cells.of_slots(0, steps, slots, size)
        sources = mixing.sources_of_slots(self.mix_key, rows, steps, size)
        return self.cells.of_slots(sources[:, slots], steps, slots, size)
