"""Put the producers' parts in slot order, and keep track of what the trainer has been given."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from streampack.stream.lane import Place
from streampack.stream.produce import Part
from streampack.stream.schedule import Draw, Schedule
from streampack.stream.state import State
from streampack.tokens import DOCUMENT, PADDING, SEGMENT

_RECORD_COUNTS = ("records", "filtered_records", "empty_records", "bad_records", "split_documents")
_LOSS_COUNTS = ("truncated_documents", "truncated_tokens", "dropped_documents", "dropped_tokens")
_COUNTS = ("rows", "tokens", "documents", *_RECORD_COUNTS, *_LOSS_COUNTS)


@dataclass
class Delivery:
    """This process's rows of one draw."""

    schedule: Schedule
    draw: Draw
    rows: np.ndarray
    sources: np.ndarray  # of each row; -1 for an empty one
    steps: np.ndarray
    slots: np.ndarray
    places_before: dict[int, Place]
    places: dict[int, list[Place]]

    def state_after(self, num_rows: int) -> State:
        schedule, draw = self.schedule, self.draw
        per_rank = draw.span.global_batch_size // schedule.setup.world_size
        steps, rows = divmod(int(self.slots[num_rows - 1]) % per_rank + 1, per_rank)
        step = int(self.steps[num_rows - 1]) + steps
        ticks = draw.ticks + draw.rows_per_cell(step - draw.step) * schedule.stride
        places = dict(self.places_before)
        for cell, read in self.places.items():
            if begun := bisect_left(read, ticks[cell], key=lambda place: place.tick):
                places[cell] = read[begun - 1]
        return schedule.state_at(step, rows, ticks, places)

    def tally(self, num_rows: int) -> np.ndarray:
        """[rows, tokens, documents] by source."""
        seq_len, size = self.draw.span.seq_len, len(self.schedule.lanes) + 1
        rows, sources = self.rows[:num_rows, :seq_len], self.sources[:num_rows] + 1
        tokens = np.full(num_rows, seq_len)
        padded = (rows[:, -1] & PADDING).nonzero()[0]
        tokens[padded] = (rows[padded] & PADDING != 0).argmax(axis=1)
        begun = sources[(rows >= DOCUMENT).ravel().nonzero()[0] // seq_len]
        found = [
            np.bincount(sources, minlength=size),
            np.bincount(sources, tokens, size),
            np.bincount(begun, minlength=size),
        ]
        return np.array(found, np.int64)[:, 1:]


class Progress:
    """One iteration: its deliveries, how far the trainer has got, and the counts so far."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.delivery: Delivery | None = None
        self.num_rows = 0  # of that delivery, that the trainer has had
        self.slots_given = 0
        self.wait_seconds = 0.0
        self._tally = np.zeros((3, len(schedule.lanes)), np.int64)
        self._counts = [Counter[str]() for _ in schedule.lanes]
        self._epochs = [0] * len(schedule.lanes)
        self._storage = Counter[str]()

    def deliveries(
        self, parts: Iterator[list[Part]], turn: int = 0, num_turns: int = 1
    ) -> Iterator[Delivery]:
        schedule, frame = self.schedule, self.schedule.setup.recipe.frame
        places = schedule.first_places
        for draw in schedule.draws(turn, num_turns):
            began, arrived = perf_counter(), next(parts)
            self.wait_seconds += perf_counter() - began
            steps, slots = draw.is_own.nonzero()
            filled = [found for part in arrived for found in part.rows]
            rows = np.empty((len(steps), frame.width), filled[0][2].dtype if filled else np.uint32)
            sources = np.full(len(steps), -1)
            for source, where, found in filled:
                rows[where], sources[where] = found, source
            rows[sources < 0] = frame.pad | PADDING
            rows[sources < 0, 0] |= SEGMENT
            read = {cell: found for part in arrived for cell, found in part.places.items()}
            self._count(arrived)
            if len(rows):
                yield Delivery(
                    schedule, draw, rows, sources, steps + draw.step, slots + draw.first_slot, places, read
                )
            places = {**places, **{cell: found[-1] for cell, found in read.items()}}

    def _count(self, parts: list[Part]) -> None:
        for part in parts:
            self._storage.update(part.storage)
            for source, counts in part.counts.items():
                self._counts[source].update(counts)
            for source, epochs in part.epochs.items():
                self._epochs[source] = max(self._epochs[source], epochs)

    def begin(self, delivery: Delivery) -> None:
        if self.delivery:
            self._tally += self.delivery.tally(self.num_rows)
        self.delivery, self.num_rows = delivery, 0

    def state(self) -> State:
        return self.delivery.state_after(self.num_rows) if self.delivery else self.schedule.start

    def stats(self) -> dict[str, Any]:
        tally = self._tally + (self.delivery.tally(self.num_rows) if self.delivery else 0)
        sources = {}
        for number, lanes in enumerate(self.schedule.lanes):
            counts = self._counts[number].copy()
            if self.schedule.finite and not self.schedule.setup.rank:  # lanes with no rows are never read
                for lane in self.schedule.counts[number]:
                    counts.update({} if lane.num_ticks else lane.counts)
            counts.update(dict(zip(("rows", "tokens", "documents"), tally[:, number].tolist(), strict=True)))
            sources[lanes.source.name] = {name: counts[name] for name in _COUNTS} | {
                "epochs": self._epochs[number]
            }
        totals = {name: sum(counts[name] for counts in sources.values()) for name in _COUNTS}
        storage = {name: self._storage[name] for name in ("bytes_read", "retries", "cache_hits")}
        padding = {"padding_tokens": self.slots_given - totals["tokens"]}
        return {**totals, **padding, **storage, "wait_seconds": self.wait_seconds, "sources": sources}
