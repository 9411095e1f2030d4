"""Check that every part of a conversation reached its text. Templates drop what they do not know."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from streampack.core.records import BadRecord
from streampack.objectives.chat.habits import Habits
from streampack.objectives.chat.masking import Masked
from streampack.objectives.chat.parts import has_parts
from streampack.objectives.chat.values import Message, strings_in

_REASONING_TAG = re.compile(r"(</?think>)")
_WORD = re.compile(r"[A-Za-z0-9]+")


def check(masked: Masked, variables: dict[str, Any], habits: Habits) -> int:
    """Raise BadRecord if the template left out a part of the conversation.

    A template may drop the reasoning of earlier turns, so give the number of turns where it did.
    """
    messages, num_dropped = masked.messages, 0
    for number, (start, stop) in masked.turns.items():
        message, written = messages[number], masked.text[start:stop]
        reasoning, said = _reasoning_and_answer(message)
        if not all(_is_in(text, written) for text in said):
            raise BadRecord(f"the chat template leaves out, moves or rewrites what message {number + 1} says")
        if not all(_is_in(text, written) for text in reasoning):
            if number == len(messages) - 1:
                raise BadRecord("the chat template leaves out the last turn's reasoning")
            num_dropped += 1
        if "tool_calls" in message:
            _check_calls(message["tool_calls"], written, number)
    if variables.get("tools"):
        _check_tools(variables["tools"], masked, habits)
    if not _have_words_in(variables.get("documents"), masked.text):
        raise BadRecord("the chat template leaves out its `documents`")
    return num_dropped


def _reasoning_and_answer(message: Message) -> tuple[list[str], list[str]]:
    content = message.get("content", "")
    parts = content if has_parts(message) else [{"text": content}]
    texts = [part["text"] for part in parts if "text" in part]
    reasoning = list(strings_in([message.get("reasoning_content"), *(part.get("thinking") for part in parts)]))
    said = list(strings_in(message.get("refusal")))
    for text in texts:
        thought, tag, answer = text.partition("</think>")
        if tag:
            before, _, thought = thought.rpartition("<think>")
            reasoning.append(thought)
            said += [before, *_REASONING_TAG.split(answer)[::2]]
        else:
            said.append(text)
    return reasoning, said


def _is_in(text: str, written: str) -> bool:
    return any(spelling in written for spelling in _spellings(text.strip()))


def _spellings(text: str) -> Iterator[str]:
    """Yield a text as it is, and then as it would stand in JSON."""
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]


def _have_words_in(value: Any, written: str) -> bool:
    """Tell whether the first word of each text in a value was written. No quoting or escaping changes a plain word."""
    words = (_WORD.search(text) for text in strings_in(value))
    return all(word[0] in written for word in words if word)


def _check_calls(calls: list[dict[str, Any]], written: str, number: int) -> None:
    functions = [call["function"] for call in calls]
    names = Counter(function["name"] for function in functions)
    for name, count in names.items():
        if all(written.count(spelling) < count for spelling in _spellings(name)):
            raise BadRecord(f"the chat template leaves out a tool call of message {number + 1}")
    for function in functions:
        arguments = function["arguments"]
        if not _have_words_in([arguments, list(arguments) if isinstance(arguments, dict) else ""], written):
            raise BadRecord(f"the chat template leaves out the arguments of a tool call of message {number + 1}")


def _check_tools(tools: list[dict[str, Any]], masked: Masked, habits: Habits) -> None:
    own, place = [], 0  # the template's text, between the messages
    for start, stop in sorted([*masked.turns.values(), *masked.typed.values()]):
        own.append(masked.text[place:start])
        place = stop
    written = "".join([*own, masked.text[place:]])
    if not habits.writes_tools or not all(_is_in(tool.get("function", tool)["name"], written) for tool in tools):
        raise BadRecord("the chat template leaves out its `tools`")
