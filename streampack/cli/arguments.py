"""This module defines the commands' flags. A flag that is left out leaves the setting's own default."""

import argparse
import json
import re
from collections.abc import Callable
from typing import Any

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) ?([kmg]?)i?b?", text.lower())
    if not found or not 2**10 <= (size := int(float(found[1]) * _UNITS[found[2]])) <= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1KB to 4GB, such as 256MB")
    return size


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _value(text: str) -> Any:
    """Parse a flag's value as JSON, or keep it as text if it is not JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] == "'" else text


def _columns(text: str) -> list[str] | str:
    return text if text == "header" else [name.strip() for name in text.split(",")]


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, _value(value)


def _options(text: str) -> dict[str, Any]:
    if not isinstance(options := _value(text), dict):
        raise argparse.ArgumentTypeError("it must be a JSON object")  # never echoed: it may hold a secret
    return options


def _add_storage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--storage-options", type=_options, metavar="JSON", help="options for fsspec")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add("--text-field", metavar="NAME", help='the field, column or tar member with the text (default: "text")')
    add("--where", action="append", metavar="CONDITION", help="such as 'score >= 3'; repeatable")
    add("--format", metavar="EXTENSION", help="such as jsonl, for files whose names do not tell")
    add("--document", choices=("file", "paragraph", "line"), help="in plain text (default: file)")
    add("--encoding", help="of text files (default: utf-8)")
    add("--dtype", help="of the ids in a token file that has no header or index, such as uint16")
    add("--separator", help="of CSV files (default: found from the header)")
    add("--columns", type=_columns, metavar="A,B,C", help="the names of a table that has no header")
    add("--escape", metavar="CHARACTER", help="that escapes a quote in CSV files, such as Spark's backslash")
    add("--subset", metavar="NAME", help="one of the configs in a data set's card")
    add("--split", help="train, validation, test, another that files are named for, or all")
    add("--holdout", type=float, metavar="SHARE", help="the share of validation")
    add("--subsample", type=float, metavar="SHARE", help="the share of the split to use")
    add("--on-error", choices=("raise", "skip"), help="for a bad record (default: raise)")
    _add_storage(parser)


def _add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or brace patterns")
    parser.add_argument("--output", "-o", required=True, metavar="DIR", help="a new folder, local or remote")
    parser.add_argument("--output-options", type=_options, metavar="JSON", help="in place of --storage-options")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _add_special_tokens(add: Callable[..., object]) -> None:
    add("--special-tokens", choices=("text", "keep"), help="what a text that spells a special token gives")


def _add_stream(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG_OR_SOURCE", help="a YAML config, or a folder, file or pattern")
    add = parser.add_argument_group("settings, which override a config's").add_argument
    add("--tokenizer", help="a Hub name, folder or file (for a source, default: bytes)")
    add("--seq-len", type=int, metavar="N", help="(for a source, default: 2048)")
    add("--batch-size", type=int, metavar="N", help="(for a source, default: 8)")
    for name in ("global-batch-size", "world-size", "steps", "epochs", "seed"):
        add(f"--{name}", type=int, metavar="N")
    for name in ("packing", "objective"):
        add(f"--{name}", type=_value, metavar="KIND", help="a name, or JSON with its options")
    _add_special_tokens(add)
    add("--set", type=_setting, action="append", default=[], metavar="NAME=VALUE", help="any other; repeatable")
    _add_reading(parser)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="streampack", description="Shard text, and look at what a model will see.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        epilog = "examples:\n" + "\n".join(f"  streampack {name} {example}" for example in examples)
        return commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    shard = command(
        "shard",
        "shuffle raw text into shards; if it is stopped, the same command finishes the job",
        "raw/ --output data/corpus",
        "'crawl/*.jsonl.gz' --output s3://bucket/corpus --where 'score >= 3'",
    )
    _add_job(shard)
    shard.add_argument("--shard-size", type=_size, metavar="SIZE", help="before compression (default: 16MB to 256MB)")
    shard.add_argument(
        "--level", type=int, choices=range(1, 23), default=3, metavar="1-22", help="of zstd (default: 3)"
    )
    shard.add_argument("--plain-tar", action="store_true", help="no compression, for other WebDataset readers")
    shard.add_argument("--no-shuffle", action="store_true", help="keep the documents' order")
    shard.add_argument("--seed", type=int, default=0, help="of the shuffle (default: 0)")
    _add_reading(shard)

    tokenize = command(
        "tokenize",
        "write a source's ids as Megatron's .bin and .idx; if it is stopped, the same command finishes the job",
        "data/corpus --tokenizer google-t5/t5-small --output data/tokens",
        "'crawl/*.jsonl.gz' --tokenizer my_module:MyTokenizer --output s3://bucket/tokens",
    )
    _add_job(tokenize)
    tokenize.add_argument("--tokenizer", required=True, help="a Hub name, folder or file, or MODULE:OBJECT in Python")
    for role in ("bos", "eos"):
        tokenize.add_argument(f"--{role}", type=_value, metavar="TOKEN", help="a token, an id, true or false")
    _add_special_tokens(tokenize.add_argument)
    tokenize.add_argument("--part-size", type=_size, metavar="SIZE", help="of a part's text (default: 32MB to 256MB)")
    _add_reading(tokenize)

    index = command(
        "index",
        "pin raw files where they lie, in a list that is itself a source",
        "'s3://bucket/crawl/*.jsonl.gz' --output crawl.index.json",
    )
    index.add_argument("inputs", nargs="+", metavar="SOURCE", help="files, folders, globs or brace patterns")
    index.add_argument("--output", "-o", required=True, metavar="FILE", help="local or remote")
    index.add_argument("--format", help="an extension, where names do not tell")
    index.add_argument("--dtype", help="of the ids in a token file that has no header or index")
    index.add_argument("--subset", metavar="NAME", help="one of the configs in a data set's card")
    index.add_argument("--split", help="(default: train, and any validation and test files beside it)")
    _add_storage(index)

    verify = command("verify", "check every hash and count of a sharded or tokenized corpus", "data/corpus")
    verify.add_argument("folder", metavar="DIR")
    _add_storage(verify)

    preview = command(
        "preview",
        "show a step's rows, with boundaries, masks and padding",
        "configs/roberta.yaml",
        "data/corpus --tokenizer openai-community/gpt2 --seq-len 128 --html batch.html",
    )
    preview.add_argument("--rows", type=_positive, default=8, metavar="N", help="at most (default: 8)")
    stats = command(
        "stats",
        "documents, tokens, lengths, fill and steps of a corpus",
        "configs/mix.yaml --world-size 64",
        "data/corpus --tokenizer openai-community/gpt2 --exact --html report.html",
    )
    stats.add_argument("--exact", action="store_true", help="count everything, and cache the count for `epochs`")
    trace = command(
        "trace",
        "the file, record and tokens of each segment of a step",
        "configs/gpt2.yaml --step 120 --state state.json",
    )
    bench = command("bench", "tokens/s, the slowest stage, and what to change", "configs/gpt2.yaml --seconds 10")
    bench.add_argument("--seconds", type=float, default=4, help="for each of its two runs (default: 4)")

    for positioned in (preview, trace):
        positioned.add_argument("--step", type=int, required=positioned is trace, metavar="N")
        positioned.add_argument("--state", metavar="FILE", help="a state saved as JSON, at or before that step")
    for paged in (preview, stats):
        paged.add_argument("--html", metavar="FILE", help="write a self-contained page")
    for streaming in (preview, stats, trace, bench):
        _add_stream(streaming)
    for parallel in (shard, tokenize, verify, stats):
        parallel.add_argument("--workers", type=_positive, metavar="N", help="processes (default: all cores)")
    for reporting in (shard, tokenize, index, verify, stats, trace, bench):
        reporting.add_argument("--json", action="store_true", help="report as JSON")
    return parser


def given_settings(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}
