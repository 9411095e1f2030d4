"""Convert a tool, or a call of one, from however it was saved to what transformers' templates expect."""

from collections.abc import Collection
from typing import Any

from streampack.core.records import BadRecord
from streampack.objectives.chat.marks import refuse_mark
from streampack.objectives.chat.values import parsed

_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_CALL_FIELDS = frozenset(("id", "call_id", "index", "type", "function", "name", *_ARGUMENT_FIELDS))
_EMPTY: tuple[object, ...] = (None, "", {}, [])


def to_call(call: Any, harmless: Collection[str]) -> dict[str, Any]:
    """Convert a saved call, which must be a `plain` copy, as it may be changed."""
    call = parsed(call, "a tool call")
    if isinstance(call, dict) and "function" not in call:
        outer = {name: call.pop(name) for name in ("id", "type") if name in call}
        call = {**outer, "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"a tool call needs a `name` and `arguments`: {call!r:.100}")
    if len(call) > 1 or function.keys() != {"name", "arguments"}:
        _gather_arguments(call, function, harmless)
    if function.get("arguments") in (None, ""):
        function["arguments"] = {}
    call.setdefault("type", "function")
    return dict(call)


def _gather_arguments(call: dict[str, Any], function: dict[str, Any], harmless: Collection[str]) -> None:
    """Give the arguments their usual name, and refuse any other key that may be they, or a mark."""
    spellings = [level.pop(name) for level in (function, call) for name in _ARGUMENT_FIELDS if name in level]
    given = [arguments for arguments in spellings if arguments not in _EMPTY]
    if any(arguments != given[0] for arguments in given[1:]):
        raise BadRecord(f"a tool call has two sets of arguments: {given!r:.100}; keep one with `transform`")
    function["arguments"] = next(iter(given or spellings), None)
    others = {name: value for name, value in (call | function).items() if name not in _CALL_FIELDS}
    refuse_mark(others, True, harmless)
    for name, value in others.items():
        if not given and value not in _EMPTY and name.lower() not in harmless:
            raise BadRecord(
                f"a tool call has no `arguments`, but has `{name}`. If that holds them, rename it with `transform`; "
                "if not, list it in the objective's `harmless`"
            )


def to_tool(tool: Any, is_bare: bool) -> dict[str, Any]:
    """Convert a saved tool. If its layout `is_bare`, add the wrapper that templates expect around a function."""
    tool = parsed(tool, "a tool")
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"a tool needs a `name`: {tool!r:.100}")
    if "input_schema" in function and "parameters" not in function:  # Anthropic's
        function["parameters"], is_bare = function.pop("input_schema"), True
    if isinstance(function.get("parameters"), str):
        function["parameters"] = parsed(function["parameters"], "a tool's `parameters`")
    return {"type": "function", "function": tool} if is_bare and function is tool else dict(tool)
