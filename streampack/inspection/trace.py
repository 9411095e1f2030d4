"""Find where each segment of a step came from.

The lanes run as ever, but on 64-bit tokens whose upper half numbers them. So whatever a packing does
with a token, its number goes along, and tracing costs training nothing.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from threading import Lock

import numpy as np

from streampack.core.tokens import ID_MASK, Tokens
from streampack.corpus import DocumentChunk
from streampack.delivery.deliver import EMPTY
from streampack.delivery.seek import first_step
from streampack.lanes.lane import Lanes
from streampack.lanes.leftover import NUMBER_SHIFT, numbered
from streampack.lanes.recipe import Recipe
from streampack.schedule.stream import Stream
from streampack.storage import Reader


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
    epoch: int = 0  # of its lane


@dataclass
class _NumberedLanes(Lanes):
    firsts: list[int] = field(default_factory=lambda: [1])  # each document's first number, and the next free one
    origins: list[int] = field(default_factory=list)
    epochs_read: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._lock = Lock()

    def tokenize(self, chunk: DocumentChunk, recipe: Recipe, epoch: int) -> tuple[Tokens, np.ndarray]:
        tokens, owners = super().tokenize(chunk, recipe, epoch)
        with self._lock:
            first = self.firsts[-1]
            self.firsts += (first + tokens.offsets[1:]).tolist()
            self.origins += chunk.origins[owners].tolist()
            self.epochs_read += [epoch] * len(owners)
        return numbered(tokens, first), owners

    def segments(self, step: int, slot: int, row: np.ndarray, reader: Reader) -> Iterator[Segment]:
        numbers = (row >> NUMBER_SHIFT).astype(np.int64)
        documents = np.searchsorted(self.firsts, numbers, "right") - 1
        breaks = np.flatnonzero((np.diff(numbers) != 1) | (np.diff(documents) != 0)) + 1
        for start, stop in pairwise([0, *breaks.tolist(), len(row)]):
            if numbers[start] == 0:  # BOS, EOS and padding have no number
                continue
            document = int(documents[start])
            file, record = self.source.documents.locate(self.origins[document], reader)
            offset = int(numbers[start]) - self.firsts[document]
            text = self.recipe.tokenizer.decode((row[start:stop] & ID_MASK).tolist())
            yield Segment(
                step,
                slot,
                start,
                stop,
                self.source.name,
                file,
                record,
                offset,
                offset + stop - start,
                text,
                self.epochs_read[document],
            )


def trace(stream: Stream, slots: list[int] | None = None) -> list[Segment]:
    """Trace the segments of the stream's first step, in the given slots or else in all of this rank's."""
    watched = [_NumberedLanes.like(lanes) for lanes in stream.lanes]
    stream = copy(stream)
    stream.lanes = list(watched)
    segments: list[Segment] = []
    with stream.setup.reader() as reader:
        for delivery in first_step(stream):
            rows = delivery.rows.tokens[:, : delivery.plan.shape.seq_len]
            for slot, source, row in zip(delivery.slots.tolist(), delivery.sources.tolist(), rows, strict=True):
                if source != EMPTY and (slots is None or slot in slots):
                    segments += watched[source].segments(stream.start.step, slot, row, reader)
    return segments
