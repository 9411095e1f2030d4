"""A grid says how many lanes a source has, and how much each holds. A state keeps it, so no topology can change it."""

from math import gcd

import msgspec

ORDER = 4  # counts the changes to how a stream is ordered; a state keeps the one that it began with


class Grid(msgspec.Struct, frozen=True, array_like=True):
    """A column serves an equal share of each step's slots. Its `depth` lanes take the steps in rotation."""

    columns: int
    depth: int
    buffer_bytes: int
    slice_bytes: int
    order: int = 1  # the version of the rules that order the lanes' documents, which only schedule/upgrade.py looks at
    stripes: int = 1  # how many lanes share each hand of units
    salt: str = ""  # tells its shuffle from that of another source over the same files

    @property
    def num_lanes(self) -> int:
        return self.columns * self.depth

    @property
    def num_hands(self) -> int:
        return self.num_lanes // self.stripes


def sharing(columns: int, world_size: int) -> float:
    """Give the mean number of ranks that run a lane, which is the factor by which work is repeated."""
    return float(columns + world_size - gcd(columns, world_size)) / columns
