"""A message's content may be a list of typed *parts*: its reasoning, its texts and its calls, in that order."""

from collections.abc import Collection
from typing import Any

from streampack.core import records
from streampack.core.records import BadRecord
from streampack.objectives.chat.marks import refuse_mark
from streampack.objectives.chat.values import MEDIA_FIELDS, Message

_REASONING, _TEXT, _CALL = range(3)
_KINDS = {
    **dict.fromkeys(("thinking", "reasoning"), _REASONING),
    **dict.fromkeys(("text", "input_text", "output_text"), _TEXT),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), _CALL),
}
_PAYLOAD_FIELDS = ("text", "thinking", "reasoning", "value", "content")


def gather_content(message: Message, harmless: Collection[str]) -> list[Any]:
    """Make a message's content a text or a list of text parts, and give the calls that were among its parts.

    Only a tool's result may stay other JSON.
    """
    content, is_result = message["content"], message["role"] == "tool"
    if isinstance(content, list) and (_is_result_in_parts(content) if is_result else _are_objects(content)):
        return _gather_parts(message, harmless)
    if not is_result or isinstance(content, str):
        message["content"] = records.as_utf8(content, "content").decode()
    return []


def has_parts(message: Message) -> bool:
    """Tell whether a converted message's content is a list of parts, and not a text or a tool's own JSON."""
    content = message.get("content")
    return isinstance(content, list) and (message["role"] != "tool" or _is_result_in_parts(content))


def _are_objects(content: list[Any]) -> bool:
    return all(isinstance(part, dict) for part in content)


def _is_result_in_parts(content: list[Any]) -> bool:
    return bool(content) and _are_objects(content) and all(_is_text(part) or _is_media(part) for part in content)


def _is_text(part: dict[str, Any]) -> bool:
    if part.get("type") == "text" and isinstance(part.get("value", part.get("content")), str):
        return True
    return _KINDS.get(str(part.get("type") or "text")) == _TEXT and isinstance(part.get("text"), str)


def _is_media(part: dict[str, Any]) -> bool:
    return str(part.get("type")).removeprefix("input_").startswith(("file", *MEDIA_FIELDS))


def _gather_parts(message: Message, harmless: Collection[str]) -> list[Any]:
    is_answer = message["role"] == "assistant"
    found: tuple[list[Any], ...] = ([], [], [])
    for saved in message["content"]:
        part = {name: value for name, value in saved.items() if value is not None}
        name = str(part.pop("type", "") or ("thinking" if "thinking" in part else "text"))
        kind = _KINDS.get(name)
        if kind is None or (kind != _TEXT and not is_answer):
            cause = "streampack trains on text, not on images" if _is_media(saved) else "convert it with `transform`"
            raise BadRecord(f"a `{message['role']}` message has a part of type {name!r}; {cause}")
        payload = _take_call(part) if kind == _CALL else _take_text(part, name)
        refuse_mark(part, is_answer, harmless)
        if payload and any(map(any, found[kind + 1 :])):
            raise BadRecord("a turn's parts are not in the order that templates write: reasoning, text, calls")
        found[kind].append(payload)
    thoughts, texts, calls = found
    if thoughts:
        message["reasoning_content"] = message.get("reasoning_content", "") + "".join(thoughts)
    message["content"] = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    return calls


def _take_text(part: dict[str, Any], type_name: str) -> str:
    payloads = [part.pop(name) for name in _PAYLOAD_FIELDS if name in part]
    if not payloads:
        raise BadRecord(f"a part of type {type_name!r} has no `text` or `value`, only {list(part)}")
    payload = next(filter(None, payloads), payloads[0])
    if isinstance(payload, list) and _is_result_in_parts(payload):  # Mistral's reasoning has parts of its own
        return "".join(_take_text(inner, type_name) for inner in payload)
    return records.as_utf8(payload, type_name).decode()


def _take_call(part: dict[str, Any]) -> Any:
    if "value" in part:
        return part.pop("value")
    call = part.copy()
    part.clear()
    return call
