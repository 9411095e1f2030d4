"""Some layouts cut a conversation into other items than its messages. Give each message one item, as OpenAI's does."""

from typing import Any

from streampack.objectives.chat.values import parsed, plain


def regrouped(items: list[Any]) -> list[Any]:
    """Join calls to the turn that makes them, and take tools' results out of the user's turns."""
    found: list[Any] = []
    for item in items:
        if type(item) is not dict or "from" in item:
            found.append(item)
            continue
        kind = item.get("role") or item.get("type")
        if kind == "tool_call":  # ms-swift's
            _add_call(found, item.get("content"), _without(item, "role", "content"))
        elif kind == "function_call" and not item.get("role"):  # OpenAI's Responses
            call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
            _add_call(found, call, _without(item, "type", "call_id", *call))
        elif kind == "function_call_output":
            found.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        elif kind == "user" and type(item.get("content")) is not str:
            found += _results_apart(plain(item))
        else:
            found.append(item)
    return found


def _without(item: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in item.items() if name not in names and value is not None}


def _add_call(found: list[Any], call: Any, others: dict[str, Any]) -> None:
    """Add a call to the assistant's last turn, or to a new one if the two may be marked differently."""
    last = found[-1] if found and type(found[-1]) is dict else {}
    is_alike = _without(last, "role", "content", "tool_calls", "type", "id", "status") == _without(others, "status")
    turn = found.pop() if last.get("role") == "assistant" and is_alike else {"role": "assistant"}
    earlier = parsed(plain(turn.get("tool_calls")), "`tool_calls`") or []
    found.append({**turn, **others, "tool_calls": [*earlier, call]})


def _results_apart(message: dict[str, Any]) -> list[Any]:
    """Make a message of each of the `tool_result` parts that a user's turn starts with, as in Anthropic's layout."""
    parts, results = message.get("content"), []
    while isinstance(parts, list) and parts and isinstance(parts[0], dict) and parts[0].get("type") == "tool_result":
        result = parts.pop(0)
        results.append(
            {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": result.get("content", "")}
        )
    return results if results and not parts else [*results, message]
