"""Count a source's documents, tokens and rows: all of them, or a sample that is scaled up."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from streampack import keyed
from streampack.corpus import Kept
from streampack.corpus.documents import nothing_kept
from streampack.packing.base import Packed
from streampack.sharder.executors import runner
from streampack.storage import Reader
from streampack.stream import count
from streampack.stream.lane import Lanes
from streampack.tokens import DOCUMENT, Tokens

_SAMPLED_BYTES = 16 << 20
_SAMPLED_UNITS = 8  # at least, if each is read only in part


@dataclass
class Survey:
    counts: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # documents by their tokens' bit length
    scale: float = 1  # from what was counted to one epoch


@dataclass
class _SurveyedLanes(Lanes):
    found: Survey = field(default_factory=Survey)

    def tokenize(self, part: Kept) -> tuple[Tokens, np.ndarray]:
        tokens, kept = super().tokenize(part)
        self.found.lengths.update(np.frexp(tokens.lengths)[1].tolist())
        self.found.counts.update(documents=len(kept), tokens=int(tokens.offsets[-1]))
        return tokens, kept

    def pack(self, part: Kept, tick: int, reader: Reader) -> Packed:
        packed, stride = super().pack(part, tick, reader), self.recipe.ticks_per_row
        ids, row_offsets = getattr(packed, "ids", packed), getattr(packed, "offsets", None)
        if self.recipe.packing.keeps_documents_whole or not len(packed):
            cut = part.counts["split_documents"] + part.counts["truncated_documents"]
        else:
            edges = np.append(np.flatnonzero(ids >= DOCUMENT), len(ids))  # type: ignore[operator]
            ends = np.stack([edges[:-1], edges[1:] - 1])
            rows = (tick + ends) // stride if row_offsets is None else row_offsets.searchsorted(ends, "right")
            cut = int(np.count_nonzero(rows[0] != rows[1]))
        self.found.counts.update(part.counts, ticks=len(packed), packed_tokens=len(ids), cut_documents=cut)
        return packed


def _count(lanes: Lanes, numbers: range) -> tuple[list[count.LaneCount], Survey]:
    surveyed = _SurveyedLanes.like(lanes)
    with Reader() as reader:
        return [count.count_lane(surveyed, number, reader) for number in numbers], surveyed.found


def exact(lanes: Lanes, workers: int) -> Survey:
    """It also caches the count that a pass by `epochs` needs."""
    lanes = replace(lanes, epochs=lanes.epochs or 1)
    num_lanes, counted, total = lanes.layout.num_lanes, [], Survey(scale=1 / (lanes.epochs or 1))
    each = -(-num_lanes // (4 * workers))
    shares = [range(first, min(first + each, num_lanes)) for first in range(0, num_lanes, each)]
    with runner(min(workers, len(shares))) as run, count.progress_bar(lanes) as progress:
        for lane_counts, found in run(partial(_count, lanes, share) for share in shares):
            counted += lane_counts
            total.counts.update(found.counts)
            total.lengths.update(found.lengths)
            progress.update(lanes.source.units.text_bytes * (lanes.epochs or 1) * len(lane_counts) // num_lanes)
    count.save(lanes, counted)
    return total


def estimate(lanes: Lanes, reader: Reader) -> Survey:
    units, surveyed = lanes.source.units, _SurveyedLanes.like(lanes)
    sample, share, num_bytes = list[Kept](), 0.0, 0
    for position in range(len(units)):
        unit = keyed.permuted(lanes.key, len(units), position)
        reader.take_counts()
        read, fraction = 0, 1.0
        for kept in lanes.source.documents.open(unit, reader):
            sample.append(kept)
            read += int(kept.sizes.sum()) + 100 * kept.counts["records"]
            source, _ = units.find(unit)
            # A whole file may be far larger than the sample. What has been read of it stands for the rest.
            if (
                read > _SAMPLED_BYTES / min(_SAMPLED_UNITS, len(units))
                and source.num_parts == 1
                and reader.counts["bytes_used"]
            ):
                fraction = min(1, reader.counts["bytes_used"] / source.file.size)  # type: ignore[attr-defined]
                break
        share += fraction * (1 / len(units) if units.sizes is None else units.sizes[unit] / units.sizes.sum())
        if (num_bytes := num_bytes + read) >= _SAMPLED_BYTES:
            break
    tick = 0
    for part in surveyed.shuffled(Kept.join(sample), lanes.key):
        tick += len(surveyed.pack(part, tick, reader))
    if not tick:
        raise nothing_kept(surveyed.found.counts, f"a sample of {lanes.source.description}")
    return replace(surveyed.found, scale=round(1 / share, 9))
