"""`streampack shard` turns raw text into shards."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from time import perf_counter

from streampack.cli.arguments import given_settings
from streampack.cli.terminal import report
from streampack.config import Reading
from streampack.config.convert import convert
from streampack.core.cores import usable_cores
from streampack.core.records import PASSED_OVER
from streampack.sharder.job import Options, shard


def run(arguments: Namespace) -> None:
    began = perf_counter()
    reading = convert(given_settings(arguments, Reading.__struct_fields__), Reading)
    options = Options(
        shard_bytes=arguments.shard_size,
        level=None if arguments.plain_tar else arguments.level,
        shuffle=not arguments.no_shuffle,
        seed=arguments.seed,
        output_options=arguments.output_options,
        workers=arguments.workers or usable_cores(),
        scheduler=arguments.scheduler,
    )
    manifest, counts = shard(arguments.inputs, arguments.output, reading, options)
    summary = {
        "shards": len(manifest.shards),
        "documents": sum(entry.num_documents for entry in manifest.shards),
        "text_bytes": sum(entry.text_bytes for entry in manifest.shards),
        "stored_bytes": sum(entry.num_bytes for entry in manifest.shards),
    }
    report_job(summary, counts, perf_counter() - began, arguments.json)


def report_job(summary: Mapping[str, object], counts: Counter[str], seconds: float, as_json: bool) -> None:
    """Report what a job's output holds, and what became of the records that this run read."""
    passed_over = {name: counts[name] for name in PASSED_OVER} if counts else {}
    note = {} if counts else {"note": "the output was already complete"}
    report({**summary, **passed_over, "seconds": round(seconds, 2), **note}, as_json)
