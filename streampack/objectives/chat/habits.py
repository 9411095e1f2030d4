"""Find out how a template writes, by giving it small conversations."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from streampack.errors import ConfigError
from streampack.objectives.chat.template import Refused, Template
from streampack.objectives.chat.values import Message
from streampack.tokenize import Tokenizer

_QUESTION, _ANSWER, _NEXT, _VALUE, _TOOL = (f"probe{word}" for word in ("Question", "Answer", "Next", "Value", "Tool"))
_PRINTED_PART = re.compile(r"""['"]type['"]""")
_CALL_ID = "abcdef123"  # Mistral demands nine letters or digits
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "a", "parameters": _PARAMETERS}}]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def as_thinking_part(text: str) -> dict[str, str]:
    return {"type": "thinking", "thinking": text}


def _probing_call(arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Habits:
    """The habits of a template say which forms of message it takes, and which tokens start and end a turn."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template = template
        self.control = any_of(tokenizer.controls)
        self._rendered: list[str] = []
        self.switches = tuple(sorted(template.switches, key=len, reverse=True))
        self.needs_parts = False
        self.needed_variables: dict[str, Any] = {}  # a template for tool use may fail without tools
        if not self._render([self._user(_QUESTION)]) and self._render([self._user(_QUESTION)], tools=_TOOLS):
            self.needed_variables = {"tools": _TOOLS}
        self.needs_parts = _QUESTION not in self._render([self._user(_QUESTION)])
        several = self._render([{"role": "user", "content": as_parts(_QUESTION) + as_parts(_NEXT)}])
        self.takes_parts = _NEXT in several and not _PRINTED_PART.search(several)
        self.writes_tools = _TOOL in self._render([self._user(_QUESTION)], tools=_TOOLS)

        self.prompt = ""  # the generation prompt, after a question
        self.header = ""  # what stands for a generation prompt where there is none
        self.stops: set[str] = set()  # the tokens that end an assistant's turn
        self.last_stop = self.last_call_stop = ""  # those that are written only by the message after it
        self._probe_answers()
        self.needs_thinking_parts = self._probe_thinking_parts()
        self.takes_argument_text = False
        self._probe_calls()
        self.stop = any_of(self.stops)
        # A tag is an added token that the template writes, but that is not marked special, such as <think>.
        written = "".join([template.source, *self._rendered])
        added = (text for text in tokenizer.added if len(text) > 2 and re.search(r"[<\[|｜]", text))
        tags = [text for text in added if text in written]
        self.tag = any_of(tags)
        self.token = any_of([*tokenizer.controls, *tags])
        self._initials = {name[0] for name in (*tokenizer.controls, *tags)}

    def has_tokens(self, text: str) -> bool:
        """Tell whether a text spells a control token or a tag. Most lack even their initials, which is seen sooner."""
        return any(map(text.__contains__, self._initials)) and self.token.search(text) is not None

    def _user(self, text: str) -> Message:
        return {"role": "user", "content": as_parts(text) if self.needs_parts else text}

    def _render(self, messages: list[Message], prompts: bool = False, **variables: Any) -> str:
        """Give the template's text for these messages, or an empty one if it refuses them."""
        with suppress(Refused):
            self._rendered.append(self._template.render(messages, self.needed_variables | variables, prompts))
            return self._rendered[-1]
        return ""

    def _probe_answers(self) -> None:
        question = self._user(_QUESTION)
        answered = [question, {**self._user(_ANSWER), "role": "assistant"}]
        try:
            alone = self._template.render(answered, self.needed_variables)
        except Refused as error:
            raise ConfigError(str(error)) from None
        unprompted, prompted = (self._render([question], prompts) for prompts in (False, True))
        between = alone.partition(_QUESTION)[2].partition(_ANSWER)[0]
        after_last = alone.partition(_ANSWER)[2]
        after_earlier = self._render([*answered, self._user(_NEXT)]).partition(_ANSWER)[2].partition(_NEXT)[0]
        # Some always end with the header of a further answer.
        ending = after_last[len(shared_start(after_last, after_earlier)) :]
        is_prompting = ending.strip() and unprompted.endswith(ending)
        prompt = prompted[len(shared_start(unprompted, prompted)) :]
        if not prompt and alone.startswith(prompted):
            header = alone[len(prompted) :].partition(_ANSWER)[0]
            self.header = header if header.strip() or is_prompting else ""
        self.prompt = prompt + self.header

        closing = self._closing(after_last, after_earlier)
        if is_prompting and len(closing) > 1 and closing[-1] in self.control.findall(between)[1:]:
            closing.pop()  # it opens every turn, and closes none
        if closing:
            self.stops = {closing[-1]}
            return
        last, earlier = self.control.findall(after_last)[:1], self.control.findall(after_earlier)[:1]
        self.stops = {*last, *earlier}
        if earlier and not last:
            self.last_stop = self.last_call_stop = earlier[0]

    def _closing(self, after_last: str, after_earlier: str) -> list[str]:
        """Give the control tokens that follow a turn whether or not another does."""
        return self.control.findall(shared_start(after_last, after_earlier))

    def _probe_thinking_parts(self) -> bool:
        """Tell whether the template writes reasoning only where that is a part of the content."""
        question, answer = self._user(_QUESTION), {**self._user(_ANSWER), "role": "assistant"}
        in_field = self._render([question, {**answer, "reasoning_content": _VALUE, "thinking": _VALUE}])
        in_part = self._render([question, {**answer, "content": [as_thinking_part(_VALUE), *as_parts(_ANSWER)]}])
        return _VALUE not in in_field and _VALUE in in_part and not _PRINTED_PART.search(in_part)

    def _probe_calls(self) -> None:
        def render(arguments: Any, *more: Message) -> str:
            return self._render([self._user(_QUESTION), _probing_call(arguments), *more], tools=_TOOLS)

        arguments: Any = {"key": _VALUE}
        as_text = json.dumps(arguments, separators=(",", ":  "))
        self.takes_argument_text = as_text in render(as_text)
        if _VALUE not in render(arguments):
            arguments = as_text
        result = {"role": "tool", "name": _TOOL, "tool_call_id": _CALL_ID, "content": _NEXT}
        after_last = render(arguments).partition(_VALUE)[2]
        after_earlier = render(arguments, result).partition(_VALUE)[2].partition(_NEXT)[0]
        closing = self._closing(after_last, after_earlier or after_last)
        if not after_last or self.stops.intersection(closing):
            return
        following = self.control.findall(after_earlier)[len(closing) :]
        if self.last_stop and following:
            self.last_call_stop = following[0]
            self.stops.add(following[0])
        elif closing:
            self.stops.add(closing[-1])


def shared_start(first: str, second: str) -> str:
    """Give the longest text that both texts start with."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return first[:place]
    return first[: len(second)]
