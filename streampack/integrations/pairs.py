"""Lay out the pairs of all ranks' packed batches as TRL's losses take them: the chosen answers, then the rejected.

Each rank computes the loss of all ranks' pairs, with gradients through its own. So ranks may hold any number of
pairs, or none, and TRL's own gathering meets equal shapes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from streampack.batch import Batch
from streampack.isolation.backbone import fed
from streampack.isolation.models import backbone_of


class Pairs:
    """These are the pairs of one batch on each rank. Places count over this rank's rows, end to end."""

    def __init__(self, batch: Batch, accelerator: Any) -> None:
        self.batch = batch
        self._accelerator = accelerator
        self.ids = batch["input_ids"].flatten()
        self._places = torch.arange(len(self.ids), device=self.ids.device)
        # [2, own pairs, longest]. No target is at place 0, so that marks the padding.
        self.targets = torch.stack(batch.by_pair(self._places.view_as(batch["input_ids"])))
        counts, widths = accelerator.gather(self.ids.new_tensor([self.targets.shape[1:]])).T.tolist()
        self._counts: list[int] = counts
        self.count, self._longest = sum(counts), max(1, *widths)
        self.is_target = self.answers(self.targets > 0)
        self._positions = (batch["position_ids"] - batch["position_ids"][:, :1]).flatten()
        self.last_tokens = self._find_last_tokens()

    def _find_last_tokens(self) -> Tensor:
        """Return the place at which each conversation ends. A template may write more after the last target."""
        is_padding = self.batch.padding_mask.flatten()
        is_last = (self._positions.roll(-1) != self._positions + 1) | is_padding.roll(-1)
        ends = self._places[is_last]
        return ends[torch.searchsorted(ends, pad(self.targets, (0, 1)).amax(dim=2))]

    @property
    def lengths(self) -> Tensor:
        """Each of this rank's conversations has this many tokens, with its prompt."""
        return self._positions[self.last_tokens] + 1

    def conversation_places(self) -> Tensor:
        """List the tokens of each conversation in turn, so that a shared prompt is there twice."""
        lengths, last_tokens = self.lengths.flatten(), self.last_tokens.flatten()
        owners = torch.repeat_interleave(lengths)
        positions = torch.arange(len(owners), device=owners.device) - (lengths.cumsum(0) - lengths)[owners]
        starts = last_tokens + 1 - lengths
        places = starts[owners] + positions
        # Counting back from a branch's end leads into the chosen answer, where the positions do not match.
        is_shared = self._positions[places] != positions
        pair_starts = starts[: self.batch.num_pairs].repeat(2)
        return torch.where(is_shared, pair_starts[owners] + positions, places)

    def gather(self, own: Tensor) -> Tensor:
        """Join the ranks' values of [kinds, own pairs, ...] into [kinds * all pairs, ...]."""
        accelerator = self._accelerator
        padded = own.new_zeros(max(1, *self._counts), len(own), *own.shape[2:])
        padded[: own.shape[1]] = own.detach().transpose(0, 1)
        ranks = accelerator.gather(padded).chunk(len(self._counts))
        parts = [values[:count].transpose(0, 1) for values, count in zip(ranks, self._counts, strict=True)]
        if own.requires_grad:  # the ranks' gradients will be averaged, and each pair has one on a single rank
            parts[accelerator.process_index] = own.detach() + (own - own.detach()) * len(self._counts)
        return torch.cat(parts, dim=1).flatten(0, 1)

    def answers(self, own: Tensor) -> Tensor:
        """Join the ranks' values that are laid out as `targets` is into [2 * all pairs, longest]."""
        return self.gather(pad(own, (0, self._longest - own.shape[2])))

    def values(self, *names: str) -> dict[str, Tensor]:
        """Return all ranks' numbers of these names, as far as the pairs came with them."""
        own = {name: self.batch.pair_values.get(name) for name in names}
        is_given = self._accelerator.gather(self.ids.new_tensor([[found is not None for found in own.values()]]))
        nothing = torch.zeros(self.batch.num_pairs)
        return {
            name: self.gather((nothing if found is None else found).to(self.ids.device)[None])
            for (name, found), is_used in zip(own.items(), is_given.any(dim=0), strict=True)
            if is_used
        }

    @contextmanager
    def through(self, model: torch.nn.Module, places: Tensor, **options: Any) -> Iterator[None]:
        """Make the model's backbone run the packed rows, and give its head the hidden states at these places alone."""

        def take(outputs: Any) -> None:
            hidden = outputs.last_hidden_state.flatten(0, 1)
            outputs.last_hidden_state = hidden[places.to(hidden.device)]
            if getattr(outputs, "router_logits", None):  # whose balance is over the conversations, with no padding
                tokens = self.conversation_places()
                outputs.router_logits = tuple(
                    layer[tokens.to(layer.device)] for layer in outputs.router_logits if len(tokens)
                )

        inputs = {key: value for key, value in self.batch.items() if key not in ("labels", "num_items_in_batch")}
        with fed(backbone_of(model), inputs | options | {"use_cache": False}, take):
            yield
