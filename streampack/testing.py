"""Every format, packing and objective of streampack goes through this check. Put yours through it too."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, Unpack

import torch

from streampack.batch import Batch
from streampack.config.keywords import Settings
from streampack.dataset import PackedDataset
from streampack.objectives.base import inputs_and_labels


class Row(NamedTuple):
    """No topology may change any of this about a row. Its padding is left out."""

    step: int
    source: str | None
    ids: list[int]
    labels: Any


@contextmanager
def _without_advice() -> Iterator[None]:
    """Silence streampack's advice, which would read as a fault on topologies that only the check uses."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.module != "advice"

    log = logging.getLogger("streampack")
    log.addFilter(is_kept)
    try:
        yield
    finally:
        log.removeFilter(is_kept)


@_without_advice()
def check_promises(source: Any, **settings: Unpack[Settings]) -> list[Row]:
    """Raise AssertionError unless there is one stream on any topology, with exact resume on the same and another.

    `source` is as for PackedDataset, or a function from settings to a dataset. The check restores at every
    batch, so give it a small corpus or few `steps`. It chooses `batch_size` itself, and returns the stream's rows.
    """
    size = settings.get("global_batch_size") or 4
    make = source if callable(source) else lambda **own: PackedDataset(source, **own)

    def ranks(world_size: int, batch_size: int, threads: int = 0) -> list[PackedDataset]:
        shape = {"world_size": world_size, "batch_size": batch_size, "global_batch_size": size, "threads": threads}
        return [make(**{**settings, **shape, "rank": rank}) for rank in range(world_size)]

    expected = global_rows(ranks(1, size))
    _require(global_rows(ranks(size, 1, threads=2)) == expected, "another topology gives another stream")
    check_resume_at_every_batch(lambda: ranks(1, size // 2)[0])

    before, after = ranks(2, size // 2), ranks(size, 1)
    head = global_rows(before, len(before[0]) // 2)
    states = [_through_json(rank.state_dict()) for rank in before]
    for rank in after:
        rank.load_state_dict(states)
    _require(head + global_rows(after) == expected, "resuming on another topology gives another stream")
    return expected


def check_resume_at_every_batch(make: Callable[[], PackedDataset]) -> None:
    """Restore before the first batch and after each one, and compare all that follows."""
    original, restored = make(), make()
    batches = []
    states = [original.state_dict()]
    for batch in original:
        batches.append(plain(batch))
        states.append(original.state_dict())
    _require(len(batches) == len(original) > 1, "the stream needs several batches, and as many as its length says")
    for number, state in enumerate(states):
        restored.load_state_dict(_through_json(state))
        _require(restored.state_dict() == state, f"the state after {number} batches does not load as itself")
        _require(len(restored) == len(batches) - number, f"the length is wrong after {number} batches")
        rest = [plain(batch) for batch in restored]
        _require(rest == batches[number:], f"resuming after {number} batches gives other batches")


def global_rows(ranks: Iterable[Iterable[Batch]], num_batches: int | None = None) -> list[Row]:
    """Give the rows of all ranks, in the order of steps and slots."""
    each = [[row for batch in islice(rank, num_batches) for row in rows_of(batch)] for rank in ranks]
    _require(len(set(map(len, each))) == 1, "ranks end unevenly")
    return sorted((row for rows in each for row in rows), key=lambda row: row.step)


def rows_of(batch: Batch) -> Iterator[Row]:
    """Give a batch's rows. Those of a flat batch are cut apart again."""
    ids, labels = inputs_and_labels(batch)
    are_real, sources = ~batch.padding_mask, batch.sources
    if len(ids) < len(sources):
        ids, labels, are_real = (flat.reshape(len(sources), -1) for flat in (ids, labels, are_real))
    for row, label, is_real, source in zip(ids, labels, are_real, sources, strict=True):
        kept = label[is_real] if label.ndim else label
        yield Row(batch.step, source, row[is_real].tolist(), kept.tolist())


def plain(batch: Batch) -> tuple[int, dict[str, Any]]:
    """Give a batch as values that `==` can compare."""

    def listed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: listed(inner) for key, inner in value.items()}
        return value.tolist() if torch.is_tensor(value) else value

    return batch.step, listed(batch)


def _through_json(state: Any) -> Any:
    return json.loads(json.dumps(state))


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)
