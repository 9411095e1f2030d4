"""A written conversation is cut into *runs*: control tokens, and the texts between them."""

import re
from collections.abc import Mapping
from itertools import pairwise

from streampack.objectives.chat.masking import Span

# A control token's id or a text, and how many of its characters come before the loss starts, if it does.
Run = tuple[int | str, int | None]
DROPPED_REASONING = -1  # in place of an id: the last run, which only carries a count


def cut(text: str, learnt: list[Span], control: re.Pattern[str], ids: Mapping[str, int]) -> list[Run]:
    """Cut a text at its control tokens, and at the end of each span that is learnt. The spans must be in order."""
    controls = {found.start(): found[0] for found in control.finditer(text)}
    stops = {start + len(name) for start, name in controls.items()}
    edges = sorted({0, len(text), *controls, *stops, *(span.stop for span in learnt)})
    runs: list[Run] = []
    spans = iter(learnt)
    span = next(spans, None)
    for start, stop in pairwise(edges):
        while span and span.stop <= start:
            span = next(spans, None)
        loss_start = max(0, span.start - start) if span and span.start < stop else None
        if start in controls:
            runs.append((ids[controls[start]], None if loss_start is None else 0))
        else:
            runs.append((text[start:stop], loss_start))
    return runs


def stripped(runs: list[Run], stripping: Mapping[int, tuple[bool, bool]]) -> list[Run]:
    """Remove the white space beside those control tokens that swallow it, as the tokenizer would."""

    def swallows(at: int, side: int) -> bool:
        token = runs[at][0] if 0 <= at < len(runs) else None
        return isinstance(token, int) and token in stripping and stripping[token][side]

    kept: list[Run] = []
    for at, (item, start) in enumerate(runs):
        if isinstance(item, str):
            if swallows(at - 1, side=1):
                start = start and max(0, start - len(item) + len(item.lstrip()))
                item = item.lstrip()
            if swallows(at + 1, side=0):
                item = item.rstrip()
        kept.append((item, start))
    return kept
