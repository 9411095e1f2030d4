"""Hand a packed batch to a model in the form that this model needs, and leave every other call as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from streampack.batch.masks import additive_mask
from streampack.errors import ConfigError
from streampack.isolation.attention import PREFIX, current_call
from streampack.isolation.branches import branches_of, forks_in
from streampack.isolation.kernels import Segments
from streampack.objectives.preference.objective import NeedsIsolation

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Fit:
    """A fit is the form of inputs and of attention in which one model keeps documents apart."""

    implementation: str  # of attention, by transformers' name
    is_causal: bool
    first_position: int
    is_flat: bool = False  # all rows as one, as kernels for linear and sparse attention need
    has_position_axes: bool = False  # positions in the text and on three axes of a video, as Qwen's VL models need
    is_dense: bool = False  # an additive mask, for a model that looks at nothing else
    branch_fault: str | None = None  # why the model cannot take a `share_prompt` batch


def forward_fitted(model: Any, forward: Callable[..., Any], *given: Any, **inputs: Any) -> Any:
    """Stand in for the `forward` of an isolated model."""
    fit: Fit | None = model.streampack_fit
    if fit is None or (segments := _segments_of(inputs, fit)) is None:
        return forward(*given, **inputs)
    _refuse_hazards(model, fit, segments, inputs)
    num_rows, width = inputs["position_ids"].shape
    inputs = _with_boundaries(inputs, fit, segments)
    # Without our attention, only a mask can tell a model of the branches.
    if fit.is_dense or (segments.branches and not fit.implementation.startswith(PREFIX)):
        inputs["attention_mask"] = _dense_mask(segments, inputs["position_ids"], fit.is_causal, model.dtype)
    if fit.is_flat:
        given, inputs = _reshaped((given, inputs), (num_rows, width), (1, num_rows * width))
        inputs["seq_idx"] = segments.numbers(1, num_rows * width)
    if fit.has_position_axes:
        inputs["position_ids"] = inputs["position_ids"].expand(4, -1, -1)
    current_call.segments = segments
    try:
        outputs = forward(*given, **inputs)
    finally:
        current_call.segments = None
    return _reshaped(outputs, (1, num_rows * width), (num_rows, width)) if fit.is_flat else outputs


def _segments_of(inputs: Inputs, fit: Fit) -> Segments | None:
    """Return the segments of a packed call. A call with no boundaries, or with a mask of the caller's own, has none."""
    positions, mask, edges = inputs.get("position_ids"), inputs.get("attention_mask"), inputs.get("cu_seq_lens_q")
    if positions is None or positions.ndim != 2:
        return None
    mask = mask.get("full_attention", ()) if isinstance(mask, dict) else mask
    is_plain = mask is None or isinstance(mask, NeedsIsolation) or getattr(mask, "ndim", None) == 2
    if edges is not None and is_plain:
        # A compiled model would be compiled again for each new length.
        longest = positions.shape[1] if torch.compiler.is_compiling() else inputs["max_length_q"]
        forks = inputs.get("branches")
        return Segments(edges, longest, None if forks is None else branches_of(edges, forks))
    if is_plain or not isinstance(mask, torch.Tensor) or not mask.is_floating_point():
        return None
    if any(inputs.get(name) is not None for name in ("cache", "past_key_values")):  # as in `generate`
        return None
    return _segments_of_dense_mask(mask, positions, fit.is_causal)


@torch.compiler.disable
def _segments_of_dense_mask(mask: torch.Tensor, positions: torch.Tensor, is_causal: bool) -> Segments | None:
    """Recognize a batch of `mlm` or `share_prompt`, so that the model can give the window and the mask's type."""
    is_start = positions == positions[:, :1]
    starts = is_start.flatten().nonzero()[:, 0]
    edges = torch.nn.functional.pad(starts, (0, 1), value=positions.numel()).int()
    segments = Segments(edges, positions.shape[1])
    if is_causal:
        if not len(forks := forks_in(positions)):
            return None
        segments = segments._replace(branches=branches_of(edges, forks))
    ours = _dense_mask(segments, positions, is_causal, mask.dtype)
    return segments if (mask == 0).equal(ours == 0) else None


def _refuse_hazards(model: Any, fit: Fit, segments: Segments, inputs: Inputs) -> None:
    text_config = model.config.get_text_config()
    if text_config._attn_implementation != fit.implementation:
        raise ConfigError("the model's attention was changed after `streampack.isolate(model)`: call that again")
    if segments.branches and fit.branch_fault:
        raise ConfigError(
            f"{type(model).__name__} cannot take a batch with `share_prompt`: {fit.branch_fault}. "
            "Leave `share_prompt` out, so that each answer has its own copy of the prompt."
        )
    if inputs.get("token_type_ids") is not None and text_config is not model.config:
        raise ConfigError(
            "a multimodal model takes a `token_type_ids` of 1 for an image, whose tokens see later ones. "
            "Leave the objective's `token_type_ids` out."
        )
    if torch.compiler.is_compiling():  # the rest reads tensors' values
        return
    mask, num_tokens = inputs.get("attention_mask"), inputs["position_ids"].numel()
    if isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask.all():
        raise ConfigError("a packed batch says by its boundaries where its padding is: pass no `attention_mask`")
    if int(segments.edges[-1]) != num_tokens:
        raise ConfigError(
            f"the batch's boundaries are those of {int(segments.edges[-1])} tokens, and the model was given "
            f"{num_tokens}. Pass the whole batch: a share from `batch.shard` needs attention that spans the ranks."
        )


def _with_boundaries(inputs: Inputs, fit: Fit, segments: Segments) -> Inputs:
    """Return the inputs with the boundaries and no mask, and with the positions that the model expects."""
    positions = inputs["position_ids"]
    inputs = {key: value for key, value in inputs.items() if key not in ("attention_mask", "branches")}
    inputs["position_ids"] = positions - positions[:, :1] + fit.first_position
    inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = segments.edges
    inputs["max_length_q"] = inputs["max_length_k"] = segments.longest
    if fit.is_causal:
        inputs["use_cache"] = False
    return inputs


def _dense_mask(segments: Segments, positions: torch.Tensor, is_causal: bool, dtype: torch.dtype) -> torch.Tensor:
    if segments.branches:
        is_seen = segments.branches.visibility(*positions.shape)
        return is_seen.new_zeros((), dtype=dtype).where(is_seen, torch.finfo(dtype).min)
    columns = torch.arange(positions.shape[1], device=positions.device)
    return additive_mask(segments.numbers(*positions.shape), columns, is_causal, dtype, None, None)


def _reshaped(values: Any, old: tuple[int, int], new: tuple[int, int]) -> Any:
    """Give the `new` rows to each tensor among `values` that has the `old` ones."""

    def reshape(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(*new, *tensor.shape[2:]) if tensor.shape[:2] == old else tensor

    return tree_map_only(torch.Tensor, reshape, values)
