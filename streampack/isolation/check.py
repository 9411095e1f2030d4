"""Find out whether a model lets one packed document see another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from streampack.batch import Batch
from streampack.errors import ConfigError
from streampack.objectives.base import inputs_and_labels

_NOISE = 1e-3  # of the changed segment's own response, that rounding may leave in the others


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Run a model with no dropout and no gradients, and leave it as it was."""
    modes = {module: module.training for module in getattr(model, "modules", list)()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
            if hasattr(type(module), "reshard"):  # FSDP keeps its root's weights gathered for a backward pass
                module.reshard()


def token_outputs(found: Any) -> torch.Tensor:
    """Return the logits or hidden states among a model's outputs."""
    return (found if isinstance(found, torch.Tensor) else found[0]).float()


def check_isolation(model: Any, batch: Batch) -> bool:
    """Return True if changing the first segment of each row leaves the others' outputs as they were.

    `model(**batch)` must give logits or hidden states for each token, alone or first among others.
    """
    segments, is_real = batch.segment_ids, ~batch.padding_mask
    is_first, is_other = (segments == 0) & is_real, (segments > 0) & is_real
    if not is_other.any():
        raise ConfigError("no row of this batch has two segments, so it can show no leak: try another batch")
    ids = inputs_and_labels(batch)[0]
    name = "input_ids" if "input_ids" in batch else "inputs"
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "targets", "num_items_in_batch")}

    with evaluating(model):
        plain = token_outputs(model(**inputs))
        changed = token_outputs(model(**{**inputs, name: torch.where(is_first, (ids - 1).abs(), ids)}))
    change = (changed - plain).abs().amax(dim=-1)
    return bool(change[is_other].max() <= _NOISE * change[is_first].max())
