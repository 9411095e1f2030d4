"""Templates differ in how they want a message's content and a call's arguments, so a conversation has several forms."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from streampack.objectives.chat.habits import Habits, as_parts, as_thinking_part
from streampack.objectives.chat.messages import REASONING_FIELDS
from streampack.objectives.chat.parts import has_parts
from streampack.objectives.chat.values import Message, is_bare_json, parsed


def preferred(messages: list[Message], habits: Habits) -> list[Message]:
    """Give the messages with arguments and contents of the kinds that the template was seen to take."""
    if not habits.takes_argument_text:
        messages = [_with_arguments(message, _as_object) for message in messages]
    return [_with_its_content(message, habits) for message in messages]


def to_try(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the messages as they are, then with absent contents made empty, then both again with arguments as text.

    Last of all, a tool's result that holds no text, such as an empty list, is given as JSON text, and a developer's
    message as the system's.
    """
    has_calls = any("tool_calls" in message for message in messages)
    for as_text in (False, True) if has_calls else (False,):
        form = [_with_arguments(message, _as_text) for message in messages] if as_text else messages
        yield form
        if any("content" not in message for message in form):
            yield [{**message, "content": message.get("content", "")} for message in form]
    if any(map(is_bare_json, messages)):
        yield from to_try(list(map(_with_result_as_text, messages)))
    elif any(message["role"] == "developer" for message in messages):
        yield from to_try([{**one, "role": "system"} if one["role"] == "developer" else one for one in messages])


def _with_its_content(message: Message, habits: Habits) -> Message:
    content = message.get("content")
    if habits.needs_thinking_parts and message.get("reasoning_content"):
        texts = content if isinstance(content, list) else as_parts(content) if content else []
        others = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
        return {**others, "content": [as_thinking_part(message["reasoning_content"]), *texts]}
    if habits.needs_parts and isinstance(content, str):
        return {**message, "content": as_parts(content)}
    if not habits.takes_parts and has_parts(message):
        return {**message, "content": "".join(part["text"] for part in message["content"])}
    return message


def _with_result_as_text(message: Message) -> Message:
    return {**message, "content": _as_text(message["content"])} if is_bare_json(message) else message


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = {**call["function"], "arguments": change(call["function"]["arguments"])}
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls}


def _as_object(arguments: Any) -> Any:
    return parsed(arguments, "a call's `arguments`")


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
