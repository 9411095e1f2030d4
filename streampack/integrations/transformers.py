"""This subclass of transformers' Trainer takes PackedDatasets as they are, with no collator, second split or replay."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from streampack.dataset import PackedDataset, playhead_of
from streampack.errors import ConfigError, StateError
from streampack.integrations.run import Batches, TrainingBatches, TrainingRun, needs_isolation, require_position
from streampack.integrations.updates import Accumulation
from streampack.isolation.models import isolate_all

log = logging.getLogger("streampack")

STATE_NAME = "streampack.json"
_DEFAULT_EPOCHS = transformers.TrainingArguments.num_train_epochs


class Trainer(transformers.Trainer):
    """This Trainer trains on PackedDatasets, whose batch sizes take the place of those in its arguments.

    The model goes through `streampack.isolate` before it meets a packed batch, unless `isolate` is false.
    Every override calls `super()`, so this class can stand before another subclass of transformers' Trainer.
    """

    train_dataset: Any
    _run: TrainingRun | None = None
    _sums: torch.Tensor | None = None  # of the loss and of the targets, during an evaluation
    _batches_to_evaluate = 0
    _next_batch = 0  # of the current pass
    _batches_uncounted = 0  # that came before the one which the stock loop takes for the first

    def __init__(self, *args: Any, isolate: bool = True, **options: Any) -> None:
        super().__init__(*args, **options)
        self._may_isolate = isolate
        self._must_isolate = False
        self._data_figures: dict[str, float] = {}  # for the next line of the log
        self._ending = _StopAtTheEnd()
        self.add_callback(self._ending)
        if stock := self.pop_callback(JITCheckpointCallback):
            self.add_callback(_SaveTogetherOnSigterm(stock))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        dataset, arguments = self.train_dataset, self.args
        if not isinstance(dataset, PackedDataset):
            raise ConfigError("this Trainer's `train_dataset` must be a PackedDataset")
        if arguments.auto_find_batch_size:
            raise ConfigError("`auto_find_batch_size` cannot change a dataset's `batch_size`: leave it out")
        if self._run is None or self._run.dataset is not dataset:
            self._run = TrainingRun(dataset, arguments.gradient_accumulation_steps)
        self._run.begin()
        folder = get_last_checkpoint(arguments.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._updates_done = self._resume(self._run, Path(folder)) if folder else 0
        self._set_batch_shape(self._run)
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:  # another trainer may get these arguments
            arguments.gradient_accumulation_steps = int(arguments.gradient_accumulation_steps)

    def _resume(self, run: TrainingRun, folder: Path) -> int:
        if not (folder / STATE_NAME).exists():
            raise StateError(f"{folder} has no {STATE_NAME}, so the data cannot resume. Use another checkpoint.")
        run.load(json.loads((folder / STATE_NAME).read_bytes()))
        return transformers.TrainerState.load_from_json(str(folder / "trainer_state.json")).global_step

    def _set_batch_shape(self, run: TrainingRun) -> None:
        arguments = self.args
        if self.is_deepspeed_enabled:
            run.refuse_ramp("DeepSpeed fixes its accumulation at the start")
        if self.is_deepspeed_enabled and arguments.gradient_accumulation_steps != run.accumulation:
            raise ConfigError(
                "DeepSpeed has already taken its accumulation from the arguments: set "
                f"gradient_accumulation_steps={run.accumulation} and per_device_train_batch_size={run.batch_size}"
            )
        arguments.gradient_accumulation_steps = int(run.accumulation)
        arguments.per_device_train_batch_size = self._train_batch_size = run.batch_size

    @property
    def _running(self) -> TrainingRun:
        assert self._run is not None
        return self._run

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Work out the run's length. The stock Trainer would take every pass to be as long as the first."""
        _, _, num_examples, _, rows_per_update, num_batches, _ = super().set_initial_training_values(args, dataloader)
        run = self._running
        epoch, epochs = run.dataset.epoch, args.num_train_epochs
        updates_left = run.updates.num_left
        asks_for_epochs = epochs not in (1, _DEFAULT_EPOCHS) and args.max_steps <= 0
        if run.is_trained_on_once(asks_for_epochs):
            if asks_for_epochs:
                log.warning("num_train_epochs=%s has no effect on a stream of `steps` or `num_tokens`", epochs)
            stop_epoch = epoch + 1
            total = self._updates_done + (updates_left if epochs >= 1 else ceil(epochs * updates_left))
            last_update = self._updates_done + updates_left
        elif args.max_steps > 0:
            stop_epoch = sys.maxsize
            last_update = total = args.max_steps
        else:
            stop_epoch = ceil(epochs)
            lengths = [ceil(run.updates_in(own) * min(1, epochs - own)) for own in range(epoch, stop_epoch)]
            last_update = total = self._updates_done - run.updates.num_done + sum(lengths)
        total = args.max_steps if args.max_steps > 0 else total  # the learning rate's schedule, which may be longer
        self._ending.last_update = min(last_update, total)
        updates = max(1, run.updates_in(epoch))
        mean_accumulation = run.updates.num_batches / updates if run.has_ramp else run.accumulation
        num_rows = round(total * mean_accumulation) * (rows_per_update // int(run.accumulation))
        return stop_epoch, updates, num_examples, num_rows, rows_per_update, num_batches, total

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        """Return the epoch to start in, and leave it to `_run_epoch` to say how far into it."""
        super()._init_training_state(*args, **options)
        return self._running.dataset.epoch, 0

    def _run_epoch(self, *, epoch: int, **options: Any) -> None:  # type: ignore[override]
        run = self._running
        if self.state.global_step >= self._ending.last_update:
            self.control.should_training_stop = True
            return
        run.set_epoch(epoch)
        updates = run.updates
        if not updates.batches_left:  # the checkpoint was saved as this pass ended
            self._load_rng_state(options["resume_from_checkpoint"])
            return
        is_resumed = options["resume_from_checkpoint"] is not None and not self.args.ignore_data_skip
        done = updates.batches_done if is_resumed else 0
        self._next_batch, self._batches_uncounted = updates.batches_done, updates.batches_done - done
        self.args.gradient_accumulation_steps = size = int(run.accumulation)
        options["steps_trained_in_current_epoch"] = done
        options["steps_in_epoch"] = done + updates.batches_left
        options["num_update_steps_per_epoch"] = done // size + updates.num_left
        self._isolate_model()
        super()._run_epoch(epoch=epoch, **options)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Draw the batches of one update. On a ramp, set the accumulation to their number first."""
        run = self._run
        if run and run.has_ramp:
            size = run.updates.accumulation(self._next_batch)
            num_batches = int(size) - self._next_batch % size
            first_batch = self._next_batch - self._batches_uncounted
            self.args.gradient_accumulation_steps = Accumulation(num_batches, first_batch, run.updates)
            self._next_batch += num_batches
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        """Gather the data's figures when the loss is gathered, since one rank may call `log` alone."""
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self._data_figures = self._running.data_log.report()
        super()._maybe_log_save_evaluate(*args, **options)

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        logs.update(self._data_figures)
        self._data_figures = {}
        super().log(logs, *args, **options)

    def _isolate_model(self) -> None:
        """Isolate the model just before its first batch, since only then is it sharded and on its device."""
        if self._must_isolate and self.model is not None:
            with self.accelerator.autocast():
                self._isolate(self.model)
            self._must_isolate = False

    def _isolate(self, model: torch.nn.Module) -> None:
        isolate_all(model)

    def _packed_loader(self, dataset: PackedDataset) -> Any:
        args = self.args
        if args.n_gpu > 1:
            raise ConfigError("DataParallel cannot split a packed batch: launch one process for each GPU with torchrun")
        self._refuse_leaks(dataset)
        self._must_isolate |= self._may_isolate and needs_isolation(dataset)
        # The ranks of one copy of the model are neighbours, in accelerate's mesh and in DeepSpeed's.
        distributed = getattr(getattr(self.model, "config", None), "distributed_config", None)
        pipeline = getattr(distributed, "pp_size", 1)
        ranks_per_copy = self.get_tp_size() * self.get_cp_size() * self.get_sp_size() * (pipeline or 1)
        require_position(dataset, args.process_index // ranks_per_copy, args.world_size // ranks_per_copy)
        return dataset.loader(args.dataloader_num_workers, pin_memory=args.dataloader_pin_memory)

    def _refuse_leaks(self, dataset: PackedDataset) -> None:
        if self.get_sp_size() > 1:
            raise ConfigError("DeepSpeed's sequence parallelism needs a DataLoader of its own: leave `sp_size` at 1")
        if not playhead_of(dataset).setup.isolates_segments:
            return
        is_prompt_tuned = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        if self.get_cp_size() > 1 or is_prompt_tuned:
            cause = "prompt tuning" if is_prompt_tuned else "context parallelism"
            raise ConfigError(
                f"{cause} ignores the boundaries in a row, so packed documents would see each other. "
                'Use the packing "none", or accept that with the objective\'s `isolate: false`.'
            )

    def get_train_dataloader(self) -> Any:
        if self._run is None:
            return Batches(self._packed_loader(self.train_dataset))
        return TrainingBatches(self._packed_loader(self.train_dataset), self._run, lambda: self.state.global_step)

    def get_resumed_dataloader(self, dataloader: Any, *_: Any, **__: Any) -> Any:
        return dataloader

    def _get_dataloader(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if isinstance(dataset, PackedDataset):
            return Batches(self._packed_loader(dataset))
        return super()._get_dataloader(dataset, *args, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        saved = self._running.save(self.state.global_step)
        if self.args.should_save:  # first, since saving ends by deleting older checkpoints
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_NAME).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Count an update's targets. Return None in evaluation, where each batch's mean is weighted later."""
        found: Any = super()._get_num_items_in_batch(batch_samples, device) if self._sums is None else None
        return found if found is None else torch.as_tensor(found).clamp(min=1)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        num_targets = getattr(inputs, "num_targets", 0)
        self._batches_to_evaluate -= 1
        self._isolate_model()
        loss, logits, labels = super().prediction_step(model, inputs, *args, **options)
        self._note_loss(loss, num_targets)
        return loss, logits, labels

    def _note_loss(self, loss: torch.Tensor | None, count: int) -> None:
        """Add a loss that is the mean of `count` terms to the evaluation's."""
        if count and loss is not None and self._sums is not None:
            self._sums += torch.stack([loss * count, torch.full_like(loss, count)])

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """Evaluate with a loss that is the mean over targets, and leave out the last step's empty rows."""
        evaluate = partial(super().evaluation_loop, dataloader, *args, **options)
        if not isinstance(dataloader, Batches):
            return evaluate()
        compute_metrics, self._sums = self.compute_metrics, torch.zeros(2, device=self.args.device)
        self._batches_to_evaluate = len(dataloader)
        if compute_metrics:
            self.compute_metrics = partial(self._compute_metrics, compute_metrics)
        try:
            output = evaluate()
            loss, num_targets = self.accelerator.reduce(self._sums, "sum").tolist()
        finally:
            self.compute_metrics, self._sums = compute_metrics, None
        if num_targets and output.metrics is not None:
            output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / num_targets
        predictions, labels = _examples(output.predictions, output.label_ids)
        return output._replace(predictions=predictions, label_ids=labels)

    def _compute_metrics(self, compute_metrics: Callable[..., Any], found: Any, **options: Any) -> Any:
        found.predictions, found.label_ids = _examples(found.predictions, found.label_ids)
        found.elements = (found.predictions, found.label_ids, *found.elements[2:])
        if "compute_result" in options:  # Trainer would ask accelerate, which does not know this loader
            options["compute_result"] = not self._batches_to_evaluate
        return compute_metrics(found, **options)


def _examples(predictions: Any, labels: Any) -> tuple[Any, Any]:
    """Drop the empty rows where each row has one label. Labels by token already mark what to ignore."""
    if getattr(labels, "ndim", 0) != 1 or not hasattr(predictions, "ndim"):
        return predictions, labels
    return predictions[labels != -100], labels[labels != -100]


class _StopAtTheEnd(transformers.TrainerCallback):
    """This callback stops at the stream's end, so that a run short of `max_steps` gets its last checkpoint too."""

    last_update = 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self.last_update:
            control.should_training_stop = True
            control.should_save = control.should_save or args.save_strategy == "steps"


class _SaveTogetherOnSigterm(transformers.TrainerCallback):
    """This callback has all ranks save between updates. Under the stock one, each saves when its own timer fires."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        manager = self._stock.jit_manager
        asking = torch.tensor(int(manager.is_checkpoint_requested), device=args.device)
        if self._stock.trainer.accelerator.reduce(asking, "sum").item():
            control.should_save = False
            control.should_training_stop = True
            manager.execute_jit_checkpoint()

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stock.on_train_end(args, state, control)
