"""Write a conversation through its template, as runs."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from streampack.core.records import BadRecord
from streampack.objectives.chat import reach, runs
from streampack.objectives.chat.habits import Habits, any_of, as_parts
from streampack.objectives.chat.layouts import Conversation
from streampack.objectives.chat.masking import Masked, Span, mask
from streampack.objectives.chat.messages import Message, has_parts, parsed
from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.template import Refused, Template
from streampack.tokenize import Tokenizer

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")
_MOST_SKELETON_MESSAGES = 64


class Learnt(NamedTuple):
    """Which of the assistant's turns have a loss, and whether all the text around the turns has too."""

    turns: tuple[int, ...]
    has_rest: bool


class _Skeleton(NamedTuple):
    """What the template writes for some roles, with `str.format` fields for the contents."""

    text: str
    runs: list[Run]
    fields: list[tuple[int, str, str | None]]  # a run's number, its text, and any fields before its loss


class Writer:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self.template = Template(source, tokenizer, variables)
        self._habits = habits = Habits(self.template, tokenizer)
        self._controls = tokenizer.controls
        self._stripping = {token: sides for token, sides in tokenizer.stripping.items() if any(sides)}
        self._tag = any_of(habits.tags)
        self._token = any_of([*tokenizer.controls, *habits.tags])
        self._initials = {name[0] for name in (*tokenizer.controls, *habits.tags)}
        self._skeleton = lru_cache(4096)(self._make_skeleton)

    def runs(self, conversation: Conversation, learnt: Learnt) -> list[Run]:
        found = self._by_skeleton(conversation.messages, learnt) if conversation.is_plain else None
        if found is None:
            found = self._by_marks(conversation, learnt)
        return runs.stripped(found, self._stripping) if self._stripping else found

    def _has_tokens(self, text: str) -> bool:
        return any(map(text.__contains__, self._initials)) and self._token.search(text) is not None

    def _by_skeleton(self, messages: list[Message], learnt: Learnt) -> list[Run] | None:
        """The quick way, where the template has only put each content, or each trimmed, in its usual place."""
        contents = [message["content"] for message in messages]
        if len(messages) > _MOST_SKELETON_MESSAGES or self._has_tokens("".join(contents)):
            return None
        skeleton = self._skeleton(tuple([message["role"] for message in messages]), learnt)
        if skeleton is None:
            return None
        text = self.template.render(messages, {})
        if text != skeleton.text.format(*contents):
            contents = list(map(str.strip, contents))
            if text != skeleton.text.format(*contents):
                return None
        found = skeleton.runs.copy()
        for number, own, head in skeleton.fields:
            found[number] = own.format(*contents), found[number][1] if head is None else len(head.format(*contents))
        return found

    def _make_skeleton(self, roles: tuple[str, ...], learnt: Learnt) -> _Skeleton | None:
        def with_fields(text: str) -> str:
            return _PLACEHOLDER.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))

        messages = [{"role": role, "content": f"\ue000{number}\ue001"} for number, role in enumerate(roles)]
        try:
            text = self.template.render(messages, {})
            found = self._by_marks(Conversation(messages), learnt)
        except BadRecord:
            return None
        fields = []
        for number, (item, start) in enumerate(found):
            if isinstance(item, str) and _PLACEHOLDER.search(item):
                head = item[: start or 0]
                fields.append((number, with_fields(item), with_fields(head) if _PLACEHOLDER.search(head) else None))
        return _Skeleton(with_fields(text), found, fields)

    def _by_marks(self, conversation: Conversation, learnt: Learnt) -> list[Run]:
        messages, variables = conversation.messages, conversation.variables
        if not self._habits.takes_argument_text:  # before any break, as an escape may spell a token
            messages = [_with_arguments(message, _as_object) for message in messages]
        messages = [self._in_its_form(message) for message in messages]
        for name, value in variables.items():
            is_switch = isinstance(value, bool) or not value
            if name not in self.template.variable_names and not is_switch:
                raise BadRecord(f"the chat template leaves out its `{name}`")
        whole = json.dumps([messages, variables], ensure_ascii=False, default=str)
        mark, special_break, tag_break = islice(_unused_characters(whole), 3)
        is_broken = self._has_tokens(whole)
        if is_broken:
            messages, variables = self._broken(messages, variables, special_break, tag_break)
        masked, num_dropped = self._masked(messages, variables, mark)
        if any(self._token.search(masked.text, *span) for span in masked.typed.values()):
            raise BadRecord("the chat template would make one of its own tokens out of a message's text")
        found = runs.cut(masked.text, _spans(masked, learnt), self._habits.control, self._controls)
        if is_broken:
            if any(ascii(character)[1:-1] in masked.text for character in (special_break, tag_break)):
                raise BadRecord("it spells a special token where the chat template escapes it")
            found = runs.without_breaks(found, special_break, tag_break)
        return [*found, (runs.DROPPED_REASONING, num_dropped)] if num_dropped else found

    def _broken(
        self, messages: list[Message], variables: dict[str, Any], special_break: str, tag_break: str
    ) -> tuple[list[Message], dict[str, Any]]:
        """With a break inside each token that a text spells. Only the assistant may write tags, such as <think>."""

        def in_any(text: str) -> str:
            return _with_breaks(text, self._habits.control, special_break)

        def in_typed(text: str) -> str:
            return _with_breaks(in_any(text), self._tag, tag_break)

        broken = [_changed(message, in_any if message["role"] == "assistant" else in_typed) for message in messages]
        return broken, _changed(variables, in_typed)

    def _masked(self, messages: list[Message], variables: dict[str, Any], mark: str) -> tuple[Masked, int]:
        """In the first form that the template can write."""
        errors = []
        for form in self._forms(messages):
            try:
                masked = mask(self.template, self._habits, form, variables, mark)
                return masked, reach.check(masked, form, variables, self._habits)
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

    def _in_its_form(self, message: Message) -> Message:
        content = message.get("content")
        if self._habits.needs_parts and isinstance(content, str):
            return {**message, "content": as_parts(content)}
        if has_parts(message) and not self._habits.takes_parts:
            return {**message, "content": "".join(part["text"] for part in message["content"])}
        return message


def _spans(masked: Masked, learnt: Learnt) -> list[Span]:
    if not learnt.has_rest:
        return [masked.turns[number] for number in learnt.turns]
    unlearnt = [span for number, span in masked.turns.items() if number not in learnt.turns]
    edges = [0, *(edge for span in unlearnt for edge in span), len(masked.text)]
    return list(map(Span, edges[::2], edges[1::2]))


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
