from argparse import Namespace
from time import perf_counter
from typing import Any

from tqdm import tqdm

from streampack.cli.settings import read_settings
from streampack.cli.terminal import report
from streampack.dataset import PackedDataset
from streampack.formats.shard import Shard

_STAGES = ("read", "tokenize", "pack")


def run(arguments: Namespace) -> None:
    # Endless, so that nothing is counted first, which would also warm the tokenizer's cache.
    settings = {**read_settings(arguments), "steps": 2**62, "num_tokens": None, "epochs": None}
    settings.update(rank=settings.get("rank") or 0, world_size=settings.get("world_size") or 1)
    dataset = PackedDataset(**settings)
    timing = _time(dataset, arguments.seconds, "as configured")
    # In one thread, the stages' times add up.
    alone = _time(PackedDataset(**{**settings, "threads": 0}), arguments.seconds, "stage by stage")
    shares = stage_shares(alone, alone["seconds"])
    slowest = max(shares, key=lambda stage: shares[stage])
    figures = {
        "tokens_per_second": round(timing["tokens"] / timing["seconds"]),
        "first_batch_seconds": round(timing["first_batch_seconds"], 3),
        "threads": dataset.current_schedule().setup.threads,
        "engine": dataset.tokenizer.engine,
        "epochs_begun": max(source["epochs"] for source in timing["sources"].values()),
        "share_of_time": shares,
        "slowest_stage": slowest,
        "advice": _advice(dataset, slowest),
    }
    report(figures, arguments.json)


def stage_shares(stats: dict[str, Any], seconds: float) -> dict[str, float]:
    shares = {stage: stats[f"{stage}_seconds"] / seconds for stage in _STAGES}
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


def _advice(dataset: PackedDataset, slowest: str) -> str:
    schedule = dataset.current_schedule()
    setup, tokenizer = schedule.setup, dataset.tokenizer
    inputs = [source.units.inputs[0] for source in setup.sources]
    if (sharing := schedule.sharing(setup.world_size)) > 1.5:
        return f"ranks repeat each other's work {sharing:.1f} times: shard the corpus, or raise `lanes`"
    if slowest == "read":
        if not all(isinstance(found, Shard) for found in inputs) or any(s.config.where for s in setup.sources):
            return "run `streampack shard` once, with any --where, so that training only decompresses"
        if not setup.config.cache_dir and any(not found.file.store.is_local for found in inputs):  # type: ignore[attr-defined]
            return "set `cache_dir`, so that later epochs and other jobs read from this node's disk"
    if slowest == "tokenize" and tokenizer.hint:
        return str(tokenizer.hint).removeprefix("; ")
    if slowest == "batch":
        return "each batch has a fixed cost: raise `batch_size` or `seq_len`"
    return "use more cores: raise `threads`, or use `dataset.loader(num_workers=...)`"
