"""Read the rows of each plan from the lanes. Threads and workers divide the cells, so none repeats work."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from streampack.delivery.row_order import attention_costs, destinations
from streampack.errors import DataError, StreampackError
from streampack.lanes.cursor import SliceStart
from streampack.lanes.lane import Slice
from streampack.lanes.open_lane import OpenLane
from streampack.schedule.finite import TickRange
from streampack.schedule.steps import StepPlan, Turn
from streampack.schedule.stream import Stream
from streampack.storage import Reader

_NOT_OURS = -1


class PlacedRows(NamedTuple):
    """These rows are of one source, and each has its index among this process's rows of the plan."""

    source: int
    indices: np.ndarray
    rows: np.ndarray


@dataclass
class LaneRows:
    """This is what one producer read from its lanes for one plan."""

    placed: list[PlacedRows] = field(default_factory=list)
    starts: dict[int, list[SliceStart]] = field(default_factory=dict)  # by cell, of the slices that were read
    counts: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by source
    epochs: dict[int, int] = field(default_factory=dict)  # by source, how many have begun
    storage: Counter[str] = field(default_factory=Counter)


class _Read(NamedTuple):
    cell: int
    ticks: TickRange
    stride: int  # the ticks in a row
    lane: OpenLane
    places: np.ndarray  # in the plan, that its rows fill in the stream's own order


class Producer:
    """A producer runs the lanes of some cells, and reads their rows of each plan."""

    def __init__(self, stream: Stream, cells: list[int], reader: Reader) -> None:
        self._stream = stream
        self._cells = cells
        self._reader = reader
        self._open: dict[int, tuple[TickRange, OpenLane]] = {}  # by cell, with what was last read from it
        self._starts = dict(stream.first_starts)  # where each is to be opened
        self._standing = stream.schedule.first_ticks  # and the tick that it then stands at

    def produce(self, turn: Turn | None = None) -> Iterator[LaneRows]:
        return map(self._rows_of, self._stream.schedule.plans(turn))

    def _rows_of(self, plan: StepPlan) -> LaneRows:
        if plan.step in plan.changes:
            self._close_lanes(plan)
        try:
            return self._read_all(plan)
        except StreampackError as error:
            if error.unreadable:
                step = 0 if self._stream.finite else plan.step
                phase = json.dumps({"step": step, "exclude": [error.unreadable]})
                error.args = (f"{error} To go on without it, add this to `phases`: {phase}",)
            raise

    def _close_lanes(self, plan: StepPlan) -> None:
        """Close the open lanes as a new stage begins, since what they hold was packed by the old stage's rules."""
        for cell, (_, lane) in self._open.items():
            if start := lane.start_before(int(plan.ticks[cell])):
                self._starts[cell] = start
        self._open.clear()
        self._standing = plan.ticks

    def _read_all(self, plan: StepPlan) -> LaneRows:
        found = LaneRows()
        is_own = plan.is_own.ravel()
        # The index of each place among this process's rows. A lane that ranks share fills others' places too.
        by_place = np.where(is_own, np.cumsum(is_own) - 1, _NOT_OURS)
        for read in self._reads(plan):  # all lanes are opened before any is read, so that their remote reads overlap
            blocks, slices = self._read(read, plan)
            indices = by_place[self._ordered_places(read, plan, blocks, slices)]
            for used in slices:
                self._note(used, read, plan, indices, found)
            found.placed += _placed(read.ticks.source, indices, blocks)
        found.storage = self._reader.take_counts()
        return found

    def _reads(self, plan: StepPlan) -> list[_Read]:
        strides = self._stream.schedule.strides_at(plan.step)
        places_by_cell = plan.places_by_cell()
        needed = set(plan.cells[plan.is_own].tolist()) | self._stream.schedule.followed_cells(plan)
        reads = []
        for cell in self._cells:
            if cell not in needed:
                continue
            places, first = places_by_cell[cell], 0
            for ticks in self._tick_ranges(plan, cell, len(places)):
                stop = first + ticks.num_rows(strides)
                lane = self._lane(cell, ticks, plan)
                reads.append(_Read(cell, ticks, strides[ticks.source], lane, places[first:stop]))
                first = stop
        return reads

    def _tick_ranges(self, plan: StepPlan, cell: int, num_rows: int) -> list[TickRange]:
        stream = self._stream
        if stream.finite:
            return stream.finite.reads(plan.shape, plan.step, cell, num_rows)
        source, lane = stream.schedule.cells.lane_of(cell)
        start = int(plan.ticks[cell])
        return [TickRange(source, lane, start, start + num_rows * int(plan.strides[cell]))]

    def _lane(self, cell: int, ticks: TickRange, plan: StepPlan) -> OpenLane:
        """Return the cell's open lane, or open it anew if that is the shorter way to the wanted ticks."""
        stream = self._stream
        if stream.finite:
            start = stream.finite.counts[ticks.source][ticks.lane].start_before(ticks.start)
        else:
            start = self._starts[cell]
        if cell in self._open:
            last, lane = self._open[cell]
            goes_on = (last.source, last.lane) == (ticks.source, ticks.lane) and last.stop <= ticks.start
            if goes_on and start.tick <= max(lane.stop, last.stop):
                self._open[cell] = ticks, lane
                return lane
        changes, standing = stream.changes(cell, plan), int(self._standing[cell])
        slices = stream.lanes[ticks.source].slices(ticks.lane, start, self._reader, changes, standing)
        lane = OpenLane(slices, start.tick)
        self._open[cell] = ticks, lane
        return lane

    def _read(self, read: _Read, plan: StepPlan) -> tuple[list[np.ndarray], list[Slice]]:
        """Cut a read's rows from its lane, in blocks, and give them with the slices that they use."""
        stream, wanted = self._stream, read.ticks
        lanes = stream.lanes[wanted.source]
        recipe = lanes.stage_at(plan.step).recipe
        packing, spec = recipe.packing, recipe.spec
        stop = wanted.stop + packing.lookahead(spec)
        is_last = False
        if stream.finite:
            end = stream.finite.counts[wanted.source][wanted.lane].num_ticks
            is_last = wanted.stop >= packing.usable_ticks(end, spec)
            stop = end if is_last else min(stop, end)
        # A lane's last read runs it to its end, which shows whether that is where it was counted to be.
        slices = read.lane.advance(wanted.start, inf if is_last else stop)
        if read.lane.stop < stop or (is_last and read.lane.stop > stop):
            raise DataError(
                f"{lanes.source.description} no longer gives the rows that were counted. Either it changed, or "
                "`transform` does not always give the same result for the same record."
            )
        used = [one for one in slices if is_last or one.start.tick < wanted.stop]
        return read.lane.rows(wanted.start, stop, len(read.places), recipe), used

    def _ordered_places(self, read: _Read, plan: StepPlan, blocks: list[np.ndarray], slices: list[Slice]) -> np.ndarray:
        """Give the place that each row takes under the plan's `row_order`. The rows themselves stay unmoved."""
        stream = self._stream
        row_order = stream.timeline.row_order(plan.step)
        if row_order == "stream":
            return read.places
        # A row is of the epoch in which it ends, so that no text of a later epoch comes early.
        stops = read.ticks.start + read.stride * np.arange(1, len(read.places) + 1)
        last_slices = np.searchsorted([one.start.tick for one in slices], np.minimum(stops, read.ticks.stop)) - 1
        epochs = np.array([one.start.epoch for one in slices])[last_slices]
        costs = np.zeros(len(read.places))
        if row_order == "balanced":
            costs = np.concatenate([attention_costs(rows[:, : plan.shape.seq_len]) for rows in blocks])
        steps, slots = plan.steps_and_slots(read.places)
        return read.places[destinations(stream.key("row order"), steps, slots, epochs, costs)]

    def _note(self, used: Slice, read: _Read, plan: StepPlan, indices: np.ndarray, found: LaneRows) -> None:
        source, epoch = read.ticks.source, used.start.epoch
        row = min((used.start.tick - read.ticks.start) // read.stride, len(indices) - 1)  # in which it starts
        found.starts.setdefault(read.cell, []).append(used.start)
        # A slice is counted by whoever has its first row, so that the ranks' counts add up.
        if used.counts and row >= 0 and indices[row] != _NOT_OURS:
            found.counts[source].update(used.counts)
        step, _ = plan.steps_and_slots(read.places.item(max(0, row)))
        if step >= self._stream.schedule.end_step:  # a window reads on past the end, where no epoch begins
            return
        settings = self._stream.lanes[source].source
        if settings.config.max_epochs and epoch >= settings.config.max_epochs:
            raise DataError(
                f"source {settings.name!r} has run through its max_epochs of {epoch}. "
                "Lower its weight, end sooner, or allow more."
            )
        found.epochs[source] = max(epoch + 1, found.epochs.get(source, 0))


def _placed(source: int, indices: np.ndarray, blocks: list[np.ndarray]) -> Iterator[PlacedRows]:
    """Give each block of a lane's rows its indices, less the rows that are another process's."""
    is_shared = indices.min() == _NOT_OURS
    for rows in blocks:
        own, indices = indices[: len(rows)], indices[len(rows) :]
        if is_shared:
            rows, own = rows[own != _NOT_OURS], own[own != _NOT_OURS]
        yield PlacedRows(source, own, rows)
