import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from streampack.cli.page import write_page
from streampack.cli.settings import read_settings, schedule_at_step
from streampack.cli.terminal import printable
from streampack.objectives import MaskedLM, base
from streampack.stream.count import Uncounted
from streampack.stream.deliver import Delivery
from streampack.stream.seek import first_step
from streampack.tokens import PADDING, SEGMENT

# Each kind of token's colour, and the marks that stand in for it where there is none.
_STYLES = {
    "text": ("0", "{}"),
    "unlabelled": ("2", "⟨{}⟩"),
    "masked": ("30;43", "⟦{}⟧"),
    "padding": ("34", "{}"),
    "boundary": ("1;35", "{}"),
}


class Row(NamedTuple):
    heading: str
    spans: list[tuple[str, str]]  # kind, text


def run(arguments: Namespace) -> None:
    settings = read_settings(arguments)
    try:
        schedule = schedule_at_step(arguments, settings)
    except Uncounted:  # the endless stream starts the same way, and needs no count
        schedule = schedule_at_step(arguments, {**settings, "epochs": None, "steps": 2**62})
    rows = list(islice((row for delivery in first_step(schedule) for row in _rows(delivery)), arguments.rows))
    kinds = [kind for kind in _STYLES if any(kind == found for row in rows for found, _ in row.spans)]
    if arguments.html:
        write_page(arguments.html, "preview.html", title=f"Step {schedule.start.step:,}", rows=rows, kinds=kinds)
        return
    has_colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))

    def styled(kind: str, text: str) -> str:
        colour, marks = _STYLES[kind]
        return f"\x1b[{colour}m{text}\x1b[0m" if has_colour else marks.format(text)

    print(f"step {schedule.start.step:,}:", "  ".join(styled(kind, kind) for kind in kinds))
    for row in rows:
        print(f"\n{row.heading}\n" + "".join(styled(*span) for span in row.spans))


def _rows(delivery: Delivery) -> Iterator[Row]:
    setup = delivery.schedule.setup
    recipe, tokenizer = setup.recipe, setup.recipe.tokenizer
    names = {token: name.encode() for name, token in tokenizer.controls.items()}
    built = recipe.objective.batches(delivery.rows, 1, recipe.frame, tokenizer, delivery.row_keys)
    for flagged, slot, source, arrays in zip(delivery.rows, delivery.slots, delivery.sources, built, strict=True):
        (ids,), (labels,) = base.inputs_and_labels(arrays)
        heading = f"slot {slot}, {setup.sources[source].name if source >= 0 else 'empty'}"
        if not labels.ndim:
            heading, labels = f"{heading}, label {labels}", ids
        is_target = labels != recipe.objective.ignore_index
        is_target = np.append(False, is_target[:-1]) if "targets" in arrays else is_target
        is_masking = isinstance(recipe.objective, MaskedLM)
        kinds = np.where(is_target, *(("masked", "text") if is_masking else ("text", "unlabelled")))
        flagged, spans = flagged[: len(ids)], []
        kinds = np.where(flagged & PADDING, "padding", kinds)
        segments = np.cumsum(flagged >= SEGMENT)
        for (_, kind), group in groupby(range(len(ids)), lambda at: (segments[at], kinds[at])):  # noqa: B023
            places = list(group)
            if flagged[places[0]] >= SEGMENT and places[0]:
                spans.append(("boundary", "┃"))
            text = b"".join(names.get(token) or tokenizer.piece(token) for token in ids[places].tolist())
            shown = printable(text.decode(errors="replace")).replace("\n", "↵")
            spans.append((str(kind), f" {len(places)} x padding" if kind == "padding" else shown))
        yield Row(printable(heading), spans)
