"""A state holds the position, what fixes the order, and a cursor for each lane. See docs/internals/formats.md."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import msgspec

from streampack.config.schema import Natural
from streampack.core import fingerprints
from streampack.errors import StateError
from streampack.lanes.cursor import Cursor
from streampack.lanes.grid import Grid
from streampack.schedule.steps import Turn
from streampack.schedule.timeline import StepShape
from streampack.schedule.windows import OpenWindow

VERSION = 2  # version 1 lacks some fingerprints, and all that came with stripes and stages


class StateDict(TypedDict):
    """A state is saved as plain JSON, with no text, path or credential in it."""

    version: int
    step: int  # the next one, for people to read
    stream: str  # one string under a fixed key, which is what survives torch.distributed.checkpoint


class Widths(NamedTuple):
    """From `step` until their source has given `until_tokens`, its hands fill slots in these proportions."""

    step: Natural
    until_tokens: Natural
    hands: list[Natural]


class SourceState(msgspec.Struct, array_like=True):
    """This holds what fixes one source's rows, and where its lanes stand."""

    fingerprint: list[str]
    grid: Grid
    cursors: list[Cursor] | None  # None where no lane has started
    extent: tuple[int, int] | None = None  # its files and their bytes

    @property
    def required_fingerprint(self) -> list[str]:
        """Every state has these fingerprints, wherever it was saved."""
        return self.fingerprint[: fingerprints.NUM_REQUIRED]


class State(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A state is a moment of a stream. Its cursors are those of the start of `step`, or of its `window` if any."""

    epoch: Natural = 0  # from `set_epoch`
    step: Natural = 0
    rows: Natural = 0  # of this step, that each rank has had
    world_size: int = 0  # given only within a step
    weights: str = ""  # likewise
    shapes: list[StepShape] = msgspec.field(name="spans")
    skip_steps: list[tuple[Natural, Natural]] = []
    settings: dict[str, str]
    sources: dict[str, SourceState]
    tokens: dict[str, int] = {}  # that each source of a mix has given, on all ranks, with their padding
    widths: dict[str, list[Widths]] = {}  # by source, for the stages whose lanes drain unequally
    overridden: dict[str, float] = {}  # the settings that phases have taken the place of
    bound_epochs: int | None = None  # set once a finite pass has left the endless stream's order
    window: OpenWindow | None = None  # only within a window of a `row_order`
    turn: Turn | None = None  # only in a DataLoader worker's state

    @property
    def steps_begun(self) -> int:
        return self.step + 1 if self.rows else self.step

    @property
    def steps_settled(self) -> int:
        """This counts the steps whose rows can no longer change: those begun, and the rest of their window."""
        return self.window.stop if self.window else self.steps_begun

    def at_start_of_step(self) -> State:
        """Forget the rows of this step that have been given, so that any topology can take the state."""
        is_within_window = self.window is not None and self.window.start < self.step
        return msgspec.structs.replace(self, rows=0, window=self.window if is_within_window else None)


def encode(state: State) -> StateDict:
    return {"version": VERSION, "step": state.step, "stream": msgspec.json.encode(state).decode()}


def decode(given: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> State:
    """Decode one saved state, or merge several ranks' states into one."""
    states = [_decode_one(one) for one in (given if isinstance(given, list | tuple) else [given])]
    if not states:
        raise StateError("the list of states is empty")
    first = states[0]
    for other in states[1:]:
        if _without_cursors(other) != _without_cursors(first):
            raise StateError(
                f"these states are not from one moment of one run (steps {first.step:,} and {other.step:,}). "
                "Take each rank's state after the same batch."
            )
    for name, source in first.sources.items():
        cursors = [cursor for state in states for cursor in state.sources[name].cursors or []]
        if source.cursors is not None:
            cursors.sort(key=lambda cursor: (cursor.lane, cursor.start.tick, cursor.start.layout is not None))
            source.cursors = list({cursor.lane: cursor for cursor in cursors}.values())
    return first


def _without_cursors(state: State) -> State:
    sources = {
        name: SourceState(source.required_fingerprint, source.grid, None) for name, source in state.sources.items()
    }
    return msgspec.structs.replace(state, sources=sources)


def _decode_one(given: Any) -> State:
    if not isinstance(given, Mapping) or not {"version", "step", "stream"} <= given.keys():
        raise StateError("this is not a streampack state: pass what `state_dict` or `gather_state_dict` returned")
    if given["version"] not in range(1, VERSION + 1):
        raise StateError(f"the state has version {given['version']!r}; upgrade streampack to load it")
    try:
        state = msgspec.json.decode(given["stream"], type=State)
    except (ValueError, TypeError) as error:
        raise StateError(f"the state is damaged: {error}") from None
    if state.step != given["step"] or not state.shapes:
        raise StateError("the state is damaged: its step was changed. To move to another step, use `seek`.")
    return state
