"""A batch: a dict of exactly what a model takes. All else is an attribute, computed when asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Self

import numpy as np
import torch

from streampack import keyed
from streampack.errors import StateError
from streampack.objectives import Causal, base
from streampack.stream.deliver import Delivery
from streampack.tokens import PADDING


@dataclass(slots=True)
class Details:
    """What a batch knows besides its tensors, on the CPU wherever those go."""

    step: int
    rows: np.ndarray  # with their flags
    labels: np.ndarray
    ignore_index: int
    is_causal: bool
    source_names: list[str | None]
    sources: np.ndarray
    origin: tuple[Delivery, int] | None  # and the rows given by then; lost on leaving the process
    target_bytes: int | None = None


class Batch(dict[str, Any]):
    _details: Details | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = True) -> Self:
        """A copy with its tensors on `device`."""
        # A copy to the CPU that does not block would hand back memory that is not yet filled.
        non_blocking = non_blocking and torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._map(torch.Tensor.pin_memory)

    def __copy__(self) -> Self:
        return self._map(lambda tensor: tensor)

    copy = __copy__

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: visit(inner) for key, inner in value.items()}
            return change(value) if isinstance(value, torch.Tensor) else value

        changed = type(self)(visit(self))
        changed._details = self._details
        return changed

    def __reduce__(self) -> tuple[Any, ...]:
        """As arrays in the message itself: a worker sends them far sooner than one shared file each."""
        details = self._details and replace(self._details, origin=None, target_bytes=self.target_bytes)
        is_plain = {
            k
            for k, v in self.items()
            if isinstance(v, torch.Tensor) and v.is_cpu and not v.is_floating_point()
        }
        return _rebuilt, ({k: v.numpy() if k in is_plain else v for k, v in self.items()}, is_plain, details)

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
            return int((self["labels" if "labels" in self else "targets"] != -100).sum())
        return int(np.count_nonzero(self._details.labels != self._details.ignore_index))

    @property
    def target_bytes(self) -> int:
        """The UTF-8 bytes that the targets stand for, to turn a loss into bits per byte."""
        details = self.details
        if details.target_bytes is not None or details.labels.ndim < 2:
            return details.target_bytes or 0
        piece_bytes = self.origin[0].schedule.setup.recipe.tokenizer.piece_bytes
        return int(piece_bytes[details.labels[details.labels != details.ignore_index]].sum())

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
        return torch.from_numpy(array).to(self["input_ids" if "input_ids" in self else "inputs"].device)

    def additive_mask(self, dtype: torch.dtype = torch.float32, reach: int | None = None) -> torch.Tensor:
        """[rows, 1, query, key]: 0 where a token may attend, at most `reach` away, else the lowest value."""
        segments = self.segment_ids
        may_attend = segments[:, None, :, None] == segments[:, None, None, :]
        may_attend = may_attend.tril() if self.details.is_causal else may_attend
        may_attend = may_attend if reach is None else may_attend.tril(reach).triu(-reach)
        return segments.new_zeros((), dtype=dtype).where(may_attend, torch.finfo(dtype).min)

    def block_mask(self) -> Any:
        """The same, for FlexAttention."""
        from torch.nn.attention.flex_attention import create_block_mask

        segments, is_causal = self.segment_ids, self.details.is_causal

        def may_attend(row: Any, head: Any, query: Any, key: Any) -> Any:
            is_same = segments[row, query] == segments[row, key]
            return is_same & (query >= key) if is_causal else is_same

        rows, width = segments.shape
        return create_block_mask(may_attend, rows, None, width, width, device=str(segments.device))


def _rebuilt(values: dict[str, Any], tensors: set[str], details: Details | None) -> Batch:
    batch = Batch({k: torch.from_numpy(v) if k in tensors else v for k, v in values.items()})
    batch._details = details
    return batch


def build_batches(delivery: Delivery) -> Iterator[Batch]:
    setup, rows = delivery.schedule.setup, delivery.rows
    recipe, size = setup.recipe, setup.config.batch_size
    objective, names = recipe.objective, [*(source.name for source in setup.sources), None]
    is_causal, windows = isinstance(objective, Causal), objective.mask_windows(recipe.frame, recipe.tokenizer)
    built = objective.batches(rows, size, recipe.frame, recipe.tokenizer, partial(_row_keys, delivery))
    for stop, step, arrays in zip(count(size, size), delivery.steps[::size].tolist(), built):
        batch = Batch({k: torch.from_numpy(v) if type(v) is np.ndarray else v for k, v in arrays.items()})
        ids, labels = (
            (arrays["inputs"], arrays["targets"])
            if "inputs" in arrays
            else (arrays["input_ids"], arrays["labels"])
        )
        own, sources = rows[stop - size : stop, : ids.shape[1]], delivery.sources[stop - size : stop]
        batch._details = Details(
            step, own, labels, objective.ignore_index, is_causal, names, sources, (delivery, stop)
        )
        if windows is not None:
            masks = {layers: batch.additive_mask(reach=reach) for layers, reach in windows.items()}
            batch["attention_mask"] = masks or batch.additive_mask()
        yield batch


def _row_keys(delivery: Delivery) -> np.ndarray:
    schedule = delivery.schedule
    key = keyed.key(schedule.setup.config.seed, schedule.start.epoch, "rows")
    return keyed.hashes(key, (delivery.steps << 24) + delivery.slots)
