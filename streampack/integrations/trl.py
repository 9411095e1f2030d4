"""These subclasses of TRL's trainers take PackedDatasets of pairs.

They run the packed rows, and give TRL's own code a stand-in for the model that returns the results in its shape.
"""

from collections import defaultdict
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import datasets
import torch
import transformers
import trl
from torch import Tensor
from torch.nn.functional import pad

from streampack.dataset import PackedDataset, playhead_of
from streampack.errors import ConfigError
from streampack.integrations.pairs import Pairs
from streampack.integrations.transformers import Trainer
from streampack.isolation.models import backbone_of, isolate_backbone
from streampack.objectives import Preference

# These settings are for TRL's own preparation of data. Each has its counterpart among the dataset's.
_COUNTERPARTS = {
    "max_length": "`seq_len`",
    "truncation_mode": "the packing's `overflow`",
    "chat_template_path": "the objective's `template`",
    "eos_token": "`eos`",
}
_REFUSED = {
    "data_collator": "a PackedDataset makes its own batches",
    "compute_metrics": "packed pairs give no logits to compute them from",
    "preprocess_logits_for_metrics": "packed pairs give no logits",
}
_REFERENCE_VALUES = ("ref_chosen_logps", "ref_rejected_logps")
_TOKEN_VALUES = ("log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
# These metrics are means over the tokens of the chosen answers, the rejected ones or both. The rest are over pairs.
_TOKEN_METRICS = {"entropy": [0, 1], "logits/chosen": [0], "mean_token_accuracy": [0], "logits/rejected": [1]}
_EXTREME_METRICS = {"min_reward": min, "max_reward": max, "num_tokens": max}


class _PairTrainer(Trainer):
    """This is what both trainers share. It stands before TRL's class."""

    loss_is_scaled_for_ga: Any = True
    evaluate = transformers.Trainer.evaluate  # TRL's only prepares the dataset first
    _trained_output: str  # the one of `_outputs` that has a gradient
    _metrics: Any  # TRL's lists of values, by mode and name

    def __init__(self, *args: Any, train_dataset: PackedDataset, **options: Any) -> None:
        _require_pairs(train_dataset)
        for name, cause in _REFUSED.items():
            if options.get(name) is not None:
                raise ConfigError(f"`{name}` cannot be used, since {cause}: leave it out")
        placeholder = datasets.Dataset.from_dict({"prompt": [""]})  # TRL accepts no other class
        super().__init__(*args, train_dataset=placeholder, isolate=True, **options)
        self.train_dataset = train_dataset
        self._batch_metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)  # each value with its weight

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, name: str) -> Any:
        """Prepare nothing, and refuse the settings that say how to."""
        for setting, counterpart in _COUNTERPARTS.items():
            value = getattr(args, setting, None)
            if value not in (None, getattr(type(args), setting, None)):
                raise ConfigError(f"{setting}={value!r} cannot act on a PackedDataset: give the dataset {counterpart}")
        if name != "train":
            _require_pairs(dataset)
        return dataset

    def _get_dataloader(self, dataset: Any, *args: Any, **options: Any) -> Any:
        _require_pairs(dataset)
        return super()._get_dataloader(dataset, *args, **options)

    def _packed_loader(self, dataset: PackedDataset) -> Any:
        loader = super()._packed_loader(dataset)
        self._must_isolate = True  # even a row of one pair has two answers
        return loader

    def _isolate(self, model: torch.nn.Module) -> None:
        isolate_backbone(model)
        if (reference := getattr(self, "ref_model", None)) is not None:
            isolate_backbone(reference)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Move a batch without rebuilding it, which would lose its pairs."""
        return inputs.to(self.args.device)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        own = torch.tensor(sum(batch.num_pairs for batch in batch_samples), device=device)
        return self.accelerator.gather(own).sum().clamp(min=1)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return TRL's loss on all ranks' batches, weighed by their share of the update's pairs."""
        pairs = Pairs(inputs, self.accelerator)
        mode = "train" if model.training else "eval"
        if pairs.count:
            logged, self._metrics[mode] = self._metrics[mode], defaultdict(list)
            stand_in: Any = partial(self._outputs, model, pairs)
            loss = super().compute_loss(stand_in, self._trl_inputs(pairs))
            self._note_metrics(self._metrics[mode], pairs)
            self._metrics[mode] = logged
        else:  # the last batches of a pass may be empty, and ranks still exchange gradients after them
            loss = getattr(self._outputs(model, pairs), self._trained_output).sum()
        if mode == "train" and self.accelerator.sync_gradients:
            self._merge_metrics(mode)
        if num_items_in_batch is not None:
            loss = loss * pairs.count / num_items_in_batch
        return (loss, None) if return_outputs else loss

    def _trl_inputs(self, pairs: Pairs) -> dict[str, Tensor]:
        """Return what TRL's loss reads of a batch. It only sums the mask, to count this rank's tokens."""
        return {"attention_mask": pairs.lengths}

    def _outputs(self, model: Any, pairs: Pairs, **asked: Any) -> SimpleNamespace:
        """Run the packed rows, and return what TRL's loss reads."""
        raise NotImplementedError

    def _note_metrics(self, metrics: dict[str, list[float]], pairs: Pairs) -> None:
        num_tokens = pairs.is_target.view(2, -1).sum(dim=1).tolist()
        for name, (value,) in metrics.items():
            weight = sum(num_tokens[side] for side in _TOKEN_METRICS[name]) if name in _TOKEN_METRICS else pairs.count
            self._batch_metrics[name].append((value, weight))

    def _merge_metrics(self, mode: str) -> None:
        """Give TRL's log the metrics of an update or an evaluation, as if that had been one batch."""
        for name, found in self._batch_metrics.items():
            values, weights = zip(*found, strict=True)
            merged = _EXTREME_METRICS[name](values) if name in _EXTREME_METRICS else fmean(values, weights)
            earlier = [] if name == "num_tokens" else self._metrics[mode][name]  # which is a running total
            self._metrics[mode][name] = [*earlier, merged]
        self._batch_metrics.clear()

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        self._isolate_model()
        with torch.no_grad(), self.compute_loss_context_manager():
            loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self._note_loss(loss, inputs.num_pairs)
        return loss, None, None

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        output = super().evaluation_loop(*args, **options)
        self._merge_metrics("eval")
        return output

    def predict(self, *args: Any, **options: Any) -> Any:
        raise ConfigError("packed pairs give no predictions: call `evaluate`, or run the model on the texts")


class DPOTrainer(_PairTrainer, trl.DPOTrainer):
    """This is TRL's DPOTrainer for a PackedDataset with `objective: preference`, which also sets the batch size."""

    _trained_output = "log_probs"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._has_reference_values = self.precompute_ref_logps
        self.precompute_ref_logps = True  # so that TRL's loss reads them from its inputs

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _trl_inputs(self, pairs: Pairs) -> dict[str, Tensor]:
        mask = pad(pairs.is_target.long(), (1, 0))  # TRL shifts it by one
        inputs = {**super()._trl_inputs(pairs), "input_ids": mask, "completion_mask": mask}
        if not self._has_reference_values:
            reference = partial(self._outputs, self.model if self.ref_model is None else self.ref_model, pairs)
            return inputs | dict(zip(_REFERENCE_VALUES, self.compute_ref_log_probs(reference, inputs), strict=True))
        given = pairs.values(*_REFERENCE_VALUES)
        if len(given) < len(_REFERENCE_VALUES):
            raise ConfigError(
                "`precompute_ref_log_probs` cannot add to a stream, and these pairs have no `ref_chosen_logps` and "
                "`ref_rejected_logps` of their own. Give each record both fields, or leave the option out."
            )
        return inputs | given

    def _outputs(self, model: Any, pairs: Pairs, **asked: Any) -> SimpleNamespace:
        is_target = pairs.targets > 0
        targets = pad(pairs.targets[is_target], (0, 1), value=1)[None]  # with a spare, so that there is always one
        routing = {name: asked[name] for name in asked.keys() & {"output_router_logits"}}
        labels = pairs.ids[targets]
        with pairs.through(model, targets - 1, **routing):
            found = model(input_ids=labels, shift_labels=labels, fused_lm_head=True, **routing)
        outputs = SimpleNamespace(aux_loss=found.aux_loss)
        for name in _TOKEN_VALUES:
            if (values := getattr(found, name)) is not None:
                own = values.new_zeros(is_target.shape).masked_scatter(is_target.to(values.device), values[0, :-1])
                setattr(outputs, name, pairs.answers(own.to(is_target.device)))
        return outputs


class RewardTrainer(_PairTrainer, trl.RewardTrainer):
    """This is TRL's RewardTrainer for a PackedDataset with `objective: preference`, which also sets the batch size."""

    _trained_output = "logits"

    def _trl_inputs(self, pairs: Pairs) -> dict[str, Tensor]:
        return super()._trl_inputs(pairs) | pairs.values("margin")

    def _outputs(self, model: Any, pairs: Pairs, **asked: Any) -> SimpleNamespace:
        # A model scores the last token that is not its padding token, which may also be the one that ends a turn.
        pad_id = backbone_of(model).config.get_text_config().pad_token_id
        places = torch.arange(len(pairs.ids), device=pairs.ids.device)
        scored = places.where(pairs.ids != pad_id, 0).cummax(dim=0).values[pairs.last_tokens]
        rows = pad(scored.flatten(), (0, 1))[:, None]  # with a spare, so that there is always one
        with pairs.through(model, rows):
            rewards = model(input_ids=pairs.ids[rows]).logits[:-1]
        return SimpleNamespace(logits=pairs.gather(rewards.view(*scored.shape, 1).to(scored.device)))


def _require_pairs(dataset: Any) -> None:
    if not isinstance(dataset, PackedDataset) or not isinstance(
        playhead_of(dataset).setup.config.objective, Preference
    ):
        raise ConfigError(
            f"this trainer takes a PackedDataset with `objective: preference`, unlike this {type(dataset).__name__}"
        )
