"""A batch: a dict of exactly what a model takes. All else is an attribute, computed when asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import numpy as np
import torch

from streampack.errors import StateError
from streampack.objectives import Causal, Objective, base
from streampack.objectives.base import RowKeys
from streampack.recipe import Recipe
from streampack.stream.deliver import Delivery
from streampack.tokenize import Tokenizer
from streampack.tokens import PADDING


@dataclass(slots=True)
class Details:
    """What a batch knows besides its tensors, on the CPU wherever those go."""

    step: int
    rows: np.ndarray  # with their flags
    labels: np.ndarray
    objective: Objective
    source_names: list[str | None]
    sources: np.ndarray
    # The last two stay in their process. The tokenizer leaves the number of target bytes behind.
    tokenizer: Tokenizer | int
    origin: tuple[Delivery, int] | None  # and how many of its rows had been given by then


class Batch(dict[str, Any]):
    _details: Details | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = True) -> Self:
        """A copy with its tensors on `device`."""
        # A copy to the CPU that does not block would hand back memory that is not yet filled.
        non_blocking = non_blocking and torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A copy in pinned memory, as far as torch can pin: not without a GPU, on MPS, or off the CPU."""
        if not torch.accelerator.is_available() or torch.backends.mps.is_available():
            return self
        return self._map(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def record_stream(self, stream: Any) -> None:
        """Keep its memory from being used again until this CUDA stream is done with it."""
        self._map(lambda tensor: tensor.record_stream(stream))

    def __copy__(self) -> Self:
        return self._map(lambda tensor: tensor)

    copy = __copy__

    def _map(self, change: Callable[[torch.Tensor], Any]) -> Self:
        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: visit(inner) for key, inner in value.items()}
            return change(value) if isinstance(value, torch.Tensor) else value

        changed = type(self)(visit(self))
        changed._details = self._details
        return changed

    def __reduce__(self) -> tuple[Any, ...]:
        """As narrow arrays in the message itself: a worker sends them far sooner than a shared file each."""
        values, details = dict(self), self._details
        narrowed = {key: _narrowed(value.numpy()) for key, value in self.items() if _is_cpu_integers(value)}
        values.update(narrowed)
        if details:
            labels = _narrowed(details.labels) if details.labels.dtype == np.int64 else details.labels
            labels = next((found for found in narrowed.values() if np.array_equal(found, labels)), labels)
            details = replace(details, labels=labels, origin=None, tokenizer=self.target_bytes)
        return _rebuilt, (values, {key: self[key].numpy().dtype for key in narrowed}, details)

    @property
    def details(self) -> Details:
        if self._details is None:
            raise AttributeError("this batch was rebuilt from its keys, and knows nothing else")
        return self._details

    @property
    def origin(self) -> tuple[Delivery, int]:
        if self._details is None or self._details.origin is None:
            raise StateError(
                "this batch does not know its place in the stream: it was rebuilt from its keys, or came "
                "through a plain DataLoader's workers. Use `dataset.loader()`, and keep the batch that it gave."
            )
        return self._details.origin

    @property
    def step(self) -> int:
        return self.details.step

    @property
    def num_targets(self) -> int:
        """How many labels count towards the loss."""
        if self._details is None:
            return int((base.inputs_and_labels(self)[1] != -100).sum())
        return int(np.count_nonzero(self._details.labels != self._details.objective.ignore_index))

    @property
    def target_bytes(self) -> int:
        """The UTF-8 bytes that the targets stand for, to turn a loss into bits per byte."""
        tokenizer, labels = self.details.tokenizer, self.details.labels
        if isinstance(tokenizer, int):
            return tokenizer
        targets = labels[labels != self.details.objective.ignore_index]
        return int(tokenizer.piece_bytes[targets].sum()) if labels.ndim == 2 else 0

    @property
    def sources(self) -> list[str | None]:
        """Each row's source; None for an empty row."""
        return [self.details.source_names[number] for number in self.details.sources.tolist()]

    @property
    def padding_mask(self) -> torch.Tensor:
        """True at padding."""
        return self._beside(self.details.rows & PADDING != 0)

    @property
    def original_ids(self) -> torch.Tensor:
        """The ids before masking, which ELECTRA's discriminator needs."""
        return self._beside(base.ids_of(self.details.rows))

    @property
    def segment_ids(self) -> torch.Tensor:
        """Each token's segment, from 0 in each row."""
        return self._beside(base.segment_numbers(self.details.rows))

    def _beside(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(base.inputs_and_labels(self)[0].device)

    def additive_mask(self, dtype: torch.dtype = torch.float32, reach: int | None = None) -> torch.Tensor:
        """[rows, 1, query, key]: 0 where a token may attend, at most `reach` away, else the lowest value."""
        segments = self.segment_ids
        may_attend = segments[:, None, :, None] == segments[:, None, None, :]
        may_attend = may_attend.tril() if isinstance(self.details.objective, Causal) else may_attend
        may_attend = may_attend if reach is None else may_attend.tril(reach).triu(-reach)
        return segments.new_zeros((), dtype=dtype).where(may_attend, torch.finfo(dtype).min)

    def block_mask(self) -> Any:
        """The same, for FlexAttention."""
        from torch.nn.attention.flex_attention import create_block_mask

        segments, is_causal = self.segment_ids, isinstance(self.details.objective, Causal)

        def may_attend(row: Any, head: Any, query: Any, key: Any) -> Any:
            is_same = segments[row, query] == segments[row, key]
            return is_same & (query >= key) if is_causal else is_same

        rows, width = segments.shape
        return create_block_mask(may_attend, rows, None, width, width, device=str(segments.device))


def _is_cpu_integers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in (torch.int64, torch.int32)


def _narrowed(array: np.ndarray) -> np.ndarray:
    low, high = array.min(initial=0), array.max(initial=0)
    return array.astype(np.uint16 if low >= 0 and high < 2**16 else np.int32 if max(-low, high) < 2**31 else np.int64)


def _rebuilt(values: dict[str, Any], dtypes: dict[str, np.dtype], details: Details | None) -> Batch:
    batch = Batch({k: torch.from_numpy(v.astype(dtypes[k])) if k in dtypes else v for k, v in values.items()})
    batch._details = details
    return batch


def delivered_batches(delivery: Delivery) -> Iterator[Batch]:
    setup, size = delivery.schedule.setup, delivery.schedule.setup.config.batch_size
    names = [*(source.name for source in setup.sources), None]
    steps = delivery.steps[::size].tolist()
    return build_batches(setup.recipe, delivery.rows, delivery.row_keys, steps, names, delivery.sources, delivery)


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
    objective, tokenizer, size = recipe.objective, recipe.tokenizer, len(rows) // len(steps)
    windows = objective.mask_windows(recipe.frame, tokenizer)
    for stop, step, arrays in zip(
        count(size, size), steps, objective.batches(rows, size, recipe.frame, tokenizer, row_keys)
    ):
        batch = Batch({k: torch.from_numpy(v) if type(v) is np.ndarray else v for k, v in arrays.items()})
        ids, labels = base.inputs_and_labels(arrays)
        own, origin = rows[stop - size : stop, : ids.shape[1]], (delivery, stop) if delivery else None
        batch._details = Details(step, own, labels, objective, names, sources[stop - size : stop], tokenizer, origin)
        if windows is not None:
            masks = {layers: batch.additive_mask(reach=reach) for layers, reach in windows.items()}
            batch["attention_mask"] = masks or batch.additive_mask()
        yield batch
