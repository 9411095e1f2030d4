"""Rows to batches: the objective makes the arrays, and here they become tensors."""

from collections.abc import Iterator

import numpy as np
import torch

from streampack.batch import Batch, Details, with_details
from streampack.delivery.deliver import Delivery
from streampack.lanes.recipe import Recipe
from streampack.objectives.base import RowKeys, inputs_and_labels


def delivered_batches(delivery: Delivery) -> Iterator[Batch]:
    setup = delivery.stream.setup
    recipe = delivery.stream.recipe_at(delivery.plan.step)
    names = [*(source.name for source in setup.sources), None]
    steps = delivery.steps[:: setup.config.batch_size].tolist()
    return build_batches(recipe, delivery.rows, delivery.row_keys, steps, names, delivery.sources, delivery)


def build_batches(
    recipe: Recipe,
    rows: np.ndarray,
    row_keys: RowKeys,
    steps: list[int],
    names: list[str | None],
    sources: np.ndarray,
    delivery: Delivery | None = None,
) -> Iterator[Batch]:
    """One batch for each of `steps`. `sources` numbers each row's among `names`."""
    objective, tokenizer = recipe.objective, recipe.tokenizer
    size = len(rows) // len(steps)
    windows = objective.mask_windows(recipe.spec, tokenizer)
    built = objective.batches(rows, size, recipe.spec, tokenizer, row_keys)
    for number, (step, arrays) in enumerate(zip(steps, built, strict=True)):
        own = slice(number * size, (number + 1) * size)
        ids, labels = inputs_and_labels(arrays)
        flagged = rows[own, : ids.shape[1]]
        details = Details(step, flagged, labels, objective, names, sources[own], tokenizer, delivery, own.stop)
        tensors = {
            key: torch.from_numpy(value) if type(value) is np.ndarray else value for key, value in arrays.items()
        }
        batch = with_details(tensors, details)
        if windows is not None:
            masks = {layers: batch.additive_mask(reach=reach) for layers, reach in windows.items()}
            batch["attention_mask"] = masks or batch.additive_mask()
        yield batch
