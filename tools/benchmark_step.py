#!/usr/bin/env python3
"""Time a training step, forward and backward, with and without `streampack.isolate`, on a corpus of your own.

tools/benchmark_step.py crawl.jsonl.zst wiki.jsonl.zst --models layer small
tools/benchmark_step.py wiki.jsonl.zst --models 8b-layer --seq-lens 32768 --ranks 64   # what `row_order` gains
"""

import argparse
import time
from itertools import islice
from pathlib import Path
from statistics import mean

import torch
import transformers

from streampack import PackedDataset, isolate

GPT2 = "openai-community/gpt2"
NAMES = ("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
NAMES += ("num_key_value_heads", "head_dim")
# A lone layer gets a vocabulary that costs next to nothing.
MODELS = {
    "layer": (256, 1, 512, 1376, 8, 8, 64),
    "small": (50304, 4, 256, 688, 4, 2, 64),
    "135m": (50304, 30, 576, 1536, 9, 3, 64),
    "8b-layer": (256, 1, 4096, 14336, 32, 8, 128),
    "8b-shrunk": (256, 1, 256, 1024, 1, 1, 16),  # for a CPU: the same ratio of weights to attention, at 1/256
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BOUNDARIES = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def model_of(name, attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**dict(zip(NAMES, MODELS[name], strict=True)))
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)


def step(model, batch):
    """Return the seconds that one step takes, and its loss."""
    size, labels = model.config.vocab_size, batch["labels"]
    batch = {**batch, "input_ids": batch["input_ids"] % size, "labels": labels.where(labels < 0, labels % size)}
    model.zero_grad()
    began = time.perf_counter()
    loss = model(**batch).loss
    loss.backward()
    value = loss.item()  # which waits for a GPU
    return time.perf_counter() - began, value


def compare(corpus, name, seq_len, arguments):
    """The ways take turns on each batch, so that the machine's drift falls on all alike."""
    plain = model_of(name)
    ways = {"default": (plain, ()), "isolate": (isolate(model_of(name)), ())}
    if "unisolated" in arguments.beside:
        ways["unisolated"] = (plain, BOUNDARIES)
    if "flex" in arguments.beside:
        ways["flex"] = (model_of(name, "flex_attention"), ())
    shape = {"seq_len": seq_len, "batch_size": max(1, arguments.tokens // seq_len), "steps": arguments.steps}
    dataset = PackedDataset(corpus, tokenizer=arguments.tokenizer, **shape)
    batches = [batch.to(DEVICE) for batch in dataset]
    warm_up = batches if DEVICE.type == "cuda" else []  # where each new shape may compile or tune a kernel
    results = {way: [] for way in ways}
    for batch in warm_up + batches:
        for way, (model, left_out) in ways.items():
            results[way].append(step(model, {key: value for key, value in batch.items() if key not in left_out}))
    seconds = {way: mean(took for took, _ in found[len(warm_up) :]) for way, found in results.items()}
    gap = max(abs(ours[1] - theirs[1]) for ours, theirs in zip(results["isolate"], results["default"], strict=True))
    times = ", ".join(f"{way} {took:.4g} s" for way, took in seconds.items())
    gain = seconds["default"] / seconds["isolate"]
    print(f"{name}, {Path(corpus).name}, {seq_len}: {times}; {gain:.2f}x, losses within {gap:.0e}", flush=True)


def slowest_over_mean(corpus, name, seq_len, arguments):
    """Time each rank's row twice, in steps that are spread over the first 64."""
    model = isolate(model_of(name))
    for row_order in ("stream", "balanced"):
        shape = {"seq_len": seq_len, "batch_size": 1, "global_batch_size": arguments.ranks, "steps": 64}
        dataset = PackedDataset(corpus, tokenizer=arguments.tokenizer, row_order=row_order, **shape)
        rows = [batch.to(DEVICE) for batch in dataset if batch.step % (64 // arguments.steps) == 0]
        for row in islice(rows, 3):
            step(model, row)
        rounds = torch.tensor([[step(model, row)[0] for row in rows] for _ in range(2)])
        seconds = rounds.amin(dim=0).view(-1, arguments.ranks)  # else the slowest rank is the noisiest
        squares = torch.tensor([float(row["cu_seq_lens_q"].diff().double().square().sum()) for row in rows])
        modelled = (seq_len + squares / 53_000).view_as(seconds)
        timed, expected = (float(costs.amax(dim=1).mean() / costs.mean()) for costs in (seconds, modelled))
        likeness = float(torch.corrcoef(torch.stack([seconds.flatten(), modelled.flatten()]))[0, 1])
        print(f"{row_order}: timed {timed:.3f}, modelled {expected:.3f}, correlation {likeness:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["layer"])
    parser.add_argument("--seq-lens", nargs="+", type=int, default=[512, 2048, 8192, 16384])
    parser.add_argument("--tokens", type=int, default=2048, help="in a batch, unless one row has more")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--beside", nargs="+", choices=["unisolated", "flex"], default=[], help="more ways to time")
    parser.add_argument("--ranks", type=int, help="time the slowest of this many ranks, over their mean")
    parser.add_argument("--tokenizer", default=GPT2)
    arguments = parser.parse_args()
    for name in arguments.models:
        for corpus in arguments.corpora:
            for seq_len in arguments.seq_lens:
                (slowest_over_mean if arguments.ranks else compare)(corpus, name, seq_len, arguments)
