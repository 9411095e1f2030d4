"""How many lanes a source has, and how much each holds.

The grid is chosen from the corpus and the global batch size alone, and kept in the state, so no
topology can change the stream. More lanes let more processes work without repeating each other's
work, but each lane needs enough units for a fair share and a good shuffle.
"""

from math import gcd, log2

import msgspec

from streampack.config import Config
from streampack.corpus import Units
from streampack.errors import ConfigError
from streampack.formats.base import CHUNK_BYTES, ORDER
from streampack.lanes.deal import balance
from streampack.lanes.source import Source

_BUFFER_BYTES = 4 << 20
_USUAL_COLUMNS = 8  # one node's ranks
_ROWS_PER_RANK = 8  # a usual micro-batch
_DEPTHS = (4, 2, 1)
_UNITS_FOR_DEPTH = 2 * _BUFFER_BYTES // CHUNK_BYTES  # that a lane must have for it to be worth a rank's while
_LEAST_UNITS = 12  # that a lane needs to shuffle
_FAIR_SHARE = 0.95  # of the mean, that the lightest lane must hold


class Grid(msgspec.Struct, frozen=True, array_like=True):
    """A column serves an equal share of each step's slots. Its `depth` lanes take the steps in rotation."""

    columns: int
    depth: int
    buffer_bytes: int
    slice_bytes: int
    order: int = 1  # the version of the rules that order the lanes' documents

    @property
    def num_lanes(self) -> int:
        return self.columns * self.depth


def sharing(columns: int, world_size: int) -> float:
    """How many ranks run a lane, on average: the factor by which work is repeated."""
    return float(columns + world_size - gcd(columns, world_size)) / columns


def choose_grid(config: Config, source: Source, batch_sizes: list[int], weight: float, num_sources: int) -> Grid:
    """`weight` is the source's share of a mix, and so of the buffers' memory."""
    packing, units = source.recipe.packing, source.units
    slice_bytes = packing.slice_bytes(source.recipe.spec)
    least_bytes = slice_bytes if packing.needs_whole_slice else 0
    common = gcd(*batch_sizes)
    if packing.is_contiguous and not config.epochs:
        columns, depth = _one_lane_a_slot(config, units, common)
    elif config.lanes:
        columns, depth = _as_given(config.lanes, units, common)
    elif config.shuffle:
        columns, depth = _largest_fair(units, batch_sizes, num_sources, least_bytes)
    else:
        columns, depth = 1, 1
    lane_bytes = config.shuffle_mb * 2**20 / (columns * depth) if config.shuffle_mb else _BUFFER_BYTES
    buffer_bytes = max(int(lane_bytes * weight), CHUNK_BYTES, least_bytes)
    return Grid(columns, depth, buffer_bytes, slice_bytes, ORDER)


def _one_lane_a_slot(config: Config, units: Units, size: int) -> tuple[int, int]:
    if len(units) < size or config.lanes not in (None, (size, 1)):
        raise ConfigError(
            f"an endless `contiguous` stream needs one lane for each of the {size} rows of a step, and "
            f"the corpus has {len(units)} units to deal. Set `epochs`, and leave out `lanes`."
        )
    return size, 1


def _as_given(lanes: tuple[int, int], units: Units, size: int) -> tuple[int, int]:
    columns, depth = lanes
    if size % columns or columns * depth > len(units):
        raise ConfigError(
            f"lanes={lanes}: G must divide the global batch size ({size}), and G x D must not "
            f"exceed the corpus's {len(units):,} units. Lower them, or leave `lanes` out."
        )
    return columns, depth


def _largest_fair(units: Units, batch_sizes: list[int], num_sources: int, least_bytes: int) -> tuple[int, int]:
    common = gcd(*batch_sizes)
    most_columns = min(common, max(_USUAL_COLUMNS, min(batch_sizes) // _ROWS_PER_RANK))
    for columns in range(most_columns, 0, -1):
        if common % columns:
            continue
        for depth in _DEPTHS:
            if _is_worth(depth, columns, units, num_sources) and _is_fair(units, columns * depth, least_bytes):
                return columns, depth
    return 1, 1


def _is_worth(depth: int, columns: int, units: Units, num_sources: int) -> bool:
    """Depth only lets one rank use more cores. A mix has lanes enough, and a small corpus would get short buffers."""
    if depth == 1:
        return True
    is_large = not units.is_even or len(units) >= _UNITS_FOR_DEPTH * columns * depth
    return is_large and depth * num_sources <= max(_DEPTHS)


def _is_fair(units: Units, num_lanes: int, least_bytes: int) -> bool:
    each, sizes = len(units) / num_lanes, units.sizes
    shuffles_well = each >= max(_LEAST_UNITS, 3 * log2(num_lanes))
    are_few_files = sizes is not None and num_lanes <= _USUAL_COLUMNS  # which shuffle no better in fewer lanes
    if not (shuffles_well or are_few_files) or units.text_bytes < least_bytes * num_lanes:
        return False
    if sizes is None:
        return int(each) >= _FAIR_SHARE * each
    lightest = min(sizes[hand].sum() for hand in balance(sizes, num_lanes))
    return bool(lightest >= _FAIR_SHARE * sizes.sum() / num_lanes)
