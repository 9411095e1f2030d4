"""Glance at a source at construction. Every rank reads the same chunks, so all of them stop or none does."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from streampack.core import keyed
from streampack.corpus import DocumentChunk
from streampack.corpus.documents import RawChunk
from streampack.corpus.filters import Filters
from streampack.errors import DataError, Missing, StorageError
from streampack.lanes.source import Source
from streampack.storage import Reader


class WrongCondition(DataError):
    """A phase's `where` fails on records that are good without it."""


class Glance:
    """A glance reads a source's units in a fixed random order, and through some filters."""

    def __init__(self, source: Source, filters: Filters, reader: Reader) -> None:
        self._documents = replace(source.documents, logs_bad_records=False)
        self._filters = filters
        self._reader = reader
        self.num_faults = 0

    def units(self) -> Iterator[int]:
        units, key = self._documents.units, keyed.key("defaults")
        order = (keyed.permuted(key, len(units), position) for position in range(len(units)))
        return (unit for unit in order if not self._filters.excludes(units.find(unit)[0].name))

    def chunks(self, unit: int, first: int = 0) -> Iterator[tuple[RawChunk, DocumentChunk]]:
        """Give a unit's chunks from `first` on. A fault in the data ends them, and is left for the run to report."""
        try:
            for raw in islice(self._documents.chunks(unit, self._reader), first, None):
                yield raw, self._filtered(raw)
        except Exception as error:
            is_passing = isinstance(error, StorageError) and not isinstance(error, Missing)
            if is_passing or isinstance(error, WrongCondition):  # another rank's read may have worked
                raise
            self.num_faults += 1

    def _filtered(self, raw: RawChunk) -> DocumentChunk:
        try:
            return self._documents.of_chunk(raw, self._reader, filters=self._filters)
        except DataError as error:
            self._documents.of_chunk(raw, self._reader)  # which raises if the records are at fault
            raise WrongCondition(str(error)) from None
