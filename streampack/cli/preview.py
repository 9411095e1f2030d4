"""`streampack preview` shows a step's rows as text."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from streampack.cli.page import write_page
from streampack.cli.settings import ENDLESS, read_settings, stream_at_step
from streampack.cli.terminal import printable
from streampack.core.tokens import PADDING, SECOND, SEGMENT
from streampack.delivery.deliver import EMPTY, Delivery
from streampack.delivery.seek import first_step
from streampack.lanes.count import Uncounted
from streampack.objectives import base
from streampack.tokenize import Tokenizer

# Each kind of token's colour, and the marks that stand in for it where there is none.
_STYLES = {
    "text": ("0", "{}"),
    "unlabelled": ("2", "⟨{}⟩"),
    "masked": ("30;43", "⟦{}⟧"),
    "chosen": ("32", "⊕{}"),
    "rejected": ("31", "⊖{}"),
    "padding": ("34", "{}"),
    "boundary": ("1;35", "{}"),
}


class Row(NamedTuple):
    heading: str
    spans: list[tuple[str, str]]  # kind, text


def run(arguments: Namespace) -> None:
    settings = read_settings(arguments)
    try:
        stream = stream_at_step(arguments, settings)
    except Uncounted:  # the endless stream starts the same way, and needs no count
        stream = stream_at_step(arguments, {**settings, "epochs": None, "steps": ENDLESS})
    rows = list(islice((row for delivery in first_step(stream) for row in _rows(delivery)), arguments.rows))
    kinds = [kind for kind in _STYLES if any(kind == found for row in rows for found, _ in row.spans)]
    if arguments.html:
        write_page(arguments.html, "preview.html", title=f"Step {stream.start.step:,}", rows=rows, kinds=kinds)
        return
    has_colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))

    def styled(kind: str, text: str) -> str:
        colour, marks = _STYLES[kind]
        return f"\x1b[{colour}m{text}\x1b[0m" if has_colour else marks.format(text)

    print(f"step {stream.start.step:,}:", "  ".join(styled(kind, kind) for kind in kinds))
    for row in rows:
        print(f"\n{row.heading}\n" + "".join(styled(*span) for span in row.spans))


def _rows(delivery: Delivery) -> Iterator[Row]:
    setup = delivery.stream.setup
    recipe = delivery.stream.recipe_at(delivery.plan.step)
    built = recipe.objective.batches(delivery.rows, 1, recipe.spec, recipe.tokenizer)
    for flagged, slot, source, arrays in zip(
        delivery.rows.tokens, delivery.slots, delivery.sources, built, strict=True
    ):
        recipe.objective.drop_repeats(arrays, flagged[None])
        (ids,), (labels,) = base.inputs_and_labels(arrays)
        heading = f"slot {slot}, {'empty' if source == EMPTY else setup.sources[source].name}"
        if labels.ndim == 0:
            heading += f", label {labels}"
            is_target = np.ones(len(ids), bool)
        else:
            is_target = labels != recipe.objective.ignore_index
        if "targets" in arrays:  # they are shifted
            is_target = np.append(False, is_target[:-1])
        if recipe.objective.hides_targets:
            kinds = np.where(is_target, "masked", "text")
        else:
            kinds = np.where(is_target, "text", "unlabelled")
        flagged = flagged[: len(ids)]
        if recipe.spec.holds_pairs:
            kinds = np.where(is_target, np.where(flagged & SECOND, "rejected", "chosen"), kinds)
        kinds = np.where(flagged & PADDING, "padding", kinds)
        yield Row(printable(heading), list(_spans(ids, kinds, flagged >= SEGMENT, recipe.tokenizer)))


def _spans(ids: np.ndarray, kinds: np.ndarray, is_start: np.ndarray, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each run of tokens that are of one kind and in one segment."""
    names = {token: name.encode() for name, token in tokenizer.controls.items()}
    breaks = np.flatnonzero(is_start[1:] | (kinds[1:] != kinds[:-1])) + 1
    for start, stop in pairwise([0, *breaks.tolist(), len(ids)]):
        if start > 0 and is_start[start]:
            yield "boundary", "┃"
        if kinds[start] == "padding":
            yield "padding", f" {stop - start} x padding"
            continue
        text = b"".join(names.get(token) or tokenizer.piece(token) for token in ids[start:stop].tolist())
        yield str(kinds[start]), printable(text.decode(errors="replace")).replace("\n", "↵")
