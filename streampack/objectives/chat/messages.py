"""Convert a message from however it was saved to what transformers' templates expect."""

import re
from collections.abc import Collection
from typing import Any

from streampack.core.records import BadRecord, is_whole
from streampack.objectives.chat.calls import to_call
from streampack.objectives.chat.marks import take_mark
from streampack.objectives.chat.parts import gather_content
from streampack.objectives.chat.values import Message, parsed, refuse_media, strings_in

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Templates have their own names for some roles that are never learnt, and those stay as they are.
_OWN_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython", "environment", "tool_results")
_ROLES = {
    **{role: role for role in _OWN_ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "ai", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response", "tool_response"), "tool"),
}
_PLAIN_WORD = re.compile(r"[\w -]{1,40}")
_CONTENT_FIELDS = ("value", "text", "message")
_OF_TOOLS = re.compile(r"tools|functions|.*(call|tool_?use)s?")
_OF_REASONING = re.compile(r"thoughts?|tool_plan|(reasoning|thinking)_?(content|details|text|trace|blocks)")
_USUAL_FIELDS = frozenset(("role", "content", "tool_calls", "tool_call_id", "name", *REASONING_FIELDS))
_SAVED_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SAVED_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)}|function_call)["']""")
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def usual_message(item: Any) -> Message | None:
    """Convert a message that is only a known role and a text, or a usual call. Give None if it needs `to_message`."""
    if type(item) is not dict or len(item) != 2:
        return None
    if "from" in item:
        role, content = item["from"], item.get("value")
    else:
        role, content = item.get("role"), item.get("content")
    if type(role) is not str or type(content) is not str:
        return None
    if role in _ROLES and is_whole(content):
        return {"role": _ROLES[role], "content": content}
    if role == "function_call" and content.startswith("{"):
        call = parsed(content, "a `function_call`")
        if call.keys() == {"name", "arguments"}:
            return {"role": "assistant", "tool_calls": [to_call(call, ())]}
    return None


def to_message(item: Any, harmless: Collection[str]) -> tuple[Message, bool | None]:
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
    for name in () if "content" in message else filter(message.__contains__, _CONTENT_FIELDS):
        message.setdefault("content", message.pop(name))
    role = message.get("role")
    if not isinstance(role, str):
        raise BadRecord(f"a message needs `role` and `content`, or `from` and `value`: {item!r:.100}")
    is_call = role.lower() in ("function_call", "function-call")
    role = message["role"] = "assistant" if is_call else _role(role, harmless)
    calls = _as_list(parsed(message.pop("tool_calls", None), "`tool_calls`") or [])
    if is_call:
        calls += _take_spoken_calls(message)
    if "function_call" in message:
        calls.append(message.pop("function_call"))
    refuse_media(message)
    is_learnt = take_mark(message, role == "assistant", harmless)
    if "content" in message:
        calls += gather_content(message, harmless)
    if calls:
        message["tool_calls"] = [to_call(call, harmless) for call in calls]
    reasoning = next(map(message.get, filter(message.__contains__, REASONING_FIELDS)), None)
    if reasoning is not None:  # under both names that templates read, as transformers gives it
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    if "content" not in message and "tool_calls" not in message and not reasoning and not own_keys(message):
        raise BadRecord(f"a message has no `content`, nor any call: {item!r:.100}")
    if calls and role != "assistant":
        raise BadRecord(f"a `{role}` message has tool calls, which only the assistant can make")
    return message, is_learnt


def own_keys(message: Message) -> list[str]:
    """List the keys that add to what a message says, and that only some templates read."""
    return [name for name in message if name not in _USUAL_FIELDS and message[name] and _adds_to(message, name)]


def _adds_to(message: Message, name: str) -> bool:
    if name in ("channel", "recipient"):  # which may make its content reasoning, or a call
        return message["role"] == "assistant" and message[name] not in ("final", "all", "user")
    if _OF_REASONING.fullmatch(name) and "reasoning_content" not in message:
        said = "".join(strings_in(message.get("content")))
        return not all(text.strip() in said for text in strings_in(message[name]))
    return bool(_OF_TOOLS.fullmatch(name)) and any(text != "[]" for text in strings_in(message[name]))


def decoded(given: Any, name: str) -> Any:
    """Decode a field that may be a text or messages, if it is a text that spells messages, as a table's cell does."""
    if isinstance(given, str) and _SAVED_MESSAGES.match(given) and _SAVED_ROLE.search(given):
        return parsed(given, f"`{name}`, which seems to hold messages,")
    return given


def _role(saved: str, harmless: Collection[str]) -> str:
    role = saved.lower()
    if role in _ROLES:
        return _ROLES[role]
    # A role is written into the template's own text, so it must not be able to spell a control token.
    if not _PLAIN_WORD.fullmatch(role):
        raise BadRecord(f"the role {saved!r:.60} is not a plain word")
    if role not in harmless:
        raise BadRecord(
            f"the role `{saved}` is unknown, and may be the model's. If it is, make it `assistant` with `transform`; "
            "if its turns are only context, list it in the objective's `harmless`"
        )
    return role


def _take_spoken_calls(message: Message) -> list[Any]:
    """Take the calls out of ShareGPT's `function_call` turn, where they may follow its reasoning."""
    calls = message.pop("content", "")
    if isinstance(calls, str) and (reasoning := _LEADING_REASONING.match(calls)):
        message["reasoning_content"] = reasoning[1].strip()
        calls = calls[reasoning.end() :]
    return _as_list(parsed(calls, "a `function_call`"))


def _as_list(calls: Any) -> list[Any]:
    return calls if isinstance(calls, list) else [calls]
