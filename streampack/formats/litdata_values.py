"""Decode the values of LitData's samples, by the names of its serializers."""

from functools import partial
from typing import Any

import numpy as np

from streampack.formats.sample_columns import MEDIA, PICKLED, Decode, from_json, number

# By the numbers that LitData gives them. Those that are left out hold no plain numbers.
_NUMPY_DTYPES = dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "?")))
_TORCH_DTYPES = {
    **dict(enumerate(("f4", "f4", "f8", "f8", "c8", "c8", "c16", "c16", "f2", "f2"))),
    **dict(enumerate(("u1", "i1", "i2", "i2", "i4", "i4", "i8", "i8", "?", "u2"), start=11)),
}
_FLAT_ARRAYS = {"no_header_numpy": _NUMPY_DTYPES, "no_header_tensor": _TORCH_DTYPES}
_MEDIA = ("video", "audio", "image", "nifti", "mesh", "pdf", "tifffile", "pil", "jpeg", "jpeg_array")
_LAST_TAG = 32  # any later byte starts a JSON text


def decoder(encoding: str) -> Decode | str | None:
    kind, _, detail = encoding.partition(":")
    if kind not in _FLAT_ARRAYS:
        return _DECODERS.get(kind)
    dtype = _FLAT_ARRAYS[kind].get(int(detail)) if detail.isdecimal() else None
    return partial(np.frombuffer, dtype=dtype) if dtype else None


def _shaped_array(dtypes: dict[int, str], word: str, stored: bytes) -> np.ndarray:
    """Decode an array that starts with its type, its rank and its shape."""
    dtype, rank = np.frombuffer(stored, word, 2).tolist()
    shape = np.frombuffer(stored, word, rank, 8).tolist()
    return np.frombuffer(stored, dtypes[dtype], offset=8 + 4 * rank).reshape(shape)


class _Tagged:
    """This reads what LitData calls JSON: a binary form in which a byte before each value tells its type."""

    def __init__(self, stored: bytes) -> None:
        self._stored, self._at = stored, 0

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._stored):
            raise ValueError("it ends too soon")
        return self._stored[self._at - size : self._at]

    def _count(self) -> int:
        return int.from_bytes(self._take(4), "little")

    def _text(self) -> str:
        return self._take(self._count()).decode()

    def _numbers(self, dtype: str, count: int) -> np.ndarray:
        return np.frombuffer(self._take(count * np.dtype(dtype).itemsize), dtype)

    def value(self) -> Any:
        match tag := self._take(1)[0]:
            case 0:
                return from_json(self._take(self._count()))
            case 1:
                return [self._text() for _ in range(self._count())]
            case 2:
                return self._numbers("<i8", self._count())  # as in Arrow, these stay an array
            case 3 | 4:
                return self._numbers("<f8" if tag == 3 else "?", self._count()).tolist()
            case 5:
                return {self._text(): self.value() for _ in range(self._count())}
            case 6:
                num_rows = self._count()
                keys = [self._text() for _ in range(self._count())]
                return [{key: self.value() for key in keys} for _ in range(num_rows if keys else 0)]
            case 7 | 17:
                return self._text()
            case 8 | 18:
                return self._numbers("<i8", 1).item()
            case 9 | 19:
                return self._numbers("<f8", 1).item()
            case 10 | 20:
                return self._numbers("?", 1).item()
            case 11 | 16:
                return None
        raise ValueError(f"the tag {tag} is unknown")


_DECODERS: dict[str, Decode | str] = {
    "str": bytes.decode,
    "text": bytes.decode,
    "bytes": bytes,
    "file": bytes,
    "bool": number("?"),
    "int": number("<i8"),
    "float": number("<f8"),
    "numpy": partial(_shaped_array, _NUMPY_DTYPES, "<u4"),
    "tensor": partial(_shaped_array, _TORCH_DTYPES, ">u4"),
    "json": lambda stored: from_json(stored) if stored[0] > _LAST_TAG else _Tagged(stored).value(),
    "pickle": PICKLED,
    "graph": PICKLED,
    **dict.fromkeys(_MEDIA, MEDIA),
}
