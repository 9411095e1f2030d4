"""A batch: a dict of exactly what a model takes. All else is an attribute, computed when asked for."""

import multiprocessing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import get_worker_info

from streampack.core.compact import Compact, compact, expanded
from streampack.core.tokens import PADDING
from streampack.delivery.deliver import Delivery
from streampack.errors import StateError
from streampack.objectives import Objective, base
from streampack.tokenize import Tokenizer


@dataclass(slots=True)
class Details:
    """What a batch knows besides its tensors, on the CPU wherever those go."""

    step: int
    rows: np.ndarray  # with their flags
    labels: np.ndarray
    sources: np.ndarray
    objective: Objective
    source_names: list[str | None]  # the last is that of an empty row
    # These stay in their process.
    tokenizer: Tokenizer | None
    delivery: Delivery | None
    rows_given: int = 0  # of the delivery, once this batch is
    target_bytes: int | None = None  # what the tokenizer leaves behind

    @property
    def own(self) -> slice:
        """Its rows among the delivery's."""
        return slice(self.rows_given - len(self.rows), self.rows_given)

    @property
    def num_joined(self) -> int:
        """Each row of the batch's tensors holds this many of `rows`, end to end."""
        return len(self.rows) if self.objective.flattens else 1


class Batch(dict[str, Any]):
    """A dict to pass as `model(**batch)`. Its keys depend on the objective; docs/packing.md lists them."""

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
        return _sent(self, None)

    @property
    def step(self) -> int:
        """The global step, from 0."""
        return details_of(self).step

    @property
    def num_targets(self) -> int:
        """How many labels count towards the loss."""
        if self._details is None:
            _, labels = base.inputs_and_labels(self)
            return int((labels != Objective().ignore_index).sum())
        return int(np.count_nonzero(self._details.labels != self._details.objective.ignore_index))

    @property
    def target_bytes(self) -> int:
        """The UTF-8 bytes that the targets stand for, to turn a loss into bits per byte."""
        details = details_of(self)
        if details.tokenizer is None:
            if details.target_bytes is None:
                raise StateError("this batch has left its tokenizer behind: take its `target_bytes` before sending it")
            return details.target_bytes
        if details.labels.ndim < 2:  # a class has no bytes
            return 0
        targets = details.labels[details.labels != details.objective.ignore_index]
        return int(details.tokenizer.piece_bytes[targets].sum())

    @property
    def sources(self) -> list[str | None]:
        """Each row's source; None for an empty row."""
        details = details_of(self)
        return [details.source_names[number] for number in details.sources.tolist()]

    @property
    def padding_mask(self) -> torch.Tensor:
        """True at padding."""
        return self._beside(details_of(self).rows & PADDING != 0)

    @property
    def original_ids(self) -> torch.Tensor:
        """The ids before masking, which ELECTRA's discriminator needs."""
        return self._beside(base.ids_of(details_of(self).rows))

    @property
    def segment_ids(self) -> torch.Tensor:
        """Each token's segment, from 0 in each row."""
        details = details_of(self)
        return self._beside(base.segment_numbers(details.rows, details.num_joined))

    def _beside(self, array: np.ndarray) -> torch.Tensor:
        ids, _ = base.inputs_and_labels(self)
        return torch.from_numpy(array).reshape(ids.shape).to(ids.device)

    def additive_mask(self, dtype: torch.dtype = torch.float32, reach: int | None = None) -> torch.Tensor:
        """[rows, 1, query, key]: 0 where a token may attend, at most `reach` away, else the lowest value."""
        segments = self.segment_ids
        may_attend = segments[:, None, :, None] == segments[:, None, None, :]
        if details_of(self).objective.is_causal:
            may_attend = may_attend.tril()
        if reach is not None:
            may_attend = may_attend.tril(reach).triu(-reach)
        return segments.new_zeros((), dtype=dtype).where(may_attend, torch.finfo(dtype).min)

    def block_mask(self) -> Any:
        """The same, for FlexAttention."""
        from torch.nn.attention.flex_attention import create_block_mask

        segments, is_causal = self.segment_ids, details_of(self).objective.is_causal

        def may_attend(row: Any, head: Any, query: Any, key: Any) -> Any:
            is_same = segments[row, query] == segments[row, key]
            return is_same & (query >= key) if is_causal else is_same

        rows, width = segments.shape
        return create_block_mask(may_attend, rows, None, width, width, device=str(segments.device))


def details_of(batch: Batch) -> Details:
    if batch._details is None:
        raise AttributeError("this batch was rebuilt from its keys, and knows nothing else")
    return batch._details


def delivery_of(batch: Batch) -> Delivery:
    if batch._details is None or batch._details.delivery is None:
        raise StateError(
            "this batch does not know its place in the stream: it was rebuilt from its keys, or came "
            "through a plain DataLoader's workers. Use `dataset.loader()`, and keep the batch that it gave."
        )
    return batch._details.delivery


def with_details(values: Mapping[str, Any], details: Details | None) -> Batch:
    batch = Batch(values)
    batch._details = details
    return batch


def _is_cpu_integers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in (torch.int64, torch.int32)


def _sent(batch: Batch, tokenizer: int | None) -> tuple[Any, ...]:
    """Its ids go first, and the other arrays as their differences. `tokenizer` is a serial number."""
    arrays = {key: value.numpy() for key, value in batch.items() if _is_cpu_integers(value)}
    values = batch | dict.fromkeys(arrays)
    ids = next(iter(arrays.values()), None)
    compacted = {key: compact(array, None if array is ids else ids) for key, array in arrays.items()}
    own = batch._details
    if own is None:
        return _received, (values, compacted, None)
    target_bytes = batch.target_bytes if own.tokenizer and tokenizer is None else own.target_bytes
    details = (compact(own.rows, ids), compact(own.labels, ids), compact(own.sources))
    return _received, (values, compacted, (own.step, own.objective, own.source_names, tokenizer, target_bytes, details))


def _sent_from_worker(batch: Batch) -> tuple[Any, ...]:
    """A parent that has the tokenizer can work out `target_bytes` if it is ever asked for."""
    tokenizer = batch._details and batch._details.tokenizer
    parent = multiprocessing.parent_process()
    is_parents = tokenizer and get_worker_info() and parent and tokenizer.home == parent.pid
    return _sent(batch, tokenizer.serial if tokenizer and is_parents else None)


def _received(values: dict[str, Any], compacted: dict[str, Compact], details: tuple[Any, ...] | None) -> Batch:
    batch, ids = Batch(values), None
    for key, sent in compacted.items():
        array = expanded(sent, ids)
        ids = array if ids is None else ids
        batch[key] = torch.from_numpy(array)
    if details:
        step, objective, names, serial, target_bytes, arrays = details
        rows, labels, sources = (expanded(sent, ids) for sent in arrays)
        tokenizer = None if serial is None else Tokenizer.by_serial(serial)
        batch._details = Details(step, rows, labels, sources, objective, names, tokenizer, None, 0, target_bytes)
    return batch


ForkingPickler.register(Batch, _sent_from_worker)
