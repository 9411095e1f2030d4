"""Users' text stays text, even where it spells one of the template's tokens.

Before rendering, a *break* goes inside each such token: a character that the conversation does not hold. It is taken
out again once the rendered text has been cut at the real tokens.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from streampack.core.records import BadRecord
from streampack.objectives.chat.habits import Habits
from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.values import RESULTS, Message


class Breaks(NamedTuple):
    """One character breaks control tokens, and another breaks tags, such as <think>."""

    in_control: str
    in_tag: str

    def put_in(
        self, messages: list[Message], variables: dict[str, Any], habits: Habits
    ) -> tuple[list[Message], dict[str, Any]]:
        """Break each token that a text spells, except for the tags that the assistant writes."""

        def in_any(text: str) -> str:
            return _with_breaks(text, habits.control, self.in_control)

        def in_typed(text: str) -> str:
            return _with_breaks(in_any(text), habits.tag, self.in_tag)

        broken = [_changed(message, in_any if message["role"] == "assistant" else in_typed) for message in messages]
        for message in broken:
            if RESULTS in message:
                message[RESULTS] = _changed(message[RESULTS], in_typed)
        return broken, _changed(variables, in_typed)

    def take_out(self, runs: list[Run]) -> list[Run]:
        """Remove the breaks. The tokenizer would still find a tag in a text, so the text is cut in two there."""
        mended: list[Run] = []
        for item, start in runs:
            if isinstance(item, int):
                mended.append((item, start))
                continue
            if any(ascii(character)[1:-1] in item for character in self):
                raise BadRecord("it spells a special token where the chat template escapes it")
            for piece in item.split(self.in_tag):
                is_learnt = start is not None and start < len(piece)
                own_start = len(piece[:start].replace(self.in_control, "")) if is_learnt else None
                mended.append((piece.replace(self.in_control, ""), own_start))
                if start is not None:
                    start = max(0, start - len(piece) - 1)
        return mended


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
