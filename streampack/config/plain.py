"""Turn settings as scripts hand them over into plain Python values."""

import os
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np

_COUNT = re.compile(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?) ?([KMBGT]?)", re.IGNORECASE)
_POWERS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def plain(value: Any, is_condition: bool = False) -> Any:
    """Convert any mapping, sequence, path or numpy value, at any depth. Other objects stay as they are."""
    if isinstance(value, np.generic):
        # States know the value in a condition by its repr, and `where` reads numpy's itself.
        return value if is_condition else value.item()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return str(np.dtype(value))
    if isinstance(value, Enum) and not is_condition:
        return plain(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {plain(name): plain(inner, is_condition or name == "where") for name, inner in value.items()}
    if isinstance(value, tuple):  # a named one is an object, such as a store's credentials
        return tuple(plain(inner, is_condition) for inner in value) if type(value) is tuple else value
    if hasattr(value, "__array__"):  # numpy's, pandas' or torch's
        array = np.asarray(value)
        return plain((array.astype("datetime64[us]") if array.dtype.kind == "M" else array).tolist(), is_condition)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return [plain(inner, is_condition) for inner in value]
    return value


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the settings that are None, as a flag is that was not given."""
    return {name: value for name, value in settings.items() if value is not None}


def as_count(value: Any) -> Any:
    """Read a number that is written like 10B or 1.5M. Anything else stays as it is."""
    if not isinstance(value, str) or not (found := _COUNT.fullmatch(value.strip())):
        return value
    number = Decimal(found[1]).scaleb(_POWERS[found[2].upper()])
    return int(number) if number == int(number) else value
