"""Read the rows of each draw from the lanes. Threads and workers divide the lanes, so none repeats work."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

import numpy as np

from streampack.errors import DataError
from streampack.storage import Reader
from streampack.stream.finite import Run
from streampack.stream.lane import Lane, Place
from streampack.stream.schedule import Draw, Schedule
from streampack.tokens import offsets_of


@dataclass
class Part:
    """What one producer read for one draw."""

    rows: list[tuple[int, np.ndarray, np.ndarray]] = field(default_factory=list)  # source, where they go, rows
    places: dict[int, list[Place]] = field(default_factory=dict)  # by cell, of the slices that were read
    counts: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by source
    epochs: dict[int, int] = field(default_factory=dict)  # by source, how many have begun
    storage: Counter[str] = field(default_factory=Counter)


class Producer:
    def __init__(self, schedule: Schedule, cells: list[int], reader: Reader) -> None:
        self._schedule, self._cells, self._reader = schedule, cells, reader
        self._open: dict[int, tuple[Run, Lane]] = {}

    def parts(self, draws: Iterator[Draw]) -> Iterator[Part]:
        return map(self._part, draws)

    def _part(self, draw: Draw) -> Part:
        part, is_own = Part(), draw.is_own.ravel()
        # For each cell's rows in order, where they go among this process's rows; -1 for those of others.
        targets = np.where(is_own, np.cumsum(is_own) - 1, -1)[np.argsort(draw.cells, axis=None, kind="stable")]
        edges = offsets_of(draw.rows_per_cell())
        has_own = np.diff(offsets_of(targets >= 0)[edges]).tolist()
        bounds = edges.tolist()
        # All lanes are opened before any is read, so that their remote reads overlap.
        reads = [
            (cell, [(run, self._lane(cell, run)) for run in self._runs(draw, cell, bounds[cell + 1] - bounds[cell])])
            for cell in self._cells
            if has_own[cell]
        ]
        for cell, runs in reads:
            first = bounds[cell]
            for run, lane in runs:
                stop = first + run.num_rows(self._schedule.stride)
                rows, where = self._read(cell, run, lane, targets[first:stop], part), targets[first:stop]
                if has_own[cell] < bounds[cell + 1] - bounds[cell]:
                    rows, where = rows[where >= 0], where[where >= 0]
                part.rows.append((run.source, where, rows))
                first = stop
        part.storage = self._reader.take_counts()
        return part

    def _runs(self, draw: Draw, cell: int, num_rows: int) -> list[Run]:
        schedule = self._schedule
        if schedule.finite:
            return list(schedule.finite.reads(draw.span, draw.step, cell, num_rows))
        start = int(draw.ticks[cell])
        return [Run(*schedule.lane_of(cell), start, start + num_rows * schedule.stride)]

    def _lane(self, cell: int, run: Run) -> Lane:
        schedule = self._schedule
        last, lane = self._open.get(cell, (None, None))
        is_open = last is not None and last[:2] == run[:2] and last.stop <= run.start
        if schedule.finite:
            place = schedule.counts[run.source][run.lane].place_before(run.start)
        else:
            place = schedule.first_places[cell]
        if lane is None or not is_open or place.tick > max(lane.stop, last.stop if last else 0):
            lane = Lane(schedule.lanes[run.source].slices(run.lane, place, self._reader), place.tick)
        self._open[cell] = run, lane
        return lane

    def _read(self, cell: int, run: Run, lane: Lane, targets: np.ndarray, part: Part) -> np.ndarray:
        schedule, lanes = self._schedule, self._schedule.lanes[run.source]
        packing, frame = lanes.recipe.packing, lanes.recipe.frame
        stop, end = run.stop + packing.lookahead(frame), inf
        if schedule.finite:
            end = schedule.counts[run.source][run.lane].num_ticks
        is_last = end < inf and run.stop >= packing.usable_ticks(int(end), frame)
        ticks, slices = lane.read(run.start, inf if is_last else stop)
        if ticks is None or (lane.stop != end if is_last else lane.stop < min(stop, end)):
            raise DataError(
                f"{lanes.source.description} no longer gives the rows that were counted. Either it changed, or "
                "`transform` does not always give the same result for the same record."
            )
        for place, _, counts, _ in slices:
            if place.tick >= run.stop and not is_last:
                break
            part.places.setdefault(cell, []).append(place)
            part.epochs[run.source] = max(place.epoch + 1, part.epochs.get(run.source, 0))
            if place.epoch >= (lanes.source.config.max_epochs or inf):
                raise DataError(
                    f"source {lanes.source.name!r} has run through its max_epochs of {place.epoch}. "
                    "Lower its weight, end sooner, or allow more."
                )
            # A slice is counted by whoever has its first row, so that the ranks' counts add up.
            row = min((place.tick - run.start) // schedule.stride, len(targets) - 1)
            if counts and row >= 0 and targets[row] >= 0:
                part.counts[run.source].update(counts)
        return packing.rows(ticks, len(targets), frame, run.start == 0)
