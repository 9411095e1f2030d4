"""`streampack tokenize` turns a source into Megatron's token files."""

from argparse import Namespace
from time import perf_counter

from streampack.cli.arguments import given_settings
from streampack.cli.shard import report_job
from streampack.config import Reading
from streampack.config.convert import convert
from streampack.core.cores import usable_cores
from streampack.sharder.token_job import Options, tokenize


def run(arguments: Namespace) -> None:
    began = perf_counter()
    reading = convert(given_settings(arguments, Reading.__struct_fields__), Reading)
    options = Options(
        tokenizer=arguments.tokenizer,
        bos=arguments.bos,
        eos=arguments.eos,
        part_bytes=arguments.part_size,
        output_options=arguments.output_options,
        workers=arguments.workers or usable_cores(),
        scheduler=arguments.scheduler,
    )
    manifest, counts = tokenize(arguments.inputs, arguments.output, reading, options)
    summary = {
        "parts": len(manifest.parts),
        "documents": sum(entry.num_documents for entry in manifest.parts),
        "tokens": sum(entry.num_tokens for entry in manifest.parts),
        "dtype": manifest.dtype,
    }
    report_job(summary, counts, perf_counter() - began, arguments.json)
