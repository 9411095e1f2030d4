"""Put the producers' parts in slot order, and keep track of what the trainer has been given."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from streampack import keyed
from streampack.packing import Frame
from streampack.records import PASSED_OVER
from streampack.stream.lane import Place
from streampack.stream.produce import Part
from streampack.stream.schedule import Draw, Schedule
from streampack.stream.state import State
from streampack.tokens import DOCUMENT, PADDING

# Rows become batches this many tokens at a time: enough to share the cost of each array operation,
# and few enough to stay in the CPU's cache.
_DELIVERED_TOKENS = 1 << 16
_WIDE_ROW = 1024
_RECORD_COUNTS = ("records", *PASSED_OVER, "split_documents")
_LOSS_COUNTS = ("truncated_documents", "truncated_tokens", "dropped_documents", "dropped_tokens")
_COUNTS = ("rows", "tokens", "documents", *_RECORD_COUNTS, *_LOSS_COUNTS)


@dataclass(slots=True)
class Delivery:
    """Some of this process's rows of one draw: a whole number of batches."""

    schedule: Schedule
    draw: Draw
    rows: np.ndarray
    sources: np.ndarray  # of each row; -1 for an empty one
    steps: np.ndarray
    slots: np.ndarray
    places_before: dict[int, Place]
    places: dict[int, list[Place]]

    def state_after(self, num_rows: int) -> State:
        per_rank = self.draw.span.global_batch_size // self.schedule.setup.world_size
        steps, rows = divmod(int(self.slots[num_rows - 1]) % per_rank + 1, per_rank)
        return self.state_at(int(self.steps[num_rows - 1]) + steps, rows)

    def state_at(self, step: int, rows: int = 0) -> State:
        schedule, draw = self.schedule, self.draw
        ticks = draw.ticks + draw.rows_per_cell(step - draw.step) * schedule.stride
        places = dict(self.places_before)
        for cell, read in self.places.items():
            if begun := bisect_left(read, ticks[cell], key=lambda place: place.tick):
                places[cell] = read[begun - 1]
        return schedule.state_at(step, rows, ticks, places)

    def row_keys(self) -> np.ndarray:
        key = keyed.key(self.schedule.setup.config.seed, self.schedule.start.epoch, "rows")
        return keyed.hashes(key, (self.steps << 24) + self.slots)

    def tally(self, num_rows: int, width: int, totals: list[list[int]]) -> None:
        """Add the first rows to each source's [rows, tokens, documents]."""
        rows, sources = self.rows[:num_rows, :width], self.sources[:num_rows]
        is_one_source = len(totals) == 1
        for source in [0] if is_one_source else set(sources.tolist()) - {-1}:
            own = rows if is_one_source else rows[sources == source]
            totals[source][0] += int(np.count_nonzero(sources == source))
            totals[source][1] += own.size - int(np.count_nonzero(own & PADDING) if (own[:, -1] & PADDING).any() else 0)
            totals[source][2] += int(np.count_nonzero(own >= DOCUMENT))


class Progress:
    """One iteration: its deliveries, how far the trainer has got, and the counts so far."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.delivery: Delivery | None = None
        self.num_rows = 0  # of that delivery, that the trainer has had
        self._width = 0  # of the widest batch among those rows
        self.slots_given = 0
        self.wait_seconds = 0.0
        self._tally = [[0, 0, 0] for _ in schedule.lanes]
        self._counts = [Counter[str]() for _ in schedule.lanes]
        self._epochs = [0] * len(schedule.lanes)
        self._storage = Counter[str]()

    def deliveries(self, parts: Iterator[list[Part]], turn: int = 0, num_turns: int = 1) -> Iterator[Delivery]:
        schedule, frame = self.schedule, self.schedule.setup.recipe.frame
        places, batch_size = schedule.first_places, schedule.setup.config.batch_size
        # Batches that are narrowed have far fewer tokens than their rows have room for.
        size = batch_size * max(1, _DELIVERED_TOKENS * (8 if frame.pad_to else 1) // (batch_size * frame.seq_len))
        for draw in schedule.draws(turn, num_turns):
            began, arrived = perf_counter(), next(parts)
            self.wait_seconds += perf_counter() - began
            self._count(arrived)
            steps, slots = draw.own_slots()
            read = {cell: found for part in arrived for cell, found in part.places.items()}
            rows, sources = _in_slot_order(arrived, len(steps), frame)
            for first in range(0, len(steps), size):
                own = slice(first, first + size)
                joined = np.concatenate(rows[own]).reshape(-1, frame.width) if isinstance(rows, list) else rows[own]
                yield Delivery(schedule, draw, joined, sources[own], steps[own], slots[own], places, read)
            places = {**places, **{cell: found[-1] for cell, found in read.items()}}

    def _count(self, parts: list[Part]) -> None:
        for part in parts:
            self._storage.update(part.storage)
            for source, counts in part.counts.items():
                self._counts[source].update(counts)
            for source, epochs in part.epochs.items():
                self._epochs[source] = max(self._epochs[source], epochs)

    def give(self, delivery: Delivery, num_rows: int, shape: tuple[int, ...]) -> None:
        """With a batch of this shape, the trainer has now had this many of the delivery's rows."""
        if self.delivery and self.delivery is not delivery:
            self.delivery.tally(self.num_rows, self._width, self._tally)
            self._width = 0
        self.delivery, self.num_rows, self._width = delivery, num_rows, max(self._width, shape[1])
        self.slots_given += shape[0] * shape[1]

    def state(self) -> State:
        return self.delivery.state_after(self.num_rows) if self.delivery else self.schedule.start

    def stats(self) -> dict[str, Any]:
        tally = [totals.copy() for totals in self._tally]
        if self.delivery:
            self.delivery.tally(self.num_rows, self._width, tally)
        sources = {}
        for number, lanes in enumerate(self.schedule.lanes):
            counts = self._counts[number].copy()
            if self.schedule.finite and not self.schedule.setup.rank:  # lanes with no rows are never read
                for lane in self.schedule.counts[number]:
                    counts.update({} if lane.num_ticks else lane.counts)
            counts.update(dict(zip(("rows", "tokens", "documents"), tally[number], strict=True)))
            sources[lanes.source.name] = {name: counts[name] for name in _COUNTS} | {"epochs": self._epochs[number]}
        totals = {name: sum(counts[name] for counts in sources.values()) for name in _COUNTS}
        storage = {name: self._storage[name] for name in ("bytes_read", "retries", "cache_hits")}
        padding = {"padding_tokens": self.slots_given - totals["tokens"]}
        seconds = {f"{stage}_seconds": self._storage[stage] / 1e9 for stage in ("read", "tokenize", "pack")}
        return {**totals, **padding, **storage, "wait_seconds": self.wait_seconds, **seconds, "sources": sources}


def _in_slot_order(parts: list[Part], num_rows: int, frame: Frame) -> tuple[np.ndarray | list[np.ndarray], np.ndarray]:
    """The rows and their sources. Wide rows stay where they are, to be copied only when they are needed."""
    filled = [found for part in parts for found in part.rows]
    empty = frame.padding_segment(frame.width, filled[0][2].dtype if filled else np.uint32)
    sources = np.full(num_rows, -1)
    for source, where, _ in filled:
        sources[where] = source
    if frame.width >= _WIDE_ROW:
        views = {place: row for _, where, rows in filled for place, row in zip(where.tolist(), rows, strict=True)}
        return [views.get(place, empty) for place in range(num_rows)], sources
    joined = np.empty((num_rows, frame.width), empty.dtype)
    joined[sources < 0] = empty
    for _, where, rows in filled:
        joined[where] = rows
    return joined, sources
