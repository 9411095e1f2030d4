"""The timeline gives each step's shape, weights and order of rows, and says whether the step is passed over."""

from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streampack.config import Config, Phase
from streampack.config.schema import Conditions, RowOrder
from streampack.core import keyed
from streampack.core.tokens import divide_up
from streampack.corpus.filters import Filters
from streampack.corpus.fingerprint import conditions_identity
from streampack.errors import ConfigError
from streampack.packing import Packing


class StepShape(NamedTuple):
    """From this step on, until the next shape, a step has this many rows of this many tokens."""

    step: int
    global_batch_size: int
    seq_len: int

    def is_like(self, other: StepShape) -> bool:
        return (self.global_batch_size, self.seq_len) == (other.global_batch_size, other.seq_len)


class Timeline:
    """A timeline gives the settings and their phases as a function of the step."""

    def __init__(
        self,
        config: Config,
        weights: dict[str, float],
        history: list[StepShape],
        step: int,
        skips: list[tuple[int, int]],
    ) -> None:
        """Take the shapes before `step` from the run's `history`, and those from there on from the settings."""
        self.skips = sorted(set(skips))
        self.shapes = [shape for shape in history if shape.step < step]
        self._add_shape(StepShape(step, config.global_batch_size or history[-1].global_batch_size, config.seq_len))
        self.phases: list[tuple[int, Phase]] = []  # each with its first step
        for phase in config.phases:
            if not phase.only_filters:
                self._add_phase(phase, step)
        # These may stand anywhere in the list, as when one is added in a hurry.
        self.phases += [(self._start_of(phase), phase) for phase in config.phases if phase.only_filters]
        self.phases.sort(key=lambda entry: entry[0])
        self._first_packing = config.packing
        self._first_row_order = config.row_order
        self.source_names = list(weights)
        self._first_weights = self._shares(weights)
        # The steps, after the first, at which lanes go on by other rules.
        self.stages = sorted({start for start, phase in self.phases if start and _changes_lanes(phase)})
        if config.epochs:  # only `concat` may change its seq_len there, which leaves its ticks as they are
            self.stages = []
        # The steps at which the shape, the stage or the row order changes. No plan or window reaches across one.
        self.edges = [*(shape.step for shape in self.shapes), *self.stages]
        self.edges += [start for start, phase in self.phases if phase.row_order]

    def _start_of(self, phase: Phase) -> int:
        return self.step_after(phase.num_tokens or 0) if phase.step is None else phase.step

    def _add_phase(self, phase: Phase, now: int) -> None:
        start = self._start_of(phase)
        if self.phases:
            last_start, last = self.phases[-1]
            if start < last_start + max(1, last.ramp_steps):
                raise ConfigError(f"the phase at step {start:,} starts before the one above it is in place")
        self.phases.append((start, phase))
        if phase.global_batch_size or phase.seq_len:
            _, size, seq_len = self.shapes[-1]
            self._add_shape(StepShape(max(start, now), phase.global_batch_size or size, phase.seq_len or seq_len))

    def begun(self, steps_begun: int) -> list[Phase]:
        return [phase for start, phase in self.phases if start < steps_begun]

    def stage(self, step: int) -> int:
        return max((start for start in self.stages if start <= step), default=0)

    def packing(self, step: int) -> Packing:
        packings = [self._first_packing, *(phase.packing for phase in self.begun(step + 1) if phase.packing)]
        return packings[-1]

    def row_order(self, step: int) -> RowOrder:
        later = [phase.row_order for phase in self.begun(step + 1) if phase.row_order]
        return later[-1] if later else self._first_row_order

    def filters(self, step: int, source: str) -> Filters:
        return filters_of(self.begun(step + 1), source)

    def tokens_before(self, step: int) -> int:
        """Count the tokens that the rows of all steps before this one have had room for."""
        stops = [*(shape.step for shape in self.shapes[1:]), step]
        lengths = (max(0, min(stop, step) - shape.step) for shape, stop in zip(self.shapes, stops, strict=True))
        return sum(
            own * shape.global_batch_size * shape.seq_len for own, shape in zip(lengths, self.shapes, strict=True)
        )

    def planned_tokens(self, end_step: int) -> np.ndarray:
        """Count the tokens that the whole run takes of each source. Steps that are skipped use up rows too."""
        edges = {0, end_step, *(shape.step for shape in self.shapes)}
        for start, phase in self.phases:
            edges.update((start, start + phase.ramp_steps))
        total = np.zeros(len(self.source_names))
        for start, stop in pairwise(sorted(edge for edge in edges if edge <= end_step)):
            weights = self.weights(np.array([start, stop - 1])).mean(axis=0)
            total += weights * (self.tokens_before(stop) - self.tokens_before(start))
        return total

    def _add_shape(self, shape: StepShape) -> None:
        self.shapes = [earlier for earlier in self.shapes if earlier.step < shape.step]
        if not self.shapes or not self.shapes[-1].is_like(shape):
            self.shapes.append(shape)

    def shape(self, step: int) -> StepShape:
        return self.shapes[bisect_right(self.shapes, step, key=lambda shape: shape.step) - 1]

    def shapes_until(self, step: int) -> list[StepShape]:
        return [shape for shape in self.shapes if shape.step <= step]

    def shapes_from(self, step: int) -> list[StepShape]:
        return [self.shape(step), *(shape for shape in self.shapes if shape.step > step)]

    def step_after(self, num_tokens: int) -> int:
        """Find the first step before which the rows have had room for at least this many tokens."""
        for shape, following in pairwise([*self.shapes, None]):
            assert shape is not None
            per_step = shape.global_batch_size * shape.seq_len
            step = shape.step + divide_up(num_tokens, per_step)
            if following is None or step <= following.step:
                break
            num_tokens -= (following.step - shape.step) * per_step
        return int(step)

    def is_skipped(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skips)

    def next_change(self, step: int, end: int) -> int:
        """Find the next step at which the shape, the stage or the row order changes, or skipping starts or stops."""
        edges = list(self.edges)
        for first, last in self.skips:
            edges += (first, last + 1)
        return min([end, *(edge for edge in edges if edge > step)])

    def count_rows(self, step: int, end: int) -> int:
        rows = 0
        while step < end:
            stop = self.next_change(step, end)
            if not self.is_skipped(step):
                rows += (stop - step) * self.shape(step).global_batch_size
            step = stop
        return rows

    def _shares(self, weights: dict[str, float]) -> np.ndarray:
        found = np.array([weights.get(name, 0) for name in self.source_names], float)
        return found / found.sum()

    def weights(self, steps: np.ndarray) -> np.ndarray:
        """Return the sources' weights as [steps, sources], where each step's add up to 1."""
        weights = np.tile(self._first_weights, (len(steps), 1))
        for start, phase in self.phases:
            if phase.weights is None:
                continue
            done = np.clip((steps - start) / phase.ramp_steps, 0, 1) if phase.ramp_steps else steps >= start
            weights = weights * (1 - done[:, None]) + self._shares(phase.weights) * done[:, None]
        return weights

    def opening_weights(self) -> np.ndarray:
        """Give the largest share that each source has in the settings or in a phase of step 0."""
        later = [self._shares(phase.weights) for phase in self.begun(1) if phase.weights]
        return np.max([self._first_weights, *later], axis=0)

    def weights_fingerprint(self, step: int) -> str:
        return keyed.digest(self.source_names, self.weights(np.array([step])).tolist())

    def fingerprint(self, step: int, rows: int) -> str:
        """Digest the phases that have begun once each rank has had `rows` of `step`. The others may still change."""
        steps_begun = step + 1 if rows else step
        begun = []
        for start, phase in self.phases:
            if start < steps_begun:
                entry: tuple[object, ...] = (start, phase.weights, phase.ramp_steps, phase.global_batch_size)
                if _changes_lanes(phase):
                    packing = phase.packing.identity() if phase.packing else None
                    entry += (phase.seq_len, packing, _exclusions_identity(phase), _conditions_identity(phase.where))
                if phase.row_order:
                    entry += (phase.row_order,)
                begun.append(entry)
        return keyed.digest(begun)


def _changes_lanes(phase: Phase) -> bool:
    return bool(phase.seq_len or phase.packing or phase.exclude or phase.where)


def _exclusions_identity(phase: Phase) -> object:
    if isinstance(phase.exclude, dict):
        return {name: phase.excluded(name) for name in sorted(phase.exclude)}
    return phase.excluded("any source")


def _conditions_identity(where: Conditions | dict[str, Conditions] | None) -> object:
    if isinstance(where, dict):
        return {name: conditions_identity(conditions) for name, conditions in where.items()}
    return conditions_identity(where)


def filters_of(phases: list[Phase], source: str) -> Filters:
    """Collect a source's filters from these phases, each of which adds to what those before it leave out."""
    excluded = [pattern for phase in phases for pattern in phase.excluded(source)]
    return Filters(excluded, [condition for phase in phases for condition in phase.conditions(source)])
