"""Formats give records, and lanes hold documents.

A record is a dict. A document is bytes, which are compact and have a size: UTF-8 text, token ids, or what
an objective chose to keep of a record. Two kinds only stand for bytes, which saves work: a token file's
are views of its ids, and a conversation's is `Composed`.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from streampack.errors import DataError

MAX_DOCUMENT_BYTES = 256 << 20
MISSING: Any = object()
# A record with one of these has something to train on, even without a text.
OTHER_CONTENT = ("messages", "conversations", "completion", "instruction", "chosen", "input_ids")
CHAT_FIELDS = frozenset(("messages", "conversations", "completion", "instruction"))
# The counts of records that were read and gave no document.
PASSED_OVER = ("filtered_records", "empty_records", "bad_records")

Record = dict[str, Any]


class BadRecord(Exception):
    """This error is raised for one record, or given in its place. The record's neighbours can still be read."""


class Composed(msgspec.Struct, gc=False):
    """An objective keeps such a document in parts. It stands for bytes of this size."""

    size: int

    def __len__(self) -> int:
        return self.size


def too_large(where: str) -> DataError:
    return DataError(
        f"{where}: a document is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB. Cut it into smaller ones; "
        'for plain text, set `document` to "paragraph" or "line".'
    )


def lookup(record: Any, field: str) -> Any:
    """Find a field by its name, its name in another letter case, or a dotted path. Give MISSING if there is none."""
    if type(record) is not dict and not isinstance(record, Mapping):
        return MISSING
    if field in record:
        return record[field]
    alike = _alike(tuple(record), field)
    if len(alike) > 1:
        raise BadRecord(f"`{field}` could mean any of {list(alike)}; give its exact name")
    if alike:
        return record[alike[0]]
    outer, dot, inner = field.partition(".")
    return lookup(lookup(record, outer), inner) if dot else MISSING


@lru_cache(1024)
def _alike(names: tuple[Any, ...], field: str) -> tuple[Any, ...]:
    return tuple(name for name in names if str(name).lower() == field.lower())


def has_content(record: Any, text_field: str) -> bool:
    """Tell whether a record has a field that could be trained on."""
    if not isinstance(record, dict):
        return False
    if text_field in record or not record.keys().isdisjoint(OTHER_CONTENT):
        return True
    try:
        return lookup(record, text_field) is not MISSING
    except BadRecord:  # there are several
        return True


def null_keys(values: Iterable[Any]) -> set[Any]:
    """Give the keys that hold a null in any object inside these values."""
    found = set()
    waiting = list(values)
    for value in waiting:
        if isinstance(value, dict):
            for key, inner in value.items():
                if inner is None:
                    found.add(key)
                elif type(inner) is not str:
                    waiting.append(inner)
        elif _holds_objects(value):
            waiting.extend(value)
    return found


def guess_filled_nulls(record: Record) -> set[Any]:
    """Give a record's null keys if it seems to be a table's row, where its origin is unknown.

    The sign is a null in a message that is not the assistant's, which nobody writes by hand.
    """
    items = (item for value in record.values() if type(value) is list for item in value if type(item) is dict)
    roles = (item.get("role", item.get("from")) for item in items if None in item.values())
    return null_keys(record.values()) if any(role not in (None, "assistant") for role in roles) else set()


def without_nulls(value: Any, keys: set[Any]) -> Any:
    """Copy a value without those of these keys that hold a null, at any depth."""
    if isinstance(value, dict):
        kept = (key for key, inner in value.items() if inner is not None or key not in keys)
        return {key: without_nulls(value[key], keys) for key in kept}
    return [without_nulls(inner, keys) for inner in value] if _holds_objects(value) else value


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


def require(record: Record, field: str, setting: str) -> Any:
    value = lookup(record, field)
    if value is MISSING:
        raise BadRecord(no_such_field(field, setting, list(record)))
    return value


def no_such_field(field: str, setting: str, fields: list[str]) -> str:
    remedy = f"set `{setting}` to one of them"
    names = {str(name).lower() for name in fields}
    if setting == "text_field" and names >= {"chosen", "rejected"}:
        remedy = f'these look like preference pairs, so set objective="preference", or else {remedy}'
    elif setting == "text_field" and names & CHAT_FIELDS:
        remedy = f'these look like conversations, so set objective="chat", or else {remedy}'
    return f"there is no field `{field}`, only {fields[:40]}; {remedy}"


def is_whole(text: str) -> bool:
    """Tell whether a text has no half of a surrogate pair, and so can be UTF-8."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False


def as_utf8(value: Any, field: str) -> bytes:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:  # half of a surrogate pair
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
    if isinstance(value, bytes):
        return as_utf8(decoded(value, "utf-8"), field)
    raise BadRecord(f"`{field}` is {'null' if value is None else type(value).__name__}, not a string")


def decoded(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        raise BadRecord(f"{error}; if the file is not {encoding}, set `encoding`") from None
