"""Under a `row_order`, each lane reorders its own rows among the steps of a *window*.

No row leaves its lane or its window, so no rank needs another, and between windows the lanes stand just
where they would without it. The price: a window is read whole, and a state from within one has the cursors
of its start.
"""

import json
from typing import NamedTuple

import numpy as np

from streampack.core import keyed
from streampack.errors import StateError
from streampack.schedule.timeline import Timeline

WINDOW_STEPS = 64  # saved states depend on it


class OpenWindow(NamedTuple):
    """An open window is one of which some rows have been given, and some have not."""

    start: int
    stop: int
    fingerprint: str  # of what decides the lane of each of its slots


def window_at(timeline: Timeline, step: int) -> range | None:
    """Find the steps that trade rows with this one. There are none where rows keep the stream's order."""
    if timeline.row_order(step) == "stream":
        return None
    aligned = step - step % WINDOW_STEPS
    edges = [aligned, aligned + WINDOW_STEPS, *timeline.edges]
    return range(max(edge for edge in edges if edge <= step), min(edge for edge in edges if edge > step))


def cursor_step(timeline: Timeline, step: int) -> int:
    """Find the step at whose start the cursors stand, in a state that is taken at `step`."""
    window = window_at(timeline, step)
    return window.start if window else step


def open_window(timeline: Timeline, step: int, rows: int) -> OpenWindow | None:
    """Describe the window that the stream is inside, once each rank has had `rows` of `step`."""
    window = window_at(timeline, step)
    if not window or (step == window.start and not rows):
        return None
    mix = None
    if len(timeline.source_names) > 1:
        mix = timeline.source_names, timeline.weights(np.array(window)).tolist()
    return OpenWindow(window.start, window.stop, keyed.digest(timeline.shape(step), mix))


def require_same_window(saved: OpenWindow | None, timeline: Timeline, step: int, rows: int) -> None:
    """Raise StateError if the settings would now give a state's window other rows than it began with."""
    if saved == open_window(timeline, step, rows):
        return
    if saved is None:
        phase = json.dumps({"step": step, "row_order": timeline.row_order(step)})
        raise StateError(
            f"a window of `row_order` ended at the state's step, {step:,}, and with these settings none does, so "
            f"rows would be lost or repeated. Put back the phase that started there, or add the phase {phase}."
        )
    raise StateError(
        f"the state is from within steps {saved.start:,} to {saved.stop - 1:,}, whose rows `row_order` has ordered "
        "together. Another global_batch_size, seq_len, mix or phase in those steps would lose or repeat rows. Go "
        f"back to the settings that it was saved with, and make the change in a phase at step {saved.stop:,} or later."
    )
