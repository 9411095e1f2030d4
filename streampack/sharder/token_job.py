"""Tokenize a source into parts, whose edges follow from the input and the options, and not from who writes them."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from math import ceil
from typing import Any

import msgspec
import numpy as np

from streampack.config import Reading, SourceConfig
from streampack.core import keyed
from streampack.corpus import DocumentChunk
from streampack.corpus.filters import NO_FILTERS
from streampack.formats.token_index import megatron_index
from streampack.formats.tokens import TokenFile
from streampack.lanes.source import Source
from streampack.lanes.unasked import check_defaults
from streampack.sharder.encoder import Encoder
from streampack.sharder.executors import Runner, in_process, runner
from streampack.sharder.output import Output
from streampack.sharder.reading import Share, add_counts, check_outcome, progress_bar, shares_of, with_progress
from streampack.shards.manifest import MANIFEST_NAME, PartEntry, TokenManifest, part_name
from streampack.storage import Reader

_LEAST_PART_BYTES, _MOST_PART_BYTES = 32 << 20, 256 << 20  # unless a size is given
_MANY_PARTS = 1024
_CHUNKS_AT_ONCE = 32  # are read, and then tokenized: a decompressor and an engine push each other out of the cache
_PLANNED_FILL = 0.8  # of a part by a share, whose size is only an estimate


@dataclass
class Options:
    """These are what `streampack tokenize` takes besides the reading settings."""

    tokenizer: str
    bos: bool | int | str | None = None
    eos: bool | int | str | None = None
    part_bytes: int | None = None  # of text
    output_options: dict[str, Any] | None = None  # for fsspec, if not the inputs' storage_options
    workers: int = 1
    scheduler: str | None = None


class Written(msgspec.Struct):
    """This says which parts one task wrote, and what became of its records."""

    parts: list[PartEntry]
    counts: dict[str, int]
    text_bytes: int


def tokenize(inputs: Sequence[str], url: str, reading: Reading, options: Options) -> tuple[TokenManifest, Counter[str]]:
    """Write a folder of token files, or finish one. Give its manifest, and what became of the records."""
    output = Output.at(url, options.output_options, reading)
    output.refuse_overlap(inputs, f"{part_name(0, 0)}.bin")
    encoder = Encoder(options.tokenizer, options.bos, options.eos, reading.special_tokens)
    source = _open(inputs, reading, encoder)
    tokenizer, spec = encoder.recipe.tokenizer, encoder.recipe.spec
    job = keyed.digest(source.fingerprint, tokenizer.digest, spec.bos, spec.eos, options.part_bytes)
    attempt = keyed.digest(job, source.units.version, reading.on_error)

    manifest, counts = output.claim(TokenManifest, job, attempt), Counter[str]()
    if manifest is None:
        parts = []
        for written in _write(source, encoder, output, options, counts):
            parts += written.parts
            add_counts(counts, written.counts)
        check_outcome(counts, bool(parts))
        manifest = TokenManifest(
            tokenizer=tokenizer.digest, bos=spec.bos, eos=spec.eos, dtype=encoder.dtype, job=job, parts=parts
        )
        output.write(MANIFEST_NAME, manifest.encode())
    output.clear_work()
    return manifest, counts


def _open(inputs: Sequence[str], reading: Reading, encoder: Encoder) -> Source:
    """Open the input as a dataset would, with the same refusals."""
    config = SourceConfig(path=list(inputs), **msgspec.structs.asdict(reading))
    with Reader() as reader:
        source = Source.open("the input", config, encoder.recipe, True, 0, NO_FILTERS, reader)
        source.opens_unread = False  # there are no lanes to judge it later
        check_defaults(source, [], NO_FILTERS, source.description, reader)
    source.documents = replace(source.documents, to_document=encoder.document, to_documents=encoder.plain_documents)
    return source


def _write(
    source: Source, encoder: Encoder, output: Output, options: Options, counts: Counter[str]
) -> Iterator[Written]:
    total = source.units.text_bytes
    part_bytes = options.part_bytes or int(np.clip(total // _MANY_PARTS, _LEAST_PART_BYTES, _MOST_PART_BYTES))
    writer = Writer(output, encoder, part_bytes)
    shares = shares_of(source.documents, _PLANNED_FILL * part_bytes)
    workers = min(options.workers, max(len(shares), ceil(total / part_bytes)))
    # A compressed file is one share however large. Where that would leave workers idle, they are sent its text.
    is_slow = encoder.recipe.tokenizer.accelerator is None
    are_few = len(shares) == 1 or (is_slow and len(shares) < workers)
    if are_few and not any(isinstance(one, TokenFile) for one in source.units.inputs):
        with runner(workers, options.scheduler, tasks_ahead=workers) as run:
            yield from _read_here(writer, shares, run, counts)
    else:
        tasks = (partial(writer.write_share, number, share) for number, share in enumerate(shares))
        with runner(workers, options.scheduler) as run:
            yield from with_progress(run, tasks, [share.text_bytes for share in shares], "tokenizing")


def _read_here(writer: Writer, shares: list[Share], run: Runner, counts: Counter[str]) -> Iterator[Written]:
    are_sent = run is not in_process
    tasks = chain.from_iterable(writer.part_tasks(*numbered, counts, are_sent) for numbered in enumerate(shares))
    with progress_bar("tokenizing", sum(share.text_bytes for share in shares)) as bar:
        for written in run(tasks):
            bar.update(written.text_bytes)
            yield written


@dataclass
class Writer:
    """A writer has the tasks that write parts. Any process may run them, and none that has ended is done again."""

    output: Output
    encoder: Encoder
    part_bytes: int

    def write_share(self, number: int, share: Share) -> Written:
        return self.output.once(f"read-{number}", Written, partial(self._write_share, number, share))

    def _write_share(self, number: int, share: Share) -> Written:
        parts, counts = list[PartEntry](), Counter[str]()
        for task in self.part_tasks(number, share, counts):
            written = task()
            parts += written.parts
            counts.update(written.counts)
        return Written(parts, counts, share.text_bytes)

    def part_tasks(
        self, number: int, share: Share, counts: Counter[str], are_sent: bool = False
    ) -> Iterator[partial[Written]]:
        """Give a task for each part that a share fills. Unless they `are_sent`, each must run before the next is taken.

        Such a task reads its own chunks, so that a whole part's text is never held.
        """
        for place, group in enumerate(share.groups(self.part_bytes, counts)):
            name = part_name(number, place)
            write = partial(self._write_part, name, list(group) if are_sent else group)
            yield partial(self.output.once, name, Written, write)

    def _write_part(self, name: str, chunks: Iterable[DocumentChunk]) -> Written:
        counts, text_bytes = Counter[str](), 0
        ids, lengths_by_chunk = io.BytesIO(), []
        for chunk in chain.from_iterable(batched(chunks, _CHUNKS_AT_ONCE, strict=False)):
            tokens = self.encoder.encode(chunk.documents, counts)
            ids.write(tokens.ids.data)
            lengths_by_chunk.append(tokens.lengths)
            text_bytes += int(chunk.sizes.sum())
        lengths = np.concatenate(lengths_by_chunk)
        if not len(lengths):
            return Written([], counts, text_bytes)
        data, index = ids.getvalue(), megatron_index(lengths, tokens.ids.dtype)
        self.output.write(f"{name}.bin", data)
        self.output.write(f"{name}.idx", index)
        hashes = (hashlib.sha256(stored).hexdigest() for stored in (data, index))
        return Written([PartEntry(name, len(lengths), int(lengths.sum()), *hashes)], counts, text_bytes)
