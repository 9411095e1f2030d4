"""Find each assistant's turn in a rendered conversation, with no help from the template.

The template may do as it likes with what the assistant said, so the *other* messages are marked. A turn's
loss starts where the text after the message before it stops matching the generation prompt. It ends with the
last stop token before the next message.
"""

import json
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from streampack.core.records import BadRecord
from streampack.objectives.chat.habits import Habits, shared_start
from streampack.objectives.chat.parts import has_parts
from streampack.objectives.chat.template import Template
from streampack.objectives.chat.values import RESULTS, Message, is_bare_json, strings_in

_UNQUOTE = "unquote"  # a mark's code that takes away the quote beside it
_UNFINISHED = re.compile(r"[^\s>\]]+\Z")


class Span(NamedTuple):
    start: int
    stop: int


@dataclass
class Masked:
    """This holds a conversation's rendered text, and says where each message is in it, by the message's number."""

    messages: list[Message]
    text: str
    turns: dict[int, Span]  # what the model generates for each of the assistant's
    typed: dict[int, Span]  # the content of the others
    results: dict[int, Span]  # what tools gave in the middle of a turn

    def generated(self, number: int) -> list[Span]:
        """Give the stretches of one of the assistant's turns that the model itself writes."""
        turn = self.turns[number]
        if number not in self.results:
            return [turn]
        given = self.results[number]
        spans = Span(turn.start, given.start), Span(given.stop, turn.stop)
        return [span for span in spans if span.start < span.stop]


def mask(template: Template, habits: Habits, messages: list[Message], variables: dict[str, Any], mark: str) -> Masked:
    """Render a conversation and find its messages, using as a `mark` some character that it does not hold."""
    text = template.render(messages, variables)
    marked = [_marked(messages, number, mark, habits.switches) for number in range(len(messages))]
    unmarked, places = _without_marks(template.render(marked, variables), mark)
    if unmarked != text:
        raise BadRecord("the chat template rewrites a message, or depends on its content, so it cannot be masked")
    typed = {}
    for number, message in enumerate(messages):
        if message["role"] == "assistant" or marked[number] is message:
            continue
        if 2 * number not in places or 2 * number + 1 not in places:
            raise BadRecord(f"the chat template leaves out message {number + 1}, whose role is `{message['role']}`")
        typed[number] = Span(places[2 * number], places[2 * number + 1])

    starts = _Starts(template, habits, marked, variables, mark, text, places)
    turns, results = {}, {}
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        start = starts.of(number)
        is_continued = number + 1 < len(messages) and messages[number + 1]["role"] == "assistant"
        limit = starts.of(number + 1) if is_continued else _next_typed(typed, number, start, len(text))
        stops = list(habits.stop.finditer(text, start, limit))
        if stops:
            stop = stops[-1].end()
        elif is_continued:
            stop = _before_header(text, habits, places[2 * number + 1], limit)
        elif limit == len(text) and habits.last_stop:
            text += habits.last_call_stop if "tool_calls" in message else habits.last_stop
            stop = len(text)
        else:
            raise BadRecord("the chat template leaves out an assistant's turn, or does not end it with a special token")
        turns[number] = Span(start, stop)
        if message.get(RESULTS):
            results[number] = starts.of_results(number, start)
    return Masked(messages, text, turns, typed, results)


def _before_header(text: str, habits: Habits, said_end: int, next_start: int) -> int:
    """Find the end of a turn that another follows with no stop token, though perhaps with a token of its own."""
    controls = list(habits.control.finditer(text, said_end, next_start))
    for closing, opening in pairwise(controls):
        if habits.prompt.startswith(opening[0]):
            return closing.end()
    return controls[0].start() if controls else next_start


def _next_typed(typed: dict[int, Span], number: int, start: int, end: int) -> int:
    following = (typed.get(later) for later in range(number + 1, max(typed, default=0) + 1))
    return next((span.start for span in following if span and span.start >= start), end)


class _Starts:
    """This finds where each of the assistant's turns starts."""

    def __init__(
        self,
        template: Template,
        habits: Habits,
        marked: list[Message],
        variables: dict[str, Any],
        mark: str,
        text: str,
        places: dict[int, int],
    ) -> None:
        self._template = template
        self._habits = habits
        self._marked = marked
        self._variables = variables
        self._mark = mark
        self._text = text
        self._places = places
        # By the role before: the generation prompt, and as much of it as that turn had. One render for
        # each turn would make a long conversation quadratic.
        self._known: dict[str, tuple[str, str]] = {}

    def of(self, number: int) -> int:
        before = self._marked[number - 1] if number else {"role": ""}
        anchor = self._places.get(2 * number - 1)
        if anchor is None and before["role"] not in ("", "system"):
            raise BadRecord(f"message {number} is empty, so the start of the turn after it cannot be told")
        prompt, matched = self._known.get(before["role"], ("", None))
        if anchor is None or matched is None or not self._text.startswith(matched, anchor):
            anchor, prompt = self._prompt(number)
            header = self._habits.prompt.partition("\n")[0]
            if before["role"] == "assistant" and header not in prompt:  # some prompt only after the others' turns
                prompt += self._habits.prompt
            matched = self._matched(prompt, anchor)
            # The message before may end otherwise when it is the last, as with an EOS. Then look for the header.
            if header not in matched and header in prompt and (found := self._find(header, anchor, number)) >= 0:
                prompt = prompt[prompt.rindex(header) :]
                return found + len(self._matched(prompt, found))
            self._known[before["role"]] = prompt, matched
        return anchor + len(self._matched(prompt, anchor))

    def of_results(self, number: int, turn_start: int) -> Span:
        """Find the results inside a turn: from where its calls stop, to the end of what the model is then given."""
        anchor = self._places.get(2 * number)
        tokens = list(self._habits.token.finditer(self._text, turn_start, anchor or 0))
        if anchor is None or not tokens:
            raise BadRecord(f"the chat template leaves out `{RESULTS}` of message {number + 1}; use `tool` messages")
        start = tokens[-1].end() if tokens[-1][0] in self._habits.stops else tokens[-1].start()
        waiting = [*self._marked[:number], {**self._marked[number], "content": ""}]
        prompt, places = _without_marks(self._template.render(waiting, self._variables, prompts=True), self._mark)
        return Span(start, anchor + len(self._matched(prompt[places[2 * number] :], anchor)))

    def _find(self, header: str, anchor: int, number: int) -> int:
        later = (place for code, place in self._places.items() if code >= 2 * number and place >= anchor)
        return self._text.find(header, anchor, min(later, default=len(self._text)))

    def _prompt(self, number: int) -> tuple[int, str]:
        """Give the place of the last mark before a turn, and all that a model would be given after that mark."""
        if not number:
            if not self._habits.prompt:
                raise BadRecord("it starts with the assistant, and the chat template has no generation prompt")
            return 0, self._habits.prompt
        rendered = self._template.render(self._marked[:number], self._variables, prompts=True)
        prompt, places = _without_marks(rendered, self._mark)
        code = 2 * number - 1
        if code not in places or code not in self._places:
            return 0, prompt + self._habits.header
        return self._places[code], prompt[places[code] :] + self._habits.header

    def _matched(self, prompt: str, anchor: int) -> str:
        if self._text.startswith(prompt, anchor):
            return prompt
        shared = shared_start(prompt, self._text[anchor : anchor + len(prompt)])
        return _UNFINISHED.sub("", shared)  # <think> and <tool_call> have no beginning in common


def _without_marks(rendered: str, mark: str) -> tuple[str, dict[int, int]]:
    """Give the text without its marks, and the place where each mark first stood.

    A mark's code is twice its message's number for the start of the content, and one more for its end.
    """
    unquote = mark + _UNQUOTE + mark
    pieces = rendered.replace(f'"{unquote}', "").replace(f'{unquote}"', "").split(mark)
    places: dict[int, int] = {}
    place = 0
    for text, code in zip(pieces[::2], pieces[1::2], strict=False):
        place += len(text)
        if code.isdecimal():
            places.setdefault(int(code), place)
    return "".join(pieces[::2]), places


def _marked(messages: list[Message], number: int, mark: str, switches: tuple[str, ...]) -> Message:
    """Give a message with marks around its content, or the same object if it needs none.

    The assistant's message gets a mark only at any results inside it, and where another of the assistant's follows it.
    """
    message = messages[number]
    opening, closing = f"{mark}{2 * number}{mark}", f"{mark}{2 * number + 1}{mark}"
    content = message.get("content")
    is_empty = not any(text.strip() for text in strings_in(content))
    if message["role"] == "assistant":
        if message.get(RESULTS):
            message = {**message, RESULTS: _marked_results(message[RESULTS], opening)}
        if number + 1 == len(messages) or messages[number + 1]["role"] != "assistant":
            return message
        if not is_empty:
            return {**message, "content": _around(content, "", closing)}
        if "tool_calls" not in message:
            return message
        *others, last = message["tool_calls"]
        function = {**last["function"], "name": last["function"]["name"] + closing}
        return {**message, "tool_calls": [*others, {**last, "function": function}]}
    if is_bare_json(message):  # it has no place for marks, so its JSON text stands in for it
        unquote = mark + _UNQUOTE + mark
        return {**message, "content": unquote + opening + json.dumps(content, ensure_ascii=False) + closing + unquote}
    is_system = message["role"] in ("system", "developer")
    if is_empty and is_system:
        return message
    if switches and isinstance(content, str):
        start, stop = _inside_switches(content, switches)
        if start < stop:
            return {**message, "content": content[:start] + opening + content[start:stop] + closing + content[stop:]}
        if is_system:
            return message
    if has_parts(message):
        first, *others = message["content"]
        parts = [{**first, "text": _around(first["text"], opening, "")}, *others]
        parts[-1] = {**parts[-1], "text": _around(parts[-1]["text"], "", closing)}
        return {**message, "content": parts}
    return {**message, "content": _around(content, opening, closing)}


def _marked_results(results: Any, opening: str) -> list[Any]:
    first = results[0] if isinstance(results, list) else None
    if not isinstance(first, dict) or not isinstance(first.get("name"), str):
        raise BadRecord(f"`{RESULTS}` must be a list of results, each with its tool's `name`")
    return [{**first, "name": opening + first["name"]}, *results[1:]]


def _inside_switches(text: str, switches: tuple[str, ...]) -> Span:
    """Find a text without the switches at its ends, such as /no_think, which a template may take out and trim."""
    head = text.rstrip()
    while found := next(filter(head.endswith, switches), None):
        head = head.removesuffix(found).rstrip()
    inner = head.lstrip()
    while found := next(filter(inner.startswith, switches), None):
        inner = inner.removeprefix(found).lstrip()
    return Span(len(head) - len(inner), len(head))


def _around(content: Any, opening: str, closing: str) -> Any:
    """Put marks around a text, inside its white space so that trimming still works, or around JSON's last text."""
    if isinstance(content, str):
        start, stop = len(content) - len(content.lstrip()), len(content.rstrip())
        return content[:start] + opening + content[start:stop] + closing + content[max(start, stop) :]
    if isinstance(content, list) and content:
        return [*content[:-1], _around(content[-1], opening, closing)]
    if isinstance(content, dict) and content:
        *others, (key, value) = content.items()
        if isinstance(value, str):
            return {**content, key: _around(value, opening, closing)}
        return {**dict(others), f"{key}{opening}{closing}": value}
    raise BadRecord(f"a tool's result of {content!r:.60} holds no text; give it as a JSON string")
