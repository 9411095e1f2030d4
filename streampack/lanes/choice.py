"""Choose a source's grid, from the corpus and the largest planned global batch alone.

More lanes let more processes work without repeating each other's work, but each needs enough units for a
fair share and a good shuffle. Where a run needs more lanes than that allows, they share units in stripes.
"""

from math import gcd, log2

from streampack.config import Config
from streampack.corpus import Units
from streampack.errors import ConfigError
from streampack.formats.base import CHUNK_BYTES
from streampack.lanes.evenness import FAIR_SHARE, SMALL_BYTES, Evenness, lightest_share
from streampack.lanes.grid import ORDER, Grid, sharing
from streampack.lanes.recipe import Recipe
from streampack.lanes.source import Source
from streampack.packing.whole import BYTES_PER_TOKEN
from streampack.storage import Reader

LEAST_SLICE_ROWS = 32  # of which the last is partly empty
_BUFFER_BYTES = 4 << 20
_USUAL_COLUMNS = 8  # one node's ranks
_ROWS_PER_RANK = 8  # a usual micro-batch
_MOST_SHARING = 2
_DEPTHS = (4, 2, 1)
_UNITS_FOR_DEPTH = 2 * _BUFFER_BYTES // CHUNK_BYTES  # that a lane must have for it to be worth a rank's while
_LEAST_UNITS = 12  # that a lane needs to shuffle
_FEW_SOURCES = 4  # of a mix, up to which each may hold as much as a lone one
_LEAST_SLICE_BYTES = 64 << 10


def rows_bytes(recipe: Recipe, num_rows: int) -> int:
    return int(num_rows * recipe.spec.seq_len * BYTES_PER_TOKEN)


def choose_grid(
    config: Config, source: Source, batch_sizes: list[int], weight: float, num_sources: int, reader: Reader
) -> Grid:
    """Choose a source's grid. `weight` is the source's share of a mix, and so of the buffers' memory."""
    packing, units = source.recipe.packing, source.units
    size = gcd(*batch_sizes) if packing.needs_fixed_batch else max(batch_sizes)
    allowance = min(1, weight * _FEW_SOURCES) if num_sources > _FEW_SOURCES else 1  # of what a lone source holds
    slice_bytes = packing.slice_bytes(source.recipe.spec)
    least_slice_bytes = _LEAST_SLICE_BYTES if packing.suits_any_seq_len else rows_bytes(source.recipe, LEAST_SLICE_ROWS)
    least_slice_bytes = min(slice_bytes, max(_LEAST_SLICE_BYTES, least_slice_bytes))
    slice_bytes = max(least_slice_bytes, int(slice_bytes * allowance))
    evenness = Evenness(source, reader)
    stripes = 1
    if packing.is_contiguous and not config.epochs:
        columns, depth = _one_lane_a_slot(config, units, size)
    elif config.lanes:
        columns, depth = config.lanes
        stripes = _stripes_as_given(config, units, [size] if packing.needs_fixed_batch else batch_sizes, evenness)
    elif config.shuffle:
        most_lanes = _USUAL_COLUMNS * allowance if allowance < 1 else size * max(_DEPTHS)
        if config.shuffle_mb:
            most_lanes = min(most_lanes, config.shuffle_mb * 2**20 * weight / max(CHUNK_BYTES, least_slice_bytes))
        least_bytes = slice_bytes if packing.needs_whole_slice else 0
        columns, depth, stripes = _chosen(units, size, num_sources, least_bytes, most_lanes, evenness)
    else:
        columns, depth = 1, 1
    lane_bytes = int(weight * (config.shuffle_mb * 2**20 / (columns * depth) if config.shuffle_mb else _BUFFER_BYTES))
    if config.shuffle_mb and packing.needs_whole_slice:
        slice_bytes = min(slice_bytes, max(lane_bytes, least_slice_bytes))
    buffer_bytes = max(lane_bytes, CHUNK_BYTES // stripes, slice_bytes if packing.needs_whole_slice else 0)
    return Grid(columns, depth, buffer_bytes, slice_bytes, ORDER, stripes)


def _one_lane_a_slot(config: Config, units: Units, size: int) -> tuple[int, int]:
    if len(units) < size or config.lanes not in (None, (size, 1)):
        raise ConfigError(
            f"an endless `contiguous` stream needs one lane for each of the {size} rows of a step, and "
            f"the corpus has {len(units)} units to deal. Set `epochs`, and leave out `lanes`."
        )
    return size, 1


def _stripes_as_given(config: Config, units: Units, sizes: list[int], evenness: Evenness) -> int:
    assert config.lanes
    columns, depth = config.lanes
    num_lanes = columns * depth
    if all(size % columns for size in sizes):
        raise ConfigError(f"lanes={config.lanes}: G must divide the global batch size ({max(sizes)})")
    if not config.shuffle and num_lanes > len(units):
        raise ConfigError(f"lanes={config.lanes}: in file order, G x D must not exceed the {len(units):,} units")
    if not config.shuffle or (units.text_bytes <= SMALL_BYTES and num_lanes <= len(units)):
        return 1
    return _fewest_stripes(num_lanes, evenness)


def _fewest_stripes(num_lanes: int, evenness: Evenness) -> int:
    return next(stripes for stripes in _divisors(num_lanes) if evenness.allows(num_lanes // stripes))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _chosen(
    units: Units, size: int, num_sources: int, least_bytes: int, most_lanes: float, evenness: Evenness
) -> tuple[int, int, int]:
    """Choose the grid's numbers of columns, of lanes in a column, and of stripes."""
    divisors = _divisors(size)
    world_sizes = [divisor for divisor in divisors if divisor <= size // _ROWS_PER_RANK]
    needed = next(one for one in divisors if all(sharing(one, ranks) <= _MOST_SHARING for ranks in world_sizes))
    most_columns = max(_USUAL_COLUMNS, size // _ROWS_PER_RANK)
    is_small = units.text_bytes <= SMALL_BYTES
    for columns in reversed(divisors):
        if columns > most_columns or (columns < needed and not is_small):
            continue
        for depth in _DEPTHS:
            num_lanes = columns * depth
            fits = num_lanes <= max(most_lanes, needed) and _is_worth(depth, columns, units, num_sources)
            if (
                fits
                and _is_fair(units, num_lanes, least_bytes)
                and (evenness.goes_by_bytes or evenness.allows(num_lanes))
            ):
                return columns, depth, 1
    return (1, 1, 1) if is_small else (needed, 1, _fewest_stripes(needed, evenness))


def _is_worth(depth: int, columns: int, units: Units, num_sources: int) -> bool:
    """Tell whether to give each column this many lanes, which only lets one rank use more cores.

    A mix has lanes enough, and a small corpus would get short buffers.
    """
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
    return lightest_share(units, num_lanes) >= FAIR_SHARE
