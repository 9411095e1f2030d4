"""Plain conversations with the same roles usually differ only in their contents, so they need masking only once.

A skeleton is what the template wrote for a conversation with *blanks* as its contents. A real conversation is still
rendered, and takes the skeleton's runs only if its text is exactly the skeleton's with the blanks filled in.
"""

import re

from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.values import Message

_BLANK = re.compile("\ue000blank([0-9]+)x\ue001")


def blank_messages(roles: tuple[str, ...]) -> list[Message]:
    return [{"role": role, "content": f"\ue000blank{number}x\ue001"} for number, role in enumerate(roles)]


class Skeleton:
    """A skeleton keeps the rendered text and the runs of some blank messages, ready to be filled in."""

    def __init__(self, text: str, runs: list[Run]) -> None:
        self._text = _as_format(text)
        self._runs = runs
        # For each run with a blank: its number, its text, and the part of that text before the loss starts.
        self._to_fill = [
            (number, _as_format(item), None if start is None else _as_format(item[:start]))
            for number, (item, start) in enumerate(runs)
            if isinstance(item, str) and _BLANK.search(item)
        ]

    def runs_for(self, contents: list[str], text: str) -> list[Run] | None:
        """Give the runs of a rendered text, or None if the template did more than place or trim its contents."""
        if text != self._text.format(*contents):
            contents = [content.strip() for content in contents]
            if text != self._text.format(*contents):
                return None
        runs = self._runs.copy()
        for number, whole, head in self._to_fill:
            runs[number] = whole.format(*contents), None if head is None else len(head.format(*contents))
        return runs


def _as_format(text: str) -> str:
    """Turn a text's blanks into the numbered fields of `str.format`."""
    return _BLANK.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))
