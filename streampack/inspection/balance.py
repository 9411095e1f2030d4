"""Estimate how long a step waits for its slowest rank, from the costs of the rows that a survey found.

Rows are drawn at random from those, and go through the real grid, mix and ordering.
"""

from copy import copy
from typing import NamedTuple

import numpy as np

from streampack.core import keyed
from streampack.delivery.row_order import destinations
from streampack.schedule.cells import Cells
from streampack.schedule.mixing import slot_numbers
from streampack.schedule.setup import Setup
from streampack.schedule.state import State
from streampack.schedule.steps import Schedule, StepPlan
from streampack.schedule.timeline import Timeline
from streampack.schedule.windows import WINDOW_STEPS

# In Llama 3 8B, attention within a segment of n tokens costs as much as all else does for n * n / 53,000 tokens.
_SQUARES_PER_TOKEN = 53_000
_SIMULATED_ROWS = 1 << 15
_MOST_WINDOWS = 8


class SurveyedRows(NamedTuple):
    """This is what a survey tells of one source's rows."""

    costs: np.ndarray  # the attention costs of some of them
    per_epoch: float  # how many one lane gives in an epoch


def slowest_over_mean(setup: Setup, start: State, sources: list[SurveyedRows], world_size: int) -> dict[str, float]:
    """Give the slowest rank's time over the mean rank's, as the rows come and under `balanced`."""
    key = keyed.key("balance")
    schedule = _balanced_schedule(setup, start, key)
    as_they_come, balanced = [], []
    for plan in schedule.plans():
        drawn, ordered = _window_costs(plan, schedule.cells, sources, key)
        as_they_come.append(drawn)
        balanced.append(ordered)
    return {
        "stream": imbalance(np.concatenate(as_they_come), setup.config.seq_len, world_size),
        "balanced": imbalance(np.concatenate(balanced), setup.config.seq_len, world_size),
    }


def imbalance(costs: np.ndarray, seq_len: int, world_size: int) -> float:
    """Divide the time that the slowest ranks take by the mean, given the attention costs as [steps, slots]."""
    row_times = seq_len + costs / _SQUARES_PER_TOKEN
    rank_times = row_times.reshape(len(costs), world_size, -1).sum(axis=2)
    return round(float(rank_times.max(axis=1).mean() / rank_times.mean()), 3)


def _balanced_schedule(setup: Setup, start: State, key: int) -> Schedule:
    """Plan a few whole windows that have the shape and the weights of the run's first step."""
    config = copy(setup.config)
    config.row_order, config.phases = "balanced", []
    (shares,) = setup.timeline(start).weights(np.array([0]))
    weights = dict(zip(setup.weights, shares.tolist(), strict=True))
    timeline = Timeline(config, weights, start.shapes, 0, [])
    cells = Cells([(source.grid.columns, source.grid.depth) for source in start.sources.values()])
    window_rows = WINDOW_STEPS * timeline.shape(0).global_batch_size
    num_windows = min(max(1, _SIMULATED_ROWS // window_rows), _MOST_WINDOWS)
    return Schedule(
        timeline=timeline,
        cells=cells,
        strides_at=lambda step: [1] * len(weights),  # so that a tick is a row
        topology=setup.topology,
        mix_key=key,
        first_step=0,
        rows_done=0,
        first_ticks=np.zeros(len(cells), np.int64),
        first_tokens=np.zeros(len(weights), np.int64),
        end_step=num_windows * WINDOW_STEPS,
        finite=None,
    )


def _window_costs(plan: StepPlan, cells: Cells, sources: list[SurveyedRows], key: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw a cost for each slot of a window, and give them as they come and as `balanced` orders them."""
    drawn, ordered = np.empty((2, plan.cells.size), np.int64)
    for cell, places in enumerate(plan.places_by_cell()):
        steps, slots = plan.steps_and_slots(places)
        source = sources[cells.sources[cell]]
        draws = keyed.hashes(keyed.key(key, "costs"), slot_numbers(steps, slots))
        costs = source.costs[draws % len(source.costs)]
        epochs = (plan.ticks[cell] + np.arange(len(places))) // source.per_epoch
        drawn[places] = costs
        ordered[places[destinations(key, steps, slots, epochs, costs)]] = costs
    return drawn.reshape(plan.cells.shape), ordered.reshape(plan.cells.shape)
