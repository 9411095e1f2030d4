"""The user's own code gives one stream in any worker, or the run stops with the remedy."""

import json
import random
import threading

import pytest
from helpers import dataset, plain, python, write_jsonl
from torch.utils.data import DataLoader

from streampack import ConfigError, CustomFormat, CustomObjective

PREFIX = ""  # tests set it, as a script's main() would; a spawned worker imports it anew
TEXTS = [f"text {number}" for number in range(99)]


def add_prefix(record):
    return {"text": PREFIX + record["text"]}


class Prefixed(CustomFormat):
    name = "prefixed"

    def read(self, file):
        return map(add_prefix, map(json.loads, file))


class PrefixedTokens(CustomObjective):
    name = "prefixed tokens"

    def tokenize(self, record, tokenizer):
        ids = tokenizer.ids(PREFIX + record["text"])
        return ids, [True] * len(ids)


class ShiftedBatch(CustomObjective):
    name = "shifted batch"

    def batch(self, rows):
        return {"input_ids": rows.ids + len(PREFIX), "labels": rows.ids}


class PrefixingTokenizer:
    vocab_size = 256

    def encode(self, text):
        return list((PREFIX + text).encode())

    def decode(self, ids):
        return bytes(ids).decode()


OWN_CODE = {
    "transform": {"transform": add_prefix},
    "format": {"format": Prefixed()},
    "objective": {"objective": PrefixedTokens()},
    "objective`.*": {"objective": ShiftedBatch()},
    "tokenizer": {"tokenizer": PrefixingTokenizer(), "eos": False},
}


def set_prefix(_):
    global PREFIX
    PREFIX = "another "


def batches(loader):
    return [plain(batch) for batch in loader]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.mark.parametrize("part", OWN_CODE)
def test_own_code_sees_what_the_script_set_or_is_refused(source, monkeypatch, part):
    data = dataset(source, steps=4, **OWN_CODE[part])
    unprefixed = batches(data)
    monkeypatch.setitem(globals(), "PREFIX", "Question: ")
    assert batches(data.loader(2)) == batches(data) != unprefixed
    with pytest.raises(ConfigError, match=f"your `{part}.* other results in a worker.*num_workers=0"):
        batches(DataLoader(data, None, num_workers=1, multiprocessing_context="fork", worker_init_fn=set_prefix))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_that_imports_a_module_anew_is_refused(source, monkeypatch, method):
    monkeypatch.setitem(globals(), "PREFIX", "Question: ")
    data = dataset(source, steps=4, transform=add_prefix)
    loaders = {
        "spawn": data.loader(1, multiprocessing_context="spawn"),
        "forkserver": DataLoader(data, None, num_workers=1, multiprocessing_context="forkserver"),
    }
    with pytest.raises(ConfigError, match=r"functools\.partial"):
        batches(loaders[method])


def test_persistent_workers_that_missed_a_change_are_refused(source, monkeypatch):
    data = dataset(source, steps=4, transform=add_prefix)
    loader = data.loader(1, persistent_workers=True)
    assert batches(loader) == batches(data)
    monkeypatch.setitem(globals(), "PREFIX", "Question: ")
    with pytest.raises(ConfigError, match="other results in a worker"):
        batches(loader)


def test_a_transform_that_draws_is_refused(source):
    data = dataset(source, steps=4, transform=lambda record: {"text": str(random.random())})
    with pytest.raises(ConfigError, match="random numbers"):
        batches(data.loader(1))


def test_a_transform_need_not_be_picklable(source):
    lock = threading.Lock()

    def transform(record):
        with lock:
            return {"text": record["text"].upper()}

    data = dataset(source, steps=4, transform=transform)
    assert batches(data.loader(2)) == batches(data)


SCRIPT = """
import streampack
from streampack.testing import plain
from torch.utils.data import DataLoader

def check(make_loader):
    transform = lambda record: {"text": prefix + record["text"]}
    data = streampack.PackedDataset.from_records(
        ["a", "b"] * 50, tokenizer="bytes", seq_len=16, batch_size=1, steps=2, transform=transform
    )
    print(list(map(plain, make_loader(data))) == list(map(plain, data)))

prefix = ""
if __name__ == "__main__":
    prefix = "Question: "
"""


@pytest.mark.parametrize(
    "last_line",
    ["check(lambda data: data.loader(2))", "    check(lambda data: DataLoader(data, None, num_workers=1))"],
    ids=["a loader with no main guard", "a plain DataLoader"],
)
def test_a_script_with_a_lambda_that_reads_a_flag(tmp_path, last_line):
    (tmp_path / "script.py").write_text(SCRIPT + last_line)
    assert python("-W", "error::DeprecationWarning", tmp_path / "script.py") == "True\n"
