"""Follow how far the trainer has got in one iteration, and keep its counts."""

from collections import Counter
from collections.abc import Iterator
from time import perf_counter
from typing import Any, TypedDict, cast

import numpy as np

from streampack.core.tokens import DOCUMENT, PADDING
from streampack.delivery.deliver import EMPTY, Delivery
from streampack.delivery.produce import LaneRows
from streampack.schedule.state import State
from streampack.schedule.stream import Stream

TIMED_STAGES = ("read", "tokenize", "pack")


class Counts(TypedDict):
    """These counts tell what was delivered, what became of the records that were read, and what `overflow` did."""

    rows: int
    tokens: int
    documents: int
    records: int
    filtered_records: int
    empty_records: int
    bad_records: int
    split_documents: int
    truncated_documents: int
    truncated_tokens: int
    dropped_documents: int
    dropped_tokens: int
    passed_over_documents: int  # with a buffer that cannot be read again
    passed_over_tokens: int
    dropped_reasoning: int  # earlier turns whose reasoning the chat template left out
    repeated_tokens: int  # targets that `max_repeats` took the loss off


class SourceStats(Counts):
    epochs: int  # that it has begun
    total_tokens: int  # that its rows have had room for, on all ranks, since the run began


class Stats(Counts):
    """These are one rank's counts since its iteration began. docs/reference/settings.md says what each is."""

    padding_tokens: int
    bytes_read: int
    retries: int
    cache_hits: int
    wait_seconds: float
    read_seconds: float
    tokenize_seconds: float
    pack_seconds: float
    sources: dict[str, SourceStats]


class Progress:
    """Progress follows one iteration. It adds up counts a delivery at a time, which is cheaper than by the batch."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.num_batches = 0  # that the trainer has had
        self._delivery: Delivery | None = None
        self._num_rows = 0  # of that delivery, that the trainer has had
        self._width = 0  # of the widest batch among those rows
        self._capacity = 0  # of all batches so far, in tokens
        self._wait_seconds = 0.0
        self._counts = [Counter[str]() for _ in stream.lanes]
        self._epochs = [0] * len(stream.lanes)
        self._storage = Counter[str]()

    def watching(self, produced: Iterator[list[LaneRows]]) -> Iterator[list[LaneRows]]:
        """Pass on what the producers read, and note their counts and the time spent waiting for them."""
        while True:
            began = perf_counter()
            arrived = next(produced)
            self._wait_seconds += perf_counter() - began
            for found in arrived:
                self._storage.update(found.storage)
                for source, counts in found.counts.items():
                    self._counts[source].update(counts)
                for source, epochs in found.epochs.items():
                    self._epochs[source] = max(self._epochs[source], epochs)
            yield arrived

    def give(self, delivery: Delivery, num_rows: int, shape: tuple[int, ...]) -> None:
        """Note that the trainer got a batch of this shape, and has now had `num_rows` of the delivery's rows."""
        batch_size, width = shape
        if delivery is not self._delivery:
            self._add_given(self._counts)
            self._delivery, self._width = delivery, 0
        self._num_rows = num_rows
        self._width = max(self._width, width)
        self._capacity += batch_size * width
        self.num_batches += 1

    def add_repeated(self, sources: np.ndarray, repeated: np.ndarray) -> None:
        """Count the targets that a batch lost to `max_repeats`, from each row's source and loss."""
        for row in np.flatnonzero(repeated).tolist():
            self._counts[sources[row]]["repeated_tokens"] += int(repeated[row])

    def _add_given(self, totals: list[Counter[str]]) -> None:
        if self._delivery is None:
            return
        for source in set(self._delivery.sources[: self._num_rows].tolist()) - {EMPTY}:
            is_given = self._delivery.sources == source
            is_given[self._num_rows :] = False
            num_rows = int(np.count_nonzero(is_given))
            flagged = self._delivery.rows.flagged_in(is_given, self._width)
            counts = totals[source]
            counts["rows"] += num_rows
            counts["tokens"] += num_rows * self._width - int(np.count_nonzero(flagged & PADDING))
            counts["documents"] += int(np.count_nonzero(flagged >= DOCUMENT))

    def state(self) -> State:
        return self._delivery.state_after(self._num_rows) if self._delivery else self.stream.start

    def stats(self) -> Stats:
        totals = [counts.copy() for counts in self._counts]
        self._add_given(totals)
        self._add_empty_lanes(totals)
        sources = {}
        for lanes, counts, epochs in zip(self.stream.lanes, totals, self._epochs, strict=True):
            sources[lanes.source.name] = {name: counts[name] for name in Counts.__annotations__} | {"epochs": epochs}
        for figures, total in zip(sources.values(), self.stream.total_tokens(self.state()), strict=True):
            figures["total_tokens"] = total
        stats: dict[str, Any] = {name: sum(counts[name] for counts in totals) for name in Counts.__annotations__}
        stats["padding_tokens"] = self._capacity - stats["tokens"]
        for name in ("bytes_read", "retries", "cache_hits"):
            stats[name] = self._storage[name]
        stats["wait_seconds"] = self._wait_seconds
        for stage in TIMED_STAGES:
            stats[f"{stage}_seconds"] = self._storage[stage] / 1e9
        return cast(Stats, {**stats, "sources": sources})

    def _add_empty_lanes(self, totals: list[Counter[str]]) -> None:
        """On rank 0, count what was in the lanes that have no rows, since a finite pass never reads those."""
        finite = self.stream.finite
        if finite is None or self.stream.topology.rank:
            return
        for counts, lanes in zip(totals, finite.counts, strict=True):
            for lane in lanes:
                if not lane.num_ticks:
                    counts.update(lane.counts)
