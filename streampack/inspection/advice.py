"""How a stream will run, and what would make it run better: for the log, and for `streampack bench`."""

import logging
import shlex

from streampack.lanes.lane import Lanes
from streampack.schedule.stream import Stream

log = logging.getLogger("streampack")

_POOR_SHUFFLE_BUFFERS = 8  # a unit that fills this many buffers is read largely in its own order
_MANY_UNITS = 64  # which shuffle well enough, however large each is
_SLIGHT_SHARING = 1.001
_COSTLY_SHARING = 1.5


def log_summary(stream: Stream) -> None:
    topology, tokenizer = stream.setup.topology, stream.setup.tokenizer
    grids = ", ".join(f"{lanes.grid.columns} x {lanes.grid.depth}" for lanes in stream.lanes)
    level = logging.WARNING if tokenizer.hint and topology.rank == 0 else logging.INFO
    log.log(level, "tokenizing with %s%s", tokenizer.engine, f"; {tokenizer.hint}" if tokenizer.hint else "")
    steps = f"{stream.schedule.end_step:,}"
    log.info("rank %d of %d; %s steps; lanes %s", topology.rank, topology.world_size, steps, grids)
    if topology.rank == 0 and (advice := _on_lanes(stream, _SLIGHT_SHARING)):
        log.warning("%s", advice)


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
    """Nothing if they are as good as they can be."""
    raw = [lanes for lanes in stream.lanes if lanes.shuffle and _is_raw(lanes)]
    coarse = [lanes for lanes in raw if _is_coarse(lanes)]
    problems = []
    if stream.sharing() > most_sharing:
        problems.append(f"ranks share lanes, so each is read and tokenized {stream.sharing():.1f} times")
    if coarse:
        problems.append("its few large files give few lanes and a poor shuffle")
    if not problems:
        return ""
    remedy = "if the loader falls behind, set `lanes` to (G, 1) with G a multiple of the world size"
    if raw:
        first, *others = (coarse or raw)[0].source.units.inputs
        remedy = f"shard it: streampack shard {shlex.quote(first.name)}{' ...' if others else ''} --output DIR"
    return f"{', and '.join(problems)}; {remedy}"


def _is_raw(lanes: Lanes) -> bool:
    return lanes.source.units.inputs[0].gains_from_sharding


def _is_coarse(lanes: Lanes) -> bool:
    units = lanes.source.units
    is_large = units.text_bytes / len(units) > _POOR_SHUFFLE_BUFFERS * lanes.grid.buffer_bytes
    return is_large and len(units) < _MANY_UNITS
