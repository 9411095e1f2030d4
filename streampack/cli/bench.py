"""`streampack bench` times a config, stage by stage."""

from argparse import Namespace
from time import perf_counter
from typing import Any

from tqdm import tqdm

from streampack.cli.settings import ENDLESS, read_settings
from streampack.cli.terminal import report
from streampack.dataset import PackedDataset, playhead_of
from streampack.delivery.progress import TIMED_STAGES
from streampack.inspection import advice


def run(arguments: Namespace) -> None:
    # Endless, so that nothing is counted first, which would also warm the tokenizer's cache.
    settings: dict[str, Any] = {**read_settings(arguments), "steps": ENDLESS, "num_tokens": None, "epochs": None}
    settings.update(rank=settings.get("rank") or 0, world_size=settings.get("world_size") or 1)
    dataset = PackedDataset(**settings)
    timing = _time(dataset, arguments.seconds, "as configured")
    # In one thread, the stages' times add up.
    alone = _time(PackedDataset(**{**settings, "threads": 0}), arguments.seconds, "stage by stage")
    shares = stage_shares(alone, alone["seconds"])
    slowest = max(shares, key=lambda stage: shares[stage])
    stream = playhead_of(dataset).stream
    figures = {
        "tokens_per_second": round(timing["tokens"] / timing["seconds"]),
        "first_batch_seconds": round(timing["first_batch_seconds"], 3),
        "threads": stream.topology.threads,
        "engine": dataset.tokenizer.engine,
        "epochs_begun": max(source["epochs"] for source in timing["sources"].values()),
        "share_of_time": shares,
        "slowest_stage": slowest,
        "advice": advice.on_speed(stream, slowest),
    }
    report(figures, arguments.json)


def stage_shares(stats: dict[str, Any], seconds: float) -> dict[str, float]:
    shares = {stage: stats[f"{stage}_seconds"] / seconds for stage in TIMED_STAGES}
    return {stage: round(share, 3) for stage, share in {**shares, "batch": 1 - sum(shares.values())}.items()}


def _time(dataset: PackedDataset, seconds: float, title: str) -> dict[str, Any]:
    first, began = 0.0, perf_counter()
    with tqdm(desc=title, total=seconds, bar_format="{l_bar}{bar}", leave=False, disable=None) as bar:
        for _ in dataset:
            elapsed = perf_counter() - began
            first = first or elapsed
            if elapsed >= seconds:
                break
            bar.update(elapsed - bar.n)
    return {**dataset.stats(), "seconds": elapsed, "first_batch_seconds": first}
