"""Choose which source fills each slot of a step."""

import numpy as np

from streampack.core import keyed

_STEP_SHIFT = 24  # leaves room for any slot's number


def slot_numbers(steps: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Give each slot of a run a number of its own, to draw from."""
    return (steps << _STEP_SHIFT) + slots


def rows_by_source(key: int, weights: np.ndarray, steps: np.ndarray, size: int) -> np.ndarray:
    """Count the rows as [steps, sources]. Evenly spaced points give each source its share to within a row."""
    edges = np.cumsum(weights, axis=1)
    totals = edges[:, -1:]
    offsets = keyed.spread(key, steps)[:, None]
    stops = np.ceil(edges / totals * size - offsets).astype(np.int64).clip(0, size)
    stops[edges == totals] = size
    return np.diff(stops, prepend=0)


def sources_of_slots(key: int, rows: np.ndarray, steps: np.ndarray, size: int) -> np.ndarray:
    """Shuffle each step's rows over its slots, and return their sources as [steps, slots]."""
    sources = np.tile(np.arange(rows.shape[1]), len(steps))
    in_order = np.repeat(sources, rows.ravel()).reshape(-1, size)
    order = np.argsort(keyed.hashes(key, slot_numbers(steps[:, None], np.arange(size))), axis=1)
    return np.take_along_axis(in_order, order, axis=1)
