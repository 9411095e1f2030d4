"""Corpora to test on, and the checks of the promises that every packing, objective and format goes through."""

import hashlib
import json
import random
import socket
import subprocess
import sys
import zlib
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from launching import launched

from streampack import PackedDataset, testing
from streampack.cli import main
from streampack.testing import check_resume_at_every_batch, global_rows, plain, rows_of  # noqa: F401

ROOT = Path(__file__).resolve().parent.parent
BOS, EOS, PAD, MASK = 256, 257, 258, 259
GPT2, BERT, ROBERTA = "openai-community/gpt2", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
MODERNBERT, SMOLLM2 = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
XLMR, T5 = "FacebookAI/xlm-roberta-base", "google-t5/t5-small"
WORDS = "the a river stone walks under bright quiet engines of morning café 日本 unbelievable tokenizers we it".split()
needs_h5py = pytest.mark.skipif(sys.version_info >= (3, 15), reason="h5py has no build for this Python")


def make_texts(count, longest=40, seed=0):
    """Distinct texts. Only `random()` is promised to be the same in every Python."""
    draw = random.Random(seed).random

    def word():
        return WORDS[int(draw() * len(WORDS))] + (". The" if draw() < 0.1 else "")

    return [f"{number}: " + " ".join(word() for _ in range(1 + int(draw() * longest))) for number in range(count)]


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = ({"id": n, "text": r} if isinstance(r, str) else r for n, r in enumerate(records))
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def make_shards(folder, records, *flags):
    raw = write_jsonl(folder / "raw.jsonl", records)
    assert cli("shard", raw, "--output", folder / "shards", "--workers", 1, *flags) == 0
    return folder / "shards"


def python(*arguments, timeout=240, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def one_node(num_ranks):
    return ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", num_ranks]


def fresh_torchrun(num_ranks, *arguments, **options):
    """Each rank is a new interpreter, with its own imports, hash seed and exit."""
    return python("-m", "torch.distributed.run", *one_node(num_ranks), *arguments, **options)


def torchrun(num_ranks, *arguments, timeout=240):
    with TemporaryDirectory() as folder, launched([*one_node(num_ranks), *arguments], Path(folder)) as launcher:
        launcher.join(timeout)
        assert launcher.exitcode == 0, Path(folder, "stderr").read_text()[-4000:]
        return Path(folder, "stdout").read_text()


def dataset(source, **settings):
    settings = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 2, "threads": 0, **settings}
    is_records = isinstance(source, list) and not isinstance(source[0], Path)
    return PackedDataset.from_records(source, **settings) if is_records else PackedDataset(source, **settings)


def documents(source, **settings):
    """The texts that one pass delivers, by way of the byte tokenizer."""
    settings = {"shuffle": False, "seq_len": 4096, "batch_size": 1, **settings}
    ids = [token for batch in dataset(source, **settings) for token in batch["input_ids"][~batch.padding_mask].tolist()]
    return [bytes(text).decode() for is_text, text in groupby(ids, lambda token: token < BOS) if is_text]


PICTURED = ["aaaaa", "bbbb", "c", "dddddddddd", "ee"]


def picture(texts=PICTURED, seq_len=10, **settings):
    """The rows of a pass, as docs/reference/packing.md draws them."""
    marks = {BOS: "[", EOS: "]", PAD: "_"}
    batches = dataset(texts, seq_len=seq_len, **{"batch_size": 1, "shuffle": False, **settings})
    rows = [row for batch in batches for row in batch.original_ids.tolist()]
    return ["".join(marks.get(token) or chr(token) for token in row) for row in rows]


def digest(batches):
    return hashlib.sha256(json.dumps(global_rows([batches])).encode()).hexdigest()[:16]


def through_json(state):
    return json.loads(json.dumps(state))


def check_promises(source, **settings):
    return testing.check_promises(partial(dataset, source), **settings)


def counting_documents(lengths):
    """Documents of consecutive integers, in which any loss or repeat shows."""
    numbers = iter(range(10, 10 + sum(lengths)))
    return [list(islice(numbers, length)) for length in lengths]


class Integers:
    """A tokenizer for those."""

    vocab_size = 1 << 20

    def __init__(self):
        self.special_tokens = {"<pad>": 0, "<bos>": 1, "<eos>": 2, "<mask>": 3}

    def encode(self, text):
        return [10 + byte for byte in text.encode()]

    def decode(self, ids):
        return " ".join(map(str, ids))


def write_id_files(folder, id_lists, num_files):
    for number in range(num_files):
        write_jsonl(folder / f"{number}.jsonl", [{"input_ids": ids} for ids in id_lists[number::num_files]])
    return folder


def tokens_of(rows):
    return sorted(token for row in rows for token in row[2] if token >= 10)


def segments_of(batch):
    """(row, slice) for each segment that is not padding."""
    for row, (numbers, is_padding) in enumerate(
        zip(batch.segment_ids.tolist(), batch.padding_mask.tolist(), strict=True)
    ):
        start = 0
        for _, group in groupby(numbers):
            stop = start + len(list(group))
            if not is_padding[start]:
                yield row, slice(start, stop)
            start = stop


def tiny_model(kind, vocab_size=260, task="AutoModelForCausalLM", **options):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2} if kind == "gpt2" else sizes
    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, **{**sizes, **ids, "initializer_range": 0.2, **options}
    )
    torch.manual_seed(0)
    return getattr(transformers, task).from_config(config).eval()


def checksum(batches):
    return [zlib.crc32(batch["input_ids"].numpy()) for batch in batches]
