"""Estimate a source's size, from a sample that has gone through its filters, transform and tokenizer."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from streampack.core import keyed
from streampack.corpus import DocumentChunk
from streampack.corpus.filters import Filters
from streampack.errors import DataError, Missing
from streampack.lanes.source import Source
from streampack.packing.base import PackContext, TooLong
from streampack.packing.whole import BYTES_PER_TOKEN
from streampack.storage import Reader

CAREFUL_BYTES = 32 << 20
QUICK_BYTES = 2 << 20
LEAST_UNIT_BYTES = 1 << 20  # of a file that is read in part, for its share of the stored bytes to be known well
_SAMPLED_UNITS = 32
RECORD_BYTES = 100  # what a record counts for, so that a strict filter too ends the sample


class Size(NamedTuple):
    tokens: float  # that one epoch's rows have room for, so with their padding
    is_sampled: bool


def unsampled_size(source: Source) -> Size:
    return Size(max(1, source.units.text_bytes / BYTES_PER_TOKEN), is_sampled=False)


def size_of(source: Source, filters: Filters, num_bytes: int, reader: Reader) -> Size:
    """Estimate a source's size from a sample. A fault is left for the reading itself to report."""
    recipe = source.recipe
    try:
        chunk, share = sample(source, keyed.key("size"), num_bytes, reader, filters)
        if not chunk.documents:
            return unsampled_size(source)
        tokens, _ = recipe.tokenize(chunk.documents, chunk.counts)
        ticks = len(recipe.packing.pack(tokens, recipe.spec, PackContext(Counter()))) if tokens.offsets[-1] else 0
    except DataError, Missing, TooLong:
        return unsampled_size(source)
    return Size(max(1, ticks / recipe.ticks_per_row * recipe.spec.seq_len / share), is_sampled=True)


def sample(source: Source, key: int, num_bytes: int, reader: Reader, filters: Filters) -> tuple[DocumentChunk, float]:
    """Give the documents of some random units, and the share that they are of the files that are not excluded."""
    units = source.units
    most_unit_bytes = max(LEAST_UNIT_BYTES, num_bytes / min(_SAMPLED_UNITS, len(units)))
    chunks: list[DocumentChunk] = []
    share = 0.0
    total_bytes = 0
    for position in range(len(units)):
        unit = keyed.permuted(key, len(units), position)
        input_, _ = units.find(unit)
        if filters.excludes(input_.name):
            continue
        reader.take_counts()
        unit_bytes = 0
        fraction = 1.0
        for chunk in _kept(source, unit, filters, reader):
            chunks.append(chunk)
            unit_bytes += int(chunk.sizes.sum()) + RECORD_BYTES * chunk.counts["records"]
            # A whole file may be far larger than the sample. What has been read of it stands for the rest.
            if unit_bytes > most_unit_bytes and input_.file and input_.num_units == 1 and reader.counts["bytes_used"]:
                fraction = min(1, reader.counts["bytes_used"] / input_.file.size)
                break
        share += fraction * (1 / len(units) if units.sizes is None else units.sizes[unit] / units.sizes.sum())
        total_bytes += unit_bytes
        if total_bytes >= num_bytes:
            break
    kept_bytes = sum(one.text_bytes for one in units.inputs if not filters.excludes(one.name))
    kept_share = kept_bytes / sum(one.text_bytes for one in units.inputs) if kept_bytes else 1
    return DocumentChunk.join(chunks), share / kept_share


def _kept(source: Source, unit: int, filters: Filters, reader: Reader) -> Iterator[DocumentChunk]:
    """Give a unit's documents. A file that any phase excludes may be damaged or gone."""
    input_, documents = source.units.find(unit)[0], source.documents
    try:
        for raw in documents.chunks(unit, reader):
            yield documents.of_chunk(raw, reader, filters=filters)
    except DataError, Missing:
        if not input_.is_excluded:
            raise
