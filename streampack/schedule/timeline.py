"""What changes with the step: its shape, the sources' weights, and whether it is passed over."""

from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streampack.config import Config, Phase
from streampack.core import keyed
from streampack.core.tokens import divide_up
from streampack.errors import ConfigError


class StepShape(NamedTuple):
    """From this step on, until the next shape, a step has this many rows of this many tokens."""

    step: int
    global_batch_size: int
    seq_len: int

    def is_like(self, other: "StepShape") -> bool:
        return (self.global_batch_size, self.seq_len) == (other.global_batch_size, other.seq_len)


class Timeline:
    """The settings and their phases, as a function of the step."""

    def __init__(self, config: Config, history: list[StepShape], step: int, skips: list[tuple[int, int]]) -> None:
        """`history` is what the run has done before `step`. From there on, the settings rule."""
        self.skips = sorted(set(skips))
        self.shapes = [shape for shape in history if shape.step < step]
        self._add_shape(StepShape(step, config.global_batch_size or history[-1].global_batch_size, config.seq_len))
        self._phases: list[tuple[int, Phase]] = []  # each with its first step
        for phase in config.phases:
            self._add_phase(phase, step)
        sources = config.sources()
        self.source_names = list(sources)
        self._first_weights = self._shares({name: source.weight for name, source in sources.items()})

    def _add_phase(self, phase: Phase, now: int) -> None:
        start = self.step_after(phase.num_tokens or 0) if phase.step is None else phase.step
        if self._phases:
            last_start, last = self._phases[-1]
            if start < last_start + max(1, last.ramp_steps):
                raise ConfigError(f"the phase at step {start:,} starts before the one above it is in place")
        self._phases.append((start, phase))
        if phase.global_batch_size:
            self._add_shape(StepShape(max(start, now), phase.global_batch_size, self.shapes[-1].seq_len))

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
        """The first step before which the rows have had room for at least this many tokens."""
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
        """The next step at which the shape changes, or skipping starts or stops."""
        edges = [shape.step for shape in self.shapes]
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
        """[steps, sources], each row adding up to 1."""
        weights = np.tile(self._first_weights, (len(steps), 1))
        for start, phase in self._phases:
            if phase.weights is None:
                continue
            done = np.clip((steps - start) / phase.ramp_steps, 0, 1) if phase.ramp_steps else steps >= start
            weights = weights * (1 - done[:, None]) + self._shares(phase.weights) * done[:, None]
        return weights

    def largest_weights(self) -> np.ndarray:
        later = [self._shares(phase.weights) for _, phase in self._phases if phase.weights]
        return np.max([self._first_weights, *later], axis=0)

    def weights_fingerprint(self, step: int) -> str:
        return keyed.digest(self.source_names, self.weights(np.array([step])).tolist())

    def fingerprint(self, step: int, rows: int) -> str:
        """Of the phases that have begun, once each rank has had `rows` of `step`. The others may change."""
        steps_begun = step + 1 if rows else step
        begun = [
            (start, phase.weights, phase.ramp_steps, phase.global_batch_size)
            for start, phase in self._phases
            if start < steps_begun
        ]
        return keyed.digest(begun)
