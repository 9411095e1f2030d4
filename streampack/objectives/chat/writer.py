"""Write a conversation through its template, with marks that tell where its turns are."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from streampack.core.records import BadRecord
from streampack.objectives.chat import reach, runs
from streampack.objectives.chat.habits import Habits, any_of, as_parts
from streampack.objectives.chat.masking import Masked, Span, mask
from streampack.objectives.chat.messages import Message, has_parts, parsed
from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.template import Refused, Template
from streampack.tokenize import Tokenizer


class Learnt(NamedTuple):
    """Which of the assistant's turns have a loss, and whether all the text around the turns has too."""

    turns: tuple[int, ...]
    has_rest: bool


class Writer:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self.template = Template(source, tokenizer, variables)
        self.habits = habits = Habits(self.template, tokenizer)
        self.tokens = (*tokenizer.controls, *habits.tags)
        self._controls = tokenizer.controls
        self._tag = any_of(habits.tags)
        self._token = any_of(self.tokens)
        self._initials = {name[0] for name in self.tokens}

    def has_tokens(self, text: str) -> bool:
        return any(map(text.__contains__, self._initials)) and self._token.search(text) is not None

    def in_its_form(self, messages: list[Message]) -> list[Message]:
        """With arguments and contents of the kinds that the template takes."""
        if not self.habits.takes_argument_text:  # before any break, as an escape may spell a token
            messages = [_with_arguments(one, _as_object) if "tool_calls" in one else one for one in messages]
        if self.habits.needs_parts or list in [type(message.get("content")) for message in messages]:
            return list(map(self._with_its_content, messages))
        return messages

    def write(self, messages: list[Message], variables: dict[str, Any], learnt: Learnt) -> tuple[list[Run], Masked]:
        """`messages` are in its form."""
        for name, value in variables.items():
            is_switch = isinstance(value, bool) or not value
            if name not in self.template.variable_names and not is_switch:
                raise BadRecord(f"the chat template leaves out its `{name}`")
        whole = json.dumps([messages, variables], ensure_ascii=False, default=str)
        mark, special_break, tag_break = islice(_unused_characters(whole), 3)
        is_broken = self.has_tokens(whole)
        if is_broken:
            messages, variables = self._broken(messages, variables, special_break, tag_break)
        masked, num_dropped = self._masked(messages, variables, mark)
        if any(self._token.search(masked.text, *span) for span in masked.typed.values()):
            raise BadRecord("the chat template would make one of its own tokens out of a message's text")
        found = runs.cut(masked.text, _spans(masked, learnt), self.habits.control, self._controls)
        if is_broken:
            if any(ascii(character)[1:-1] in masked.text for character in (special_break, tag_break)):
                raise BadRecord("it spells a special token where the chat template escapes it")
            found = runs.without_breaks(found, special_break, tag_break)
        if num_dropped:
            found.append((runs.DROPPED_REASONING, num_dropped))
        return found, masked

    def _broken(
        self, messages: list[Message], variables: dict[str, Any], special_break: str, tag_break: str
    ) -> tuple[list[Message], dict[str, Any]]:
        """With a break inside each token that a text spells. Only the assistant may write tags, such as <think>."""

        def in_any(text: str) -> str:
            return _with_breaks(text, self.habits.control, special_break)

        def in_typed(text: str) -> str:
            return _with_breaks(in_any(text), self._tag, tag_break)

        broken = [_changed(message, in_any if message["role"] == "assistant" else in_typed) for message in messages]
        return broken, _changed(variables, in_typed)

    def _masked(self, messages: list[Message], variables: dict[str, Any], mark: str) -> tuple[Masked, int]:
        """In the first form that the template can write."""
        errors = []
        for form in self._forms(messages):
            try:
                masked = mask(self.template, self.habits, form, variables, mark)
                return masked, reach.check(masked, variables, self.habits)
            except BadRecord as error:
                errors.append(error)
        raise next((error for error in errors if not isinstance(error, Refused)), errors[0])

    def _forms(self, messages: list[Message]) -> Iterator[list[Message]]:
        """Templates differ in how they want a call's arguments, and an absent content."""
        has_calls = any("tool_calls" in message for message in messages)
        for as_text in (False, True) if has_calls else (False,):
            form = [_with_arguments(message, _as_text) for message in messages] if as_text else messages
            yield form
            if any("content" not in message for message in form):
                yield [{**message, "content": message.get("content", "")} for message in form]

    def _with_its_content(self, message: Message) -> Message:
        content = message.get("content")
        if self.habits.needs_parts and isinstance(content, str):
            return {**message, "content": as_parts(content)}
        if has_parts(message) and not self.habits.takes_parts:
            return {**message, "content": "".join(part["text"] for part in message["content"])}
        return message


def _spans(masked: Masked, learnt: Learnt) -> list[Span]:
    if not learnt.has_rest:
        return [masked.turns[number] for number in learnt.turns]
    unlearnt = [span for number, span in masked.turns.items() if number not in learnt.turns]
    edges = [0, *(edge for span in unlearnt for edge in span), len(masked.text)]
    return list(map(Span, edges[::2], edges[1::2], strict=True))


def _unused_characters(text: str) -> Iterator[str]:
    """From a private-use plane."""
    candidates = map(chr, range(0x10FFFD, 0xF0000, -1))
    used = set(text) if any(chr(0x10FFFD - back) in text for back in range(3)) else set()
    return (character for character in candidates if character not in used)


def _with_breaks(text: str, tokens: re.Pattern[str], character: str) -> str:
    at = 0
    pieces = []
    while found := tokens.search(text, at):
        pieces.append(text[at : found.start() + 1])
        at = found.start() + 1
    return character.join([*pieces, text[at:]])


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_changed(name, change): _changed(inner, change) for name, inner in value.items()}
    if isinstance(value, list):
        return [_changed(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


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
