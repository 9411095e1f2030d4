"""Turn rows into batches. The objective makes the arrays, and here they become tensors."""

from collections.abc import Iterator

import numpy as np
import torch

from streampack.batch import Batch, Details, with_details
from streampack.core.rows import FlaggedRows
from streampack.delivery.deliver import Delivery
from streampack.lanes.recipe import Recipe
from streampack.objectives.base import inputs_and_labels
from streampack.objectives.preference.rows import values_of


def delivered_batches(delivery: Delivery) -> Iterator[Batch]:
    stream = delivery.stream
    recipe = stream.recipe_at(delivery.plan.step)
    names = [*stream.timeline.source_names, None]
    steps = delivery.steps[:: stream.topology.batch_size].tolist()
    return build_batches(recipe, delivery.rows, steps, names, delivery.sources, delivery)


def build_batches(
    recipe: Recipe,
    given: FlaggedRows,
    steps: list[int],
    names: list[str | None],
    sources: np.ndarray,
    delivery: Delivery | None = None,
) -> Iterator[Batch]:
    """Build one batch for each of `steps`. `sources` gives each row's source, as an index into `names`."""
    objective, tokenizer = recipe.objective, recipe.tokenizer
    rows = given.tokens
    size = len(rows) // len(steps)
    windows = objective.mask_windows(recipe.spec, tokenizer)
    built = objective.batches(given, size, recipe.spec, tokenizer)
    for first, step, arrays in zip(range(0, len(rows), size), steps, built, strict=True):
        stop = first + size
        ids, labels = inputs_and_labels(arrays)
        width = ids.size // size if objective.flattens else ids.shape[1]
        own_rows = rows[first:stop, :width]
        details = Details(step, own_rows, labels, sources[first:stop], objective, names, tokenizer, delivery, stop)
        details.repeated = objective.drop_repeats(arrays, rows[first:stop])
        if recipe.spec.holds_pairs:
            details.pair_values = values_of(rows[first:stop])
        batch = with_details(arrays, details)
        for key, value in arrays.items():
            if type(value) is np.ndarray:
                batch[key] = torch.from_numpy(value)
        if windows is not None:
            masks = {layers: batch.additive_mask(reach=reach) for layers, reach in windows.items()}
            batch["attention_mask"] = masks or batch.additive_mask()
        yield batch
