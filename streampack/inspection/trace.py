"""Where each segment of a step came from.

The lanes run as ever, but on 64-bit tokens whose upper half numbers them. So whatever a packing does
with a token, its number goes along, and tracing costs training nothing.
"""

from bisect import bisect_right
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from threading import Lock

import numpy as np

from streampack.corpus import Kept
from streampack.stream.lane import Lanes
from streampack.stream.schedule import Schedule
from streampack.stream.seek import first_step
from streampack.tokens import ID_MASK, Tokens


@dataclass(frozen=True)
class Segment:
    """Columns start..stop of a row are tokens token_start..token_stop of a document, before BOS and EOS."""

    step: int
    slot: int
    start: int
    stop: int
    source: str
    file: str
    record: str
    token_start: int
    token_stop: int
    text: str


@dataclass
class _NumberedLanes(Lanes):
    firsts: list[int] = field(default_factory=lambda: [1])  # each document's first number, and the next free one
    origins: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._lock = Lock()

    def tokenize(self, part: Kept) -> tuple[Tokens, np.ndarray]:
        tokens, kept = super().tokenize(part)
        with self._lock:
            first = self.firsts[-1]
            self.firsts += (first + tokens.offsets[1:]).tolist()
            self.origins += part.origins[kept].tolist()
        numbers = np.arange(first, first + len(tokens.ids), dtype=np.uint64)
        return tokens.only(numbers << 32 | tokens.ids, tokens.lengths), kept


def trace(schedule: Schedule, slots: list[int] | None = None) -> list[Segment]:
    """Of the step at which the schedule starts: these slots, or all of this rank's."""
    schedule, segments = copy(schedule), []
    numbered = [_NumberedLanes.like(lanes) for lanes in schedule.lanes]
    schedule.lanes = list(numbered)
    setup, step = schedule.setup, schedule.start.step
    rows = [
        found for d in first_step(schedule) for found in zip(d.slots.tolist(), d.sources.tolist(), d.rows, strict=True)
    ]
    with setup.reader() as reader:
        for slot, source, row in rows:
            if source < 0 or (slots is not None and slot not in slots):
                continue
            lanes, row = numbered[source], row[: setup.config.seq_len]
            numbers = (row >> 32).astype(np.int64)
            documents = np.searchsorted(lanes.firsts, numbers, "right")
            breaks = np.flatnonzero((np.diff(numbers) != 1) | (np.diff(documents) != 0)) + 1
            for start, stop in pairwise([0, *breaks.tolist(), len(row)]):
                if first := int(numbers[start]):  # framing and padding have no number
                    document = bisect_right(lanes.firsts, first) - 1
                    file, record = lanes.source.documents.locate(lanes.origins[document], reader)
                    where = lanes.source.name, file, record
                    offset = first - lanes.firsts[document]
                    text = setup.recipe.tokenizer.decode((row[start:stop] & ID_MASK).tolist())
                    segments.append(Segment(step, slot, start, stop, *where, offset, offset + stop - start, text))
    return segments
