"""Register attention by segment with transformers, once in place of `sdpa` and once in place of `eager`.

In a packed call, the model is given a description of its mask and not the mask itself. Any other call goes to the
implementation that was replaced. So does a layer that our kernels cannot serve, with the dense mask that it needs.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, and_masks, packed_sequence_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from streampack.errors import ConfigError
from streampack.isolation import kernels
from streampack.isolation.kernels import Reach, Segments

PREFIX = "streampack_"
REPLACEABLE = ("sdpa", "eager")
# What a layer may ask for that our kernels do not compute.
_EXTRAS = ("softcap", "s_aux", "sinks", "position_bias", "indices", "head_mask")
# Up to this width of a row, a GPU is through a dense mask sooner than through a call for each segment.
_WIDEST_DENSE_ROW = 2048


class _Call(threading.local):
    """This holds the thread's packed call, since transformers hands a mask's function none of a call's arguments."""

    segments: Segments | None = None


current_call = _Call()


class SegmentMask:
    """This stands in for a mask, and says what a kind of layer may attend to in a packed call."""

    def __init__(self, segments: Segments, reach: Reach, make_dense: Callable[..., Any], arguments: dict[str, Any]):
        self.segments = segments
        self.reach = reach
        self._make_dense = make_dense
        self._arguments = arguments
        self._dense = None

    def dense(self) -> torch.Tensor | None:
        if torch.compiler.is_compiling():  # where a checkpointed layer may change nothing outside itself
            return self._make_dense(**self._arguments)
        if self._dense is None:
            self._dense = self._make_dense(**self._arguments)
        return self._dense


def _mask(replaced: str, arguments: dict[str, Any]) -> Any:
    make_dense = ALL_MASK_ATTENTION_FUNCTIONS[replaced]
    segments = current_call.segments
    if segments is None:
        return make_dense(**arguments)
    reach = _reach(arguments)
    arguments["mask_function"] = _mask_function(segments, reach, arguments)
    arguments["allow_is_causal_skip"] = arguments["allow_is_bidirectional_skip"] = False
    return make_dense(**arguments) if reach is None else SegmentMask(segments, reach, make_dense, arguments)


def _mask_function(segments: Segments, reach: Reach | None, arguments: dict[str, Any]) -> Callable[..., Any]:
    branches, width = segments.branches, arguments["q_length"]
    if branches is None:
        numbers = segments.numbers(arguments["batch_size"], width).to(arguments["device"])
        return and_masks(arguments["mask_function"], packed_sequence_mask_function(numbers))
    if reach is None:  # the model's own function goes by column, and would cut a branch off from its prompt
        raise ConfigError("its attention is in chunks, or has a pattern of its own")
    return lambda row, _head, query, key: branches.may_attend(row * width + query, row * width + key, reach.before)


def _reach(arguments: dict[str, Any]) -> Reach | None:
    """Read the mask that a model asks for. It has no reach if it is in chunks, or has a pattern of the model's own."""
    window = arguments.get("local_size")
    is_chunked = window and window == getattr(arguments["config"], "attention_chunk_size", None)
    if is_chunked or arguments["use_vmap"]:
        return None
    if "allow_is_bidirectional_skip" in arguments:
        return Reach(window, window) if window else Reach(-1, -1)
    return Reach(window - 1 if window else -1, 0)


def _attend(
    replaced: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    if isinstance(attention_mask, SegmentMask):
        output = _by_segment(query, key, value, attention_mask, options)
        if output is not None:
            return output, None
        attention_mask = attention_mask.dense()
    if replaced == "eager":  # which each family defines beside its layers
        attend = sys.modules[type(module).forward.__module__].eager_attention_forward
    else:
        attend = ALL_ATTENTION_FUNCTIONS[replaced]
    return attend(module, query, key, value, attention_mask, **options)


def _by_segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: SegmentMask, options: dict[str, Any]
) -> torch.Tensor | None:
    """Return [rows, tokens, heads, width], or None where the dense mask is needed or is quicker."""
    if options.get("output_attentions") or any(options.get(name) is not None for name in _EXTRAS):
        return None
    num_rows, _, width, _ = query.shape
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    dtype = kernels.flash_dtype(query, value, dropout)
    is_dense_quicker = query.is_cuda and width <= _WIDEST_DENSE_ROW
    if dtype is None and (is_dense_quicker or torch.compiler.is_compiling()):  # a graph cannot loop over segments
        return None
    tensors = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    if dtype is None:
        output = kernels.attend(kernels.one_by_one, tensors, mask.segments, mask.reach, scale, dropout)
    else:
        tensors = [tensor.to(dtype) for tensor in tensors]
        output = kernels.attend(kernels.in_one_call, tensors, mask.segments, mask.reach, scale)
    return output.unflatten(0, (num_rows, width))


def _register(replaced: str) -> None:
    AttentionMaskInterface.register(PREFIX + replaced, lambda **arguments: _mask(replaced, arguments))
    AttentionInterface.register(PREFIX + replaced, lambda *given, **options: _attend(replaced, *given, **options))


for _name in REPLACEABLE:
    _register(_name)
