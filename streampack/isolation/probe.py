"""A short made-up batch shows whether a model keeps documents apart.

Its rows differ in known places, and go through the model in one call. So rounding treats them alike, even where a
mixture of experts groups tokens by their content. It draws nothing at random, so all ranks make the same calls.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from streampack.core import keyed
from streampack.isolation.check import token_outputs

# Odd lengths, so that no block of a chunked or compressed layer ends just where a document does.
_BEFORE, _WATCHED, _AFTER = slice(0, 7), slice(7, 20), slice(20, 32)
_EARLY, _LATE = slice(7, 14), slice(14, 20)  # the two parts of the watched document
_LENGTHS = [[11, 21], *[[7, 13, 12]] * 4]
# The first row only has other boundaries than the rest. The others are a row, its twin, and two changed copies.
_PLAIN, _TWIN, _NEW_NEIGHBOURS, _NEW_END = 1, 2, 3, 4
# As a pair, a row is the early part, a chosen answer of both neighbours, and the late part as the rejected branch.
_PAIR = [column for part in (_EARLY, _BEFORE, _AFTER, _LATE) for column in range(part.start, part.stop)]
# What rounding may leave, as a share of the response to a changed token: in 32 bits, and in fewer.
_LEAK_NOISE = {True: 1e-4, False: 2e-3}
_ALONE_NOISE = {True: 2e-2, False: 2e-1}


class Probe:
    """A probe runs the model through `call`. Make it before changing the model, as it first runs a document alone."""

    def __init__(self, call: Callable[..., Any], model: Any, is_causal: bool) -> None:
        self._call = call
        self._is_causal = is_causal
        self._inputs = _made_up_batch(model)
        self._is_precise = torch.finfo(model.dtype).bits >= 32 and not torch.is_autocast_enabled(model.device.type)
        no_cache = {"use_cache": False} if is_causal else {}
        self._alone = token_outputs(call(input_ids=self._inputs["input_ids"][_PLAIN, None, _WATCHED], **no_cache))[0]

    def fault(self) -> str | None:
        """Say what the model does wrong on a packed batch, if anything."""
        return self._judge(token_outputs(self._call(**self._inputs)), "lets packed documents see each other")

    def branch_fault(self) -> str | None:
        """Say what the model does wrong on pairs that share their prompts, if anything."""
        inputs = _as_pairs(self._inputs)
        outputs = token_outputs(self._call(**inputs))
        # A bias by distance in the row, as ALiBi is, can be too faint to show in so short a pair.
        spread = token_outputs(self._call(**{**inputs, "position_ids": 2 * inputs["position_ids"]}))
        if spread.equal(outputs):
            return "ignores `position_ids`, so the rejected answer would not follow on from the prompt"
        leak = "lets the rejected answer see the chosen one, as recurrent and convolutional layers do"
        return self._judge(outputs[:, np.argsort(_PAIR).tolist()], leak)

    def _judge(self, outputs: torch.Tensor, leak: str) -> str | None:
        plain = outputs[_PLAIN]
        changes = (outputs - plain).abs().mean(dim=-1)
        response = changes[_NEW_END, _LATE].mean()
        if not response > 0:
            return "gives outputs that are not finite, or that do not depend on its input"
        tolerance = 4 * changes[_TWIN].max() + _LEAK_NOISE[self._is_precise] * response
        if changes[_NEW_NEIGHBOURS, _WATCHED].max() > tolerance:
            return leak
        if self._is_causal and changes[_NEW_END, _EARLY].max() > tolerance:
            return "lets a token see later ones"
        # The median, since rounding may send a token to another expert.
        gap = (plain[_WATCHED] - self._alone).abs().mean(dim=-1).median()
        if gap > _ALONE_NOISE[self._is_precise] * response:
            return "gives a packed document other outputs than it has alone"
        return None


def _as_pairs(inputs: dict[str, Any]) -> dict[str, Any]:
    ids = inputs["input_ids"][:, _PAIR]
    num_rows, width = ids.shape
    prompt_length, branch_length = _EARLY.stop - _EARLY.start, _LATE.stop - _LATE.start
    positions = [*range(width - branch_length), *range(prompt_length, prompt_length + branch_length)]
    edges = (torch.arange(num_rows + 1, device=ids.device) * width).int()
    return {
        "input_ids": ids,
        "position_ids": ids.new_tensor([positions] * num_rows),
        "seq_idx": torch.zeros_like(ids, dtype=torch.int32),
        "cu_seq_lens_q": edges,
        "max_length_q": width,
        "branches": edges[:-1, None] + edges.new_tensor([0, prompt_length, width - branch_length]),
    }


def _made_up_batch(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    # Special tokens stand at either end of a vocabulary, and some have a meaning to the model.
    lowest, num_ids = config.vocab_size // 4, config.vocab_size // 2
    draws = keyed.hashes(0, np.arange(_AFTER.stop)) % num_ids
    ids = torch.tensor(draws.tolist()).repeat(len(_LENGTHS), 1)
    for row, changed in ((_NEW_NEIGHBOURS, _BEFORE), (_NEW_NEIGHBOURS, _AFTER), (_NEW_END, _LATE)):
        ids[row, changed] = (ids[row, changed] + 1) % num_ids
    lengths = [length for row in _LENGTHS for length in row]
    edges = torch.tensor([0, *lengths]).cumsum(0).int()
    numbers = [torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in _LENGTHS]
    tensors = {
        "input_ids": ids + lowest,
        "position_ids": torch.cat([torch.arange(length) for length in lengths]).view_as(ids),
        "seq_idx": torch.stack(numbers).int(),
        "cu_seq_lens_q": edges,
    }
    return {"max_length_q": max(lengths), **{key: tensor.to(model.device) for key, tensor in tensors.items()}}
