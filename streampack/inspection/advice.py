"""Say how a stream will run and what would make it run better, in the log and for `streampack bench`."""

import logging
import shlex

from streampack.corpus.filters import NO_FILTERS
from streampack.lanes.lane import Lanes
from streampack.lanes.sample import QUICK_BYTES, unsampled_size
from streampack.schedule.stream import Stream

log = logging.getLogger("streampack")

_POOR_SHUFFLE_BUFFERS = 8  # a unit that fills this many buffers is read largely in its own order
_MANY_UNITS = 64  # which shuffle well enough, however large each is
_SLIGHT_SHARING = 1.001
_COSTLY_SHARING = 1.5
_FEW_EPOCHS = 0.1
_MANY_EPOCHS = 4  # beyond which repeating text is known to teach less


def log_summary(stream: Stream) -> None:
    topology, tokenizer = stream.topology, stream.setup.tokenizer
    grids = ", ".join(f"{lanes.grid.columns} x {lanes.grid.depth}" for lanes in stream.lanes)
    level = logging.WARNING if tokenizer.hint and topology.rank == 0 else logging.INFO
    log.log(level, "tokenizing with %s%s", tokenizer.engine, f"; {tokenizer.hint}" if tokenizer.hint else "")
    steps = f"{stream.schedule.end_step:,}"
    log.info("rank %d of %d; %s steps; lanes %s", topology.rank, topology.world_size, steps, grids)
    if topology.rank == 0 and (advice := _on_lanes(stream, _SLIGHT_SHARING)):
        log.warning("%s", advice)
    if topology.rank == 0 and not stream.finite:
        _log_epochs(stream)


def _log_epochs(stream: Stream) -> None:
    """Log the planned epochs. A source is sampled only if the run may take much of it, or if it is filtered."""
    setup = stream.setup
    is_mix = len(setup.sources) > 1
    if not (is_mix or log.isEnabledFor(logging.INFO)):
        return
    planned = setup.planned_tokens
    sizes = {source.name: unsampled_size(source) for source in setup.sources}
    doubtful = [
        source
        for source in setup.sources
        if planned[source.name] > _FEW_EPOCHS * sizes[source.name].tokens
        or source.config.where
        or source.config.transform
        or stream.timeline.filters(0, source.name) != NO_FILTERS
    ]
    with setup.reader() as reader:
        sizes.update(zip((one.name for one in doubtful), setup.sizes.of(doubtful, QUICK_BYTES, reader), strict=True))
    epochs = {name: planned[name] / size.tokens for name, size in sizes.items()}
    level = logging.WARNING if is_mix and max(epochs.values()) > _MANY_EPOCHS else logging.INFO
    log.log(level, "planned epochs, about: %s", ", ".join(f"{name} {own:.3g}" for name, own in epochs.items()))


def on_speed(stream: Stream, slowest_stage: str) -> str:
    setup = stream.setup
    if stream.sharing() > _COSTLY_SHARING:
        return _on_lanes(stream, _COSTLY_SHARING)
    if slowest_stage == "read":
        if any(_is_raw(lanes) or lanes.source.config.where for lanes in stream.lanes):
            return "run `streampack shard` once, with any --where, so that training only decompresses"
        if not setup.config.cache_dir and any(source.units.inputs[0].is_remote for source in setup.sources):
            return "set `cache_dir`, so that later epochs and other jobs read from this node's disk"
    if slowest_stage == "tokenize" and setup.tokenizer.hint:
        return setup.tokenizer.hint
    if slowest_stage == "batch":
        return "each batch has a fixed cost: raise `batch_size` or `seq_len`"
    return "use more cores: raise `threads`, or use `dataset.loader(num_workers=...)`"


def _on_lanes(stream: Stream, most_sharing: float) -> str:
    """Say what is wrong with the lanes and how to mend it, or return an empty text if nothing is."""
    raw = [lanes for lanes in stream.lanes if lanes.shuffle and _is_raw(lanes)]
    coarse = [lanes for lanes in raw if _is_coarse(lanes)]
    problems = []
    if stream.sharing() > most_sharing:
        problems.append(f"ranks share lanes, so each is read and tokenized {stream.sharing():.1f} times")
    if coarse:
        problems.append("its few large files give few lanes and a poor shuffle")
    if not problems:
        return ""
    remedies = []
    if stream.sharing() > most_sharing:
        remedies.append(f"if the loader falls behind, start the run with lanes=({stream.topology.world_size}, 1)")
    if raw:
        first, *others = dict.fromkeys(one.source_name for one in (coarse or raw)[0].source.units.inputs)
        remedies.append(f"shard it: streampack shard {shlex.quote(first)}{' ...' if others else ''} --output DIR")
    return f"{', and '.join(problems)}; {', or '.join(remedies)}"


def _is_raw(lanes: Lanes) -> bool:
    return lanes.source.units.inputs[0].gains_from_sharding


def _is_coarse(lanes: Lanes) -> bool:
    units = lanes.source.units
    is_large = units.text_bytes / len(units) > _POOR_SHUFFLE_BUFFERS * lanes.grid.buffer_bytes
    return is_large and len(units) < _MANY_UNITS
