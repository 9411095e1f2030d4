"""Turn records to documents: take the split's share, filter, transform, and deal with bad and empty ones."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from streampack.config import Reading
from streampack.core import records, tokenized
from streampack.core.records import BadRecord, Composed, Record
from streampack.core.tokens import lengths_of
from streampack.corpus.filters import NO_FILTERS, Filters
from streampack.corpus.stripes import WHOLE, Stripe
from streampack.corpus.units import Units
from streampack.corpus.where import Condition
from streampack.errors import DataError, Missing, shortened
from streampack.formats import Chunk, Format, Wanted
from streampack.formats.base import Vocabulary
from streampack.storage import Reader

log = logging.getLogger("streampack")

_LOGGED_BAD_RECORDS = 10
_UNIT_STRIDE = 1 << 32


class RawChunk(NamedTuple):
    """This is a chunk as its format gave it."""

    chunk: Chunk
    input: Format
    unit: int
    first: int  # its first record's index in the unit


class DocumentChunk(NamedTuple):
    """This holds some documents, and the counts of the records that were read for them."""

    documents: list[bytes]
    sizes: np.ndarray
    origins: np.ndarray  # each one's unit * _UNIT_STRIDE + its index there
    counts: Counter[str]

    @staticmethod
    def join(chunks: list[DocumentChunk]) -> DocumentChunk:
        """Join chunks into one, and empty their list so that nothing else holds the documents."""
        none = np.empty(0, np.int64)
        sizes = np.concatenate([none, *(chunk.sizes for chunk in chunks)])
        origins = np.concatenate([none, *(chunk.origins for chunk in chunks)])
        joined = DocumentChunk([], sizes, origins, Counter())
        for chunk in chunks:
            joined.documents.extend(chunk.documents)
            joined.counts.update(chunk.counts)
        chunks.clear()
        return joined


@dataclass
class Documents:
    """This gives the documents of a source, unit by unit."""

    units: Units
    reading: Reading
    fields: tuple[str, ...] | None  # those that `to_document` looks at; None for all
    is_text: bool  # whether `to_document` gives a record's text as it is
    to_document: Callable[[Record, str], bytes]  # from a record and its text field
    to_documents: Callable[[list[Any], str], list[bytes] | None] | None = None  # from a chunk of plain records
    vocabulary: Vocabulary | None = None
    filtered_later: tuple[str, ...] = ()  # the fields that phases will look at
    bounds_chunks: bool = True  # as in `Wanted`
    reads_unphased: bool = True  # whether a phase's `where` leaves the chunks as they are until its step
    logs_bad_records: bool = True
    drops_filled_nulls: bool = False  # whether `to_document` is spared the nulls that a table filled in
    _num_logged: int = 0

    def __post_init__(self) -> None:
        reading = self.reading
        self._conditions = [Condition(*condition) for condition in reading.where or []]
        filtered = tuple(field for field, _, _ in reading.where or [])
        fields = None if reading.transform else self.fields
        is_plain = self.is_text and not (reading.where or reading.transform or tokenized.names_ids(reading.text_field))
        text_field = reading.text_field if is_plain else None
        self._wanted = Wanted(fields, filtered, text_field, self.vocabulary, self.bounds_chunks)
        if self.filtered_later:
            unphased = self._wanted if self.reads_unphased else None
            filtered += self.filtered_later
            self._wanted = self._wanted._replace(filtered=filtered, text_field=None, unphased=unphased)

    def open(self, unit: int, reader: Reader) -> Iterator[DocumentChunk]:
        """Give a unit's documents in chunks. Any remote read starts at once."""
        return (self.of_chunk(chunk, reader) for chunk in self.chunks(unit, reader))

    def chunks(self, unit: int, reader: Reader) -> Iterator[RawChunk]:
        """Give a unit's raw chunks, for `of_chunk` to turn into documents. Any remote read starts at once."""
        input_, inner = self.units.find(unit)
        return _numbered(unit, input_, input_.open(inner, reader, self._wanted), reader)

    def first_documents(self, count: int, reader: Reader) -> list[bytes | None]:
        """Give the documents that the corpus's first records become. A fault is left for the reading to report."""
        input_ = self.units.inputs[0]
        documents: list[bytes | None] = []
        with suppress(Exception):
            chunk = next(input_.open(0, reader, self._wanted))
            for record in chunk._replace(items=chunk.items[:count]).parsed().items:
                with suppress(BadRecord):
                    found = self._documents(record, input_, self._conditions) if isinstance(record, dict) else []
                    documents.append(b"".join(map(bytes, found)) if found else None)
        return documents

    def locate(self, origin: int, reader: Reader) -> tuple[str, str]:
        """Name a document's file, and its place there."""
        unit, index = divmod(origin, _UNIT_STRIDE)
        input_, inner = self.units.find(unit)
        return input_.name, input_.locate(inner, index, reader)

    def of_chunk(
        self, raw: RawChunk, reader: Reader, stripe: Stripe = WHOLE, filters: Filters = NO_FILTERS
    ) -> DocumentChunk:
        chunk, indices = self._own_records(raw, stripe, bool(filters.where))
        origins = indices + raw.unit * _UNIT_STRIDE
        counts = Counter[str]()
        conditions = [*self._conditions, *(Condition(*condition) for condition in filters.where)]
        documents = self._in_bulk(chunk, raw.input, conditions) if chunk.kind == "records" else chunk.items
        if chunk.kind == "ids":
            sizes = lengths_of(documents) * (documents[0].itemsize if documents else 0)
        elif not (_are_documents(documents) and (sizes := lengths_of(documents)).all()):
            documents, origins = self._one_by_one(documents, raw.input, origins, conditions, counts, reader)
            sizes = lengths_of(documents)
        counts["records"] += len(documents)
        if sizes.max(initial=0) > records.MAX_DOCUMENT_BYTES:
            raise records.too_large(", ".join(self.locate(int(origins[sizes.argmax()]), reader)))
        return DocumentChunk(documents, sizes, origins, counts)

    def _own_records(self, raw: RawChunk, stripe: Stripe, needs_fields: bool) -> tuple[Chunk, np.ndarray]:
        """Parse the chunk's records that are in the split and the stripe, and give their indices in the unit."""
        chunk = raw.chunk
        indices = np.arange(raw.first, raw.first + len(chunk.items))
        is_own = self.units.share(raw.unit, indices)
        if stripe != WHOLE:
            is_held = stripe.holds(chunk, raw.unit * _UNIT_STRIDE + raw.first)
            is_own = is_held if is_own is None else is_own & is_held
        if needs_fields and chunk.in_full:
            chunk = chunk.in_full()
        if is_own is not None:
            chunk = chunk._replace(items=list(compress(chunk.items, is_own.tolist())))
            indices = indices[is_own]
        return chunk.parsed(), indices

    def _in_bulk(self, chunk: Chunk, input_: Format, conditions: list[Condition]) -> list[Any]:
        """Turn records into documents the quick way. Those that need a closer look are given back as they are."""
        if conditions or self.reading.transform or self.to_documents is None:
            return chunk.items
        if input_.text_field != "text" or (input_.partition and not self.is_text):
            return chunk.items
        try:
            return self.to_documents(chunk.items, self.reading.text_field) or chunk.items
        except KeyError, TypeError, AttributeError, UnicodeError, BadRecord:
            return chunk.items

    def _one_by_one(
        self,
        items: list[Any],
        input_: Format,
        origins: np.ndarray,
        conditions: list[Condition],
        counts: Counter[str],
        reader: Reader,
    ) -> tuple[list[bytes], np.ndarray]:
        documents: list[Any] = []
        kept: list[int] = []
        for item, origin in zip(items, origins.tolist(), strict=True):
            if item is None:
                continue
            try:
                found = [item] if isinstance(item, bytes | Composed) else self._documents(item, input_, conditions)
                fate = "empty_records" if found else "filtered_records"
            except BadRecord as error:
                self._report(error, origin, reader)
                found, fate = [], "bad_records"
            except DataError as error:
                raise DataError(f"{', '.join(self.locate(origin, reader))}: {error}") from None
            except Exception as error:
                error.add_note(f"while streampack read {', '.join(self.locate(origin, reader))}")
                raise
            found = list(filter(None, found))
            if found:
                documents += found
                kept += [origin] * len(found)
                counts["records"] -= len(found) - 1  # the caller counts one for each document
            else:
                counts[fate] += 1
                counts["records"] += 1
        return documents, np.array(kept, np.int64)

    def _documents(self, record: Record | BadRecord, input_: Format, conditions: list[Condition]) -> list[bytes]:
        if isinstance(record, BadRecord):
            raise record
        if input_.partition:
            record = {**input_.partition, **record}
        for condition in conditions:
            if not condition.holds(record, input_.has_nulls):
                return []
        text = record.get("text")
        filled = input_.filled_nulls(record) if self.drops_filled_nulls else None
        given = self.reading.transform(record) if self.reading.transform else record
        if given is None:
            return []
        several = list(given) if isinstance(given, list | tuple | Iterator) else [given]
        for one in several:
            if not isinstance(one, Mapping):
                raise DataError(f"`transform` returned a {type(one).__name__}; return a dict, a list of them or None")
        if filled:
            several = [records.without_nulls(dict(one), filled) for one in several]
        return [self._document(one, text, input_) for one in several]

    def _document(self, record: Record, text: Any, input_: Format) -> bytes:
        """Turn one record into a document. `text` is what its text field held before any transform."""
        field = self.reading.text_field
        # Shards that were made from another field may also hold one called "text", which is not their text.
        is_untouched = record.get("text") is text and text is not record.get(input_.text_field, text)
        if field == "text" and is_untouched:
            field = input_.text_field
        return self.to_document(record, field)

    def _report(self, error: BadRecord, origin: int, reader: Reader) -> None:
        if self.reading.on_error == "raise":
            where = ", ".join(self.locate(origin, reader))
            raise DataError(f'{where}: {error}. To pass over bad records, set on_error="skip".') from None
        if self.logs_bad_records and self._num_logged < _LOGGED_BAD_RECORDS:
            self._num_logged += 1
            log.warning("passing over %s: %s", ", ".join(self.locate(origin, reader)), shortened(str(error)))


def _are_documents(items: list[Any]) -> bool:
    return all(issubclass(kind, bytes | Composed) for kind in set(map(type, items)))


def _numbered(unit: int, input_: Format, chunks: Iterator[Chunk], reader: Reader) -> Iterator[RawChunk]:
    first = 0
    try:
        for chunk in chunks:
            reader.check()
            yield RawChunk(chunk, input_, unit, first)
            first += len(chunk.items)
    except (DataError, Missing) as error:
        error.unreadable = input_.name
        raise


def check_mostly_good(counts: Counter[str], where: str, least_bad: int) -> None:
    """Raise if most records are bad: skipping is for the odd one, so the settings or the files must be wrong."""
    if counts["bad_records"] >= least_bad and 2 * counts["bad_records"] > counts["records"]:
        raise DataError(
            f"{counts['bad_records']:,} of {counts['records']:,} records read from {where} are bad, "
            'which is too many to skip. Set on_error="raise" to see the first.'
        )


def nothing_kept(counts: Counter[str], where: str) -> DataError:
    fates = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)
    return DataError(
        f"{where} gave nothing to train on ({fates or 'no records'}). "
        "Check `where`, `transform`, `text_field`, `holdout`, `subsample` and `overflow`."
    )
