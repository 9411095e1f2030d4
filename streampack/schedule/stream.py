"""A stream starts at some state. It has lanes and a schedule, and can tell the state at any later moment."""

import numpy as np
from msgspec.structs import replace

from streampack.config import Config
from streampack.core import keyed
from streampack.errors import ConfigError, StateError
from streampack.lanes.cursor import Change, Cursor, SliceStart
from streampack.lanes.grid import sharing
from streampack.lanes.recipe import Recipe
from streampack.schedule import upgrade
from streampack.schedule.cells import Cells
from streampack.schedule.finite import Pass, Strides, TickRange
from streampack.schedule.setup import Setup
from streampack.schedule.state import State
from streampack.schedule.steps import Schedule, StepPlan
from streampack.schedule.widths import widenings
from streampack.schedule.windows import cursor_step, open_window


class Stream:
    """A stream never changes. To move to another position, make another stream from another state."""

    def __init__(self, setup: Setup, start: State) -> None:
        config, topology = setup.config, setup.topology
        self.setup = setup
        self.topology = topology
        self.start = start
        self._seed = config.seed
        self.lanes = setup.lanes(start)
        self.timeline = setup.timeline(start)
        self._stages = setup.stages(None, self.timeline)
        self.finite = self._plan_pass(config) if config.epochs else None
        self.first_changes: dict[int, tuple[Change, ...]] = {}  # by cell
        if self.finite:  # its count has a start for every tick, so it needs no cursors
            cells, end_step = self.finite.cells, self.finite.end_step
            self.first_starts = dict.fromkeys(cells.of_share(topology.rank, topology.world_size), SliceStart())
            first_ticks = self.finite.ticks(cursor_step(self.timeline, start.step))
        else:
            planned = widenings(start, self.timeline)
            ahead = [one for one in planned if one.stop > cursor_step(self.timeline, start.step)]
            cells = Cells([(lanes.grid.columns, lanes.grid.depth) for lanes in self.lanes], ahead)
            end_step = setup.end_step(self.timeline)
            cursors = self._own_cursors(cells)
            self.first_starts = {cell: cursor.start for cell, cursor in cursors.items()}
            self.first_changes = {cell: cursor.changes for cell, cursor in cursors.items() if cursor.changes}
            first_ticks = np.zeros(len(cells), np.int64)
            first_ticks[list(cursors)] = [cursor.tick for cursor in cursors.values()]
        self.schedule = Schedule(
            timeline=self.timeline,
            cells=cells,
            strides_at=self._strides_at,
            topology=topology,
            mix_key=self.key("mix"),
            first_step=start.step,
            rows_done=start.rows,
            first_ticks=first_ticks,
            first_tokens=np.array([start.tokens.get(source.name, 0) for source in setup.sources], np.int64),
            end_step=end_step,
            finite=self.finite,
        )

    def key(self, purpose: str) -> int:
        """Return the key of the stream's random draws for one purpose."""
        return keyed.key(self._seed, self.start.epoch, purpose)

    def rows_per_rank(self, step: int) -> int:
        return self.timeline.shape(step).global_batch_size // self.topology.world_size

    def recipe_at(self, step: int) -> Recipe:
        """Return the stream's own recipe at a step, which is the one that builds the batches."""
        return self._stages(step).recipe

    def _strides_at(self, step: int) -> Strides:
        return [lanes.stage_at(step).recipe.ticks_per_row for lanes in self.lanes]

    def changes(self, cell: int, plan: StepPlan | None) -> tuple[Change, ...]:
        """List the stages that have begun in a cell's lane, up to this plan or else up to the stream's start."""
        since_start = plan.changes if plan else {}
        later = (Change(stage, int(ticks[cell])) for stage, ticks in since_start.items())
        return (*self.first_changes.get(cell, ()), *later)

    def total_tokens(self, state: State) -> list[int]:
        """Count the tokens, with padding, that each source has given on all ranks since the run began."""
        if len(self.lanes) == 1:
            return [self.timeline.tokens_before(state.step)]
        return [state.tokens.get(name, 0) for name in self.timeline.source_names]

    def _plan_pass(self, config: Config) -> Pass:
        strides = {shape: self._strides_at(shape.step) for shape in self.timeline.shapes}
        setup, start = self.setup, self.start
        counts = [setup.counted(lanes) for lanes in self.lanes]
        whole_lanes = []
        for source, lanes in enumerate(self.lanes):
            for lane, count in enumerate(counts[source]):
                stop = lanes.recipe.packing.usable_ticks(count.num_ticks, lanes.recipe.spec)
                whole_lanes.append(TickRange(source, lane, 0, stop))
        if config.packing.is_contiguous:  # with a column for each slot, a row follows on from the last step's
            cells = Cells([(self.timeline.shape(start.step).global_batch_size, 1)])
        else:
            largest = max((lanes.grid for lanes in self.lanes), key=lambda grid: grid.num_lanes)
            cells = Cells([(largest.columns, largest.depth)])
        planned = Pass(counts, whole_lanes, cells, strides, config.drop_last)
        if start.bound_epochs is None and start.steps_begun and not planned.is_on_own_lanes(start.steps_settled):
            raise StateError(
                f"the state, at step {start.step:,}, is too far on for a pass with epochs={config.epochs}: "
                "some lane has gone past its end. Resume with `steps`, `num_tokens` or more epochs."
            )
        if planned.has_empty_rows and config.split == "train" and not setup.recipe.objective.allows_empty_rows:
            raise ConfigError("the pass ends with empty rows, which a regression loss cannot ignore: set `drop_last`")
        return planned

    def _own_cursors(self, cells: Cells) -> dict[int, Cursor]:
        rank, world_size = self.topology.rank, self.topology.world_size
        saved = [self.start.sources[lanes.source.name].cursors for lanes in self.lanes]
        by_lane = [{cursor.lane: upgrade.cursor_of(cursor) for cursor in cursors or []} for cursors in saved]
        stage = self.timeline.stage(cursor_step(self.timeline, self.start.step) - 1)
        first = SliceStart(filled_in=stage, packed_in=stage, sifted_in=stage)
        found = {}
        for cell in cells.of_share(rank, world_size):
            source, lane = cells.lane_of(cell)
            if saved[source] is not None and lane not in by_lane[source]:
                raise StateError(
                    f"the state has no cursor for lane {lane}, which rank {rank} of {world_size} "
                    "reads: it is another rank's. Save `gather_state_dict()`, or load a list of all ranks' states."
                )
            found[cell] = by_lane[source].get(lane) or Cursor(lane, first, 0)
        return found

    def sharing(self) -> float:
        """Work out how many ranks read and tokenize a row, on average."""
        world_size = self.topology.world_size
        factors = np.array([sharing(columns, world_size) for columns in self.schedule.cells.columns])
        if self.finite:
            return float(factors.mean())
        (weights,) = self.timeline.weights(np.array([self.start.step]))
        return float(factors @ weights)

    def state_at(
        self, step: int, rows: int, ticks: np.ndarray, starts: dict[int, SliceStart], plan: StepPlan | None = None
    ) -> State:
        """Make the state at which each rank has had `rows` of `step`.

        The cells stand at `ticks` as of the step's `cursor_step`, and `starts` lie at or before those.
        `plan` is the one that reaches the step.
        """
        setup, timeline = self.setup, self.timeline
        state = replace(
            self.start,
            step=step,
            rows=rows,
            world_size=self.topology.world_size if rows else 0,
            weights=timeline.weights_fingerprint(step) if rows else "",
            shapes=timeline.shapes_until(step),
            settings=setup.fingerprint(timeline, step, rows),
            sources=dict(self.start.sources),
            bound_epochs=None,
            window=open_window(timeline, step, rows),
            turn=None,
        )
        state.overridden = setup.overridden(timeline, state.steps_begun)
        if plan and len(self.lanes) > 1 and not self.finite:
            state.tokens = state.tokens | dict(zip(timeline.source_names, plan.tokens_at(step).tolist(), strict=True))
        cursors: list[list[Cursor]] = [[] for _ in self.lanes]
        if self.finite and not self.finite.is_on_own_lanes(state.steps_settled):
            state.bound_epochs = setup.config.epochs
        else:
            standing_step = cursor_step(timeline, step)
            for cell in self.schedule.own_cells:
                source, lane = self.schedule.cells.lane_of(cell)
                if self.finite and lane >= len(self.finite.counts[source]):
                    continue
                tick = int(ticks[cell])
                start = self.finite.counts[source][lane].start_before(tick) if self.finite else starts[cell]
                changes = self.changes(cell, plan)
                pending = tuple(one for one in changes if start.packed_in < one.stage < standing_step)
                cursors[source].append(Cursor(lane, start, tick - start.tick, pending))
        for lanes, own in zip(self.lanes, cursors, strict=True):
            state.sources[lanes.source.name] = replace(state.sources[lanes.source.name], cursors=own)
        return state
