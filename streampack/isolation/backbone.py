"""Run a model's backbone on a packed batch, and its head on chosen tokens alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def fed(backbone: torch.nn.Module, inputs: Mapping[str, Any], take: Callable[[Any], None]) -> Iterator[None]:
    """Give the backbone these inputs whatever its model passes, and let `take` read or change its outputs.

    So the call still goes through the whole model, as DDP and FSDP need.
    """
    with (
        backbone.register_forward_pre_hook(lambda *_: ((), dict(inputs)), with_kwargs=True),
        backbone.register_forward_hook(lambda _module, _given, outputs: take(outputs)),
    ):
        yield


class ThroughModel(torch.nn.Module):
    """This module gives a backbone's hidden states, by a call of the sharded model that holds its weights."""

    def __init__(self, model: torch.nn.Module, backbone: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.backbone = model, backbone

    def forward(self, **inputs: Any) -> torch.Tensor:
        found: list[Any] = []
        with fed(self.backbone, inputs, found.append):
            self.model(input_ids=inputs["input_ids"])
        return found[0].last_hidden_state
