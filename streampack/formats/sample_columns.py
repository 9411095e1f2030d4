"""MDS and LitData store a sample as its columns' bytes, end to end, after the sizes of those that vary."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from streampack.core.records import BadRecord

PICKLED = "pickled, and streampack never unpickles"
MEDIA = "an image or other media, which streampack does not decode"

Decode = Callable[[bytes], Any]


class Leaf(NamedTuple):
    """A leaf is one stored value of each sample. A nested column has several."""

    path: tuple[str | int, ...]  # its column's name, and then its keys and places inside that
    decode: Decode | str  # or else why it cannot be decoded
    size: int | None = None  # None if each sample says


class Samples(Protocol):
    """These are some consecutive samples of a file, whose columns are decoded only when asked for."""

    count: int
    names: list[str]
    undecodable: dict[str, str]  # the reason, by the column's name

    def values(self, name: str) -> list[Any]:
        """Decode a column. A BadRecord stands for a value that cannot be decoded."""

    def texts(self, name: str) -> list[bytes] | None:
        """Give a column as it is stored if it is all valid UTF-8, and else None."""


class StoredSamples:
    """These samples lie in `data` between `edges`. With `has_sizes` off, each is one value and nothing else."""

    def __init__(self, data: bytes, edges: np.ndarray, leaves: list[Leaf], has_sizes: bool) -> None:
        self._data, self._leaves = data, leaves
        self.count = len(edges) - 1
        self.names = list(dict.fromkeys(str(leaf.path[0]) for leaf in leaves))
        self.undecodable = {str(leaf.path[0]): leaf.decode for leaf in leaves if isinstance(leaf.decode, str)}
        self._bounds = _bounds(data, edges, leaves) if has_sizes else np.stack([edges[:-1], edges[1:]])

    def _stored(self, number: int) -> list[bytes]:
        starts, stops = self._bounds[number : number + 2].tolist()
        return [self._data[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def values(self, name: str) -> list[Any]:
        return self._below((name,))

    def _below(self, path: tuple[str | int, ...]) -> list[Any]:
        inside = {number: leaf for number, leaf in enumerate(self._leaves) if leaf.path[: len(path)] == path}
        number, first = next(iter(inside.items()))
        if first.path == path:
            assert callable(first.decode)
            return [decoded(first.decode, stored, str(path[0])) for stored in self._stored(number)]
        keys = list(dict.fromkeys(leaf.path[len(path)] for leaf in inside.values()))
        rows = zip(*(self._below((*path, key)) for key in keys), strict=True)
        is_list = isinstance(keys[0], int)
        return [fault_among(row) or (list(row) if is_list else dict(zip(keys, row, strict=True))) for row in rows]

    def texts(self, name: str) -> list[bytes] | None:
        if Leaf((name,), bytes.decode) not in self._leaves:
            return None
        texts = self._stored(self._leaves.index(Leaf((name,), bytes.decode)))
        try:
            for text in texts:
                text.decode()
        except UnicodeError:
            return None
        return texts


def _bounds(data: bytes, edges: np.ndarray, leaves: list[Leaf]) -> np.ndarray:
    """Find where each leaf starts in each sample, with a row for a leaf, and one more for where the last ends."""
    varying = [number for number, leaf in enumerate(leaves) if leaf.size is None]
    head_bytes = 4 * len(varying)
    if (np.diff(edges) < head_bytes).any():
        raise EOFError("a sample is too short for its columns")
    sizes = np.tile([0, *(leaf.size or 0 for leaf in leaves)], (len(edges) - 1, 1))
    sizes[:, 0] = edges[:-1] + head_bytes
    heads = np.frombuffer(data, np.uint8)[edges[:-1, None] + np.arange(head_bytes)]
    sizes[:, 1:][:, varying] = heads.view("<u4")
    bounds: np.ndarray = sizes.cumsum(axis=1).T
    if (bounds[-1] != edges[1:]).any():
        raise EOFError("a sample's columns do not add up to its size")
    return bounds


def decoded(decode: Decode, stored: bytes, name: str) -> Any:
    try:
        return decode(stored)
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        return BadRecord(f"`{name}` cannot be decoded ({error})")


def fault_among(values: tuple[Any, ...]) -> BadRecord | None:
    return next((value for value in values if type(value) is BadRecord), None)


def number(dtype: str) -> Decode:
    return lambda stored: np.frombuffer(stored, dtype).item()


def from_json(stored: bytes) -> Any:
    try:
        return msgspec.json.decode(stored)
    except ValueError:  # Python writes NaN and lone surrogates, which are not JSON
        return json.loads(stored)
