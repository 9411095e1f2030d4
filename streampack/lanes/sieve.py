"""Put a buffer that is already full through the filters of a later stage.

Documents do not keep their records' fields, so a new `where` reads the buffer's chunks once more.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from streampack.corpus import Documents
from streampack.corpus.filters import Filters
from streampack.corpus.stripes import Stripe
from streampack.storage import Reader


class Taken(NamedTuple):
    """A buffer took these consecutive chunks of one unit."""

    first: int
    origins: list[np.ndarray]  # of each chunk's documents


class Sieve:
    """A sieve knows where one buffer's documents came from, and which filters they have passed."""

    def __init__(self, documents: Documents, stripe: Stripe, filters: Filters, reader: Reader) -> None:
        self.taken: dict[int, Taken] = {}  # by unit
        self._documents = documents
        self._stripe = stripe
        self._passed = filters
        self._reader = reader
        self._latest: tuple[Filters, list[np.ndarray]] = filters, []  # which serves all of the buffer's slices

    def rejected(self, filters: Filters) -> list[np.ndarray]:
        """Give the origins of the documents that these filters leave out."""
        if filters != self._latest[0]:
            self._latest = filters, [origins for unit in self.taken for origins in self._rejected_of(unit, filters)]
        return self._latest[1]

    def _rejected_of(self, unit: int, filters: Filters) -> Iterator[np.ndarray]:
        documents, (first, taken) = self._documents, self.taken[unit]
        if filters.excludes(documents.units.find(unit)[0].name):
            yield from taken
        elif filters.where != self._passed.where:
            chunks = islice(documents.chunks(unit, self._reader), first, None)
            for origins, raw in zip(taken, chunks, strict=False):
                yield np.setdiff1d(origins, documents.of_chunk(raw, self._reader, self._stripe, filters).origins)
