"""Count a source's documents, tokens and rows: all of them, or a sample that is scaled up."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streampack.core.tokens import CONTEXT, DOCUMENT, SECOND, Tokens, divide_up
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import nothing_kept
from streampack.delivery.row_order import attention_costs
from streampack.lanes import count
from streampack.lanes.cursor import SliceStart
from streampack.lanes.lane import Lanes
from streampack.lanes.leftover import Rests
from streampack.lanes.recipe import Recipe
from streampack.lanes.sample import CAREFUL_BYTES, sample
from streampack.packing.base import Packed
from streampack.packing.whole import PaddedRows
from streampack.sharder.executors import runner
from streampack.storage import Reader

_TASKS_PER_WORKER = 4
_MOST_COSTED_TOKENS = 1 << 25  # enough rows to tell how their costs vary
_COSTED_AT_ONCE = 1 << 20  # tokens, with their padding


@dataclass
class Survey:
    """A survey holds what was found in a source, or in a sample of it."""

    counts: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # documents by their tokens' bit length
    row_costs: list[int] = field(default_factory=list)  # the attention costs of its first whole rows
    scale: float = 1  # from what was counted to one epoch


@dataclass
class _SurveyedLanes(Lanes):
    found: Survey = field(default_factory=Survey)
    rest: np.ndarray | None = None  # the ticks after the last row that was costed

    def tokenize(self, chunk: DocumentChunk, recipe: Recipe, epoch: int) -> tuple[Tokens, np.ndarray]:
        tokens, owners = super().tokenize(chunk, recipe, epoch)
        _, bit_lengths = np.frexp(tokens.lengths)
        self.found.lengths.update(bit_lengths.tolist())
        self.found.counts.update(documents=len(owners), tokens=int(tokens.offsets[-1]))
        if recipe.spec.holds_pairs:
            roles = tokens.ids & (CONTEXT | SECOND)
            answers = {"chosen_tokens": int((roles == 0).sum()), "rejected_tokens": int((roles == SECOND).sum())}
            self.found.counts.update(answers, pairs=len(owners))
        return tokens, owners

    def pack(self, chunk: DocumentChunk, start: SliceStart, recipe: Recipe, reader: Reader, rests: Rests) -> Packed:
        packed = super().pack(chunk, start, recipe, reader, rests)
        ids = packed.ids if isinstance(packed, PaddedRows) else packed[:]
        if self.recipe.packing.keeps_documents_whole or not len(packed):
            num_cut = chunk.counts["split_documents"] + chunk.counts["truncated_documents"]
        else:
            edges = np.append(np.flatnonzero(ids >= DOCUMENT), len(ids))
            first_rows, last_rows = (
                self._rows_of(packed, start.tick, places) for places in (edges[:-1], edges[1:] - 1)
            )
            num_cut = int(np.count_nonzero(first_rows != last_rows))
        self.found.counts.update(chunk.counts, ticks=len(packed), packed_tokens=len(ids), cut_documents=num_cut)
        self._cost_rows(packed, recipe)
        return packed

    def _cost_rows(self, packed: Packed, recipe: Recipe) -> None:
        packing, spec, stride = recipe.packing, recipe.spec, recipe.ticks_per_row
        lookahead = packing.lookahead(spec)
        num_ticks = divide_up(_COSTED_AT_ONCE, spec.width) * stride
        for first in range(0, len(packed), num_ticks):
            if len(self.found.row_costs) * spec.width >= _MOST_COSTED_TOKENS:
                return
            ticks = packed[first : min(first + num_ticks, len(packed))]
            if self.rest is not None:
                ticks = np.concatenate([self.rest, ticks])
            num_rows = max(0, len(ticks) - lookahead) // stride
            self.rest = ticks[num_rows * stride :]
            if num_rows:
                rows = packing.rows(ticks[: num_rows * stride + lookahead], num_rows, spec, False)
                self.found.row_costs += attention_costs(rows[:, : spec.seq_len]).tolist()

    def _rows_of(self, packed: Packed, tick: int, places: np.ndarray) -> np.ndarray:
        if isinstance(packed, PaddedRows):
            return packed.offsets.searchsorted(places, "right")
        return (tick + places) // self.recipe.ticks_per_row


def _count(lanes: Lanes, numbers: range) -> tuple[list[count.LaneCount], Survey]:
    surveyed = _SurveyedLanes.like(lanes)
    with Reader() as reader:
        return [count.count_lane(surveyed, number, reader) for number in numbers], surveyed.found


def exact(lanes: Lanes, workers: int) -> Survey:
    """Survey a whole source, and cache the count that a pass by `epochs` needs."""
    lanes = replace(lanes, epochs=lanes.epochs or 1)
    num_lanes = lanes.grid.num_lanes
    counted = []
    total = Survey(scale=1 / (lanes.epochs or 1))
    each = divide_up(num_lanes, _TASKS_PER_WORKER * workers)
    shares = [range(first, min(first + each, num_lanes)) for first in range(0, num_lanes, each)]
    with runner(min(workers, len(shares))) as run, count.progress_bar(lanes) as progress:
        for lane_counts, found in run(partial(_count, lanes, share) for share in shares):
            counted += lane_counts
            total.counts.update(found.counts)
            total.lengths.update(found.lengths)
            total.row_costs += found.row_costs
            progress.update(lanes.source.units.text_bytes * (lanes.epochs or 1) * len(lane_counts) // num_lanes)
    count.save(lanes, counted)
    return total


def estimate(lanes: Lanes, reader: Reader) -> Survey:
    surveyed = _SurveyedLanes.like(lanes)
    documents, share = sample(lanes.source, lanes.key, CAREFUL_BYTES, reader, lanes.stage_at(0).filters)
    tick = 0
    for _, chunk in lanes.feed.slices_of(documents, lanes.key):
        tick += len(surveyed.pack(chunk, SliceStart(tick=tick), lanes.recipe, reader, {}))
    if not tick:
        raise nothing_kept(surveyed.found.counts, f"a sample of {lanes.source.description}")
    return replace(surveyed.found, scale=round(1 / share, 9))
