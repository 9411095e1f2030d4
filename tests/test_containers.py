"""A container's limits, and machines on which torch cannot pin."""

import builtins
import io
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import dataset, plain
from torch.utils.data import DataLoader

from streampack import ConfigError
from streampack.core import cores


def test_cores_follow_the_quota(monkeypatch):
    quota, real_open, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))

    def limited_open(path, *args, **options):
        return io.StringIO("300000 100000") if path == quota else real_open(path, *args, **options)

    monkeypatch.setattr(builtins, "open", limited_open)
    assert cores.usable_cores() == cores.default_threads() == 3


@pytest.mark.parametrize("num_cores", [1, 2])
def test_a_thread_reads_ahead_from_the_first_batch_and_ends_with_the_loop(monkeypatch, num_cores):
    texts = [f"document {number} " * 9 for number in range(500)]
    monkeypatch.setattr(cores, "usable_cores", lambda: num_cores)
    before = set(threading.enumerate())

    def has_a_thread():
        return any(thread.name == "streampack-lanes" for thread in set(threading.enumerate()) - before)

    batches = iter(dataset(texts, steps=10**6, threads=1))
    next(batches)
    assert has_a_thread()
    batches.close()
    assert not has_a_thread()


def with_shared_memory(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="shared memory is not a folder here")
def test_workers_do_with_little_shared_memory_and_say_when_there_is_none(shards, monkeypatch, caplog):
    expected = [plain(batch) for batch in dataset(shards, steps=9)]
    with_shared_memory(monkeypatch, 4 << 20)
    assert [plain(batch) for batch in dataset(shards, steps=9).loader(2)] == expected and "/dev/shm" in caplog.text
    with_shared_memory(monkeypatch, 0)
    data = dataset(shards, steps=9)
    assert [plain(batch) for batch in data.loader()] == expected
    for make in (lambda: data.loader(1), lambda: DataLoader(data, None, num_workers=1)):
        with pytest.raises(ConfigError, match="--shm-size"):
            list(make())


@pytest.mark.parametrize(
    ("source", "is_mps"), [("synthetic://?documents=9", True), ("synthetic://?documents=9&device=meta", False)]
)
def test_pinning_is_left_out_where_torch_cannot_do_it(monkeypatch, source, is_mps):
    def refuse(tensor):
        raise RuntimeError("cannot pin")

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: is_mps)
    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    assert len(list(dataset(source, steps=3).loader(pin_memory=True))) == 3
