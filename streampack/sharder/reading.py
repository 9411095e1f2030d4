"""Divide a job's input into shares, one for each reading task, and read those in order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from math import ceil
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from streampack.core.tokens import offsets_of
from streampack.corpus import DocumentChunk, Documents
from streampack.corpus.documents import check_mostly_good, nothing_kept
from streampack.sharder.executors import Runner, Tasks
from streampack.storage import Reader

LEAST_TASKS = 16  # in each pass, so that a small corpus too is shared among cores
_LEAST_TASK_BYTES = 4 << 20
_UNITS_AHEAD = 16
_DOCUMENT_OVERHEAD_BYTES = 100  # what Python spends on holding one


class Share(NamedTuple):
    """A share is a run of units, and is small enough to send to another process."""

    documents: Documents
    units: range
    text_bytes: int  # an estimate

    def groups(self, most_bytes: int, counts: Counter[str]) -> Iterator[Iterator[DocumentChunk]]:
        """Divide the chunks into groups that would take about this much memory. A group is read as it is used."""
        for _, numbered in groupby(self._numbered(most_bytes, counts), itemgetter(0)):
            yield map(itemgetter(1), numbered)

    def _numbered(self, most_bytes: int, counts: Counter[str]) -> Iterator[tuple[int, DocumentChunk]]:
        group = num_bytes = 0
        with Reader() as reader:
            for first in self.units[::_UNITS_AHEAD]:
                numbers = range(first, min(self.units.stop, first + _UNITS_AHEAD))
                opened = [self.documents.open(unit, reader) for unit in numbers]
                for chunk in chain.from_iterable(opened):
                    counts.update(chunk.counts)
                    if num_bytes >= most_bytes:
                        group, num_bytes = group + 1, 0
                    if chunk.documents:
                        num_bytes += int(chunk.sizes.sum()) + _DOCUMENT_OVERHEAD_BYTES * len(chunk.documents)
                        yield group, chunk


def shares_of(documents: Documents, most_bytes: float) -> list[Share]:
    """Divide the input into shares of up to about this size. A unit that is larger stays whole."""
    units = documents.units
    sizes = np.full(len(units), units.text_bytes // len(units)) if units.sizes is None else units.sizes.astype(int)
    sizes += 1  # so that none is left out as empty
    worth_sharing = min(LEAST_TASKS, sizes.sum() // _LEAST_TASK_BYTES)
    count = max(ceil(sizes.sum() / most_bytes), worth_sharing, 1)
    runs = [range(*edges) for edges in pairwise(even_cuts(sizes, count))]
    return [
        Share(replace(documents, units=units.only(run)), run, int(sizes[run.start : run.stop].sum())) for run in runs
    ]


def add_counts(counts: Counter[str], more: dict[str, int]) -> None:
    """Add what became of some records, and stop a job early if most so far are bad."""
    counts.update(more)
    check_mostly_good(counts, "the input", least_bad=1000)


def check_outcome(counts: Counter[str], has_documents: bool) -> None:
    """Raise DataError if the whole input gave nothing, or was mostly bad."""
    check_mostly_good(counts, "the input", least_bad=1)
    if not has_documents:
        raise nothing_kept(counts, "the input")


def progress_bar(title: str, num_bytes: float) -> tqdm:
    return tqdm(desc=title, total=int(num_bytes), unit="B", unit_scale=True, leave=False, disable=None)


def with_progress(run: Runner, tasks: Tasks, sizes: Sequence[float], title: str) -> Iterator[Any]:
    with progress_bar(title, sum(sizes)) as bar:
        for result, size in zip(run(tasks), sizes, strict=True):
            bar.update(int(size))
            yield result


def even_cuts(sizes: np.ndarray, count: int) -> list[int]:
    """Give the edges of up to this many stretches of about the same total, none of which is empty."""
    offsets = offsets_of(sizes)
    middles = (offsets[:-1] + offsets[1:]) * count // (2 * max(1, offsets[-1]))
    filled = sizes.nonzero()[0]
    firsts = filled[np.unique(middles[filled], return_index=True)[1]].tolist()
    return [0, *firsts[1:], len(sizes)] if firsts else []
