"""Give each lane a width along the slots in proportion to what it has left, where equal ones would repeat text early.

Units are dealt by their bytes, but lanes drain in rows, and a filter or a truncation changes the rows that a byte
gives. Widths follow from the settings and the corpus alone, so all ranks find the same ones without talking, whether
a phase was planned or added at resume. They last until an epoch ends, when the lanes trade hands and get others.
"""

from bisect import bisect_left
from functools import cached_property, partial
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
from streampack.schedule.windows import WINDOW_STEPS
from streampack.storage import Reader

_SEEN = 0.9  # of an epoch, before which text should not repeat
_MOST_REPEATS = 0.002  # of an epoch, by then
_SAFE_SHARE = 0.93  # of the mean hand, that the lightest may hold
_SAFE_DEVIATION = 0.03  # of a hand from the mean
_MANY_UNITS = 400  # in a hand, which chance evens out
_MOST_UNITS = 1 << 15  # that are worth following one by one
_MOST_EPOCHS = 4  # after which a lane has had so many hands that they even out
_TINY_BYTES = 64 << 10  # of a corpus whose epoch is over in a few steps
_MEAN_WIDTH = 1000
_NEVER = 1 << 38  # a step


def planned_widths(
    lanes: Lanes, timeline: Timeline, begun: list[Widths], unsettled: range, reader: Reader
) -> list[Widths]:
    """Keep the widths that have begun. Choose others where a stage starts in these steps, or where some widths end."""
    widths = list(begun)
    if lanes.grid.num_hands == 1 or lanes.source.units.text_bytes < _TINY_BYTES or lanes.recipe.packing.is_contiguous:
        return widths
    planner = _Planner(lanes, timeline, reader)
    stages = _own_stages(lanes, timeline)
    for start, stop in pairwise([*stages, _NEVER]):
        earlier_stages = [one for one in stages if one <= start]
        if start >= unsettled.start and (start or _may_skew(lanes.stage_at(0))):
            widths += planner.widths_at(start, earlier_stages, widths)
        step = start
        while widths and widths[-1].step >= step:
            step = max(widths[-1].step + 1, _end_of(widths[-1], lanes.source.name, timeline))
            if unsettled.start <= step < min(stop, unsettled.stop + WINDOW_STEPS):  # a window may reach past the end
                widths += planner.widths_at(step, earlier_stages, widths)
    return widths


def widenings(state: State, timeline: Timeline) -> list[Widening]:
    """Find the steps in which the sources' widths hold."""
    found = []
    for number, name in enumerate(timeline.source_names):
        stripes = state.sources[name].grid.stripes
        for widths, following in pairwise([*state.widths.get(name, []), None]):
            assert widths is not None
            stop = min(_end_of(widths, name, timeline), following.step if following else _NEVER)
            found.append(Widening(number, widths.step, stop, np.repeat(widths.hands, stripes)))
    return found


def _end_of(widths: Widths, source: str, timeline: Timeline) -> int:
    until: float = widths.until_tokens
    return bisect_left(range(_NEVER), until, widths.step, key=partial(_given, timeline, source))


def _given(timeline: Timeline, source: str, step: int) -> float:
    return float(timeline.planned_tokens(step)[timeline.source_names.index(source)])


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
        self._lanes = lanes
        self._reader = reader
        self._given = partial(_given, timeline, lanes.source.name)
        self._forecasts: dict[int, Forecast] = {}  # by epoch

    @cached_property
    def _worth(self) -> Worth:
        return Worth(self._lanes.source, self._reader)

    def _forecast(self, epoch: int) -> Forecast:
        if epoch not in self._forecasts:
            lanes, units = self._lanes, self._lanes.source.units
            deal = Deal(units, lanes.grid, lanes.key if lanes.shuffle else None)
            self._forecasts[epoch] = Forecast(deal, lanes.grid, epoch, self._worth.sizes, units.is_even)
        return self._forecasts[epoch]

    def widths_at(self, step: int, stages: list[int], earlier: list[Widths]) -> list[Widths]:
        """Choose the widths from a step in the last of these stages, or none if equal ones will do."""
        given = self._given(step)
        is_widened = bool(earlier) and (earlier[-1].until_tokens > given or step > stages[-1])
        if not is_widened and (self._is_left_to_chance(stages[-1]) or self._looks_even(stages)):
            return []
        worths = self._worths(stages)
        taken = [self._taken(start, stop, earlier) for start, stop in pairwise([*stages, step])]
        total = worths[-1].sum()
        left = np.zeros(self._lanes.grid.num_hands)
        for forecast in map(self._forecast, range(_MOST_EPOCHS)):
            unread = forecast.untouched
            for worth, wanted in zip(worths, taken, strict=True):
                held = forecast.left(unread, worth)
                unread = forecast.after(unread, worth, wanted)
                wanted -= np.minimum(held, wanted)  # the rest comes out of the next epoch
            left += forecast.left(unread, worths[-1])
            if left.sum() > (1 - _SEEN) * total:
                whole = forecast.left(forecast.untouched, worths[-1])
                if is_widened or max(_repeats(left, total), _repeats(whole, total)) > _MOST_REPEATS:
                    hands = np.rint(left / left.mean() * _MEAN_WIDTH).astype(int).tolist()
                    return [Widths(step, int(given + left.sum()), hands)]
                break
        return []

    def _is_left_to_chance(self, step: int) -> bool:
        """Tell whether each hand keeps so many units that chance evens them out. A `where` may keep very few."""
        units, filters = self._lanes.source.units, self._lanes.stage_at(step).filters
        many = _MANY_UNITS * self._lanes.grid.num_hands
        if len(units) > max(many, _MOST_UNITS):
            return True
        return not filters.where and sum(one.num_units for one in units.inputs if not filters.excludes(one.name)) > many

    def _looks_even(self, steps: list[int]) -> bool:
        """Tell at little cost whether the hands are even under each of these stages."""
        worth, forecast = self._worth, self._forecast(0)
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
                if len(densities) and densities.std() / sqrt(each) >= _SAFE_DEVIATION * densities.mean():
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

    def _taken(self, start: int, stop: int, earlier: list[Widths]) -> np.ndarray:
        """Work out the tokens that each hand gives in these steps."""
        first, last = self._given(start), self._given(stop)
        taken = np.zeros(self._lanes.grid.num_hands)
        for widths, following in pairwise([*earlier, None]):
            assert widths is not None
            until = min(widths.until_tokens, self._given(following.step) if following else last, last)
            hands = np.array(widths.hands)
            taken += max(0, until - max(first, self._given(widths.step))) * hands / hands.sum()
        return np.asarray(taken + (last - first - taken.sum()) / len(taken))


def _repeats(left: np.ndarray, total: float) -> float:
    """Give the share of an epoch that hands of equal width would repeat before most of it has been seen."""
    levels = np.append(0, np.sort(left))  # how much more each hand has given
    seen = total - left.sum() + np.minimum(levels[:, None], left).sum(axis=1)
    level = np.interp(_SEEN * total, seen, levels)
    return float(np.maximum(0, level - left).sum() / total)
