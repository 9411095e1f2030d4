"""A *stage* is a stretch of a run in which a source's filters and recipe stay the same.

A lane is told at which of its ticks each stage began. New filters act from its next buffer. A new recipe
acts at once, and the rest of the slice at hand is passed over, unless the ticks would be the same.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from streampack.corpus.filters import Filters
from streampack.lanes.cursor import Change, SliceStart
from streampack.lanes.recipe import Recipe


class Stage(NamedTuple):
    recipe: Recipe
    filters: Filters


StageAt = Callable[[int], Stage]  # by the step


class Course:
    """A course lists the stages of one lane, from some slice on."""

    def __init__(self, stage_at: StageAt, start: SliceStart, changes: Sequence[Change]) -> None:
        self._stage_at = stage_at
        self._changes = [Change(start.packed_in, 0), *(one for one in changes if one.stage > start.packed_in)]
        self.now = self.number_at(start.tick)  # that of the slice that is being made
        self.first_filled_in = start.filled_in if self.now == start.packed_in else self.now

    def number_at(self, tick: int) -> int:
        return max(change.stage for change in self._changes if change.tick <= tick)

    @property
    def last(self) -> int:
        return self._changes[-1].stage

    def cut(self, start: int, stop: int) -> int:
        """Give the tick at which a slice ends, which is before `stop` if a new recipe cuts it short."""
        for change in self._changes:
            if start < change.tick < stop:
                recipes = (self._stage_at(number).recipe for number in (self.now, change.stage))
                if next(recipes).fingerprint != next(recipes).fingerprint:
                    return change.tick
        return stop
