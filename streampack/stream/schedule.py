"""Which cell each slot of each step reads, and which of those slots are this process's.

This is arithmetic on the step alone, so every rank and worker computes the same without talking.
Steps are drawn many at a time, so that the work on rows can be done an array at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np

from streampack import keyed
from streampack.errors import ConfigError, StateError
from streampack.stream.finite import Pass, Run
from streampack.stream.grid import sharing
from streampack.stream.lane import Place
from streampack.stream.setup import Setup
from streampack.stream.state import Cursor, State
from streampack.stream.timeline import Span
from streampack.tokens import offsets_of

_DRAW_TOKENS = 1 << 19  # twice this where several cores share a draw
_MOST_DRAW_TOKENS = 1 << 22


@dataclass
class Draw:
    """Consecutive steps, over the slots of all the cells that this rank reads."""

    step: int
    span: Span
    first_slot: int
    cells: np.ndarray  # [steps, slots]; an empty slot has the number of cells
    is_own: np.ndarray  # [steps, slots]
    ticks: np.ndarray  # each cell's, before the first step

    def own_slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The step and the slot of each of this process's rows."""
        steps, slots = self.is_own.nonzero()
        return steps + self.step, slots + self.first_slot

    def rows_per_cell(self, num_steps: int | None = None) -> np.ndarray:
        return np.bincount(self.cells[:num_steps].ravel(), minlength=len(self.ticks) + 1)[:-1]


class Schedule:
    def __init__(self, setup: Setup, start: State) -> None:
        config, self.setup, self.start = setup.config, setup, start
        self.timeline = setup.timeline(start)
        self.stride = setup.recipe.ticks_per_row
        size = self.timeline.span(start.step).global_batch_size
        self.lanes = setup.lanes(start)
        grids = [(lanes.layout.columns, lanes.layout.turns) for lanes in self.lanes]
        self.finite: Pass | None = None
        if config.epochs:
            # One grid serves the lanes of all sources. With a column for each slot, rows are contiguous.
            largest = max(grids, key=lambda grid: grid[0] * grid[1])
            grids = [(size, 1) if config.packing.is_contiguous else largest]
            self.finite = self._plan_pass(*grids[0])
            self.end_step = self.finite.end_step
        else:
            self.end_step = config.steps or self.timeline.step_after(config.num_tokens or 0)
        self._columns, self._turns = np.array(grids).T
        self._first_cells = offsets_of(self._columns * self._turns)
        self.num_cells = int(self._first_cells[-1])
        self.own_cells = self.cells_of(setup.rank, setup.world_size)
        self._read_cursors()

    def _plan_pass(self, columns: int, turns: int) -> Pass:
        setup, start, recipe = self.setup, self.start, self.setup.recipe
        self.counts = [setup.counted(lanes) for lanes in self.lanes]
        runs = [
            Run(source, number, 0, recipe.packing.usable_ticks(lane.num_ticks, recipe.frame))
            for source, lanes in enumerate(self.counts)
            for number, lane in enumerate(lanes)
        ]
        strides = [recipe.packing.ticks_per_row(replace(recipe.frame, seq_len=s.seq_len)) for s in self.timeline.spans]
        plan = Pass(runs, columns, turns, list(zip(self.timeline.spans, strides, strict=True)), setup.config.drop_last)
        if (
            start.bound_epochs is None
            and start.step + start.rows
            and not plan.is_on_own_lanes(start.step + bool(start.rows))
        ):
            raise StateError(
                f"the state, at step {start.step:,}, is too far on for a pass with epochs={setup.config.epochs}: "
                "some lane has gone past its end. Resume with `steps`, `num_tokens` or more epochs."
            )
        if plan.has_empty_rows and setup.config.split == "train" and not recipe.objective.allows_empty_rows:
            raise ConfigError("the pass ends with empty rows, which a regression loss cannot ignore: set `drop_last`")
        return plan

    def _read_cursors(self) -> None:
        self.first_places = dict.fromkeys(self.own_cells, Place())
        self.first_ticks = self.finite.ticks(self.start.step) if self.finite else np.zeros(self.num_cells, np.int64)
        if self.finite:
            return  # its count holds a place for every tick
        saved = [self.start.sources[lanes.source.name].cursors for lanes in self.lanes]
        by_lane = [None if cursors is None else {cursor.lane: cursor for cursor in cursors} for cursors in saved]
        for cell in self.own_cells:
            source, lane = self.lane_of(cell)
            if (cursors := by_lane[source]) is None:
                continue
            if lane not in cursors:
                raise StateError(
                    f"the state has no cursor for lane {lane}, which rank {self.setup.rank} of {self.setup.world_size} "
                    "reads: it is another rank's. Save `gather_state_dict()`, or load a list of all ranks' states."
                )
            self.first_places[cell], self.first_ticks[cell] = cursors[lane].place, cursors[lane].tick

    def lane_of(self, cell: int) -> tuple[int, int]:
        return self._lanes_of_cells[cell]

    @cached_property
    def _lanes_of_cells(self) -> list[tuple[int, int]]:
        return [(source, lane) for source, size in enumerate(np.diff(self._first_cells)) for lane in range(size)]

    def _column_range(self, part: int, num_parts: int) -> tuple[np.ndarray, np.ndarray]:
        """For each grid, the columns that one of several equal parts of a step touches."""
        return self._columns * part // num_parts, -(-self._columns * (part + 1) // num_parts)

    def cells_of(self, part: int, num_parts: int) -> list[int]:
        low, high = (self._first_cells[:-1] + edge * self._turns for edge in self._column_range(part, num_parts))
        return [cell for first, stop in zip(low.tolist(), high.tolist(), strict=True) for cell in range(first, stop)]

    def sharing(self, world_size: int) -> float:
        weights = self.timeline.weights(np.array([self.start.step]))[0] if not self.finite else 1
        return float((np.array([sharing(columns, world_size) for columns in self._columns]) * weights).sum())

    def useful_workers(self, num_workers: int) -> int:
        """The most workers that can take micro-batches in turn without two of them running one lane."""
        setup, period = self.setup, int(np.lcm.reduce(self._turns))
        size = self.timeline.span(self.start.step).global_batch_size
        per_step = size // setup.world_size // setup.config.batch_size
        parts = [self.cells_of(setup.rank * per_step + part, per_step * setup.world_size) for part in range(per_step)]
        for workers in range(num_workers, 1, -1):
            owners: dict[int, set[int]] = {}
            for number in range(per_step * period * workers):
                step, part = divmod(number, per_step)
                for cell in parts[part]:
                    source, lane = self.lane_of(cell)
                    if lane % self._turns[source] == step % self._turns[source]:
                        owners.setdefault(cell, set()).add(number % workers)
            if all(len(found) == 1 for found in owners.values()):
                return workers
        return 1

    def num_batches(self, from_beginning: bool = False) -> int:
        setup = self.setup
        start = msgspec.structs.replace(self.start, step=0, rows=0) if from_beginning else self.start
        rows = self.timeline.count_rows(start.step, self.end_step) // setup.world_size
        is_within = start.step < self.end_step and not self.timeline.is_skipped(start.step)
        return (rows - start.rows * is_within) // setup.config.batch_size

    def draws(self, turn: int = 0, num_turns: int = 1, skip_until: int = 0) -> Iterator[Draw]:
        """From the start to the end. Of each `num_turns` micro-batches, the one at `turn` is ours."""
        setup, timeline, batch_size = self.setup, self.timeline, self.setup.config.batch_size
        step, rows_done, ticks = self.start.step, self.start.rows, self.first_ticks
        low, high = self._column_range(setup.rank, setup.world_size)
        least_tokens = _DRAW_TOKENS * (2 if setup.threads > 1 else 1)
        tokens = np.clip(8 * len(self.own_cells) * setup.config.seq_len, least_tokens, _MOST_DRAW_TOKENS)
        most_steps, num_batches = 1, 0
        while step < (end := skip_until or self.end_step):
            span = timeline.span(step)
            size = span.global_batch_size
            slots = np.arange((low * size // self._columns).min(), (high * size // self._columns).max())
            # The first draws are short, so that the first batch comes soon.
            most_steps = min(most_steps, max(1, int(tokens) // (len(slots) * span.seq_len)))
            steps = np.arange(step, min(step + most_steps, timeline.next_change(step, end)))
            is_own = np.zeros((len(steps), len(slots)), bool)
            if not (skip_until or timeline.is_skipped(step)):
                first = size * setup.rank // setup.world_size - slots[0]
                is_own[:, first : first + size // setup.world_size] = True
                is_own[0, : first + rows_done] = False
            if num_turns > 1:
                numbers = num_batches + np.arange(np.count_nonzero(is_own)) // batch_size
                num_batches += len(numbers) // batch_size
                is_own[is_own.copy()] = numbers % num_turns == turn
            draw = Draw(step, span, int(slots[0]), self._cells(steps[:, None], slots, size), is_own, ticks)
            yield draw
            step, rows_done, most_steps = step + len(steps), 0, most_steps * 4
            ticks = ticks + draw.rows_per_cell() * self.stride

    def _cells(self, steps: np.ndarray, slots: np.ndarray, size: int) -> np.ndarray:
        sources = 0 if len(self._columns) == 1 else self._sources(steps, size)[:, slots]
        turns = self._turns[sources]
        cells = self._first_cells[sources] + slots * self._columns[sources] // size * turns + steps % turns
        return np.where(self.finite.is_filled(steps, slots, size), cells, self.num_cells) if self.finite else cells

    def _sources(self, steps: np.ndarray, size: int) -> np.ndarray:
        """Evenly spaced points on the weights give each source its share to within a row; then shuffle them."""
        key = keyed.key(self.setup.config.seed, self.start.epoch, "mix")
        edges = np.cumsum(self.timeline.weights(steps[:, 0]), axis=1)
        stops = np.ceil(edges / edges[:, -1:] * size - keyed.spread(key, steps)).astype(np.int64).clip(0, size)
        stops[edges == edges[:, -1:]] = size
        sources = np.repeat(np.tile(np.arange(edges.shape[1]), len(steps)), np.diff(stops, prepend=0).ravel())
        order = np.argsort(keyed.hashes(key, (steps << 24) + np.arange(size)), axis=1)
        return np.take_along_axis(sources.reshape(-1, size), order, axis=1)

    def state_at(self, step: int, rows: int, ticks: np.ndarray, places: dict[int, Place]) -> State:
        """`ticks` are the cells' at the start of `step`, and `places` are at or before them."""
        setup, timeline, finite = self.setup, self.timeline, self.finite
        is_bound = finite is not None and not finite.is_on_own_lanes(step + bool(rows))
        cursors: list[list[Cursor]] = [[] for _ in self.lanes]
        for cell in [] if is_bound else self.own_cells:
            (source, lane), tick = self.lane_of(cell), int(ticks[cell])
            if finite and lane >= len(self.counts[0]):
                continue
            place = self.counts[0][lane].place_before(tick) if finite else places[cell]
            cursors[source].append(Cursor(lane, place, tick - place.tick))
        sources = dict(self.start.sources)
        for lanes, found in zip(self.lanes, cursors, strict=True):
            sources[lanes.source.name] = msgspec.structs.replace(sources[lanes.source.name], cursors=found)
        return msgspec.structs.replace(
            self.start,
            step=step,
            rows=rows,
            world_size=setup.world_size if rows else 0,
            weights=setup.weights(timeline, step) if rows else "",
            spans=[span for span in timeline.spans if span.step <= step],
            settings=setup.settings(timeline, step, rows),
            sources=sources,
            bound_epochs=setup.config.epochs if is_bound else None,
            turn=None,
        )
