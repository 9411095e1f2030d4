"""This DataModule keeps all ranks' cursors in each checkpoint, and keeps Lightning's counters true to them."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest.mock import patch

import lightning
import torch

from streampack.config.file import ConfigFile
from streampack.core import naming
from streampack.dataset import PackedDataset
from streampack.errors import NoSuchSplit, StateError
from streampack.integrations.run import Batches, TrainingBatches, TrainingRun, needs_isolation, require_position

Datasets = PackedDataset | list[PackedDataset] | Mapping[str, PackedDataset] | None

_UNASKED_EPOCHS = (-1, 1000)  # what Lightning makes of max_epochs=None
_STAGES = ("ready", "started", "processed", "completed")  # by which Lightning counts batches and epochs


class DataModule(lightning.LightningDataModule):
    """This DataModule gives Lightning the datasets of each split, and resumes them exactly.

    `source` is a YAML config, or a function from a split's name to its dataset, a list or dict of them, or None.

    Datasets are made when they are first needed, because a process does not know its rank any sooner.
    With `by_source`, each source of a validation mix has a loader of its own. The transformers models in
    the LightningModule go through `streampack.isolate` before they meet a packed batch, unless `isolate` is false.
    """

    trainer: Any

    def __init__(
        self,
        source: str | os.PathLike[str] | Callable[[str], Datasets],
        by_source: bool = False,
        isolate: bool = True,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self._source = source
        self._by_source = by_source
        self._may_isolate = isolate
        self._must_isolate = False
        self._loader_options = loader_options
        self._run: TrainingRun | None = None
        self._saved: dict[str, Any] | None = None
        self._loaders: dict[int, Any] = {}
        self.datasets: dict[str, Any] = {}

    @property
    def position(self) -> dict[str, Any]:
        """This dict holds the data-parallel `rank` and `world_size`, as the strategy has them."""
        found = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return {"rank": found["rank"], "world_size": found["num_replicas"]}

    def _datasets(self, split: str) -> Any:
        if split not in self.datasets:
            self.datasets[split] = self._source(split) if callable(self._source) else self._from_file(split)
        return self.datasets[split]

    def _from_file(self, split: str) -> Datasets:
        assert not callable(self._source)
        file = ConfigFile(self._source)

        def make(name: str) -> PackedDataset:
            return PackedDataset.from_config(file.path, split=name, **self.position)

        if split == naming.TRAIN:
            return make(file.default_split)
        names = [name for name in file.splits if naming.splits_named_in(name) == {split}]
        if names:
            return make(names[0]) if len(names) == 1 else {name: make(name) for name in names}
        try:
            return None if file.default_split == naming.ALL else make(split)
        except NoSuchSplit:
            if split == naming.VALIDATION and not file.has_holdout:
                return None
            raise

    def _loader(self, dataset: PackedDataset) -> Any:
        require_position(dataset, **self.position)
        self._must_isolate |= self._may_isolate and needs_isolation(dataset)
        if not any(isinstance(callback, _Isolating) for callback in self.trainer.callbacks):
            self.trainer.callbacks.insert(0, _Isolating())
        if id(dataset) not in self._loaders:
            self._loaders[id(dataset)] = dataset.loader(**self._loader_options)
        return self._loaders[id(dataset)]

    def _evaluation_loaders(self, split: str) -> Any:
        found = self._datasets(split)
        if isinstance(found, PackedDataset) and self._by_source:
            found = self.datasets[split] = found.by_source()
        if isinstance(found, PackedDataset):
            return Batches(self._loader(found))
        if isinstance(found, Mapping):
            return {name: Batches(self._loader(dataset)) for name, dataset in found.items()}
        return [Batches(self._loader(dataset)) for dataset in found or []]

    def val_dataloader(self) -> Any:
        return self._evaluation_loaders(naming.VALIDATION)

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders(naming.TEST)

    def train_dataloader(self) -> Batches:
        run = self._current_run()
        if not self._is_once and self._follows_epochs:
            run.set_epoch(self.trainer.current_epoch)
        self._set_accumulation(run.accumulation)
        return TrainingBatches(self._loader(run.dataset), run, lambda: self.trainer.global_step, self._set_accumulation)

    def _set_accumulation(self, accumulation: int) -> None:
        if self._current_run().has_ramp:  # otherwise it is set once, and a callback may change it
            self.trainer.accumulate_grad_batches = accumulation

    def setup(self, stage: str) -> None:
        """Prepare a fit at once, since a strategy such as DeepSpeed copies the accumulation soon after this hook."""
        if stage == "fit":
            self._prepare_fit()

    def _current_run(self) -> TrainingRun:
        if self._run is None:  # a subclass has a `setup` of its own
            self._prepare_fit()
        assert self._run is not None
        return self._run

    def _prepare_fit(self) -> None:
        trainer = self.trainer
        self._saved = None
        if self._run is None:
            self._run = TrainingRun(self._datasets(naming.TRAIN), trainer.accumulate_grad_batches)
        run = self._run
        if trainer.strategy.handles_gradient_accumulation:
            run.refuse_ramp("this strategy fixes its accumulation at the start")
        if not trainer.lightning_module.automatic_optimization:
            run.refuse_ramp("Lightning accumulates nothing under manual optimization")
        is_continued = any(isinstance(callback, _Resuming) for callback in trainer.callbacks)
        if not is_continued:
            trainer.callbacks.insert(0, _Resuming())
            trainer.callbacks.insert(0, _Logging())
            run.begin()
            self._is_once = run.is_trained_on_once(trainer.max_epochs not in _UNASKED_EPOCHS)
        if self._is_once and trainer.max_epochs != 0:
            trainer.fit_loop.max_epochs = 1
        trainer.accumulate_grad_batches = run.accumulation
        trainer.reload_dataloaders_every_n_epochs = 1  # since passes differ in length
        self._follows_epochs = False
        if is_continued and trainer.global_step:  # `fit` was called again, to go on
            run.go_on(trainer.global_step)
            progress = trainer.fit_loop.state_dict()
            self._align(progress)
            trainer.fit_loop.load_state_dict(progress)

    def resume(self, progress: dict[str, Any]) -> None:
        """Take up the state that came with a checkpoint, before Lightning takes up its counters."""
        run, trainer = self._current_run(), self.trainer
        if self._saved is None:
            raise StateError("the checkpoint has no state of this DataModule, so the data cannot resume")
        run.load(self._saved)
        if trainer.strategy.handles_gradient_accumulation and trainer.accumulate_grad_batches != run.accumulation:
            raise StateError(
                f"this strategy fixed its accumulation before it read the checkpoint, which needs {run.accumulation}. "
                f"Set global_batch_size={run.dataset.global_batch_size}."
            )
        trainer.accumulate_grad_batches = run.accumulation
        self._align(progress)

    def _align(self, progress: dict[str, Any]) -> None:
        """Set Lightning's counters of batches and epochs from the dataset's position.

        Lightning counted one rank's batches, perhaps of another size, and ends an epoch whenever it stops.
        """
        run = self._current_run()
        epoch = 0 if self._is_once else run.dataset.epoch
        batches = progress["epoch_loop.batch_progress"]
        if run.updates.batches_left:
            epochs = dict(zip(_STAGES, (epoch + 1, epoch + 1, epoch, epoch), strict=True))
            done = run.updates.batches_done
        else:
            epochs = dict.fromkeys(_STAGES, epoch + 1)
            done = 0
        # A checkpoint from `on_train_batch_end` has one batch still to complete, which Lightning then does.
        pending = batches["total"]["processed"] - batches["total"]["completed"] if done else 0
        for scope, count in (("current", done), ("total", batches["total"]["processed"])):
            batches[scope] = {**dict.fromkeys(_STAGES, count), "completed": count - pending}
        batches["is_last_batch"] = False
        progress["epoch_progress"] = {"total": dict(epochs), "current": dict(epochs)}
        self.trainer.fit_loop._combined_loader = None  # it may have measured the loader before the state came

    def follow_epochs(self) -> None:
        """Follow Lightning's epoch from now on. Until training starts, it may not have been restored."""
        self._follows_epochs = True
        run, trainer = self._current_run(), self.trainer
        if not self._is_once and run.dataset.epoch != trainer.current_epoch:
            trainer.fit_loop._combined_loader = None

    def isolate_models(self) -> None:
        """Put the module's transformers models through `streampack.isolate`, if a loader needs that."""
        if not self._must_isolate or "transformers" not in sys.modules:  # without it, there can be no such model
            return
        from streampack.isolation.models import isolate_all

        strategy, module = self.trainer.strategy, self.trainer.lightning_module
        # FSDP and DeepSpeed have the weights at hand only within a call of their wrapper.
        isolating = patch.object(module, "forward", lambda: isolate_all(module))
        with isolating, torch.no_grad(), strategy.precision_plugin.forward_context():
            strategy.model()
        self._must_isolate = False

    def log_data(self) -> None:
        """Log the data's figures if Lightning is about to write a line of its log."""
        trainer = self.trainer
        number, interval = trainer.fit_loop.epoch_loop._batches_that_stepped + 1, trainer.log_every_n_steps
        if interval and number % interval == 0 and not trainer.fit_loop._should_accumulate():
            trainer.lightning_module.log_dict(self._current_run().data_log.report(), batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        if self._run is None and self._saved is not None:
            return self._saved
        return self._current_run().save(self.trainer.global_step)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict


class _Resuming(lightning.Callback):
    """This callback tells the DataModule, which lacks such hooks, when a checkpoint loads and training starts."""

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and "loops" in checkpoint and isinstance(trainer.datamodule, DataModule):
            trainer.datamodule.resume(checkpoint["loops"]["fit_loop"])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if isinstance(trainer.datamodule, DataModule):
            trainer.datamodule.follow_epochs()


class _Logging(lightning.Callback):
    """This callback has the DataModule log the data beside the loss."""

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if isinstance(trainer.datamodule, DataModule):
            trainer.datamodule.log_data()


class _Isolating(lightning.Callback):
    """This callback has the DataModule isolate the model, once that is wrapped and on its device."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if isinstance(trainer.datamodule, DataModule):
            trainer.datamodule.isolate_models()

    on_validation_start = on_test_start = on_train_start
