"""Fill each row with the largest pieces that still fit, chosen from a slice of several hundred rows.

The price: a lane holds that many rows, so its memory grows with `seq_len`.
"""

from bisect import bisect_right

import numpy as np

from streampack import keyed
from streampack.packing.base import Frame, Positive, Setting
from streampack.packing.whole import BYTES_PER_TOKEN, Pieces, WholeDocuments
from streampack.tokens import offsets_of, ranges

_ROWS_PER_SLICE = 768
_MOST_SLICE_BYTES = 32 << 20


class BestFit(WholeDocuments, tag="best_fit", frozen=True):
    max_docs: Positive | None = None

    def identity(self) -> dict[str, object]:
        return {"kind": "best_fit", "overflow": self.overflow, "max_docs": self.max_docs}

    def slice_bytes(self, frame: Frame) -> int:
        return int(np.clip(_ROWS_PER_SLICE * frame.seq_len * BYTES_PER_TOKEN, 512 << 10, _MOST_SLICE_BYTES))

    def arrange(self, pieces: Pieces, extra: int, capacity: int, setting: Setting) -> tuple[Pieces, np.ndarray]:
        by_size = np.argsort(pieces.lengths, kind="stable")
        rows = _assign(pieces.lengths[by_size] + extra, capacity, self.max_docs or capacity)
        # Rows come out from the longest pieces to the shortest, which is no order to train in.
        rows = keyed.permutation(keyed.key(setting.key, setting.first_tick), rows.max(initial=-1) + 1)[rows]
        return pieces.take(by_size[np.argsort(rows, kind="stable")]), offsets_of(np.bincount(rows))


def _assign(sorted_sizes: np.ndarray, capacity: int, most: int) -> np.ndarray:
    """Each piece's row. Pieces of one size are taken together, so short documents cost no loop each."""
    sizes, firsts, counts = (
        column.tolist() for column in np.unique(sorted_sizes, return_index=True, return_counts=True)
    )
    takes, row = [], 0
    while sizes:
        room, places = capacity, most
        while places and (index := bisect_right(sizes, room) - 1) >= 0:
            number = min(counts[index], room // sizes[index], places)
            room, places = room - number * sizes[index], places - number
            counts[index] -= number
            takes.append((firsts[index] + counts[index], number, row))
            if not counts[index]:
                del sizes[index], firsts[index], counts[index]
        row += 1
    starts, numbers, taken_rows = np.array(takes, np.int64).reshape(-1, 3).T
    rows = np.empty(len(sorted_sizes), np.int64)
    rows[ranges(starts, numbers)] = np.repeat(taken_rows, numbers)
    return rows
