"""Attend within each segment, which costs the sum of the squares of their lengths and not the row's square.

Queries, keys and values are [tokens, heads, width], with all rows of the batch end to end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from streampack.isolation.branches import Branches

_QUERIES_AT_ONCE = 512  # of a segment that is longer than its layer's window
_WIDEST_FLASH_HEAD = 256


class Segments(NamedTuple):
    """These are the segments of a batch. `edges` is its `cu_seq_lens_q`, and none is longer than `longest`."""

    edges: torch.Tensor
    longest: int
    branches: Branches | None = None  # with `share_prompt`

    def numbers(self, num_rows: int, width: int) -> torch.Tensor:
        """Return each token's segment, counted over the whole batch."""
        places = torch.arange(num_rows * width, dtype=self.edges.dtype, device=self.edges.device)
        return torch.searchsorted(self.edges[1:], places, right=True, out_int32=True).view(num_rows, width)


class Reach(NamedTuple):
    """A token attends to this many tokens before and after itself, where -1 stands for all of them."""

    before: int
    after: int


def flash_dtype(query: torch.Tensor, value: torch.Tensor, dropout: float) -> torch.dtype | None:
    """Return the type in which CUDA's flash kernel can take these tensors, or None if it cannot."""
    if not query.is_cuda or dropout or torch.cuda.get_device_capability(query.device)[0] < 8:
        return None
    width = query.shape[-1]
    if width % 8 or not value.shape[-1] <= width <= _WIDEST_FLASH_HEAD:
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else value.dtype
    return dtype if dtype in (torch.bfloat16, torch.float16) else None


def attend(
    kernel: Callable[..., torch.Tensor], tensors: list[torch.Tensor], segments: Segments, *options: Any
) -> torch.Tensor:
    """Run one of the kernels below on the queries, keys and values, with a prompt gathered before each branch.

    The prompt's queries are gathered too. Then each segment is square, so that causality and windows go by position
    in any kernel, wherever it aligns fewer queries than keys.
    """
    branches = segments.branches
    if branches is None:
        return kernel(*tensors, segments, *options)
    sources, originals = branches.sources.to(tensors[0].device), branches.originals.to(tensors[0].device)
    unfolded = [tensor.index_select(0, sources) for tensor in tensors]
    return kernel(*unfolded, Segments(branches.edges, segments.longest), *options).index_select(0, originals)


def in_one_call(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, reach: Reach, scale: float | None
) -> torch.Tensor:
    """Attend with torch's flash kernel for sequences of varied length, which needs CUDA."""
    edges, longest = segments.edges.to(query.device), segments.longest
    value_width = value.shape[-1]
    if value_width < query.shape[-1]:  # as in DeepSeek's latent attention
        value = pad(value, (0, query.shape[-1] - value_width))
    is_grouped = key.shape[1] != query.shape[1]
    output: Any = varlen_attn(
        query, key, value, edges, edges, longest, longest, scale=scale, window_size=reach, enable_gqa=is_grouped
    )
    return output[..., :value_width]


def one_by_one(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    reach: Reach,
    scale: float | None,
    dropout: float,
) -> torch.Tensor:
    """Attend to each segment in a call of its own, on any device."""
    num_groups = query.shape[1] // key.shape[1]
    if query.is_cuda and num_groups > 1:  # there, only the flash kernel shares keys among heads without a dense product
        key, value = key.repeat_interleave(num_groups, dim=1), value.repeat_interleave(num_groups, dim=1)
    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout, "enable_gqa": key.shape[1] != query.shape[1]}
    lengths = segments.edges.diff().tolist()
    outputs = []
    for pieces in zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True):
        own_query, own_key, own_value = (piece.transpose(0, 1)[None] for piece in pieces)
        if 0 <= reach.before < own_query.shape[2] - 1:
            output = _in_window(own_query, own_key, own_value, reach, options)
        else:
            output = scaled_dot_product_attention(own_query, own_key, own_value, is_causal=reach.after == 0, **options)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _in_window(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, reach: Reach, options: dict[str, Any]
) -> torch.Tensor:
    """Attend within one long segment, giving each block of queries only the keys that its window covers."""
    places = torch.arange(query.shape[2], device=query.device)
    outputs = []
    for number, block in enumerate(query.split(_QUERIES_AT_ONCE, dim=2)):
        queries = slice(number * _QUERIES_AT_ONCE, (number + 1) * _QUERIES_AT_ONCE)
        keys = slice(max(0, queries.start - reach.before), queries.stop + reach.after)
        distances = places[queries, None] - places[keys]
        mask = (distances <= reach.before) & (distances >= -reach.after)
        outputs.append(scaled_dot_product_attention(block, key[:, :, keys], value[:, :, keys], mask, **options))
    return torch.cat(outputs, dim=2)
