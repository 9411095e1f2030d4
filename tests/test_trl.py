"""Our DPOTrainer and RewardTrainer give what TRL's own give on the same pairs, and resume as our Trainer does."""

import json
import re

import datasets
import peft
import pytest
import torch
import yaml
from helpers import ROOT, dataset, torchrun, write_jsonl
from stock_trl import compare, made_up_pairs, packed, tiny_model, tokenizer_of_bytes, trainer_of

from streampack import ConfigError, isolate
from streampack.integrations.trl import DPOTrainer, RewardTrainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAIRS = made_up_pairs(13)
SHARED = {"share_prompt": True, "dense_mask": False}


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_of_bytes()


@pytest.mark.parametrize("objective", [{}, SHARED], ids=["apart", "shared"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DPOTrainer, {"loss_type": "sigmoid"}),
        (DPOTrainer, {"loss_type": "ipo"}),
        (DPOTrainer, {"loss_type": "apo_zero", "ld_alpha": 0.5, "use_weighting": True}),
        (RewardTrainer, {"center_rewards_coefficient": 0.1}),
    ],
)
def test_loss_metrics_and_gradients_are_those_of_trl(tokenizer, kind, options, objective):
    compare(kind, PAIRS, tokenizer, objective, options=options)


def test_two_ranks_with_unequal_numbers_of_pairs():
    assert len(json.loads(torchrun(2, ROOT / "tests/stock_trl.py").splitlines()[-1])) == 2


@pytest.mark.parametrize("kind", [DPOTrainer, RewardTrainer])
def test_lora_under_a_dense_mask_and_a_sliding_window(tokenizer, kind):
    lora = peft.LoraConfig(task_type="CAUSAL_LM" if kind is DPOTrainer else "SEQ_CLS", target_modules=["v_proj"])
    compare(kind, PAIRS, tokenizer, {"share_prompt": True}, model={"family": "mistral", "sliding_window": 9}, lora=lora)


def test_the_records_may_bring_the_references_values(tokenizer):
    compare(DPOTrainer, PAIRS, tokenizer, options={"precompute_ref_log_probs": True})


def test_experts_are_balanced_over_the_conversations(tokenizer, tmp_path):
    data = packed(PAIRS[:2], tokenizer, SHARED, seq_len=512, global_batch_size=1)
    experts = {"family": "mixtral", "num_local_experts": 4}
    found = trainer_of(DPOTrainer, tokenizer, tmp_path, model=experts, train_dataset=data).evaluate(data)
    chats = [pair["prompt"] + pair[side] for pair in PAIRS[:2] for side in ("chosen", "rejected")]
    padded = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    expected = tiny_model(tokenizer, **experts)(**padded, output_router_logits=True).aux_loss
    assert found["eval_aux_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_model_may_be_isolated_already(tokenizer, monkeypatch):
    monkeypatch.setattr("stock_trl.tiny_model", lambda *given, **more: isolate(tiny_model(*given, **more)))
    compare(DPOTrainer, PAIRS, tokenizer, SHARED)


@pytest.mark.parametrize("kind", [DPOTrainer, RewardTrainer])
def test_a_resumed_run_ends_with_the_same_weights(tokenizer, tmp_path, kind):
    def weights(checkpoint):
        options = {"save_strategy": "steps", "save_steps": 1}
        data = packed(PAIRS, tokenizer, SHARED, global_batch_size=2)
        trainer = trainer_of(kind, tokenizer, tmp_path, options, train_dataset=data)
        trainer.train(checkpoint)
        assert trainer.state.global_step > 1
        return trainer.model.state_dict()

    torch.testing.assert_close(weights(None), weights(str(tmp_path / "checkpoint-1")), rtol=0, atol=0)


def test_the_guide_saves_a_trained_model(tokenizer, tmp_path, monkeypatch):
    guide = (ROOT / "docs/tutorials/dpo.md").read_text()
    record, script = (re.search(rf"```{language}\n(.*?)```", guide, re.S)[1] for language in ("json", "python"))
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data/preferences.jsonl", [json.loads(record)] * 8)
    for part in (tokenizer, before := tiny_model(tokenizer)):
        part.save_pretrained("checkpoints/chat/final")
    config = yaml.safe_load((ROOT / "configs/preference.yaml").read_text())
    (tmp_path / "configs").mkdir()
    small = {"seq_len": 128, "tokenizer": str(tmp_path / "checkpoints/chat/final")}
    (tmp_path / "configs/preference.yaml").write_text(yaml.safe_dump(config | small))
    exec(script, {})
    assert not type(before).from_pretrained("checkpoints/dpo/final").lm_head.weight.equal(before.lm_head.weight)


def test_what_cannot_be_honoured_is_an_error(tokenizer, tmp_path):
    def make(options=(), **given):
        given = {"train_dataset": packed(PAIRS, tokenizer), **given}
        return trainer_of(DPOTrainer, tokenizer, tmp_path, options, **given)

    with pytest.raises(ConfigError, match=r"max_length=64.*seq_len"):
        make({"max_length": 64})
    with pytest.raises(ConfigError, match="compute_metrics"):
        make(compute_metrics=dict)
    with pytest.raises(ConfigError, match="objective: preference"):
        make(train_dataset=dataset(["a text"]))
    with pytest.raises(ConfigError, match="objective: preference"):
        make().evaluate(datasets.Dataset.from_list(PAIRS))
    with pytest.raises(ConfigError, match="both fields"):
        make({"precompute_ref_log_probs": True}).train()
    with pytest.raises(ConfigError, match="no predictions"):
        make().predict(packed(PAIRS, tokenizer))
