#!/usr/bin/env python3
"""Compare DPO's pairs a second, packed and with TRL's own padded batches of 8, on pairs of your own.

tools/benchmark_pairs.py pairs.json   # a list of records in TRL's conversational layout, or in ShareGPT's
"""

import argparse
import copy
import json
import random
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import datasets
import torch
import transformers
import trl

from streampack import PackedDataset
from streampack.integrations.trl import DPOTrainer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
NAMES += ("num_key_value_heads",)
# The output layer is about a fifth of the weights of each.
MODELS = {"small": (4096, 8, 192, 512, 3, 1), "135m": (49152, 30, 576, 1536, 9, 3)}
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
SIDES = ("chosen", "rejected")
HAS_GPU = torch.cuda.is_available()
OBJECTIVES = {"packed": {}, "share_prompt": {"share_prompt": True, "dense_mask": False}}


def in_trl_layout(record):
    if "conversations" not in record:
        return {name: record[name] for name in ("prompt", *SIDES)}
    turns = {"prompt": record["conversations"], **{side: [record[side]] for side in SIDES}}
    return {
        name: [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in own] for name, own in turns.items()
    }


def tokenizer_for(records, vocab_size):
    """A small model needs a small vocabulary, which is learnt from the pairs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    if vocab_size >= len(tokenizer):
        return tokenizer
    texts = [message["content"] for record in records for messages in record.values() for message in messages]
    return tokenizer.train_new_from_iterator(texts, vocab_size, show_progress=False)


def sample(records, tokenizer, count):
    """Draw pairs that TRL's default length leaves whole, so that every way trains on the same tokens."""

    def length(record, side):
        return len(tokenizer.apply_chat_template(record["prompt"] + record[side])["input_ids"])

    fitting = [record for record in records if max(length(record, side) for side in SIDES) <= trl.DPOConfig.max_length]
    random.Random(0).shuffle(fitting)
    return list(islice(cycle(fitting), count))


def timed(way, model, records, tokenizer, seq_len):
    """Return the seconds of one pass of training, by the clock and on the CPU."""
    if way == "trl":
        kind, data = trl.DPOTrainer, datasets.Dataset.from_list(records)
    else:
        objective = {"kind": "preference", **OBJECTIVES[way]}
        shape = {
            "seq_len": seq_len,
            "batch_size": 1,
            "global_batch_size": 1,
            "packing": {"kind": "best_fit", "overflow": "error"},
        }
        kind, data = DPOTrainer, PackedDataset.from_records(records, tokenizer=tokenizer, objective=objective, **shape)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        device = {"use_cpu": not HAS_GPU, "bf16": HAS_GPU}
        arguments = trl.DPOConfig(folder, per_device_train_batch_size=8, num_train_epochs=1, **quiet, **device)
        models = copy.deepcopy(model), copy.deepcopy(model)
        trainer = kind(*models, args=arguments, train_dataset=data, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        began, cpu_began = time.perf_counter(), time.process_time()
        trainer.train()
        return time.perf_counter() - began, time.process_time() - cpu_began


def main(arguments):
    datasets.disable_progress_bars()
    config = transformers.LlamaConfig(
        **dict(zip(NAMES, MODELS[arguments.model], strict=True)), tie_word_embeddings=True
    )
    records = [in_trl_layout(record) for record in json.loads(Path(arguments.pairs).read_bytes())]
    tokenizer = tokenizer_for(records, config.vocab_size)
    records = sample(records, tokenizer, arguments.count)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    print(f"The output layer is {model.lm_head.weight.numel() / model.num_parameters():.0%} of the weights.")
    for _ in range(arguments.rounds):  # the ways take turns, so that the machine's drift falls on all alike
        times = {}
        for way in ("trl", *OBJECTIVES):
            seconds, cpu_seconds = times[way] = timed(way, model, records, tokenizer, arguments.seq_len)
            gain, cpu_gain = times["trl"][0] / seconds, times["trl"][1] / cpu_seconds
            gains = f"{gain:.2f}x, and {cpu_gain:.2f}x by its {cpu_seconds:.0f} s of CPU time"
            print(f"{way}: {len(records) / seconds:.3g} pairs/s, {gains}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs")
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--count", type=int, default=24, help="of pairs in a round; a short file repeats")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args())
