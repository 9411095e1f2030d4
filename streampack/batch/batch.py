"""A batch is the dict that a user holds, and its attributes describe its rows."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch

from streampack.batch import masks, shares
from streampack.batch.details import Details
from streampack.core.tokens import PADDING
from streampack.delivery.deliver import Delivery
from streampack.errors import StateError
from streampack.objectives import Objective, base
from streampack.objectives.preference import rows as pairs


class Batch(dict[str, Any]):
    """A batch is a dict to pass as `model(**batch)`. docs/reference/objectives.md lists each objective's keys."""

    _details: Details | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = True) -> Self:
        """Return a copy of the batch with its tensors on `device`."""
        # A copy to the CPU that does not block would hand back memory that is not yet filled.
        non_blocking = non_blocking and torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Return a copy in pinned memory, as far as torch can pin: not without a GPU, on MPS, or off the CPU."""
        if not torch.accelerator.is_available() or torch.backends.mps.is_available():
            return self
        return self._map(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def record_stream(self, stream: Any) -> None:
        """Keep the batch's memory from being used again until this CUDA stream is done with it."""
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
        # Ids go as arrays in the message itself, since torch would make a file in shared memory for each tensor.
        arrays = {key: value.numpy() for key, value in self.items() if _is_cpu_integers(value)}
        others = {**self, **dict.fromkeys(arrays)}  # which keeps the order of the keys
        return _received, (others, arrays, self._details and self._details.for_sending())

    def shard(self, index: int, count: int, layout: shares.Layout = "contiguous") -> Batch:
        """Return the share of a shifted batch that goes to context-parallel rank `index` of `count`.

        `contiguous` cuts each row into `count` chunks. `zigzag` cuts it into twice as many, and gives each rank an
        early one and a late one, which evens out the cost of causal attention. Every tensor with a value for each
        token is cut, and the variable-length keys still describe the whole rows. The shares' `num_targets` add up
        to this batch's, which is what to divide each share's summed loss by.
        """
        return with_details(*shares.share_of(self, details_of(self), index, count, layout))

    @property
    def step(self) -> int:
        """The batch belongs to this global step, counted from 0."""
        return details_of(self).step

    @property
    def num_targets(self) -> int:
        """This many of the batch's labels count towards the loss."""
        if self._details is None:
            _, labels = base.inputs_and_labels(self)
            return int((labels != Objective().ignore_index).sum())
        return int(np.count_nonzero(self._details.labels != self._details.objective.ignore_index))

    @property
    def target_bytes(self) -> int:
        """The targets stand for this many UTF-8 bytes, which turns a loss into bits per byte."""
        return int(details_of(self).bytes_of_labels().sum())

    @property
    def sources(self) -> list[str | None]:
        """This list names each row's source, with None for an empty row."""
        details = details_of(self)
        return [details.source_names[number] for number in details.sources.tolist()]

    @property
    def padding_mask(self) -> torch.Tensor:
        """This tensor is True at padding."""
        details = details_of(self)
        return self._beside(details.laid_out(details.rows & PADDING != 0))

    @property
    def original_ids(self) -> torch.Tensor:
        """These are the ids before masking, which ELECTRA's discriminator needs."""
        details = details_of(self)
        return self._beside(details.laid_out(base.ids_of(details.rows)))

    @property
    def segment_ids(self) -> torch.Tensor:
        """This tensor numbers each token's segment, from 0 in each row."""
        details = details_of(self)
        return self._beside(details.laid_out(details.whole_segments()))

    @property
    def columns(self) -> torch.Tensor:
        """This tensor says where each column of a share lay in the whole batch. In a whole batch it counts from 0."""
        return self._beside(details_of(self).columns.copy())  # a copy, since the caller may change it

    def additive_mask(self, dtype: torch.dtype = torch.float32, reach: int | None = None) -> torch.Tensor:
        """Return a [rows, 1, query, key] mask that keeps segments apart, to add to the attention scores.

        It is 0 where a token may attend, at most `reach` tokens away, and the lowest value of `dtype` elsewhere.
        A share's mask has its own queries and the whole row's keys.
        """
        details = details_of(self)
        segments = self._beside(details.whole_segments())
        return masks.additive_mask(segments, self.columns, details.objective.is_causal, dtype, reach, self._branches())

    def block_mask(self) -> Any:
        """Return a BlockMask for FlexAttention that allows what `additive_mask()` does, in far less memory."""
        details = details_of(self)
        segments = self._beside(details.whole_segments())
        return masks.block_mask(segments, self.columns, details.objective.is_causal, self._branches())

    @property
    def num_pairs(self) -> int:
        """The batch holds this many preference pairs."""
        return len(pairs.pair_starts(self._pair_details().rows))

    @property
    def pair_values(self) -> dict[str, torch.Tensor]:
        """These are the numbers that came with the pairs, such as `margin`, each as a tensor of [pairs]."""
        values = self._pair_details().pair_values or {}
        return {name: self._beside(array.copy()) for name, array in values.items()}

    def by_pair(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the values at the chosen answers' targets and at the rejected answers', padded with 0.

        `values` is [rows, seq_len, ...] and aligned with `labels`. Each result is [pairs, longest, ...].
        """
        details = self._pair_details()
        if values.shape[:2] != details.labels.shape:
            raise ValueError(
                f"by_pair needs a value for each label, {list(details.labels.shape)}, and got {list(values.shape)}. "
                "Values from shifted logits need one column of padding in front."
            )
        is_target = details.labels != details.objective.ignore_index
        places = torch.from_numpy(pairs.answer_places(details.rows, is_target)).to(values.device)
        is_padding = (places < 0).reshape(*places.shape, *[1] * (values.ndim - 2))
        chosen, rejected = values.flatten(0, 1)[places].masked_fill(is_padding, 0)
        return chosen, rejected

    def _pair_details(self) -> Details:
        details = details_of(self)
        if details.pair_values is None:
            raise AttributeError(f'a batch of `{details.objective.kind}` has no pairs; set objective="preference"')
        return details

    def _branches(self) -> masks.Branches | None:
        details = details_of(self)
        if not details.shares_prompts:
            return None
        found = pairs.in_chosen_branch(details.rows), pairs.skipped(details.rows)
        return masks.Branches(*(self._beside(details.laid_out(array)) for array in found))

    def _beside(self, array: np.ndarray) -> torch.Tensor:
        """Make a tensor on the batch's device."""
        ids, _ = base.inputs_and_labels(self)
        return torch.from_numpy(array).to(ids.device)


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


def _received(others: dict[str, Any], arrays: dict[str, np.ndarray], details: Details | None) -> Batch:
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return with_details(others | tensors, details)
