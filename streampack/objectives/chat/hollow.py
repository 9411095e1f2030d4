"""A conversation with *blanks* in place of what it says. Many conversations have the same hollow one.

A text's blank is a text, and a number's is a number. An object or a list is *sealed*: it holds only a seal and a blank.
"""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from streampack.objectives.chat.messages import REASONING_FIELDS, Message

# It holds a word, so that the checks of what reaches a text can look for it.
BLANK = re.compile("\ue000blank([0-9]+)x\ue001")
_NUMBER_PREFIX = "7391058642"
_NUMBER = re.compile(_NUMBER_PREFIX + "([0-9]{5})")
TRACE = re.compile(rf"[\ue000\ue001]|\\ue00[01]|{_NUMBER_PREFIX}")  # of a blank, even one that was cut or escaped
_SEAL = "\ue000\ue001"
_NAMING_FIELDS = ("role", "type")
_ID_FIELDS = ("id", "tool_call_id")
_MOST_BLANKS = 1000


@lru_cache(_MOST_BLANKS)
def blank(number: int) -> str:
    return f"\ue000blank{number}x\ue001"


@lru_cache(256)
def _are_words(*names: str) -> bool:
    """So that they spell no blank."""
    return "".join(names).replace("_", "").isalpha()


@lru_cache(256)
def _decoded_if_untraced(encoded: bytes) -> Any:
    return None if TRACE.search(encoded.decode()) else msgspec.json.decode(encoded)


def _kept(value: Any) -> Any:
    """It may stay as it is if it spells no blank, and JSON can hold it."""
    if _decoded_if_untraced(msgspec.json.encode(value)) != value:
        raise Irregular
    return value


def is_number_blank(value: Any) -> bool:
    return type(value) is int and _NUMBER.fullmatch(str(value)) is not None


def is_sealed(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) == 2 and value[0] == _SEAL
    return isinstance(value, dict) and _SEAL in value


def call_ids(messages: list[Message]) -> list[str]:
    """Two of these are equal in a hollow conversation just when they are in the real one."""
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    return [own[name] for own in [*messages, *calls] for name in _ID_FIELDS if isinstance(own.get(name), str)]


def with_text_blanks(text: str) -> str:
    """In place of numbers' blanks that were written out."""
    return _NUMBER.sub(lambda found: blank(int(found[1])), text)


def filler(hollow: Any) -> Callable[[list[Any]], Any]:
    """From the blanks' values to the real value. Each text in `hollow` is one blank, or has none."""
    if is_sealed(hollow):
        return filler(hollow[_SEAL] if isinstance(hollow, dict) else hollow[1])
    if is_number_blank(hollow):
        return filler(with_text_blanks(str(hollow)))
    if isinstance(hollow, str) and (found := BLANK.fullmatch(hollow)):
        return itemgetter(int(found[1]))
    if isinstance(hollow, dict):
        fields = [(filler(name), filler(inner)) for name, inner in hollow.items()]
        return lambda values: {name(values): fill(values) for name, fill in fields}
    if isinstance(hollow, list | tuple):
        items = list(map(filler, hollow))
        return lambda values: [fill(values) for fill in items]
    return lambda _: hollow


class Irregular(Exception):
    """It has something that no blank can stand for."""


class Opening(Enum):
    """How much of an object a template must be shown. The more, the fewer conversations are alike."""

    SEALED = auto()
    FIELDS = auto()  # with a blank for each name and value
    KEPT = auto()  # tools as they are, and calls with their names


class Opens(NamedTuple):
    tools: Opening = Opening.SEALED
    arguments: Opening = Opening.SEALED


class Hollower:
    """`values` has what each blank stands for. What is empty, zero or boolean stays: templates look for those."""

    def __init__(self, opens: Opens) -> None:
        self._opens = opens
        self.values: list[Any] = []
        self._ids: dict[str, str] = {}

    def messages(self, messages: list[Message]) -> list[Message]:
        hollow, values = [], self.values
        for message in messages:
            content = message.get("content")
            if type(content) is str and message["role"] == "assistant" and "<" in content and "</think>" in content:
                hollow.append({**self._fields({**message, "content": ""}), "content": self._around_tags(content)})
            elif len(message) == 2 and type(content) is str and content and not content.isspace():  # the quick way
                hollow.append({"role": message["role"], "content": blank(len(values))})
                values.append(content)
            else:
                hollow.append(self._fields(message))
        return hollow

    def variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        for name, value in variables.items():
            if name != "tools" and (not isinstance(value, bool | str) or TRACE.search(f"{name}{value}")):
                raise Irregular
        if not variables.get("tools"):
            return variables
        if self._opens.tools is Opening.KEPT:
            return _kept(variables)
        return {**variables, "tools": list(map(self._tool, variables["tools"]))}

    def _blank_for(self, value: Any) -> str:
        if len(self.values) >= _MOST_BLANKS:
            raise Irregular
        self.values.append(value)
        return blank(len(self.values) - 1)

    def _around_tags(self, content: str) -> str:
        """Inline reasoning keeps its tags, and the white space beside them, which templates trim."""
        thought, closing, answer = content.partition("</think>")
        before, opening, thought = thought.rpartition("<think>")
        return (
            f"{self._inside_space(before)}{opening}{self._inside_space(thought)}{closing}{self._inside_space(answer)}"
        )

    def _inside_space(self, text: str) -> str:
        said = text.strip()
        if not said:
            return text
        start = text.index(said[0])
        return text[:start] + self._blank_for(said) + text[start + len(said) :]

    def _any(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._blank_for(value) if value.strip() else value
        if value is None or kind is bool or (kind in (dict, list, int, float) and not value):
            return value
        if kind is dict:
            return {_SEAL: self._blank_for(value)}
        if kind is list:
            return [_SEAL, self._blank_for(value)]
        if kind is not int and kind is not float:
            raise Irregular
        self._blank_for(value)
        return int(f"{_NUMBER_PREFIX}{len(self.values) - 1:05}")

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Of a message, a call or a function."""
        if not _are_words(*fields):
            raise Irregular
        hollow = {}
        reasonings: dict[str, str] = {}  # it stands under several names
        for name, value in fields.items():
            kind = type(value)
            if name in _NAMING_FIELDS:
                if not _are_words(value):
                    raise Irregular
                hollow[name] = value
            elif name in REASONING_FIELDS and kind is str:
                hollow[name] = reasonings[value] = reasonings.get(value) or self._any(value)
            elif name in _ID_FIELDS and kind is str:
                hollow[name] = self._ids[value] = self._ids.get(value) or self._any(value)
            elif name == "name" and "arguments" in fields and self._opens.arguments is Opening.KEPT:
                hollow[name] = _kept(value)
            elif kind is str or value is None:
                hollow[name] = self._any(value)
            else:
                hollow[name] = self._inner(name, value)
        return hollow

    def _inner(self, name: str, value: Any) -> Any:
        if name == "tool_calls":
            return list(map(self._fields, value))
        if name == "function":
            return self._fields(value)
        if name == "arguments" and self._opens.arguments is Opening.KEPT:
            return self._with_names(value)
        if name == "arguments" and type(value) is dict and self._opens.arguments is Opening.FIELDS:
            if not all(key.strip() for key in value):
                raise Irregular
            return {self._blank_for(key): self._any(inner) for key, inner in value.items()}
        if name in ("arguments", "parameters", "strict"):
            return self._any(value)
        raise Irregular

    def _with_names(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._with_names, value))
        if type(value) is not dict:
            return self._any(value)
        if not all(type(name) is str for name in _kept(list(value))):
            raise Irregular
        return {name: self._with_names(inner) for name, inner in value.items()}

    def _tool(self, tool: Any) -> dict[str, Any]:
        if type(tool) is not dict or tool.keys() != {"type", "function"} or tool["type"] != "function":
            raise Irregular
        if self._opens.tools is Opening.FIELDS:
            return self._fields(tool)
        whole = self._blank_for(tool["function"])
        return {**tool, "function": {_SEAL: whole, "name": whole}}
