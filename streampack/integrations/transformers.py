"""transformers' Trainer, fed by PackedDatasets as they are: no collator, no second split, no replay."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from streampack.dataset import PackedDataset
from streampack.errors import ConfigError, StateError
from streampack.integrations.epochs import EpochLoader, save_run, start_run

STATE_NAME = "streampack.json"


class Trainer(transformers.Trainer):
    """The datasets' `batch_size` and `global_batch_size` rule, not the arguments' batch sizes."""

    train_dataset: Any
    _sums: torch.Tensor | None = None  # of the loss and of the targets, during an evaluation

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        dataset, saved = self.train_dataset, None
        if not isinstance(dataset, PackedDataset):
            raise ConfigError("this Trainer's `train_dataset` must be a PackedDataset")
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        if folder:
            if not Path(folder, STATE_NAME).exists():
                raise StateError(f"{folder} has no {STATE_NAME}, so the data cannot resume. Use another checkpoint.")
            saved = json.loads(Path(folder, STATE_NAME).read_bytes())
        self.args.gradient_accumulation_steps = start_run(dataset, self.args.gradient_accumulation_steps, saved)
        self.args.per_device_train_batch_size = dataset.current_schedule().setup.config.batch_size
        return super().train(resume_from_checkpoint, *args, **options)

    def _packed_loader(self, dataset: PackedDataset) -> Any:
        args, world_size = self.args, dataset.current_schedule().setup.world_size
        if (
            world_size == 1
            and self.get_total_train_batch_size(args) > self._train_batch_size * args.gradient_accumulation_steps
        ):
            raise ConfigError("the dataset was made for one rank, so every rank would train on the same batches")
        if args.n_gpu > 1:
            raise ConfigError("DataParallel cannot split a packed batch: launch one process for each GPU with torchrun")
        return EpochLoader(dataset.loader(args.dataloader_num_workers, pin_memory=args.dataloader_pin_memory))

    def get_train_dataloader(self) -> Any:
        return self._packed_loader(self.train_dataset)

    def get_resumed_dataloader(self, dataloader: Any, *_: Any, **__: Any) -> Any:
        return dataloader

    def _get_dataloader(self, dataset: Any, *args: Any, **options: Any) -> Any:
        is_packed = isinstance(dataset, PackedDataset)
        return self._packed_loader(dataset) if is_packed else super()._get_dataloader(dataset, *args, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        saved = save_run(self.train_dataset, self.args.gradient_accumulation_steps)
        if self.args.should_save:  # first, since saving ends by deleting older checkpoints
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_NAME).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """None in evaluation, where each batch's own mean is weighted below."""
        found: Any = super()._get_num_items_in_batch(batch_samples, device) if self._sums is None else None
        return found if found is None else found + (found == 0)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        num_targets = getattr(inputs, "num_targets", 0)
        loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        if num_targets and loss is not None and self._sums is not None:
            self._sums += torch.stack([loss * num_targets, torch.full_like(loss, num_targets)])
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """The loss is the mean over targets, not batches, and the last step's empty rows are no examples."""
        evaluate = partial(super().evaluation_loop, dataloader, *args, **options)
        if not isinstance(dataloader, EpochLoader):
            return evaluate()
        compute_metrics, self._sums = self.compute_metrics, torch.zeros(2, device=self.args.device)
        self.compute_metrics = compute_metrics and _without_empty_rows(compute_metrics)
        try:
            output = evaluate()
            loss, num_targets = self.accelerator.reduce(self._sums, "sum").tolist()
        finally:
            self.compute_metrics, self._sums = compute_metrics, None
        if num_targets and output.metrics is not None:
            output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / num_targets
        predictions, labels = _examples(output.predictions, output.label_ids)
        return output._replace(predictions=predictions, label_ids=labels)


def _examples(predictions: Any, labels: Any) -> tuple[Any, Any]:
    """Where a row has one label, those with none are dropped. Token labels say so by themselves."""
    if getattr(labels, "ndim", 0) != 1 or not hasattr(predictions, "ndim"):
        return predictions, labels
    return predictions[labels != -100], labels[labels != -100]


def _without_empty_rows(compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
    def compute(found: Any, **options: Any) -> Any:
        found.predictions, found.label_ids = _examples(found.predictions, found.label_ids)
        found.elements = (found.predictions, found.label_ids, *found.elements[2:])
        return compute_metrics(found, **options)

    return compute
