"""A conversation with *blanks* in place of what it says. Many conversations have the same hollow one."""

import re
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any

from streampack.objectives.chat.messages import REASONING_FIELDS, Message

# It holds a word, so that the checks of what reaches a text can look for it.
BLANK = re.compile("\ue000blank([0-9]+)x\ue001")
TRACE = re.compile(r"[\ue000\ue001]|\\ue00[01]")  # of a blank, even one that was cut or escaped
_NAMING_FIELDS = ("role", "type")


@lru_cache(4096)
def blank(number: int) -> str:
    return f"\ue000blank{number}x\ue001"


def is_blank_object(value: Any) -> bool:
    """Whether it stands for a whole JSON object: a tool's function, or a call's arguments."""
    return isinstance(value, dict) and any(isinstance(key, str) and TRACE.search(key) for key in value)


def filler(hollow: Any) -> Callable[[list[Any]], Any]:
    """From the blanks' values to the real value. Each text in `hollow` is one blank, or has none."""
    if is_blank_object(hollow):
        return filler(next(iter(hollow)))
    if isinstance(hollow, str) and (found := BLANK.fullmatch(hollow)):
        return itemgetter(int(found[1]))
    if isinstance(hollow, dict):
        fields = [(name, filler(inner)) for name, inner in hollow.items()]
        return lambda values: {name: fill(values) for name, fill in fields}
    if isinstance(hollow, list | tuple):
        items = list(map(filler, hollow))
        return lambda values: [fill(values) for fill in items]
    return lambda _: hollow


class Irregular(Exception):
    """It has something that no blank can stand for."""


class Hollower:
    """`values` has what each blank stands for. An empty text or object stays, since templates look for those."""

    def __init__(self) -> None:
        self.values: list[Any] = []

    def _blank_for(self, value: Any) -> str:
        self.values.append(value)
        return blank(len(self.values) - 1)

    def messages(self, messages: list[Message]) -> list[Message]:
        hollow = []
        for message in messages:
            content = message.get("content")
            if len(message) == 2 and type(content) is str and content.strip():  # the quick way
                hollow.append({"role": message["role"], "content": blank(len(self.values))})
                self.values.append(content)
            else:
                hollow.append(self._fields(message))
        return hollow

    def _fields(self, message: Message) -> Message:
        hollow = message.copy()
        reasonings: dict[str, str] = {}  # it stands under several names
        for name, value in message.items():
            if not name.isascii():  # it might spell a blank
                raise Irregular
            if type(value) is str:
                if not value or value.isspace() or (name in _NAMING_FIELDS and "\ue000" not in value):
                    continue
                if name not in REASONING_FIELDS:
                    hollow[name] = self._blank_for(value)
                else:
                    hollow[name] = reasonings[value] = reasonings.get(value) or self._blank_for(value)
            elif name == "tool_calls":
                hollow[name] = list(map(self._fields, value))
            elif name == "function" and type(value) is dict:
                hollow[name] = self._fields(value)
            elif name == "arguments" and type(value) is dict:
                hollow[name] = {self._blank_for(value): 0} if value else {}
            elif value is not None:
                raise Irregular
        return hollow

    def variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        for name, value in variables.items():
            if name != "tools" and not (isinstance(value, bool | str) and f"{name}{value}".isascii()):
                raise Irregular
        if not variables.get("tools"):
            return variables
        return {**variables, "tools": list(map(self._tool, variables["tools"]))}

    def _tool(self, tool: Any) -> dict[str, Any]:
        if type(tool) is not dict or tool.keys() != {"type", "function"} or tool["type"] != "function":
            raise Irregular
        whole = self._blank_for(tool["function"])
        return {**tool, "function": {whole: 0, "name": whole}}
