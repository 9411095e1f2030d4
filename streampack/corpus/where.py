"""Test the conditions of `where`. A value and an operand of different types are compared as what they spell.

Where one cannot be read as the other's kind, that is an error, and never a reason to keep or drop.
"""

import math
import operator
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from streampack.core import records
from streampack.core.records import MISSING, BadRecord, Record
from streampack.errors import DataError

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMERAL = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_TRUTH = {"true": 1, "false": 0}
_EXACT_FLOATS = 2**53  # from here on, a float stands for several integers
_LARGEST_SINGLE = float(np.finfo(np.float32).max)
_LISTS = (list, tuple, set, frozenset)

# Reads a value as one kind of thing, so that it can be compared. Raises ValueError.
Kind = Callable[[Any], Any]


def _as_is(value: Any) -> Any:
    return value


def _as_number(value: Any) -> int | float:
    if isinstance(value, str):
        try:
            return int(value)
        except ValueError:
            word = value.strip().lower()
            return _TRUTH[word] if word in _TRUTH else float(word)
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, int | float):
        return value
    raise ValueError


def _as_moment(value: Any) -> datetime:
    """Read a value as a moment in time. A time with no zone is in UTC."""
    if isinstance(value, str):
        value = datetime.fromisoformat(value.strip())
    if not isinstance(value, date):
        raise ValueError
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _as_day(value: Any) -> date:
    return _as_moment(value).date()


def _is_day(operand: Any) -> bool:
    if isinstance(operand, str):
        return len(operand.strip()) <= len("2020-01-31")
    return not isinstance(operand, datetime)


def _common_kind(value_type: type, operand: Any) -> Kind | None:
    """Choose how to compare values of a type with an operand, or give None if they cannot be compared."""
    types = (value_type, type(operand))
    if any(issubclass(own, date) for own in types):
        return _as_day if _is_day(operand) else _as_moment  # noon on a day is on that day
    if any(issubclass(own, int | float | Decimal) for own in types):
        return _as_number
    return _as_is if issubclass(value_type, type(operand)) else None


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _rounded_to_single(number: Any) -> Any:
    """Give what a float32 column holds where this number was written."""
    is_fraction = isinstance(number, float) and abs(number) < _LARGEST_SINGLE and not number.is_integer()
    return float(np.float32(number)) if is_fraction else number


class Condition:
    """A condition is one `[field, operator, value]` of `where`."""

    def __init__(self, field: str, name: str, operand: Any) -> None:
        self._field = field
        self._name = name
        self._operand = operand
        self._is_list = name in ("in", "not in")
        self._operands = [_plain(one) for one in (operand if self._is_list else [operand])]
        self._matching: dict[type, dict[Kind, set[Any]]] = {}

    def holds(self, record: Record, has_nulls: bool) -> bool:
        """Test a record. As in SQL, a missing or null field meets no condition, other than being null."""
        value = records.lookup(record, self._field)
        if type(value) not in (str, int, float):
            value = _plain(value)
        if self._is_null(value, has_nulls):
            return self._name in ("==", "in") and self._has_null
        try:
            if self._name in _ORDERINGS:
                return self._is_in_order(value)
            return self._matches(value) == (self._name in ("==", "in"))
        except ValueError, ArithmeticError:
            # One odd cell may be skipped as a bad record. Any other type of value would be the whole column's.
            error = BadRecord if isinstance(value, str) else DataError
            condition = f"{self._field} {self._name} {self._operand!r:.200}"
            raise error(
                f"`where` cannot tell whether {condition}, for it is {value!r:.80}. "
                "Give a value of the field's own type, or filter with `transform`"
            ) from None

    def _is_null(self, value: Any, has_nulls: bool) -> bool:
        if isinstance(value, str) and not value.strip():
            return not self._has_text and not (has_nulls and self._has_null)
        return value is MISSING or value is None

    @cached_property
    def _has_null(self) -> bool:
        return any(operand is None for operand in self._operands)

    @cached_property
    def _has_text(self) -> bool:
        is_numeral = self._name in _ORDERINGS and _NUMERAL.fullmatch(str(self._operand))
        return not is_numeral and (not self._operands or any(isinstance(one, str) for one in self._operands))

    @cached_property
    def _has_long_integer(self) -> bool:
        integers = [one for one in self._operands if isinstance(one, int) or str(one).lstrip("-").isdecimal()]
        return any(abs(int(one)) >= _EXACT_FLOATS for one in integers)

    def _is_in_order(self, value: Any) -> bool:
        operand = self._operands[0]
        kind = _common_kind(type(value), operand)
        if kind is _as_is and isinstance(value, str) and _NUMERAL.fullmatch(operand) and _NUMERAL.fullmatch(value):
            kind = _as_number  # "900" is less than "1000"
        if kind is None or isinstance(value, dict):
            raise ValueError
        value, operand = kind(value), kind(operand)
        if isinstance(value, float) and abs(value - operand) < abs(value) / 2**23:
            operand = value if value == _rounded_to_single(operand) else operand
        return bool(_ORDERINGS[self._name](value, operand))

    def _matches(self, value: Any) -> bool:
        """Tell whether a value equals any of the operands. A list is `in` them if any of its elements is."""
        if isinstance(value, (*_LISTS, dict)):
            return self._collection_matches(value)
        if type(value) not in self._matching:
            self._matching[type(value)] = self._operands_by_kind(type(value))
        is_comparable = self._operands in ([], [None])
        for kind, operands in self._matching[type(value)].items():
            try:
                read = kind(value)
            except ValueError:
                continue
            if isinstance(read, float) and _EXACT_FLOATS <= abs(read) < math.inf and self._has_long_integer:
                raise ValueError  # it has lost the digits that would tell
            if read in operands:
                return True
            is_comparable = True
        if not is_comparable:
            raise ValueError
        return False

    def _collection_matches(self, value: Any) -> bool:
        if self._is_list and not isinstance(value, dict) and not any(isinstance(o, _LISTS) for o in self._operands):
            return any(self._matches(_plain(element)) for element in value if element is not None)
        if self._operands == [None]:
            return False
        alike = [one for one in self._operands if isinstance(one, dict if isinstance(value, dict) else _LISTS)]
        if not alike:
            raise ValueError
        if isinstance(value, dict):
            return value in alike
        return any(_are_equal_lists(list(value), list(operand)) for operand in alike)

    def _operands_by_kind(self, value_type: type) -> dict[Kind, set[Any]]:
        found: dict[Kind, set[Any]] = {}
        for operand in self._operands:
            kind = _common_kind(value_type, operand)
            if kind is None:
                continue
            try:
                read = kind(operand)
            except ValueError:
                continue
            found.setdefault(kind, set()).update((read, _rounded_to_single(read)))
        return found


def _are_equal_lists(values: list[Any], operands: list[Any]) -> bool:
    if len(values) != len(operands):
        return False
    pairs = zip(values, operands, strict=True)
    return all(Condition("element", "==", operand).holds({"element": value}, True) for value, operand in pairs)
