"""Render a chat template in Jinja's sandbox, and find each message in the result."""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from streampack.errors import ConfigError
from streampack.tokenize import Tokenizer

Message = dict[str, str]
# A control token's id or a text, and how many of its characters come before the loss starts, if it does.
Run = tuple[int | str, int | None]

_MARKER = re.compile("\ue000([0-9]+)\ue001")
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_TODAY = date(2024, 7, 26)  # a stream must not change with the calendar; Llama 3's template falls back to this day


class Unmaskable(Exception):
    """The template cannot be masked reliably for this conversation, or refuses it."""


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._controls, self._stripping = tokenizer.controls, tokenizer.stripping
        names = {token: name for name, token in tokenizer.controls.items()}
        known = {f"{role}_token": names[token] for role, token in tokenizer.roles.items() if token in names}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(known, raise_exception=_refuse, strftime_now=_TODAY.strftime)
        # Generation marks are not needed, but the white space around them must stay as it is.
        source = _GENERATION_TAG.sub(lambda tag: f"{{%{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}%}}", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ConfigError(f"the chat template is not valid Jinja: {error}") from None
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
        self._skeleton = lru_cache(4096)(self._make_skeleton)

    def render(self, messages: list[Message]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=False, tools=None, documents=None)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise Unmaskable(f"the chat template refuses the conversation: {error}") from None

    def _make_skeleton(self, roles: tuple[str, ...]) -> tuple[list[str], list[int]]:
        """The template's own text around the messages, and which message follows each piece of it."""
        marked = self.render([{"role": role, "content": f"\ue000{n}\ue001"} for n, role in enumerate(roles)])
        parts = _MARKER.split(marked)
        return parts[::2], list(map(int, parts[1::2]))

    def runs(self, messages: list[Message], scored: Sequence[int] | None) -> list[Run]:
        """`scored` lists the messages to learn, each with its end-of-turn token; None is everything."""
        between, order = self._skeleton(tuple(message["role"] for message in messages))
        if any(order.count(number) != 1 for number in scored or ()):
            raise Unmaskable("the chat template leaves out or repeats an assistant's turn")
        contents = _contents(self.render(messages), between, [messages[number]["content"] for number in order])
        runs: list[Run] = []
        text, start = "", None  # of the run that is being written
        is_open = False  # a scored turn has not met its end-of-turn token yet
        for own, number, content in zip(between, [*order, None], [*contents, ""], strict=True):
            first, *rest = self._control.split(own)
            if is_open and (not rest or first.strip()):
                raise Unmaskable("the chat template does not end an assistant's turn with a special token")
            text += first
            for control, following in zip(rest[::2], rest[1::2], strict=True):
                runs += [(text, start), (self._controls[control], 0 if is_open else None)]
                text, start = following, None
                is_open = False
            if is_open := scored is not None and number in scored:
                start = len(text)
            text += content
        runs = self._stripped([*runs, (text, start)])
        return [(item, 0 if scored is None else start) for item, start in runs if item != ""]

    def _stripped(self, runs: list[Any]) -> list[Run]:
        """Some control tokens swallow the white space beside them. Texts and controls alternate."""
        for at in range(1, len(runs), 2):
            strips_left, strips_right = self._stripping.get(runs[at][0], (False, False))
            if strips_left:
                runs[at - 1] = runs[at - 1][0].rstrip(), runs[at - 1][1]
            if strips_right:
                text, start = runs[at + 1]
                runs[at + 1] = text.lstrip(), start and max(0, start - len(text) + len(text.lstrip()))
        return runs


def _contents(rendered: str, between: list[str], contents: list[str]) -> list[str]:
    """Each message as the template wrote it: as it is, or trimmed."""
    # Trimmed and untrimmed may both match here, and only what follows tells them apart.
    paths: dict[int, list[str]] = {len(between[0]): []} if rendered.startswith(between[0]) else {}
    for content, following in zip(contents, between[1:], strict=True):
        forms = dict.fromkeys(
            (content, content.strip(), content.lstrip(), content.rstrip(), content.strip("\n"), content.lstrip("\n"))
        )
        paths = {
            at + len(form) + len(following): [*found, form]
            for at, found in paths.items()
            for form in forms
            if rendered.startswith(form, at) and rendered.startswith(following, at + len(form))
        }
    if len(rendered) not in paths:
        raise Unmaskable("the chat template rewrites a message, or depends on its content, so it cannot be masked")
    return paths[len(rendered)]
