"""Count each lane's ticks, so that all ranks agree where a finite pass ends without talking.

The price is tokenizing the corpus once. The result is cached, and notes where slices start, which
lets a lane be opened at any tick.
"""

import logging
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs
from tqdm import tqdm

from streampack.core import keyed
from streampack.corpus.documents import check_mostly_good, nothing_kept
from streampack.corpus.fingerprint import reading_fingerprint
from streampack.errors import ConfigError, StorageError
from streampack.lanes.cursor import SliceStart
from streampack.lanes.lane import Lanes
from streampack.storage import Reader, Store

log = logging.getLogger("streampack")

MOST_UNCOUNTED_BYTES = 2 << 30
_CACHE_VERSION = 4


class Uncounted(ConfigError):
    """The corpus is too large to count at construction."""


class LaneCount(msgspec.Struct):
    """A lane's count has its number of ticks, where its slices start, and what became of its records."""

    num_ticks: int
    starts: list[SliceStart]
    counts: dict[str, int]

    def start_before(self, tick: int) -> SliceStart:
        after = bisect_left(self.starts, tick, key=lambda start: start.tick)
        return self.starts[max(0, after - 1)]


def count_lane(lanes: Lanes, lane: int, reader: Reader, progress: tqdm | None = None) -> LaneCount:
    count = LaneCount(0, [SliceStart()], {})
    counts = Counter[str]()
    is_small = lanes.source.units.text_bytes <= MOST_UNCOUNTED_BYTES
    for found in lanes.slices(lane, SliceStart(), reader):
        is_noted = is_small or found.start.slice == 0  # in a large corpus, one start a buffer is enough
        if is_noted and found.start.tick > count.starts[-1].tick:
            count.starts.append(found.start)
        counts.update(found.counts)
        count.num_ticks = found.stop
        if progress is not None:
            progress.update(found.num_bytes)
    count.counts = counts
    return count


class Bar(tqdm):
    """A progress bar appears on a terminal, once the work turns out to be long."""

    monitor_interval = 0  # tqdm's watchdog thread would outlive the bar

    def __init__(self, title: str, total: int, unit: str) -> None:
        super().__init__(desc=title, total=total, unit=unit, unit_scale=True, delay=1, leave=False, disable=None)


def progress_bar(lanes: Lanes) -> tqdm:
    return Bar("counting rows", lanes.source.units.text_bytes * (lanes.epochs or 1), "B")


def counted(lanes: Lanes, threads: int, reader: Reader) -> list[LaneCount]:
    if (cached := load(lanes)) is not None:
        return cached
    source = lanes.source
    if source.units.text_bytes > MOST_UNCOUNTED_BYTES:
        raise Uncounted(
            f"a pass by `epochs` must first count the rows of {source.description}, which holds about "
            f"{source.units.text_bytes / 2**30:,.0f} GB. Set `steps` or `num_tokens`, which need no count, or "
            "count ahead of time with `streampack stats --exact CONFIG`."
        )
    with progress_bar(lanes) as progress:
        found = reader.map(lambda lane: count_lane(lanes, lane, reader, progress), range(lanes.grid.num_lanes), threads)
    return save(lanes, found)


def identity(lanes: Lanes) -> str:
    source, recipe = lanes.source, lanes.recipe
    return keyed.digest(
        (
            _CACHE_VERSION,
            reading_fingerprint(source.units, source.config),
            source.units.version,
            source.config.on_error,
            repr(lanes.stage_at(0).filters),
        ),
        (recipe.fingerprint, recipe.tokenizer.version, lanes.grid, lanes.key, lanes.shuffle, lanes.epochs),
        lanes.rows_per_step if recipe.packing.needs_fixed_batch else None,
    )


def _cache_path(lanes: Lanes) -> Path | None:
    # Nothing shows that a function, or data in memory, is what it was.
    source, recipe = lanes.source, lanes.recipe
    if source.config.transform or not recipe.objective.is_repeatable:
        return None
    if source.units.version is None or recipe.tokenizer.version is None:
        return None
    return platformdirs.user_cache_path("streampack") / "counts" / f"{identity(lanes)}.json"


def load(lanes: Lanes) -> list[LaneCount] | None:
    if path := _cache_path(lanes):
        with suppress(OSError, ValueError):
            checksum, _, data = path.read_bytes().partition(b"\n")
            if checksum.decode() == keyed.digest(data):
                return msgspec.json.decode(data, type=list[LaneCount])
    return None


def save(lanes: Lanes, found: list[LaneCount]) -> list[LaneCount]:
    """Check a whole count, and keep it for later runs."""
    totals = Counter[str]()
    for lane in found:
        totals.update(lane.counts)
    check_mostly_good(totals, lanes.source.description, least_bad=1)
    if not any(lane.num_ticks for lane in found):
        raise nothing_kept(totals, lanes.source.description)
    if path := _cache_path(lanes):
        data = msgspec.json.encode(found)
        try:
            Store(str(path), None, 1, 0).write(str(path), keyed.digest(data).encode() + b"\n" + data)
        except StorageError as error:
            log.warning("the count is not cached, and will be made again: %s", error)
    return found
