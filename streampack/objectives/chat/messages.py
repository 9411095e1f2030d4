"""Convert a message, a tool or a call from however it was saved to what transformers' templates expect."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from streampack.core import records
from streampack.core.records import MISSING, BadRecord, is_whole

Message = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LOSS_MARKS = ("weight", "train", "training", "loss")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_SPOKEN_ROLES = {**_ROLES, **{role: role for role in ("system", "user", "assistant", "tool")}}
_PLAIN_WORD = re.compile(r"[\w -]{1,40}")
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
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


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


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


def usual_message(item: Any) -> Message | None:
    """Convert a message that is only a known role and a text. Give None for any other, which needs `to_message`."""
    if type(item) is not dict or len(item) != 2:
        return None
    if "from" in item:
        role, content = item["from"], item.get("value")
    else:
        role, content = item.get("role"), item.get("content")
    if type(role) is not str or type(content) is not str:
        return None
    if role in _SPOKEN_ROLES and is_whole(content):
        return {"role": _SPOKEN_ROLES[role], "content": content}
    return None


def to_message(item: Any, keeps_nulls: bool) -> tuple[Message, bool | None]:
    """Convert any saved message, and say whether it is marked to be learnt, or give None for that if it has no mark.

    The item must be a `plain` copy, as it may be changed.
    """
    if not isinstance(item, dict):
        raise BadRecord(f"a message needs `role` and `content`, or `from` and `value`: {item!r:.100}")
    message = {str(name).lower(): value for name, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    role = message.get("role")
    if not isinstance(role, str):
        raise BadRecord(f"a message needs `role` and `content`, or `from` and `value`: {item!r:.100}")
    # A role is written into the template's own text, so it must not be able to spell a control token.
    if not _PLAIN_WORD.fullmatch(role):
        raise BadRecord(f"the role {role!r:.60} is not a plain word")
    message["role"] = _ROLES.get(role.lower(), role.lower())
    refuse_media(message)
    is_learnt = _take_mark(message)
    _gather_calls(message, keeps_nulls)
    if "content" in message:
        _gather_content(message)
    reasoning = next(map(message.get, filter(message.__contains__, _REASONING_FIELDS)), None)
    if reasoning is not None:  # under both names that templates read, as transformers gives it
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    if "content" not in message and "tool_calls" not in message and not reasoning:
        raise BadRecord(f"a message has no `content`, nor any call: {item!r:.100}")
    if "tool_calls" in message and message["role"] != "assistant":
        raise BadRecord(f"a `{role}` message has tool calls, which only the assistant can make")
    return message, is_learnt


def _take_mark(message: Message) -> bool | None:
    if message.keys().isdisjoint(_LOSS_MARKS):
        return None
    marks = [message.pop(name) for name in _LOSS_MARKS if name in message]
    if any(mark not in (0, 1) for mark in marks):
        raise BadRecord(f"a turn is weighed by {marks}, and a batch can only keep or ignore it: make that 0 or 1")
    return all(marks)


def _gather_calls(message: Message, keeps_nulls: bool) -> None:
    calls = parsed(message.pop("tool_calls", None), "`tool_calls`") or []
    if message["role"] == "function_call":  # ShareGPT's, which may follow its reasoning
        message["role"] = "assistant"
        calls = message.pop("content", "")
        if isinstance(calls, str) and (reasoning := _LEADING_REASONING.match(calls)):
            message["reasoning_content"] = reasoning[1].strip()
            calls = calls[reasoning.end() :]
        calls = parsed(calls, "a `function_call`")
    calls = calls if isinstance(calls, list) else [calls]
    if "function_call" in message:
        calls = [*calls, message.pop("function_call")]
    if calls:
        calls = [parsed(call, "a tool call") for call in calls]
        message["tool_calls"] = list(map(_call, calls if keeps_nulls else without_nulls(calls)))


def _call(call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        outer = {name: call.pop(name) for name in ("id", "type") if name in call}
        call = {**outer, "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"a tool call needs a `name` and `arguments`: {call!r:.100}")
    if "arguments" not in function and "parameters" in function:
        function["arguments"] = function.pop("parameters")
    if function.get("arguments") in (None, ""):
        function["arguments"] = {}
    call.setdefault("type", "function")
    return dict(call)


def _gather_content(message: Message) -> None:
    """Make a message's content a text or a list of text parts. Only a tool's result may stay other JSON."""
    content = message["content"]
    if isinstance(content, list) and all(isinstance(part, dict) and _is_part(part) for part in content):
        texts = []
        for part in content:
            if isinstance(part.get("text"), str):
                texts.append({"type": "text", "text": records.as_utf8(part["text"], "content").decode()})
            elif isinstance(part.get("thinking"), str):
                message["reasoning_content"] = message.get("reasoning_content", "") + part["thinking"]
            else:
                raise BadRecord(f"it has a part of type {part['type']!r}; streampack trains on text, not on images")
        message["content"] = texts if len(texts) > 1 else "".join(part["text"] for part in texts)
    elif message["role"] != "tool" or isinstance(content, str):
        message["content"] = records.as_utf8(content, "content").decode()


def _is_part(part: dict[str, Any]) -> bool:
    kind = part.get("type") or "text"
    if kind in ("text", "input_text", "output_text"):
        return isinstance(part.get("text"), str)
    return isinstance(kind, str) and kind.removeprefix("input_").startswith(("thinking", "file", *MEDIA_FIELDS))


def has_parts(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and bool(content) and all(isinstance(p, dict) and _is_part(p) for p in content)


def to_tool(tool: Any, keeps_nulls: bool, is_bare: bool) -> dict[str, Any]:
    """Convert a saved tool. If its layout `is_bare`, add the wrapper that templates expect around a function."""
    tool = parsed(tool, "a tool")
    if not keeps_nulls:
        tool = without_nulls(tool)
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"a tool needs a `name`: {tool!r:.100}")
    if isinstance(function.get("parameters"), str):
        function["parameters"] = parsed(function["parameters"], "a tool's `parameters`")
    return {"type": "function", "function": tool} if is_bare and function is tool else dict(tool)
