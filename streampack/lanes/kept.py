"""Refuse filters that keep nothing of a source, however late in the run they would act.

The search ends at the first document that is kept. A value that it does not find may only be rare, so that is an
error only once the whole source has been read.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice

from streampack.config.schema import Conditions
from streampack.core.records import MISSING, BadRecord, Record, lookup
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import RawChunk, nothing_kept
from streampack.corpus.filters import Filters
from streampack.corpus.where import Condition
from streampack.errors import ConfigError, DataError
from streampack.formats.base import CHUNK_BYTES, Chunk
from streampack.lanes.glance import Glance
from streampack.lanes.source import Source
from streampack.storage import Reader

_MOST_CHUNKS = 1024  # that are read of a source which holds more than these
_MOST_FAULTS = 32


def check_kept(source: Source, filters: Filters, label: str, reader: Reader) -> str:
    """Raise if the filters keep nothing. Return a note if a long search could not tell."""
    inputs = [one for one in source.units.inputs if not filters.excludes(one.name)]
    if not inputs:
        raise ConfigError(f"the phases exclude every file of {label}. Keep one, or in a mix give it a weight of 0.")
    where = [*(source.config.where or []), *filters.where]
    glance, counts, sampled = Glance(source, filters, reader), Counter[str](), set()
    fields = _Fields(where)
    for one in inputs if where else ():
        fields.note(dict(one.partition))
    is_large = source.units.text_bytes > _MOST_CHUNKS * CHUNK_BYTES
    chunks = _widely(glance)
    for raw, chunk in islice(chunks, _MOST_CHUNKS if is_large else None):
        if chunk.documents:
            return ""
        counts.update(chunk.counts)
        sampled.add(raw.input)
        for record in _records(raw.chunk) if fields.unseen else ():
            if isinstance(record, dict):
                fields.note(record)
    is_whole = not glance.num_faults and next(chunks, None) is None
    if not counts["records"] and not is_whole:
        return ""
    for field in fields.unseen if counts["records"] else ():
        if is_whole or len(sampled) == len(inputs) or get_close_matches(field, fields.others, cutoff=0.75):
            raise DataError(
                f"{label} would give nothing to train on: `where` asks for `{field}`, which none of "
                f"{counts['records']:,} records has. Correct its name; they have {sorted(fields.others)[:30]}. "
                "In a mix, a phase's `where` may be a mapping from the sources that it is for."
            )
    label += f", under where={where!r:.300}," if where else ""
    if is_whole:
        raise nothing_kept(counts, label)
    return f"{label} keeps none of {counts['records']:,} sampled records. If it keeps none at all, the run will stop."


def _records(chunk: Chunk) -> list[object]:
    return (chunk.in_full() if chunk.in_full else chunk).parsed().items


def _widely(glance: Glance) -> Iterator[tuple[RawChunk, DocumentChunk]]:
    """Give the first chunk of every unit, and then the others, since files differ more than their parts do."""
    longer = []
    for unit in glance.units():
        chunks = glance.chunks(unit)
        yield from islice(chunks, 1)
        if next(chunks, None) is not None:
            longer.append(unit)
        if glance.num_faults >= _MOST_FAULTS:
            return
    for unit in longer:
        yield from glance.chunks(unit, first=1)


class _Fields:
    """This notes which of the fields that some conditions need have not been seen, and which others have."""

    def __init__(self, where: Conditions) -> None:
        self.unseen = [field for field, name, operand in where if not _accepts_null(name, operand)]
        self.others: set[str] = set()

    def note(self, record: Record) -> None:
        with suppress(BadRecord):
            self.unseen = [field for field in self.unseen if lookup(record, field) is MISSING]
        self.others.update(map(str, record))
        for name, value in record.items():
            if isinstance(value, dict):
                self.others.update(f"{name}.{inner}" for inner in value)


def _accepts_null(operator: str, operand: object) -> bool:
    return Condition("field", operator, operand).holds({}, has_nulls=True)
