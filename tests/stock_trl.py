"""Train with our trainers and with TRL's own on the same pairs in each update. Under torchrun, do so on each rank."""

import json
import os
import random
import tempfile

import datasets
import tokenizers
import torch
import transformers
import trl
from helpers import WORDS

from streampack import PackedDataset
from streampack.integrations.trl import DPOTrainer, RewardTrainer

TEMPLATE = (
    "{% for message in messages %}{{ '<s>' + message.role + '\n' + message.content + '</s>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)
QUIET = {"report_to": [], "use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
TRAINING = {"optim": "sgd", "learning_rate": 1e-3, "max_grad_norm": 0, "logging_steps": 1, "num_train_epochs": 1}
TIMES = ("runtime", "per_second", "preparation_time", "epoch", "total_flos", "learning_rate")


def tokenizer_of_bytes():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE)


def made_up_pairs(count):
    draw = random.Random(0)

    def turn(role):
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(1, 3)))}]

    return [
        {"prompt": turn("user"), "chosen": turn("assistant"), "rejected": turn("assistant"), "margin": draw.random()}
        for _ in range(count)
    ]


def tiny_model(tokenizer, is_reward=False, seed=0, family="llama", **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_labels": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **heads, **settings)
    torch.manual_seed(seed)
    task = transformers.AutoModelForSequenceClassification if is_reward else transformers.AutoModelForCausalLM
    return task.from_config(config)


def packed(records, tokenizer, objective=(), **settings):
    shape = {"seq_len": 160, "batch_size": 1, "global_batch_size": 4, "threads": 0, **settings}
    objective = {"kind": "preference", **dict(objective)}
    return PackedDataset.from_records(records, tokenizer=tokenizer, objective=objective, **shape)


def trainer_of(kind, tokenizer, folder, options=(), model=(), lora=None, **given):
    is_reward = issubclass(kind, trl.RewardTrainer)
    options = {**QUIET, **TRAINING, "max_length": None, **dict(options)}
    if not is_reward and not lora and not options.get("precompute_ref_log_probs"):
        given["ref_model"] = tiny_model(tokenizer, seed=1, **dict(model))
    arguments = (trl.RewardConfig if is_reward else trl.DPOConfig)(str(folder), **options)
    policy = tiny_model(tokenizer, is_reward, **dict(model))
    trainer = kind(policy, args=arguments, processing_class=tokenizer, peft_config=lora, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.found = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.found.append(torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None]))


def run(trainer):
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    trainer.evaluate()
    lines = [
        {name: value for name, value in line.items() if not name.endswith(TIMES) and not name.startswith("data/")}
        for line in trainer.state.log_history
    ]
    return lines, gradients.found


def numbers_by_step(dataset):
    """Each record carries its number as a reference log-probability."""
    steps = {}
    for batch in dataset:
        numbers = batch.pair_values["ref_chosen_logps"].neg().int().tolist() if batch.num_pairs else []
        steps.setdefault(batch.step, []).extend(numbers)
    return list(steps.values())


def stock_batch(trainer, numbers):
    examples = [trainer.train_dataset[number] for number in numbers]
    if isinstance(trainer, trl.DPOTrainer):  # the line end after an answer's stop token has no loss in ours
        for example in examples:
            example["chosen_ids"], example["rejected_ids"] = example["chosen_ids"][:-1], example["rejected_ids"][:-1]
    return trainer.data_collator(examples)


def compare(kind, records, tokenizer, objective=(), shape=(), packed_records=None, tolerance=2e-4, **settings):
    """Assert that each line of the log and each gradient is TRL's, and return the largest gap of a gradient."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))

    def numbered(records):
        return [{**own, "ref_chosen_logps": -1.0 * n, "ref_rejected_logps": -9.0} for n, own in enumerate(records)]

    def ours(count=None, **more):
        return packed(numbered(packed_records or records)[:count], tokenizer, objective, **{**dict(shape), **more})

    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_of(kind, tokenizer, folder, train_dataset=ours(), eval_dataset=ours(5), **settings)
        our_lines, our_gradients = run(trainer)
        steps = numbers_by_step(ours(rank=0, world_size=1))
        assert sorted(number for step in steps for number in step) == list(range(len(records)))

        table = datasets.Dataset.from_list(numbered(records))
        stock_kind = trl.DPOTrainer if kind is DPOTrainer else trl.RewardTrainer
        options = dict(settings.pop("options", ()))
        is_precomputed = options.pop("precompute_ref_log_probs", False)
        stock = trainer_of(stock_kind, tokenizer, folder, options, train_dataset=table, eval_dataset=table, **settings)
        stock.precompute_ref_logps = is_precomputed  # so that it reads the records' own
        stock.get_train_dataloader = lambda: [stock_batch(stock, numbers) for numbers in steps]
        stock.get_eval_dataloader = lambda *_: [stock_batch(stock, range(5))]
        stock_lines, stock_gradients = run(stock)

    assert len(our_gradients) == len(steps) > 1
    for step, (our_line, stock_line) in enumerate(zip(our_lines, stock_lines, strict=True)):
        for name in stock_line.keys() & {"num_tokens", "eval_num_tokens"}:
            # Each rank ran TRL on the whole update, and without the line ends.
            line_ends = 2 * sum(map(len, steps[: step + 1])) if kind is DPOTrainer else 0
            assert our_line.pop(name) == stock_line.pop(name) // world_size + line_ends
        torch.testing.assert_close(our_line, stock_line, rtol=tolerance, atol=tolerance)
    gaps = [(a - b).abs().max() / b.abs().max() for a, b in zip(our_gradients, stock_gradients, strict=True)]
    assert max(gaps) < tolerance, gaps
    return float(max(gaps))


if __name__ == "__main__":
    shared = {"share_prompt": True, "dense_mask": False}
    cases = [(DPOTrainer, shared), (RewardTrainer, {})]
    found = [compare(kind, made_up_pairs(13), tokenizer_of_bytes(), objective) for kind, objective in cases]
    if os.environ["RANK"] == "0":
        print(json.dumps(found))
    torch.distributed.destroy_process_group()
