"""Save a dataset with torch.distributed.checkpoint or accelerate, which keep one rank's value under a shared key."""

from typing import Any

from streampack.dataset import PackedDataset


class Checkpointable:
    """This wrapper saves all ranks' states, so it loads at any world size. Every rank must save together."""

    def __init__(self, dataset: PackedDataset) -> None:
        self.dataset = dataset

    def state_dict(self) -> dict[str, Any]:
        return dict(self.dataset.gather_state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state)
