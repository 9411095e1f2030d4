"""Arrays in few bytes, to send between processes. They are plain bytes, which pickle far sooner than arrays."""

import numpy as np

_MOST_CHANGED = 1 / 8
_FEW_BYTES = 4 << 10

# Its type and shape, the type and bytes of some values, and their places if they are not all of them.
Compact = tuple[str, tuple[int, ...], str, bytes, bytes | None]


def compact(array: np.ndarray, like: np.ndarray | None = None) -> Compact:
    """Keep an array's values in a narrow type, or only those that differ from `like`, which the receiver has."""
    values, places = array, None
    if array.nbytes > _FEW_BYTES and array.dtype.kind in "iu":
        places = None if like is None else _few_differences(array, like)
        values = _narrowed(array) if places is None else array.take(places)
    return (
        array.dtype.str,
        array.shape,
        values.dtype.str,
        values.tobytes(),
        None if places is None else places.tobytes(),
    )


def expanded(sent: Compact, like: np.ndarray | None = None) -> np.ndarray:
    dtype, shape, narrow, data, places = sent
    values = np.frombuffer(data, narrow)
    if places is None or like is None:
        return values.astype(dtype).reshape(shape)
    array = like.astype(dtype).reshape(shape)
    array.put(np.frombuffer(places, np.intp), values)
    return array


def _few_differences(array: np.ndarray, like: np.ndarray) -> np.ndarray | None:
    if like.size != array.size:  # the shapes may differ, as those of a flat batch's ids and of its rows do
        return None
    differs = array.reshape(-1) != like.reshape(-1)
    return differs.nonzero()[0] if np.count_nonzero(differs) <= _MOST_CHANGED * array.size else None


def _narrowed(array: np.ndarray) -> np.ndarray:
    bits = int(np.bitwise_or.reduce(array, axis=None))  # negative if any value is
    if 0 <= bits < 2**16:
        return array.astype(np.uint8 if bits < 2**8 else np.uint16)
    return array.astype(np.int32) if array.min() >= -(2**31) and array.max() < 2**31 else array
