"""Context parallelism gives each rank a share of every row's tokens. This module says which, and cuts them out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import torch

from streampack.batch.details import Details
from streampack.errors import ConfigError

Layout = Literal["contiguous", "zigzag"]


def share_of(
    values: Mapping[str, Any], details: Details, index: int, count: int, layout: Layout
) -> tuple[dict[str, Any], Details]:
    """Give the keys and the details of one rank's share of a batch."""
    if "targets" not in values:
        raise ConfigError(
            "`shard` needs a shifted batch: a model that shifts `labels` itself would lose a target at each cut. "
            "Use the objective `causal` or `chat` with `shift: true`."
        )
    shape = values["targets"].shape
    columns = _columns(shape[1], index, count, layout)
    chosen = torch.from_numpy(columns)

    def cut(value: Any) -> Any:
        is_by_token = isinstance(value, torch.Tensor) and value.shape[:2] == shape
        return value[:, chosen] if is_by_token else value

    labels = details.labels.take(columns, axis=1)
    label_bytes = None if details.label_bytes is None else details.label_bytes.take(columns, axis=1)
    own_details = replace(details, labels=labels, label_bytes=label_bytes, share=details.columns[columns])
    return {key: cut(value) for key, value in values.items()}, own_details


def _columns(width: int, index: int, count: int, layout: Layout) -> np.ndarray:
    """Give, in rising order, the columns that rank `index` of `count` takes from rows of this width."""
    if layout not in get_args(Layout):
        raise ConfigError(f'`shard` has no layout {layout!r}: use "contiguous" or "zigzag"')
    if not 0 <= index < count:
        raise ConfigError(
            f"`shard` has no share {index} of {count}: give the rank in the context-parallel group, from 0, "
            "and then that group's size"
        )
    # A late token attends to more keys than an early one, so `zigzag` pairs a late chunk with an early one.
    is_paired = layout == "zigzag" and count > 1
    num_chunks = 2 * count if is_paired else count
    if width % num_chunks:
        raise ConfigError(
            f"a row of {width:,} tokens does not divide into the {num_chunks} equal chunks that `{layout}` needs "
            f"for {count} ranks, so their shares would differ in length. Make `seq_len` a multiple of {num_chunks}, "
            "and with the packing `none`, its `pad_to` too."
        )
    own_chunks = [index, num_chunks - 1 - index] if is_paired else [index]
    return np.arange(width).reshape(num_chunks, -1)[own_chunks].ravel()
