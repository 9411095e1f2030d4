"""Plan the sharder's tasks from the input and the options alone, so the output never depends on who ran them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np

from streampack.config import Reading
from streampack.core import keyed
from streampack.corpus import Documents, Units, find_inputs
from streampack.corpus.fingerprint import reading_fingerprint
from streampack.formats import Format
from streampack.sharder.executors import Runner, in_process, runner
from streampack.sharder.output import Output
from streampack.sharder.reading import LEAST_TASKS, add_counts, check_outcome, even_cuts, shares_of, with_progress
from streampack.sharder.samples import to_sample
from streampack.sharder.tasks import SECTIONS, Extent, Spill, Workspace
from streampack.shards.blocks import block_bytes
from streampack.shards.manifest import MANIFEST_NAME, Manifest
from streampack.storage import Reader

_SPILL_BYTES = 64 << 20
_LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 16 << 20, 256 << 20  # unless a size is given
_WORTH_A_WORKER_BYTES = 1 << 20


@dataclass
class Options:
    """These are what `streampack shard` takes besides the reading settings."""

    shard_bytes: int | None = None  # of text
    level: int | None = 3  # of compression; None for plain tars
    shuffle: bool = True
    seed: int = 0
    output_options: dict[str, Any] | None = None  # for fsspec, if not the inputs' storage_options
    workers: int = 1
    scheduler: str | None = None


def shard(inputs: Sequence[str], output: str, reading: Reading, options: Options) -> tuple[Manifest, Counter[str]]:
    """Write a corpus, or finish one. Give its manifest, and what became of the records that this run read."""
    folder = Output.at(output, options.output_options, reading)
    folder.refuse_overlap(inputs, "shard-000000.tar.zst")
    found, interval = find_inputs(list(inputs), reading)
    text_field = _text_field(found, reading)
    with Reader() as reader:
        units = Units(found, interval, True, reader)
    job = keyed.digest(
        reading_fingerprint(units, reading), options.shard_bytes, options.level, options.shuffle, options.seed
    )
    # Keeping the order, a spill's sections must be small beside a shard.
    spill_bytes = _SPILL_BYTES if options.shuffle else min(_SPILL_BYTES, 16 * (options.shard_bytes or _SPILL_BYTES))
    key = keyed.key("shard", options.seed) if options.shuffle else None
    space = Workspace(folder.store, folder.folder, key, spill_bytes, options.level)

    manifest, counts = space.claim(Manifest, job, keyed.digest(job, units.version, reading.on_error)), Counter[str]()
    if manifest is None:
        to_document = partial(to_sample, stored_field=text_field)
        documents = Documents(units, reading, None, False, to_document)
        with runner(min(options.workers, 1 + units.text_bytes // _WORTH_A_WORKER_BYTES), options.scheduler) as run:
            spills = _read(space, documents, run if len(units) > 1 or options.scheduler else in_process, counts)
            entries = _write(space, spills, options.shard_bytes, run)
        kinds = {item.fills_nulls for item in units.inputs}
        fills_nulls = kinds.pop() if len(kinds) == 1 else None
        manifest = Manifest(text_field=text_field, fills_nulls=fills_nulls, job=job, shards=entries)
        space.write(MANIFEST_NAME, manifest.encode())
    space.clear_work()
    return manifest, counts


def _text_field(inputs: list[Format], reading: Reading) -> str:
    """Name the new shards' text field. Shards that are sharded again keep the name that they had."""
    if reading.text_field != "text":
        return reading.text_field
    names = {item.text_field for item in inputs}
    return names.pop() if len(names) == 1 else "text"


def _read(space: Workspace, documents: Documents, run: Runner, counts: Counter[str]) -> list[Spill]:
    shares = shares_of(documents, space.spill_bytes)
    tasks = (partial(space.scatter, f"read-{number}", share) for number, share in enumerate(shares))
    spills = []
    for scattered in with_progress(run, tasks, [share.text_bytes for share in shares], "reading"):
        spills += scattered.spills
        add_counts(counts, scattered.counts)
    check_outcome(counts, any(sum(spill.sample_bytes) for spill in spills))
    return spills


def _extents(spills: Iterable[Spill], first: int, stop: int) -> list[Extent]:
    found = (Extent(s.name, s.offsets[-1], s.offsets[first], s.offsets[stop]) for s in spills)
    return [extent for extent in found if extent.stop > extent.start]


def _write(space: Workspace, spills: list[Spill], shard_bytes: int | None, run: Runner) -> list[Any]:
    total = sum(sum(spill.sample_bytes) for spill in spills)
    shard_bytes = shard_bytes or int(np.clip(total // LEAST_TASKS, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES))
    plans: list[tuple[int, partial[list[Extent]]]] = []
    if space.key is None:
        sizes = np.concatenate([spill.sample_bytes for spill in spills])
        for first, stop in pairwise(even_cuts(sizes, ceil(total / shard_bytes))):
            plans.append((int(sizes[first:stop].sum()), partial(_extents_in_order, spills, first, stop)))
    else:
        for group in _sorted_finely(space, spills, total, shard_bytes, run):
            sizes = np.sum([spill.sample_bytes for spill in group], axis=0)
            for first, stop in pairwise(even_cuts(sizes, ceil(sizes.sum() / shard_bytes))):
                plans.append((int(sizes[first:stop].sum()), partial(_extents, group, first, stop)))
    tasks = (
        partial(space.write_shard, number, extents(), block_bytes(total)) for number, (_, extents) in enumerate(plans)
    )
    return list(with_progress(run, tasks, [size for size, _ in plans], "writing"))


def _extents_in_order(spills: list[Spill], first: int, stop: int) -> list[Extent]:
    """Give the extents of sections `first` to `stop`, counting those of all spills end to end."""
    extents = []
    for number in range(first // SECTIONS, ceil(stop / SECTIONS)):
        before = number * SECTIONS
        extents += _extents([spills[number]], max(0, first - before), min(SECTIONS, stop - before))
    return extents


def _sorted_finely(
    space: Workspace, spills: list[Spill], total: int, shard_bytes: int, run: Runner
) -> list[list[Spill]]:
    """Give groups of spills in key order, sorted by as many bytes as make a section fit a shard."""
    groups = [spills]
    depth = 1
    while total > shard_bytes * SECTIONS**depth:
        groups = _sorted_by_next_byte(space, groups, depth, run)
        depth += 1
    return groups


def _sorted_by_next_byte(space: Workspace, groups: list[list[Spill]], depth: int, run: Runner) -> list[list[Spill]]:
    """Each section of each group becomes a group of its own."""
    tasks: list[partial[Spill]] = []
    owners, sizes = [], []
    for number, group in enumerate(groups):
        for section in range(SECTIONS):
            by_spill = np.array([spill.sample_bytes[section] for spill in group])
            for first, stop in pairwise(even_cuts(by_spill, ceil(by_spill.sum() / space.spill_bytes))):
                extents = _extents(group[first:stop], section, section + 1)
                tasks.append(partial(space.rescatter, f"sort-{depth}-{len(tasks)}", extents, depth))
                owners.append((number, section))
                sizes.append(int(by_spill[first:stop].sum()))
    finer: dict[tuple[int, int], list[Spill]] = {}
    for spill, owner in zip(with_progress(run, tasks, sizes, "shuffling"), owners, strict=True):
        finer.setdefault(owner, []).append(spill)
    return list(finer.values())
