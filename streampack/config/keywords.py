"""This module describes the settings for editors, type checkers and `help`. Their defaults are the schema's."""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, get_args, get_type_hints

import msgspec

from streampack.config.schema import Config, Dtype, RowOrder
from streampack.custom import CustomFormat, CustomObjective

Path = str | os.PathLike[str]
Source = Path | Sequence[Path] | Mapping[str, Mapping[str, Any]]
PackingName = Literal["concat", "best_fit", "greedy", "sentences", "window", "none"]
ObjectiveName = Literal["causal", "mlm", "chat", "classify", "preference"]
Token = bool | int | str | None


class Settings(TypedDict, total=False):
    """These are the keywords of a PackedDataset, which are all of its settings but `source`."""

    tokenizer: Annotated[Any, 'A Hub name or name@revision, a folder, a tokenizer.json, an object, or "bytes".']
    seq_len: Annotated[int, "Tokens in a row."]
    batch_size: Annotated[int, "Rows in each batch that this rank is given: a micro-batch."]
    global_batch_size: Annotated[int | None, "Rows in a step, over all ranks. Fix it to change the topology freely."]
    steps: Annotated[int | str | None, "End after this many global batches. The corpus repeats as needed."]
    num_tokens: Annotated[int | str | None, 'Or end at the step that reaches this many tokens, such as "10B".']
    epochs: Annotated[int | None, "Or end after this many exact passes. With none of the three, one pass."]
    drop_last: Annotated[bool, "Drop the last step of a pass if it is partly empty."]
    seed: Annotated[int, "Of the order, the mix and the masks."]
    shuffle: Annotated[bool, "False gives the files' own order."]
    shuffle_mb: Annotated[float | None, "Text in the shuffle buffers of all lanes together; by default 4 MB a lane."]
    row_order: Annotated[
        RowOrder, '"balanced" gives all ranks rows of like cost in a step; "shuffled" spreads out a long document.'
    ]
    packing: Annotated[PackingName | Mapping[str, Any], 'How documents become rows: a name, or {"kind": name, ...}.']
    objective: Annotated[
        ObjectiveName | Mapping[str, Any] | CustomObjective, "How rows become a batch, in the same two forms."
    ]
    bos: Annotated[Token, "A token's text or id, True or False. By default, used if the tokenizer adds one."]
    eos: Annotated[Token, "Likewise. By default, the tokenizer's EOS or SEP."]
    pad: Annotated[Token, "Likewise. By default, the tokenizer's PAD, else EOS."]
    temperature: Annotated[float | None, "Weigh a mix's sources by their tokens, to the power of 1 / temperature."]
    phases: Annotated[Sequence[Mapping[str, Any]], 'What changes later, such as [{"step": 900, "weights": {...}}].']
    skip_steps: Annotated[Sequence[Sequence[int]], "Steps to pass over, as [[first, last], ...]."]

    rank: Annotated[int | None, "The data-parallel rank. By default, from torch.distributed or the environment."]
    world_size: Annotated[int | None, "The number of data-parallel ranks, likewise."]
    process_group: Annotated[Any, "The data-parallel group, in place of those two."]
    threads: Annotated[int | None, "Background threads. By default, this rank's share of the cores, up to 4."]
    lanes: Annotated[Sequence[int] | None, "The grid, as (columns, depth). By default, chosen from the corpus."]
    cache_dir: Annotated[Path | None, "A folder on this node in which to keep remote reads."]
    cache_gb: Annotated[float, "The most that it may hold."]

    format: Annotated[str | CustomFormat | None, 'An extension such as "jsonl.gz", where names do not tell.']
    text_field: Annotated[str, "The field, column or tar member with the text; a.b is nested."]
    document: Annotated[Literal["file", "paragraph", "line"], "What a document is in plain text."]
    encoding: Annotated[str, "Of text files."]
    separator: Annotated[str | None, "Of CSV files. By default, found from the header."]
    columns: Annotated[Sequence[str] | Literal["header"] | None, "The names of a table that has no header."]
    escape: Annotated[str | None, "The character that escapes a quote in a CSV file, such as Spark's backslash."]
    dtype: Annotated[Dtype | None, "Of the ids in a token file that has no header or index. It is never guessed."]
    where: Annotated[str | Sequence[Any] | None, 'What must hold, such as "score >= 3" or [["score", ">=", 3]].']
    transform: Annotated[Callable[[Any], Any] | None, "A function from a record to a record, a list of them, or None."]
    subset: Annotated[str | None, 'One of the `configs` in a data set\'s card, or "*" to ignore the card.']
    special_tokens: Annotated[
        Literal["text", "keep"] | None, 'Whether a text that spells a special token stays "text", or gives that token.'
    ]
    split: Annotated[str, '"train", "validation", "test", another that files are named for, or "all".']
    holdout: Annotated[float, 'The share that "validation" takes from "train".']
    subsample: Annotated[float, "The share of the split to use."]
    on_error: Annotated[Literal["raise", "skip"], "What to do at a bad record."]
    storage_options: Annotated[Mapping[str, Any] | None, "For fsspec."]
    timeout_seconds: Annotated[float, "For one remote request."]
    retry_seconds: Annotated[float, "For all tries of one."]


def _defaults() -> dict[str, Any]:
    """Return each setting's default, with a packing or an objective given by its name."""
    found: dict[str, Any] = {}
    for field in msgspec.structs.fields(Config):
        if field.required:
            found[field.name] = inspect.Parameter.empty
        elif field.default is msgspec.NODEFAULT:
            found[field.name] = field.default_factory()
        else:
            found[field.name] = getattr(field.default, "kind", field.default)
    return found


def signature() -> inspect.Signature:
    """Build the signature of `PackedDataset.__init__`, for tools that read no types."""
    defaults = _defaults()
    positional = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "source")]
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name])
        for name in Settings.__annotations__
    ]
    return inspect.Signature(positional + keywords)


def described() -> str:
    """List each setting with its default and its meaning, indented for a class's docstring."""
    defaults, lines = _defaults(), []
    for name, annotation in get_type_hints(Settings, include_extras=True).items():
        default = "required" if defaults[name] is inspect.Parameter.empty else f"default {defaults[name]!r}"
        _, meaning = get_args(annotation)
        lines += textwrap.wrap(
            f"{name} ({default}): {meaning}", 100, initial_indent=" " * 8, subsequent_indent=" " * 12
        )
    return "\n".join(lines)
