"""What changes with the step: the global batch size, the sources' weights, and the steps to pass over."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from streampack import keyed
from streampack.config import Config, Phase
from streampack.errors import ConfigError


class Span(NamedTuple):
    """From this step on, until the next span, a step has this shape."""

    step: int
    global_batch_size: int
    seq_len: int


class Timeline:
    def __init__(self, config: Config, history: list[Span], step: int, skips: list[tuple[int, int]]) -> None:
        """`history` is what the run has done before `step`. From there on, the settings rule."""
        self.skips = sorted(set(skips))
        size = config.global_batch_size or history[-1].global_batch_size
        past = [span for span in history if span.step < step]
        self.spans = [*past, Span(step, size, config.seq_len)]
        self._phases: list[tuple[int, Phase]] = []
        for phase in config.phases:
            start = self.step_after(phase.num_tokens or 0) if phase.step is None else phase.step
            if self._phases and start < self._phases[-1][0] + max(1, self._phases[-1][1].ramp_steps):
                raise ConfigError(f"the phase at step {start:,} starts before the one above it is in place")
            self._phases.append((start, phase))
            if phase.global_batch_size:
                span = Span(max(start, step), phase.global_batch_size, config.seq_len)
                self.spans = [*(earlier for earlier in self.spans if earlier.step < span.step), span]
        self.spans = [
            now
            for before, now in zip([None, *self.spans], self.spans, strict=False)
            if not before or before[1:] != now[1:]
        ]
        self._starts = [span.step for span in self.spans]
        sources = config.sources()
        self._names = list(sources)
        self._first_weights = self._shares({name: source.weight for name, source in sources.items()})

    def span(self, step: int) -> Span:
        return self.spans[bisect_right(self._starts, step) - 1]

    def step_after(self, num_tokens: int) -> int:
        """The first step before which at least this many slots have been filled."""
        for span, following in zip(self.spans, [*self.spans[1:], None], strict=True):
            per_step = span.global_batch_size * span.seq_len
            step = span.step + -(-num_tokens // per_step)
            if following is None or step <= following.step:
                break
            num_tokens -= (following.step - span.step) * per_step
        return step

    def is_skipped(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.skips)

    def next_change(self, step: int, end: int) -> int:
        """The next step at which the shape changes, or skipping starts or stops."""
        edges = [*self._starts, *(edge for first, last in self.skips for edge in (first, last + 1))]
        return min([end, *(edge for edge in edges if edge > step)])

    def count_rows(self, step: int, end: int) -> int:
        rows = 0
        while step < end:
            stop = self.next_change(step, end)
            rows += 0 if self.is_skipped(step) else (stop - step) * self.span(step).global_batch_size
            step = stop
        return rows

    def _shares(self, weights: dict[str, float]) -> np.ndarray:
        found = np.array([weights.get(name, 0) for name in self._names], float)
        return found / found.sum()

    def weights(self, steps: np.ndarray) -> np.ndarray:
        """[steps, sources], each row adding up to 1."""
        weights = np.tile(self._first_weights, (len(steps), 1))
        for start, phase in self._phases:
            if phase.weights is not None:
                done = np.clip((steps - start) / phase.ramp_steps, 0, 1) if phase.ramp_steps else steps >= start
                weights = weights * (1 - done[:, None]) + self._shares(phase.weights) * done[:, None]
        return weights

    def largest_weights(self) -> np.ndarray:
        return np.max([self._first_weights, *(self._shares(p.weights) for _, p in self._phases if p.weights)], axis=0)

    def fingerprint(self, steps_begun: int) -> str:
        """Of the phases that have begun. The others are still the user's to change."""
        begun = [
            (start, p.weights, p.ramp_steps, p.global_batch_size) for start, p in self._phases if start < steps_begun
        ]
        return keyed.digest(begun)
