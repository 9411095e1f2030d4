"""What a dataset logs when it is constructed: how it will run, and what would make it run better."""

import logging
import shlex

from streampack.formats.memory import InMemory, Synthetic
from streampack.formats.shard import Shard
from streampack.stream.lane import Lanes
from streampack.stream.schedule import Schedule

log = logging.getLogger("streampack")

_POOR_SHUFFLE_BUFFERS = 8  # a unit that fills this many buffers is read largely in its own order


def log_summary(schedule: Schedule) -> None:
    setup = schedule.setup
    grids = ", ".join(f"{lanes.layout.columns} x {lanes.layout.turns}" for lanes in schedule.lanes)
    tokenizer = setup.recipe.tokenizer
    level = logging.WARNING if tokenizer.hint and not setup.rank else logging.INFO
    log.log(level, "tokenizing with %s%s", tokenizer.engine, tokenizer.hint)
    log.info("rank %d of %d; %s steps; lanes %s", setup.rank, setup.world_size, f"{schedule.end_step:,}", grids)
    if setup.rank:
        return
    sharing = schedule.sharing(setup.world_size)
    problems = [f"ranks share lanes, so each is read and tokenized {sharing:.1f} times"] if sharing > 1.001 else []
    raw = [
        lanes for lanes in schedule.lanes if not isinstance(lanes.source.units.inputs[0], Shard | InMemory | Synthetic)
    ]
    coarse = [lanes for lanes in raw if setup.config.shuffle and _is_coarse(lanes)]
    if coarse:
        problems.append("its few large files give few lanes and a poor shuffle")
    if not problems:
        return
    if raw and setup.config.shuffle:
        worst = (coarse or raw)[0].source
        inputs = shlex.quote(worst.units.inputs[0].name) + " ..." * (len(worst.units.inputs) > 1)
        remedy = f"shard it: streampack shard {inputs} --output DIR"
    else:
        remedy = "if the loader falls behind, set `lanes` to (G, 1) with G a multiple of the world size"
    log.warning("%s; %s", ", and ".join(problems), remedy)


def _is_coarse(lanes: Lanes) -> bool:
    units = lanes.source.units
    is_large = units.text_bytes / len(units) > _POOR_SHUFFLE_BUFFERS * lanes.layout.buffer_bytes
    return is_large and len(units) < 64
