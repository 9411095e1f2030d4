"""`streampack stats` tells how large a corpus is, and what a run will make of it."""

from argparse import Namespace
from math import ceil
from typing import Any

import numpy as np

from streampack.cli.page import write_page
from streampack.cli.settings import read_settings, whole_setup
from streampack.cli.terminal import report
from streampack.config import Config
from streampack.core.cores import usable_cores
from streampack.core.records import PASSED_OVER
from streampack.inspection import balance, survey
from streampack.lanes.grid import sharing
from streampack.lanes.lane import Lanes


def run(arguments: Namespace) -> None:
    setup, world_size = whole_setup(read_settings(arguments))
    config, start = setup.config, setup.beginning()
    timeline, size = setup.timeline(start), start.shapes[0].global_batch_size
    with setup.reader() as reader:
        workers = arguments.workers or usable_cores()
        surveys = [
            (lanes, survey.exact(lanes, workers) if arguments.exact else survey.estimate(lanes, reader))
            for lanes in setup.lanes(start)
        ]
    sources = {lanes.source.name: _figures(lanes, found, size, world_size) for lanes, found in surveys}
    rows = np.array([figures["rows"] for figures in sources.values()])
    if config.epochs:
        steps = timeline.step_after(config.epochs * rows.sum() * config.seq_len)
        epochs = [config.epochs] * len(rows)
    else:
        steps = setup.end_step(timeline)
        epochs = (timeline.planned_tokens(steps) / config.seq_len / rows).round(3).tolist()
    for figures, planned in zip(sources.values(), epochs, strict=True):
        figures.update(planned_epochs=planned, documents_by_length=figures.pop("documents_by_length"))
    is_exact = arguments.exact or all(found.scale == 1 for _, found in surveys)
    totals = {name: sum(figures[name] for figures in sources.values()) for name in ("documents", "tokens")}
    plan: dict[str, Any] = {"global_batch_size": size, "world_size": world_size, "planned_steps": int(steps)}
    if _can_be_balanced(config, size, world_size):
        surveyed = [
            balance.SurveyedRows(np.array(found.row_costs or [0]), max(1, num_rows / lanes.grid.num_lanes))
            for (lanes, found), num_rows in zip(surveys, rows, strict=True)
        ]
        plan["slowest_rank_over_mean"] = balance.slowest_over_mean(setup, start, surveyed, world_size)
    figures = {"counted": "all" if is_exact else "a sample", **totals, **plan, "sources": sources}
    if arguments.html:
        by_source = dict(zip(sources, epochs, strict=True))
        write_page(arguments.html, "stats.html", title="Corpus statistics", figures=figures, epochs=by_source)
    report(figures, arguments.json)


def _can_be_balanced(config: Config, global_batch_size: int, world_size: int) -> bool:
    """Tell whether several ranks share each step equally, under a packing that allows a `row_order`."""
    return world_size > 1 and global_batch_size % world_size == 0 and not config.packing.needs_fixed_batch


def _figures(lanes: Lanes, found: survey.Survey, global_batch_size: int, world_size: int) -> dict[str, Any]:
    counts, recipe, grid = found.counts, lanes.recipe, lanes.grid
    rows = counts["ticks"] / recipe.ticks_per_row
    is_stream = counts["packed_tokens"] == counts["ticks"]
    names: tuple[str, ...] = ("documents", "tokens", "cut_documents", "dropped_documents", *PASSED_OVER)
    if recipe.spec.holds_pairs:
        names = ("pairs", "chosen_tokens", "rejected_tokens", *names)
    return {
        **{name: round(counts[name] * found.scale) for name in names},
        "rows": ceil(rows * found.scale),
        "fill": 1.0 if is_stream else round(counts["packed_tokens"] / (rows * recipe.spec.seq_len), 4),
        "steps_an_epoch": ceil(rows * found.scale / global_batch_size),
        "lanes": f"{grid.columns} x {grid.depth}",
        "times_each_lane_is_run": sharing(grid.columns, world_size),
        "documents_by_length": {
            f"{2 ** (bits - 1):,}-{2**bits - 1:,}": round(found.lengths[bits] * found.scale)
            for bits in range(min(found.lengths), max(found.lengths) + 1)
        },
    }
