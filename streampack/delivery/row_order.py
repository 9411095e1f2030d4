"""Choose which of a lane's rows goes to which of its slots, within one window.

The rows are sorted by a key, and the slots by a draw for their step. All lanes share that draw, so under
`balanced`, where the key is a row's cost, they all give their costly rows to the same steps.
"""

import numpy as np

from streampack.core import keyed
from streampack.core.tokens import PADDING, SEGMENT
from streampack.schedule.mixing import slot_numbers


def attention_costs(rows: np.ndarray) -> np.ndarray:
    """Sum the squares of the segments' lengths in each row. Padding costs nothing."""
    rows = rows.astype(np.uint32, copy=False)  # a trace keeps its numbers above the flags
    is_start = rows >= SEGMENT
    is_start[:, 0] = True
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=rows.size)
    numbers, columns = np.divmod(starts, rows.shape[1])
    lengths[rows[numbers, columns] & PADDING != 0] = 0
    return np.add.reduceat(lengths * lengths, np.flatnonzero(columns == 0))


def destinations(key: int, steps: np.ndarray, slots: np.ndarray, epochs: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """For each of a lane's rows, give the number of the row whose step and slot it takes.

    The arrays describe the rows in the stream's own order. Rows of equal cost are shuffled. A row trades
    only with those of its epoch, so that a lane still shows all of its text before it repeats any.
    """
    row_draws = keyed.hashes(keyed.key(key, "rows"), slot_numbers(steps, slots))
    step_draws = keyed.hashes(key, steps)
    found = np.empty(len(steps), np.int64)
    found[np.lexsort((row_draws, costs, epochs))] = np.lexsort((step_draws, epochs))
    return found
