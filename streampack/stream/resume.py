"""Take up a saved state, if it is a state of this stream."""

from itertools import islice, zip_longest

from msgspec.structs import replace

from streampack import fingerprints
from streampack.errors import ConfigError, StateError
from streampack.stream.setup import Setup
from streampack.stream.source import Source
from streampack.stream.state import SourceState, State
from streampack.stream.timeline import Timeline


def resumed(setup: Setup, state: State) -> State:
    """The state as this dataset will run it. Raises StateError if it would not go on exactly."""
    timeline, step = setup.timeline(state), state.step
    ours = setup.settings(timeline, step, state.rows)
    theirs = {name: ours[name] for name in fingerprints.SINCE_VERSION_2 if name in ours} | state.settings
    _require_same({name: (theirs.get(name), ours.get(name)) for name in {**theirs, **ours}})
    try:
        setup.check_batch_sizes(timeline, step)
    except ConfigError as error:
        raise StateError(f"with this state, {error}") from None
    _check_position(setup, state, timeline)
    sources = dict(state.sources)  # a source that has left the mix keeps its cursors, in case it returns
    for source in setup.sources:
        sources[source.name] = _resumed_source(setup, source, sources, timeline, step)
    num_added, num_left = len(sources) - len(state.sources), len(sources) - len(setup.sources)
    if num_added == len(setup.sources) or (setup.config.epochs and (num_added or num_left)):
        raise StateError(f"the state was saved with other data: its sources are {list(state.sources)}")
    spans = [span for span in timeline.spans if span.step <= step]
    return replace(state, spans=spans, settings=ours, sources=sources, skip_steps=timeline.skips)


def _check_position(setup: Setup, state: State, timeline: Timeline) -> None:
    config, was, now = setup.config, state.spans[-1], timeline.span(state.step)
    if state.bound_epochs not in (None, config.epochs):
        raise StateError(
            f"the state is from the last steps of a pass with epochs={state.bound_epochs}, whose order is "
            "its own. Resume with that setting; for another pass, call `set_epoch`."
        )
    if config.packing.needs_fixed_batch and was.global_batch_size != now.global_batch_size:
        raise StateError(f"this packing needs the state's global_batch_size, {was.global_batch_size}")
    is_same_step = (state.world_size, state.weights) == (setup.world_size, setup.weights(timeline, state.step))
    if state.rows and not (is_same_step and was[1:] == now[1:] and state.rows % config.batch_size == 0):
        raise StateError(
            f"the state was taken within a step, after {state.rows} rows on each of {state.world_size} ranks. "
            "It needs that world size, the same global_batch_size, seq_len and weights, and a batch_size "
            "that divides those rows. To change them, take a state at the end of a step."
        )


def _resumed_source(
    setup: Setup, source: Source, saved: dict[str, SourceState], timeline: Timeline, step: int
) -> SourceState:
    ours, names = list(source.fingerprint.values()), {other.name for other in setup.sources}
    required = ours[: fingerprints.NUM_REQUIRED]
    renamed = [name for name in saved.keys() - names if saved[name].required_fingerprint == required]
    found = saved.get(source.name) or (saved.pop(min(renamed)) if renamed else None)
    if found is None:
        return setup.unstarted(source, timeline, step)
    label = f" for source {source.name!r}" if len(setup.sources) > 1 else ""
    pairs = dict(zip(source.fingerprint, zip(found.fingerprint, ours, strict=False), strict=False))
    if found.required_fingerprint != required:  # then the closer looks differ too, and would only confuse
        pairs = dict(islice(pairs.items(), fingerprints.NUM_REQUIRED))
    _require_same({name + label: pair for name, pair in pairs.items() if all(pair)})
    layout, config = found.layout, setup.config
    if config.lanes not in (None, (layout.columns, layout.turns)):
        raise StateError(f"the state has lanes={(layout.columns, layout.turns)}{label}; leave `lanes` out")
    for span in timeline.spans:
        if span.global_batch_size % layout.columns and span >= timeline.span(step):
            raise StateError(
                f"global_batch_size={span.global_batch_size} is not a multiple of {layout.columns}, the number "
                f"of columns in the state's grid{label}. Choose one that is."
            )
    # What could not be looked at here, such as the bytes of a remote copy, is still as the state says.
    return replace(found, fingerprint=[now or was for now, was in zip_longest(ours, found.fingerprint, fillvalue="")])


def _require_same(pairs: dict[str, tuple[str | None, str | None]]) -> None:
    differing = [name for name, (theirs, ours) in pairs.items() if theirs != ours]
    if differing:
        values = [
            f"{name} ({pairs[name][0]}, not {pairs[name][1]})" if name in ("seed", "shuffle", "seq_len") else name
            for name in differing
        ]
        hint = ""
        if any(name.startswith(fingerprints.DATA) for name in differing):
            hint = ' If it read a whole folder whose files are named for splits, set `split` to "all".'
        raise StateError(
            f"the state was saved with other {'; '.join(values)}. It would not resume the same stream: "
            f"go back to what it was saved with, or start anew without it.{hint}"
        )
