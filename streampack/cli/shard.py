"""`streampack shard` turns raw text into shards."""

from argparse import Namespace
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
        **({name: counts[name] for name in PASSED_OVER} if counts else {}),
        "seconds": round(perf_counter() - began, 2),
    }
    report(summary if counts else {**summary, "note": "the output was already complete"}, arguments.json)
