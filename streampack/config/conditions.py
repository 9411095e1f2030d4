"""Read the conditions of `where` from any of their spellings, such as `lang == en and score >= 3`."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args

from streampack.config.plain import plain
from streampack.errors import ConfigError

Operator = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]
Conditions = list[tuple[str, Operator, Any]]

_CONDITION = re.compile(r"\s*(\S+?)(\s*(?:[=!<>]=|[<>=])\s*|\s+(?:not\s+)?in\s+)(.*\S)\s*", re.IGNORECASE)
_QUOTED_OR_AND = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|(?P<and>\s+and\s+|&&)""", re.IGNORECASE)
_MORE_THAN_A_VALUE = re.compile(r"""^["'\[(\u2018-\u201f]|[<>=&|,;]|\s(?i:and|or|in|#)(\s|$)|^(None|NULL)$""")


def as_conditions(where: Any) -> Any:
    """Give each condition as a field, an operator and a value. What is malformed is left for the schema to refuse."""
    if isinstance(where, Mapping):  # a phase's, by source
        return {name: as_conditions(own) for name, own in where.items() if own is not None}
    if isinstance(where, str) or _is_one_condition(where):
        where = [where]
    if not isinstance(where, list | tuple):
        return where
    conditions: list[Any] = []
    for entry in where:
        if isinstance(entry, str):
            conditions += map(_parsed, _joined_by_and(entry) if entry else ())
        else:
            conditions.append([*plain(entry[:2]), entry[2]] if _is_one_condition(entry) else entry)
    return conditions


def _is_one_condition(where: Any) -> bool:
    return isinstance(where, list | tuple) and len(where) == 3 and where[1] in get_args(Operator)


def _joined_by_and(text: str) -> Iterator[str]:
    start = 0
    for found in _QUOTED_OR_AND.finditer(text):
        if found["and"]:
            yield text[start : found.start()]
            start = found.end()
    yield text[start:]


def _parsed(text: str) -> list[Any]:
    found = _CONDITION.fullmatch(text)
    if not found or found[1].startswith("("):
        raise _unreadable(text)
    operator = " ".join(found[2].lower().split())
    return [found[1], "==" if operator == "=" else operator, _value(found[3], text)]


def _value(spelled: str, condition: str) -> Any:
    with suppress(ValueError):
        return json.loads(spelled)
    if re.fullmatch("'[^']*'", spelled):
        return spelled[1:-1]
    if spelled.startswith(("[", "(")):
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(spelled)
    if _MORE_THAN_A_VALUE.search(spelled):
        raise _unreadable(condition)
    return spelled


def _unreadable(condition: str) -> ConfigError:
    return ConfigError(
        f"where: {condition!r:.200} is not like 'score >= 3' or 'lang in [\"en\", \"de\"]'. Join conditions with "
        "`and`, use `in` in place of `or` and `null` for no value, and put a text that holds such words or signs in "
        "double quotes."
    )
