"""Plan the sharder's tasks from the input and the options alone, so the output never depends on who ran them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import ceil
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from tqdm import tqdm

from streampack.config import Reading
from streampack.core import keyed
from streampack.corpus import Documents, Units, find_inputs
from streampack.corpus.documents import check_mostly_good, nothing_kept
from streampack.corpus.fingerprint import reading_fingerprint
from streampack.corpus.listing import glob_pattern
from streampack.errors import ConfigError, Missing
from streampack.formats import Format
from streampack.sharder.executors import Runner, Tasks, in_process, runner
from streampack.sharder.samples import to_sample
from streampack.sharder.tasks import SECTIONS, Extent, Spill, Workspace, even_cuts
from streampack.shards.blocks import block_bytes
from streampack.shards.manifest import MANIFEST_NAME, WORK_FOLDER, Manifest, decode_manifest
from streampack.storage import Reader, Store

_SPILL_BYTES = 64 << 20
_LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 16 << 20, 256 << 20  # unless a size is given
_WORTH_A_WORKER_BYTES = 1 << 20
_LEAST_TASK_BYTES = 4 << 20
_LEAST_TASKS = 16  # in each pass, so that a small corpus too is shared among cores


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
    storage_options = reading.storage_options if options.output_options is None else options.output_options
    store = Store(output, storage_options, reading.timeout_seconds, reading.retry_seconds)
    folder = store.path(output).rstrip("/")
    _refuse_overlap(inputs, store, folder)
    found, interval = find_inputs(list(inputs), reading)
    text_field = _text_field(found, reading)
    with Reader() as reader:
        units = Units(found, interval, True, reader)
    job = keyed.digest(
        reading_fingerprint(units, reading), options.shard_bytes, options.level, options.shuffle, options.seed
    )
    # Keeping the order, a spill's sections must be small beside a shard.
    spill_bytes = _SPILL_BYTES if options.shuffle else min(_SPILL_BYTES, 16 * (options.shard_bytes or _SPILL_BYTES))
    space = Workspace(
        store, folder, keyed.key("shard", options.seed) if options.shuffle else None, spill_bytes, options.level
    )

    manifest, counts = _claim(space, job, keyed.digest(job, units.version, reading.on_error)), Counter[str]()
    if manifest is None:
        to_document = partial(to_sample, stored_field=text_field)
        documents = Documents(units, reading, None, False, to_document)
        with runner(min(options.workers, 1 + units.text_bytes // _WORTH_A_WORKER_BYTES), options.scheduler) as run:
            spills = _read(space, documents, run if len(units) > 1 or options.scheduler else in_process, counts)
            entries = _write(space, spills, options.shard_bytes, run)
        kinds = {item.fills_nulls for item in units.inputs}
        fills_nulls = kinds.pop() if len(kinds) == 1 else None
        manifest = Manifest(text_field=text_field, fills_nulls=fills_nulls, job=job, shards=entries)
        store.write(store.join(folder, MANIFEST_NAME), manifest.encode())
    _clear(space)
    return manifest, counts


def _text_field(inputs: list[Format], reading: Reading) -> str:
    """Name the new shards' text field. Shards that are sharded again keep the name that they had."""
    if reading.text_field != "text":
        return reading.text_field
    names = {item.text_field for item in inputs}
    return names.pop() if len(names) == 1 else "text"


def _refuse_overlap(inputs: Sequence[str], store: Store, folder: str) -> None:
    def resolved(path: str) -> str:
        return os.path.realpath(path) if store.is_local else path.rstrip("/")

    written = PurePosixPath(resolved(folder), "shard-000000.tar.zst")
    for pattern in inputs:
        if (pattern.partition("://")[0] if "://" in pattern else "file") == store.protocol:
            path = resolved(store.path(pattern))
            covers = any(path == str(p) or glob_pattern(path).match(str(p)) for p in (written, *written.parents))
            if covers or PurePosixPath(path).is_relative_to(written.parent):
                raise ConfigError(
                    f"the output {store.name(folder)} overlaps the input {store.name(path)}, and would be read "
                    "as input. Choose an --output outside it."
                )


def _claim(space: Workspace, job: str, attempt: str) -> Manifest | None:
    """Make sure that the folder is empty or this job's own. Give the manifest if the job is done."""
    store, name = space.store, space.store.name(space.folder)

    def read(path: str) -> bytes | None:
        try:
            return store.read_whole(path)
        except Missing:
            return None

    if (data := read(store.join(space.folder, MANIFEST_NAME))) is not None:
        manifest = decode_manifest(data, name)
        if manifest is None or manifest.job != job:
            raise ConfigError(f"{name} already holds another corpus. Choose another --output, or delete it.")
        return manifest
    claim = read(space.path("job"))
    if claim is None:
        if any(WORK_FOLDER not in path for path in store.retry(space.folder, lambda: store.fs.find(space.folder))):
            raise ConfigError(f"{name} is not empty. Choose another --output, or empty it.")
        store.write(space.path("job"), attempt.encode())
    elif claim != attempt.encode():
        raise ConfigError(f"{name} holds unfinished work on other input or options. Finish that, or delete it.")
    return None


def _clear(space: Workspace) -> None:
    store, work = space.store, space.path("").rstrip("/")
    if store.retry(work, lambda: store.fs.exists(work)):
        store.retry(work, lambda: store.fs.rm(work, recursive=True))
    if store.is_local:
        for leftover in Path(space.folder).glob("*.partial"):
            leftover.unlink()


def _with_progress(run: Runner, tasks: Tasks, sizes: Sequence[float], title: str) -> Iterator[Any]:
    with tqdm(desc=title, total=int(sum(sizes)), unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for result, size in zip(run(tasks), sizes, strict=True):
            bar.update(int(size))
            yield result


def _read(space: Workspace, documents: Documents, run: Runner, counts: Counter[str]) -> list[Spill]:
    units = documents.units
    sizes = np.full(len(units), units.text_bytes // len(units)) if units.sizes is None else units.sizes.astype(int)
    sizes += 1  # so that none is left out as empty
    worth_sharing = min(_LEAST_TASKS, sizes.sum() // _LEAST_TASK_BYTES)
    num_tasks = max(ceil(sizes.sum() / space.spill_bytes), worth_sharing, 1)
    shares = [range(*edges) for edges in pairwise(even_cuts(sizes, num_tasks))]
    tasks = (
        partial(space.scatter, f"read-{number}", replace(documents, units=units.only(share)), share)
        for number, share in enumerate(shares)
    )
    spills = []
    for scattered in _with_progress(run, tasks, [sizes[share.start : share.stop].sum() for share in shares], "reading"):
        spills += scattered.spills
        counts.update(scattered.counts)
        check_mostly_good(counts, "the input", least_bad=1000)
    check_mostly_good(counts, "the input", least_bad=1)
    if not any(sum(spill.sample_bytes) for spill in spills):
        raise nothing_kept(counts, "the input")
    return spills


def _extents(spills: Iterable[Spill], first: int, stop: int) -> list[Extent]:
    found = (Extent(s.name, s.offsets[-1], s.offsets[first], s.offsets[stop]) for s in spills)
    return [extent for extent in found if extent.stop > extent.start]


def _write(space: Workspace, spills: list[Spill], shard_bytes: int | None, run: Runner) -> list[Any]:
    total = sum(sum(spill.sample_bytes) for spill in spills)
    shard_bytes = shard_bytes or int(np.clip(total // _LEAST_TASKS, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES))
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
    return list(_with_progress(run, tasks, [size for size, _ in plans], "writing"))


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
    for spill, owner in zip(_with_progress(run, tasks, sizes, "shuffling"), owners, strict=True):
        finer.setdefault(owner, []).append(spill)
    return list(finer.values())
