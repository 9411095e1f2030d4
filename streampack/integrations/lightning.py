"""A Lightning DataModule that reshuffles each epoch and keeps all ranks' cursors in each checkpoint."""

import os
from collections.abc import Callable
from typing import Any

import lightning

from streampack.config_file import ConfigFile
from streampack.dataset import PackedDataset
from streampack.integrations.epochs import EpochLoader, save_run, start_run


class DataModule(lightning.LightningDataModule):
    """`source` is a YAML config, or a function from a split's name to its dataset or None.

    Datasets are made when they are first needed, because a process does not know its rank any sooner.
    """

    trainer: Any

    def __init__(
        self, source: str | os.PathLike[str] | Callable[[str], PackedDataset | None], **loader_options: Any
    ) -> None:
        super().__init__()
        self._source, self._loader_options = source, loader_options
        self._saved: dict[str, Any] | None = None
        self.datasets: dict[str, Any] = {}

    def _dataset(self, split: str) -> Any:
        if split not in self.datasets:
            source = self._source
            if callable(source):
                self.datasets[split] = source(split)
            else:
                settings = ConfigFile(source).settings({"split": split})
                mix = settings["source"].values() if isinstance(settings.get("source"), dict) else ()
                has_data = settings["split"] != "validation" or any(own.get("holdout") for own in (settings, *mix))
                self.datasets[split] = PackedDataset.from_config(source, split=split) if has_data else None
        return self.datasets[split]

    def train_dataloader(self) -> EpochLoader:
        dataset, trainer = self._dataset("train"), self.trainer
        trainer.accumulate_grad_batches = start_run(dataset, trainer.accumulate_grad_batches, self._saved)
        loader = EpochLoader(dataset.loader(**self._loader_options), lambda: int(trainer.current_epoch))
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        if self._saved and progress.ready:
            # Lightning counted the batches of one rank, and there may be another number of ranks now.
            shift = len(loader) - len(dataset) - progress.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(progress, name, getattr(progress, name) + shift)
        self._saved = None
        return loader

    def val_dataloader(self) -> EpochLoader | list[EpochLoader]:
        dataset = self._dataset("validation")
        return [] if dataset is None else EpochLoader(dataset.loader(**self._loader_options))

    def state_dict(self) -> dict[str, Any]:
        return self._saved or save_run(self._dataset("train"), self.trainer.accumulate_grad_batches)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
