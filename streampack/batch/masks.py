"""These attention masks keep segments apart, in the dense form and in FlexAttention's.

Both take `segments`, which is [rows, keys] and numbers each token's segment, and `columns`, which says in rising
order where the queries lie among the keys. For a whole batch that is everywhere; a share has fewer queries.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_BLOCK_TOKENS = 128  # FlexAttention's default, for which its kernels are tuned


class Branches(NamedTuple):
    """These say, for each token of pairs that share their prompts, what the rejected branch passes over."""

    is_chosen: Tensor  # whether it is in the chosen branch
    skipped: Tensor  # the length of its pair's chosen branch if it is in the rejected one, and otherwise 0


def additive_mask(
    segments: Tensor, columns: Tensor, is_causal: bool, dtype: torch.dtype, reach: int | None, branches: Branches | None
) -> Tensor:
    """Build a [rows, 1, query, key] mask, with 0 where a query may attend and the lowest value elsewhere."""
    queries = columns[:, None]
    keys = torch.arange(segments.shape[1], device=segments.device)
    may_attend = segments[:, None, columns, None] == segments[:, None, None, :]
    if is_causal:
        may_attend &= keys <= queries
    if branches is not None:
        may_attend &= (branches.skipped[:, None, :, None] == 0) | ~branches.is_chosen[:, None, None, :]
        places = keys - branches.skipped  # a reach goes by positions
        queries, keys = places[:, None, :, None], places[:, None, None, :]
    if reach is not None:
        may_attend &= (keys >= queries - reach) & (keys <= queries + reach)
    return segments.new_zeros((), dtype=dtype).where(may_attend, torch.finfo(dtype).min)


def block_mask(segments: Tensor, columns: Tensor, is_causal: bool, branches: Branches | None) -> BlockMask:
    """Build a BlockMask by comparing blocks of tokens.

    torch's `create_block_mask` compares every query with every key, which takes 17 GB at 131,072 tokens for the
    booleans alone.
    """
    from torch.nn.attention.flex_attention import BlockMask

    num_keys = segments.shape[1]
    query_segments = segments[:, columns]

    def may_attend(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_same = query_segments[row, query] == segments[row, key]
        if branches is not None:
            is_same = is_same & ((branches.skipped[row, query] == 0) | ~branches.is_chosen[row, key])
        return is_same & (columns[query] >= key) if is_causal else is_same

    # Queries go down and keys across, so that each comparison gives [rows, query blocks, key blocks].
    queries = _Blocks(*(values[..., :, None] for values in _blocks(segments, columns)))
    every_column = torch.arange(num_keys, device=segments.device)
    keys = _Blocks(*(values[..., None, :] for values in _blocks(segments, every_column)))

    is_needed = (queries.min_segment <= keys.max_segment) & (keys.min_segment <= queries.max_segment)
    # In a full block every query sees every key, so the kernel does not call `may_attend` there.
    is_full = (queries.min_segment == keys.max_segment) & (keys.min_segment == queries.max_segment)
    is_full &= queries.is_complete & keys.is_complete
    if is_causal:
        is_needed &= keys.first_column <= queries.last_column
        is_full &= keys.last_column <= queries.first_column
    if branches is not None:  # a pair ends with its rejected branch, so a block's last query tells
        is_full &= branches.skipped[:, queries.last_column] == 0
    return BlockMask.from_kv_blocks(
        *_listed(is_needed & ~is_full),
        *_listed(is_full),
        BLOCK_SIZE=_BLOCK_TOKENS,
        mask_mod=may_attend,
        seq_lengths=(len(columns), num_keys),
    )


class _Blocks(NamedTuple):
    """Each field has a value for each block of tokens. The segments have one in each row."""

    first_column: Tensor
    last_column: Tensor
    min_segment: Tensor
    max_segment: Tensor
    is_complete: Tensor  # the last block may be short


def _blocks(segments: Tensor, columns: Tensor) -> _Blocks:
    """Cut these columns into blocks. Segments rise along a row, so a block's two ends have its least and greatest."""
    starts = torch.arange(0, len(columns), _BLOCK_TOKENS, device=columns.device)
    stops = starts + _BLOCK_TOKENS
    first, last = columns[starts], columns[stops.clamp(max=len(columns)) - 1]
    return _Blocks(first, last, segments[:, first], segments[:, last], stops <= len(columns))


def _listed(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each query block, count the chosen key blocks and list them first, alike for every head."""
    chosen = is_chosen[:, None].to(torch.int8)
    order = chosen.argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(dim=-1, dtype=torch.int32), order.to(torch.int32)
