"""These helpers work on the JSON values that a record's conversation is made of."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from streampack.core.records import MISSING, BadRecord

Message = dict[str, Any]

RESULTS = "tool_responses"  # tools' results inside the assistant's own message, as Gemma 4 takes them
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")


def plain(value: Any) -> Any:
    """Copy a value into the types that JSON would give, since pandas has arrays for lists and NaN for null."""
    kind = type(value)
    if kind is str or value is None:
        return value
    if kind is dict or (kind is not list and isinstance(value, Mapping)):
        return {name: inner if type(inner) is str else plain(inner) for name, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    is_null = value is MISSING or kind.__name__ == "NAType" or (isinstance(value, float) and value != value)
    return None if is_null else value


def parsed(value: Any, what: str) -> Any:
    """Decode a value if it is a text, since a table's cell, or a column of varying structure, holds JSON as text."""
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value) if value.strip() else None
    except ValueError, UnicodeError:
        raise BadRecord(f"{what} is a text that is not JSON: {value!r:.100}") from None


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for inner in value.values():
            yield from strings_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from strings_in(inner)


def refuse_media(fields: Mapping[str, Any]) -> None:
    for name in filter(fields.__contains__, MEDIA_FIELDS):
        if plain(fields[name]) not in (None, [], ""):
            raise BadRecord(f"it has `{name}`, and streampack trains on text alone, not on images, video or audio")


def is_bare_json(message: Message) -> bool:
    """Tell whether a message is a tool's result that ends in no text or key, such as an empty list or a number."""
    last = message.get("content", "")
    while isinstance(last, list) and last:
        last = last[-1]
    return not isinstance(last, str) and not (isinstance(last, dict) and last)
