"""Give each lane a width along the slots in proportion to what it has left, where equal ones would repeat text early.

Units are dealt by their bytes, but lanes drain in rows, and a filter or a truncation changes the rows that a byte
gives. Widths follow from the settings and the corpus alone, so all ranks find the same ones without talking, whether
a phase was planned or added at resume. They last until the source's first epoch ends.
"""

from bisect import bisect_left
from itertools import pairwise
from math import sqrt

import numpy as np

from streampack.lanes.deal import Deal
from streampack.lanes.forecast import Forecast
from streampack.lanes.lane import Lanes
from streampack.lanes.stages import Stage
from streampack.lanes.worth import GLANCE, STUDY, Worth
from streampack.schedule.cells import Widening
from streampack.schedule.state import State, Widths
from streampack.schedule.timeline import Timeline
from streampack.storage import Reader

_SEEN = 0.9  # of an epoch, before which text should not repeat
_MOST_REPEATS = 0.002  # of an epoch, by then
_SAFE_SHARE = 0.93  # of the mean hand, that the lightest may hold
_SAFE_DEVIATION = 0.03  # of a hand from the mean
_MANY_UNITS = 400  # in a hand, which chance evens out
_TINY_BYTES = 64 << 10  # of a corpus whose epoch is over in a few steps
_MEAN_WIDTH = 1000
_NEVER = 1 << 38  # a step


def planned_widths(
    lanes: Lanes, timeline: Timeline, begun: list[Widths], steps_begun: int, reader: Reader
) -> list[Widths]:
    """Keep the widths of the stages that have begun, and choose those of the others."""
    widths = list(begun)
    units, num_hands = lanes.source.units, lanes.grid.num_hands
    is_even_anyway = num_hands == 1 or len(units) > _MANY_UNITS * num_hands
    if is_even_anyway or units.text_bytes < _TINY_BYTES or lanes.recipe.packing.is_contiguous:
        return widths
    steps = _own_stages(lanes, timeline)
    unsettled = [step for step in steps if step >= steps_begun and (step or _may_skew(lanes.stage_at(0)))]
    if unsettled:
        planner = _Planner(lanes, timeline, reader)
        for step in unsettled:
            widths += planner.widths_at([one for one in steps if one <= step], widths)
    return widths


def widenings(state: State, timeline: Timeline) -> list[Widening]:
    """Find the steps in which the sources' widths hold."""
    found = []
    for number, name in enumerate(timeline.source_names):
        stripes = state.sources[name].grid.stripes
        for widths, following in pairwise([*state.widths.get(name, []), None]):
            assert widths is not None
            limit = following.step if following else _NEVER
            stop = bisect_left(
                range(limit), widths.until_tokens, widths.step, key=lambda step: timeline.planned_tokens(step)[number]
            )
            found.append(Widening(number, widths.step, stop, np.repeat(widths.hands, stripes)))
    return found


def _own_stages(lanes: Lanes, timeline: Timeline) -> list[int]:
    """List the steps at which this source's recipe or filters change, and step 0."""
    steps = [0]
    for step in timeline.stages:
        before, after = lanes.stage_at(step - 1), lanes.stage_at(step)
        if (before.recipe.fingerprint, before.filters) != (after.recipe.fingerprint, after.filters):
            steps.append(step)
    return steps


def _may_skew(stage: Stage) -> bool:
    return bool(stage.filters.exclude) or _changes_density(stage)


def _changes_density(stage: Stage) -> bool:
    """Tell whether a stage's rows may be out of proportion to the tokens by which the lanes were chosen."""
    return bool(stage.filters.where) or not stage.recipe.packing.suits_any_seq_len


class _Planner:
    def __init__(self, lanes: Lanes, timeline: Timeline, reader: Reader) -> None:
        units = lanes.source.units
        self._lanes = lanes
        self._timeline = timeline
        self._worth = Worth(lanes.source, reader)
        deal = Deal(units, lanes.grid, lanes.key if lanes.shuffle else None)
        self._forecast = Forecast(deal, lanes.grid, self._worth.sizes, units.is_even)

    def widths_at(self, steps: list[int], earlier: list[Widths]) -> list[Widths]:
        """Choose the widths for the last of these stages, or none if equal ones will do."""
        step, forecast = steps[-1], self._forecast
        given = self._given(step)
        is_widened = bool(earlier) and earlier[-1].until_tokens > given
        if not is_widened and self._looks_even(steps):
            return []
        worths = self._worths(steps)
        unread = forecast.untouched
        for (start, stop), worth in zip(pairwise(steps), worths, strict=False):
            unread = forecast.after(unread, worth, self._taken(start, stop, earlier))
        left = forecast.left(unread, worths[-1])
        if left.sum() < 1 or not (is_widened or _repeats(left, worths[-1].sum()) > _MOST_REPEATS):
            return []
        hands = np.rint(left / left.mean() * _MEAN_WIDTH).astype(int).tolist()
        return [Widths(step, int(given + left.sum()), hands)]

    def _looks_even(self, steps: list[int]) -> bool:
        """Tell at little cost whether the hands are even under each of these stages."""
        worth, forecast = self._worth, self._forecast
        for step in steps:
            stage = self._lanes.stage_at(step)
            is_kept = worth.is_kept(stage.filters)
            held = forecast.left(forecast.untouched, worth.sizes * is_kept)
            if not is_kept.all() and held.min() < _SAFE_SHARE * held.mean():
                return False
            if _changes_density(stage):
                densities = worth.densities(stage, self._is_readable(steps), GLANCE)
                densities = densities[~np.isnan(densities)]
                each = len(worth.sizes) / len(held)
                if len(densities) and densities.std() / sqrt(each) > _SAFE_DEVIATION * densities.mean():
                    return False
        return True

    def _is_readable(self, steps: list[int]) -> np.ndarray:
        """Tell which units may be probed. A file that is excluded by now may be damaged, or gone."""
        return self._worth.is_kept(self._lanes.stage_at(steps[-1]).filters)

    def _worths(self, steps: list[int]) -> list[np.ndarray]:
        worth, is_readable = self._worth, self._is_readable(steps)
        return [
            worth.of_units(worth.densities(stage, is_readable, STUDY)) * worth.is_kept(stage.filters)
            for stage in map(self._lanes.stage_at, steps)
        ]

    def _given(self, step: int) -> float:
        timeline = self._timeline
        return float(timeline.planned_tokens(step)[timeline.source_names.index(self._lanes.source.name)])

    def _taken(self, start: int, stop: int, earlier: list[Widths]) -> np.ndarray:
        """Work out the tokens that each hand gives in one stage."""
        first, last = self._given(start), self._given(stop)
        num_hands = self._lanes.grid.num_hands
        begun = [one for one in earlier if one.step <= start]
        if not begun:
            return np.full(num_hands, (last - first) / num_hands)
        middle = np.clip(begun[-1].until_tokens, first, last)
        hands = np.array(begun[-1].hands)
        return np.asarray((middle - first) * hands / hands.sum() + (last - middle) / num_hands)


def _repeats(left: np.ndarray, total: float) -> float:
    """Give the share of an epoch that hands of equal width would repeat before most of it has been seen."""
    levels = np.append(0, np.sort(left))  # how much more each hand has given
    seen = total - left.sum() + np.minimum(levels[:, None], left).sum(axis=1)
    level = np.interp(_SEEN * total, seen, levels)
    return float(np.maximum(0, level - left).sum() / total)
