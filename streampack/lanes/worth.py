"""Estimate what each unit of a source is worth in rows, after a stage's filters and its `overflow`."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from streampack.core.tokens import divide_up
from streampack.corpus import DocumentChunk
from streampack.corpus.filters import Filters
from streampack.errors import DataError, Missing
from streampack.formats.arrow import Parquet
from streampack.formats.base import CHUNK_BYTES
from streampack.lanes.recipe import Recipe
from streampack.lanes.sample import LEAST_UNIT_BYTES
from streampack.lanes.source import Source
from streampack.lanes.stages import Stage
from streampack.packing.base import PackContext, TooLong
from streampack.packing.whole import PaddedRows
from streampack.storage import Reader

_PROBING_THREADS = 8


class Effort(NamedTuple):
    """An estimate probes this many units, or more if they are small. It reads and tokenizes about this much in all."""

    num_units: int
    most_units: int
    read_bytes: int
    tokenized_bytes: int


GLANCE = Effort(32, 32, 8 << 20, 1 << 20)
STUDY = Effort(256, 4096, 64 << 20, 16 << 20)


class Worth:
    """A unit's worth is the tokens that its rows have room for, so with their padding."""

    def __init__(self, source: Source, reader: Reader) -> None:
        self._source = source
        self._reader = reader
        units = source.units
        self.sizes = np.full(len(units), units.text_bytes / len(units)) if units.sizes is None else units.sizes
        self._inputs = np.array([units.input_number(unit) for unit in range(len(units))])
        self._probed: dict[tuple[int, Effort, str], float] = {}

    def is_kept(self, filters: Filters) -> np.ndarray:
        """Tell which units are in files that are not excluded."""
        return np.array([not filters.excludes(one.name) for one in self._source.units.inputs])[self._inputs]

    def densities(self, stage: Stage, is_readable: np.ndarray, effort: Effort) -> np.ndarray:
        """Give each unit's worth for a byte, or NaN where it was not probed."""
        affordable = effort.num_units * LEAST_UNIT_BYTES / max(1, self.sizes.mean())
        num_probes = int(np.clip(affordable, effort.num_units, effort.most_units))
        places = np.linspace(0, len(self.sizes) - 1, num_probes).round().astype(int)
        chosen = np.unique(places)
        rules = repr((stage.recipe.fingerprint, stage.filters.where))

        def probe(unit: int) -> float:
            if (unit, effort, rules) not in self._probed:
                self._probed[unit, effort, rules] = self._probe(unit, stage, effort, len(chosen))
            return self._probed[unit, effort, rules]

        found = np.full(len(self.sizes), np.nan)
        readable = chosen[is_readable[chosen]]
        found[readable] = self._reader.map(probe, readable.tolist(), _PROBING_THREADS)
        return found / self.sizes

    def of_units(self, densities: np.ndarray) -> np.ndarray:
        """Give each unit's worth. One that was not probed is taken to be like its file, or its neighbours."""
        is_probed = ~np.isnan(densities)
        if not is_probed.any():
            return np.zeros(len(densities))
        probes = np.bincount(self._inputs, is_probed)[self._inputs]
        sums = np.bincount(self._inputs, np.nan_to_num(densities))[self._inputs]
        guesses = np.where(probes, sums / np.maximum(1, probes), _like_neighbours(densities, is_probed))
        return np.asarray(np.where(is_probed, densities, guesses) * self.sizes)

    def _probe(self, unit: int, stage: Stage, effort: Effort, num_probes: int) -> float:
        """Estimate a unit's worth from its beginning. A fault is left for the reading itself to report."""
        with suppress(DataError, Missing, TooLong, UnicodeError, OverflowError), self._reader.sibling() as reader:
            chunk, share = self._beginning(unit, stage.filters, effort.read_bytes // num_probes, reader)
            return _room_for(chunk, stage.recipe, effort.tokenized_bytes // num_probes) / share
        return np.nan

    def _beginning(self, unit: int, filters: Filters, num_bytes: int, reader: Reader) -> tuple[DocumentChunk, float]:
        """Give a unit's first documents, and the share of it that they stand for."""
        documents = self._source.documents
        input_, inner = documents.units.find(unit)
        most_chunks = max(num_bytes, LEAST_UNIT_BYTES) // CHUNK_BYTES
        chunks: list[DocumentChunk] = []
        for raw in documents.chunks(unit, reader):
            if len(chunks) > most_chunks:
                if isinstance(input_, Parquet):
                    return DocumentChunk.join(chunks), raw.first / input_.num_rows(inner, reader)
                if input_.file and input_.num_units == 1 and reader.counts["bytes_used"]:
                    share = reader.counts["bytes_used"] / input_.file.size * len(chunks) / (len(chunks) + 1)
                    return DocumentChunk.join(chunks), share
            chunks.append(documents.of_chunk(raw, reader, filters=filters))
        return DocumentChunk.join(chunks), 1


def _like_neighbours(densities: np.ndarray, is_probed: np.ndarray) -> np.ndarray:
    """Guess each density from the probes beside it, as far as neighbouring probes are alike, and else as the mean."""
    mean = densities[is_probed].mean()
    deviations = densities[is_probed] - mean
    likeness = max(0, deviations[1:] @ deviations[:-1]) / (deviations @ deviations or 1)
    return np.asarray(mean + likeness * np.interp(np.arange(len(densities)), np.flatnonzero(is_probed), deviations))


def _room_for(chunk: DocumentChunk, recipe: Recipe, num_bytes: int) -> float:
    """Estimate the tokens of the rows that some documents fill, from about `num_bytes` of them, of every size."""
    stride = int(np.clip(divide_up(int(chunk.sizes.sum()), num_bytes), 1, max(1, len(chunk.sizes))))
    chosen = np.sort(np.argsort(chunk.sizes, kind="stable")[stride // 2 :: stride])
    if not len(chosen):
        return 0
    tokens, _ = recipe.tokenize([chunk.documents[place] for place in chosen.tolist()], Counter())
    if not tokens.offsets[-1]:
        return 0
    packing, spec = recipe.packing, recipe.spec
    counts = Counter[str]()
    packed = packing.pack(tokens, spec, PackContext(counts))
    rows = len(packed) / recipe.ticks_per_row
    if rows and isinstance(packed, PaddedRows) and not packing.has_one_document_a_row:
        rows -= 1 - np.diff(packed.offsets).min() / spec.seq_len  # other units' documents would fill the emptiest
    # A document that may be cut short counts as one, and any other by its size.
    are_cut = counts["truncated_documents"] or counts["dropped_documents"] or packing.has_one_document_a_row
    scale = len(chunk.sizes) / len(chosen) if are_cut else chunk.sizes.sum() / chunk.sizes[chosen].sum()
    return float(rows * spec.seq_len * scale)
