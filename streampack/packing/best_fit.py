"""Fill each row with the largest pieces that still fit, chosen from a slice of several hundred rows.

The price: a lane holds that many rows, so its memory grows with `seq_len`.
"""

from bisect import bisect_right

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import offsets_of, ranges
from streampack.packing.base import SLICE_BYTES, PackContext, Positive, RowSpec
from streampack.packing.whole import BYTES_PER_TOKEN, Pieces, WholeDocuments

_ROWS_PER_SLICE = 768
_MOST_SLICE_BYTES = 32 << 20


class BestFit(WholeDocuments, tag="best_fit", frozen=True):
    """This packing fills rows with whole documents, chosen to leave the least padding."""

    max_docs: Positive | None = None

    def identity(self) -> dict[str, object]:
        return {"kind": "best_fit", "overflow": self.overflow, "max_docs": self.max_docs}

    @property
    def needs_whole_slice(self) -> bool:
        return True

    def slice_bytes(self, spec: RowSpec) -> int:
        return int(np.clip(_ROWS_PER_SLICE * spec.seq_len * BYTES_PER_TOKEN, SLICE_BYTES, _MOST_SLICE_BYTES))

    def arrange(self, pieces: Pieces, extra: int, capacity: int, context: PackContext) -> tuple[Pieces, np.ndarray]:
        by_size = np.argsort(pieces.lengths, kind="stable")
        rows = _assign(pieces.lengths[by_size] + extra, capacity, self.max_docs or capacity)
        # Rows come out from the longest pieces to the shortest, which is no order to train in.
        rows = keyed.permutation(keyed.key(context.key, context.first_tick), rows.max(initial=-1) + 1)[rows]
        return pieces.take(by_size[np.argsort(rows, kind="stable")]), offsets_of(np.bincount(rows))


def _assign(sorted_sizes: np.ndarray, capacity: int, most: int) -> np.ndarray:
    """Choose each piece's row. Pieces of one size are taken together, so short documents cost no loop each."""
    distinct = np.unique(sorted_sizes, return_index=True, return_counts=True)
    sizes, firsts, counts = (column.tolist() for column in distinct)
    takes = []  # each is a first piece, how many from there, and their row
    row = 0
    while sizes:
        room, places = capacity, most
        while places and (index := bisect_right(sizes, room) - 1) >= 0:
            number = min(counts[index], room // sizes[index], places)
            room -= number * sizes[index]
            places -= number
            counts[index] -= number
            takes.append((firsts[index] + counts[index], number, row))
            if not counts[index]:
                del sizes[index], firsts[index], counts[index]
        row += 1
    starts, numbers, taken_rows = np.array(takes, np.int64).reshape(-1, 3).T
    rows = np.empty(len(sorted_sizes), np.int64)
    rows[ranges(starts, numbers)] = np.repeat(taken_rows, numbers)
    return rows
