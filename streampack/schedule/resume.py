"""Take up a saved state, if it is a state of this stream."""

import json
import logging

from msgspec.structs import replace

from streampack.core import fingerprints
from streampack.errors import ConfigError, StateError
from streampack.lanes.source import Source
from streampack.schedule import upgrade
from streampack.schedule.setup import Setup
from streampack.schedule.state import SourceState, State, Widths
from streampack.schedule.timeline import Timeline
from streampack.schedule.windows import require_same_window

log = logging.getLogger("streampack")

_READABLE = (fingerprints.SEED, fingerprints.SHUFFLE, fingerprints.SEQ_LEN)  # the others are digests


def resumed(setup: Setup, state: State) -> State:
    """Give a saved state as this dataset will run it, or raise StateError if it would not go on exactly."""
    timeline = setup.timeline(state)
    _require_same_row_order(setup, state)
    ours = setup.fingerprint(timeline, state.step, state.rows)
    theirs = upgrade.settings_of(state, ours)
    if theirs.get(fingerprints.PHASES) == upgrade.phases_without_sources(state, setup.sources, timeline):
        theirs[fingerprints.PHASES] = ours[fingerprints.PHASES]
    unnamed = upgrade.settings_without_overflow(state, setup.recipe, setup.sources, timeline)
    _require_same(theirs | {name: ours[name] for name in unnamed if theirs.get(name) == unnamed[name]}, ours)
    try:
        setup.check_batch_sizes(timeline, state.step)
    except ConfigError as error:
        raise StateError(f"with this state, {error}") from None
    _check_position(setup, state, timeline)
    sources, widths = _resumed_sources(setup, state, timeline)
    _refuse_overridden_edits(setup, state, timeline, [name for name in sources if name not in state.sources])
    shapes = timeline.shapes_until(state.step)
    _log_lanes_of_ramp(setup, sources, timeline)
    state = replace(
        state,
        shapes=shapes,
        settings=ours,
        sources=sources,
        widths=widths,
        overridden=setup.overridden(timeline, state.steps_begun),
        skip_steps=timeline.skips,
    )
    return setup.with_widths(state)


def _log_lanes_of_ramp(setup: Setup, sources: dict[str, SourceState], timeline: Timeline) -> None:
    """Say how to repeat a run whose lanes were chosen before its largest batch was planned."""
    if setup.topology.rank or not any(phase.global_batch_size for _, phase in timeline.phases):
        return
    saved = [sources[source.name].grid for source in setup.sources]
    anew = [setup.unstarted(source, timeline).grid for source in setup.sources]
    theirs, ours = ([(grid.columns, grid.depth) for grid in grids] for grids in (saved, anew))
    if theirs == ours:
        return
    remedy = f"add lanes={theirs[0]}" if len(set(theirs)) == 1 else "load a state that this run saved at step 0"
    log.warning(
        "this run keeps the lanes that it began with. Run anew, these settings would choose others for their largest "
        "global batch, and so give other steps. To get the same ones, %s",
        remedy,
    )


def _require_same_row_order(setup: Setup, state: State) -> None:
    was, now = state.settings.get(fingerprints.ROW_ORDER, "stream"), setup.config.row_order
    if was != now:
        phase = json.dumps({"step": state.steps_settled, "row_order": now})
        raise StateError(
            f"the state was saved with row_order={was!r}, not {now!r}, so it would not resume the same stream. "
            f"Set that back, and to change the order from here on, add the phase {phase}."
        )


def _refuse_overridden_edits(setup: Setup, state: State, timeline: Timeline, added: list[str]) -> None:
    """Refuse an edit to a setting that a phase has taken the place of, since it would do nothing."""
    step, ours = state.steps_begun, setup.overridden(timeline, state.steps_begun)
    edited = [name for name in ours if state.overridden.get(name, ours[name]) != ours[name]]
    planned = {name for _, phase in timeline.phases for name in phase.weights or ()}
    for name in added:
        if name not in planned and ours.get(f"the weight of {name!r}"):
            edited.append(f"the weight of {name!r}")
    now = [phase for start, phase in timeline.phases if start == step]
    for name in edited:
        setting = name if name in ("global_batch_size", "seq_len") else "weights"
        if not any(getattr(phase, setting) for phase in now):
            value = (
                {source.name: source.config.weight for source in setup.sources} if setting == "weights" else ours[name]
            )
            raise StateError(
                f"{name} was edited, but a phase that has begun overrides it. For it to take effect, add the phase "
                f"{json.dumps({'step': step, setting: value})}, in its place among the others."
            )


def _check_position(setup: Setup, state: State, timeline: Timeline) -> None:
    config = setup.config
    was, now = state.shapes[-1], timeline.shape(state.step)
    if state.bound_epochs not in (None, config.epochs):
        raise StateError(
            f"the state is from the last steps of a pass with epochs={state.bound_epochs}, whose order is "
            "its own. Resume with that setting; for another pass, call `set_epoch`."
        )
    is_widened = any(one.step < state.steps_begun for widths in state.widths.values() for one in widths)
    if config.epochs and is_widened:
        raise StateError(
            "the state is of an endless stream whose lanes drained at unequal rates, which a pass by `epochs` "
            "cannot follow. Resume with `steps` or `num_tokens`."
        )
    if config.packing.needs_fixed_batch and was.global_batch_size != now.global_batch_size:
        raise StateError(f"this packing needs the state's global_batch_size, {was.global_batch_size}")
    is_new_length = was.seq_len != now.seq_len and state.step not in (0, *timeline.stages)
    if is_new_length and not timeline.packing(state.step).suits_any_seq_len:
        phase = json.dumps({"step": state.step, "seq_len": now.seq_len})
        raise StateError(
            f"this packing's rows depend on seq_len: set that back to {was.seq_len}, and add the phase {phase}"
        )
    require_same_window(state.window, timeline, state.step, state.rows)
    if not state.rows:
        return
    is_same_step = was.is_like(now) and state.weights == timeline.weights_fingerprint(state.step)
    fits_topology = state.world_size == setup.topology.world_size and state.rows % config.batch_size == 0
    if not (is_same_step and fits_topology):
        raise StateError(
            f"the state was taken within a step, after {state.rows} rows on each of {state.world_size} ranks. "
            "It needs that world size, the same global_batch_size, seq_len and weights, and a batch_size "
            "that divides those rows. To change them, take a state at the end of a step."
        )


def _resumed_sources(
    setup: Setup, state: State, timeline: Timeline
) -> tuple[dict[str, SourceState], dict[str, list[Widths]]]:
    sources = dict(state.sources)  # a source that has left the mix keeps its cursors, in case it returns
    widths = dict(state.widths)
    num_added = 0
    for source in setup.sources:
        name = source.name if source.name in sources else _former_name(setup, source, sources)
        if name is None:
            sources[source.name] = setup.unstarted(source, timeline)
            num_added += 1
        else:
            sources[source.name] = _resumed_source(setup, source, sources.pop(name))
            widths[source.name] = widths.pop(name, [])
    has_changed = num_added > 0 or len(sources) > len(setup.sources)
    if num_added == len(setup.sources) or (setup.config.epochs and has_changed):
        raise StateError(f"the state was saved with other data: its sources are {list(state.sources)}")
    return sources, widths


def _former_name(setup: Setup, source: Source, saved: dict[str, SourceState]) -> str | None:
    required = list(source.fingerprint.values())[: fingerprints.NUM_REQUIRED]
    for name in sorted(saved.keys() - {other.name for other in setup.sources}):
        if saved[name].required_fingerprint == required:
            return name
    return None


def _resumed_source(setup: Setup, source: Source, saved: SourceState) -> SourceState:
    label = f" for source {source.name!r}" if len(setup.sources) > 1 else ""
    ours = source.fingerprint
    theirs = upgrade.fingerprint_of(saved, source)
    if theirs[fingerprints.RECIPE] in upgrade.recipes_without_overflow(source, setup.recipe):
        theirs[fingerprints.RECIPE] = ours[fingerprints.RECIPE]
    required = list(ours)[: fingerprints.NUM_REQUIRED]
    known_to_both = [name for name in ours if ours[name] and theirs[name]]
    for names in (required, known_to_both):  # if the first differ, so do the others, which would only confuse
        ours_now, theirs_then = ({name: one[name] for name in names} for one in (ours, theirs))
        _require_same(theirs_then, ours_now, label, _difference(saved.extent, source.extent))
    grid = saved.grid
    if setup.config.lanes not in (None, (grid.columns, grid.depth)):
        raise StateError(f"the state has lanes={(grid.columns, grid.depth)}{label}; leave `lanes` out")
    # What could not be looked at here, such as the bytes of a remote copy, is still as the state says.
    return replace(saved, fingerprint=[ours[name] or theirs[name] for name in ours], extent=source.extent)


def _difference(was: tuple[int, int] | None, now: tuple[int, int]) -> str:
    if was is None:
        return ""
    if was == now:
        return f" It had the same {now[0]:,} files and {now[1]:,} bytes, so their content or order has changed."
    return (
        f" It had {was[0]:,} files of {was[1]:,} bytes, and now there are {now[0]:,} of {now[1]:,}. "
        "`streampack index` pins a list of files, so that one that comes later changes nothing."
    )


def _require_same(theirs: dict[str, str], ours: dict[str, str], label: str = "", difference: str = "") -> None:
    differing = [name for name in theirs | ours if theirs.get(name) != ours.get(name)]
    if not differing:
        return
    shown = [f"{name} ({theirs[name]}, not {ours[name]})" if name in _READABLE else name for name in differing]
    message = (
        f"the state was saved with other {'; '.join(shown)}{label}. It would not resume the same stream: "
        "go back to what it was saved with, or start anew without it."
    )
    if fingerprints.PARSING in differing:
        message += " `special_tokens` counts among those settings."
    if fingerprints.DATA in differing:
        message += difference + ' If it read a whole folder whose files are named for splits, set `split` to "all".'
        message += ' If that folder has a card, set `subset` to "*".'
    raise StateError(message)
