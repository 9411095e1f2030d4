"""A *stage* is a stretch of a run in which a source's filters and recipe stay the same.

A lane is told at which of its ticks each stage began. There it cuts the slice at hand, and what that
has not given goes through the new filters and is packed by the new recipe, as are the buffer's later slices.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from streampack.corpus.filters import Filters
from streampack.lanes.cursor import Change, SliceStart
from streampack.lanes.recipe import Recipe


class Stage(NamedTuple):
    recipe: Recipe
    filters: Filters

    def gives_ticks_of(self, other: Stage) -> bool:
        return self.filters == other.filters and self.recipe.fingerprint == other.recipe.fingerprint


StageAt = Callable[[int], Stage]  # by the step


class Course:
    """A course lists the stages of one lane, from some slice on."""

    def __init__(self, stage_at: StageAt, start: SliceStart, changes: Sequence[Change], standing: int) -> None:
        self._stage_at = stage_at
        own = [*start.earlier, Change(start.packed_in, start.tick)]
        self._changes = [*own, *(one for one in changes if one.stage > start.packed_in)]
        first_stage, self.first_tick = own[0]
        self.now = self.number_at(self.first_tick)  # that of the slice that is being made
        self.standing_in = self.number_at(max(standing, self.first_tick))
        self.first_filled_in = start.filled_in if self.now == first_stage else self.now

    def number_at(self, tick: int) -> int:
        return max(change.stage for change in self._changes if change.tick <= tick)

    @property
    def last(self) -> int:
        return self._changes[-1].stage

    def cut(self, start: int, stop: int) -> int:
        """Give the tick at which a slice ends, which is before `stop` if a new stage cuts it short."""
        stage = self._stage_at(self.now)
        for _, tick in self._changes:
            if start < tick < stop and not self._stage_at(self.number_at(tick)).gives_ticks_of(stage):
                return tick
        return stop
