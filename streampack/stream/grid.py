"""The grid: G columns by D turns. Slot j of step t, in a global batch of B, belongs to cell (j * G // B, t % D).

It is chosen from the corpus and the global batch size alone, and kept in the state, so no topology
can change the stream. More lanes let more processes work without repeating each other's work, but
each lane needs enough units for a fair share and a good shuffle.
"""

from math import gcd, log2

import msgspec

from streampack.config import Config
from streampack.corpus import Units
from streampack.errors import ConfigError
from streampack.formats.base import CHUNK_BYTES, ORDER
from streampack.packing import BestFit, OnePerRow
from streampack.recipe import Recipe
from streampack.stream.deal import balance

_BUFFER_BYTES = 4 << 20
_UNITS_FOR_A_TURN = 2 * _BUFFER_BYTES // CHUNK_BYTES
_FAIR_SHARE = 0.95  # of the mean, that the lightest lane must hold


class Layout(msgspec.Struct, frozen=True, array_like=True):
    columns: int
    turns: int
    buffer_bytes: int
    slice_bytes: int
    order: int = 1  # the version of the rules that order the lanes' documents

    @property
    def num_lanes(self) -> int:
        return self.columns * self.turns


def sharing(columns: int, world_size: int) -> float:
    """How many ranks run a lane, on average: the factor by which work is repeated."""
    return float(columns + world_size - gcd(columns, world_size)) / columns


def choose_layout(
    config: Config, recipe: Recipe, units: Units, batch_sizes: list[int], weight: float, num_sources: int
) -> Layout:
    """`weight` is the source's share of a mix, and so of the buffers' memory."""
    slice_bytes = recipe.packing.slice_bytes(recipe.frame)
    # These packings choose among a slice's documents, so a short slice would cost padding.
    packing = recipe.packing
    needs_slice = isinstance(packing, BestFit) or (isinstance(packing, OnePerRow) and packing.sort_by_length)
    least_bytes = slice_bytes if needs_slice else 0
    columns, turns = _grid(config, units, batch_sizes, num_sources, least_bytes)
    lane_bytes = config.shuffle_mb * 2**20 / (columns * turns) if config.shuffle_mb else _BUFFER_BYTES
    return Layout(columns, turns, max(int(lane_bytes * weight), CHUNK_BYTES, least_bytes), slice_bytes, ORDER)


def _grid(config: Config, units: Units, batch_sizes: list[int], num_sources: int, least_bytes: int) -> tuple[int, int]:
    common = gcd(*batch_sizes)
    if config.packing.is_contiguous and not config.epochs:
        if len(units) < common or config.lanes not in (None, (common, 1)):
            raise ConfigError(
                f"an endless `contiguous` stream needs one lane for each of the {common} rows of a step, and "
                f"the corpus has {len(units)} units to deal. Set `epochs`, and leave out `lanes`."
            )
        return common, 1
    if config.lanes:
        columns, turns = config.lanes
        if common % columns or columns * turns > len(units):
            raise ConfigError(
                f"lanes={config.lanes}: G must divide the global batch size ({common}), and G x D must not "
                f"exceed the corpus's {len(units):,} units. Lower them, or leave `lanes` out."
            )
        return columns, turns
    if not config.shuffle:
        return 1, 1
    for columns in range(min(common, max(8, min(batch_sizes) // 8)), 0, -1):
        for turns in (4, 2, 1):
            # Turns only let one rank use more cores. A mix has lanes enough for that, and in a small corpus
            # it is not worth lanes whose buffers would be short.
            is_large = not units.is_even or len(units) >= _UNITS_FOR_A_TURN * columns * turns
            is_allowed = common % columns == 0 and (turns == 1 or (is_large and turns * num_sources <= 4))
            if is_allowed and _is_fair(units, columns * turns, least_bytes):
                return columns, turns
    return 1, 1


def _is_fair(units: Units, num_lanes: int, least_bytes: int) -> bool:
    each, sizes = len(units) / num_lanes, units.sizes
    has_enough = each >= max(12, 3 * log2(num_lanes)) or (sizes is not None and num_lanes <= 8)
    if not has_enough or units.text_bytes < least_bytes * num_lanes:
        return False
    if sizes is None:
        return int(each) >= _FAIR_SHARE * each
    return bool(min(sizes[hand].sum() for hand in balance(sizes, num_lanes)) >= _FAIR_SHARE * sizes.sum() / num_lanes)
