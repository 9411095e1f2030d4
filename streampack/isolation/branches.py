"""Say what each token sees in a `share_prompt` batch, where a pair is a prompt with two branches.

A piece is a segment up to its rejected branch, or such a branch. A branch sees its prompt, and then itself.
Places count over all rows end to end.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Branches(NamedTuple):
    """The first three fields unfold the batch, by putting a copy of its prompt before each rejected branch."""

    edges: Tensor  # of the unfolded pieces
    sources: Tensor  # the place that each unfolded token comes from
    originals: Tensor  # the unfolded tokens that are no copies, in the batch's order
    # The others have a value for each token of the batch.
    piece_start: Tensor
    prompt_start: Tensor
    prompt_end: Tensor
    positions: Tensor

    def may_attend(self, query: Tensor, key: Tensor, reach: int = -1) -> Tensor:
        """Tell whether one place sees another, which is at most `reach` positions back unless that is -1."""
        is_in_piece = (self.piece_start[query] <= key) & (key <= query)
        is_in_prompt = (self.prompt_start[query] <= key) & (key < self.prompt_end[query])
        is_seen = is_in_piece | is_in_prompt
        return is_seen if reach < 0 else is_seen & (self.positions[query] - self.positions[key] <= reach)

    def visibility(self, num_rows: int, width: int) -> Tensor:
        """Return [rows, 1, query, key], which is True where a token may attend."""
        places = torch.arange(num_rows * width, device=self.edges.device).view(num_rows, 1, width)
        return self.may_attend(places[..., :, None], places[..., None, :])


@torch.compiler.disable
def branches_of(edges: Tensor, forks: Tensor) -> Branches:
    """Work out the branches from a batch's `cu_seq_lens_q`, and the `forks` that its key `branches` lists."""
    pair_starts, prompt_ends, branch_starts = forks.long().T.contiguous()
    cuts = torch.cat([edges.to(forks.device).long(), branch_starts]).sort().values
    rejected = torch.searchsorted(cuts, branch_starts)
    nothing = torch.zeros_like(cuts[1:])
    prompt_starts = nothing.index_put((rejected,), pair_starts)
    prompt_lengths = nothing.index_put((rejected,), prompt_ends - pair_starts)

    lengths = cuts.diff() + prompt_lengths
    unfolded_edges = pad(lengths.cumsum(0), (1, 0))
    pieces = torch.repeat_interleave(lengths)
    positions = torch.arange(len(pieces), device=pieces.device) - unfolded_edges[pieces]
    is_copy = positions < prompt_lengths[pieces]
    sources = positions + torch.where(is_copy, prompt_starts[pieces], (cuts[:-1] - prompt_lengths)[pieces])
    originals = (~is_copy).nonzero()[:, 0]

    own = pieces[originals]
    prompts = prompt_starts[own], (prompt_starts + prompt_lengths)[own]
    return Branches(unfolded_edges.int(), sources, originals, cuts[own], *prompts, positions[originals])


def forks_in(positions: Tensor) -> Tensor:
    """Find what the key `branches` would list. A rejected branch starts where positions fall back, but not to 0."""
    positions = (positions - positions[:, :1]).flatten()
    places = torch.arange(len(positions), device=positions.device)
    segment_starts = places.where(positions == 0, 0).cummax(0).values
    starts = places[(positions > 0) & (positions <= positions.roll(1))]
    return torch.stack([segment_starts[starts], segment_starts[starts] + positions[starts], starts], dim=1)
