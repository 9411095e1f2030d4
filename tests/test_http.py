"""Remote reads and the cache, against a server on loopback that breaks."""

import gzip
import json
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from helpers import checksum, dataset, documents, free_port, make_shards
from servers import FAULTS, FaultServer

from streampack import ConfigError, StorageError
from streampack.core import failures, retry
from streampack.storage import Store
from streampack.storage.cache import Cache

SHAPE = {"seq_len": 4096, "batch_size": 8, "steps": 130}


NAMES = ["shards", "raw.jsonl", "raw.jsonl.gz", "raw.parquet"]


@pytest.fixture
def as_if_large(monkeypatch):
    """A small source would be fetched only once."""
    monkeypatch.setattr("streampack.corpus.inputs.SMALL_SOURCE_BYTES", 0)


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_change_no_batch(files, as_if_large, fault, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.005)
    timeout = 0.2 if fault == "timeout" else 0.5
    with FaultServer(files, [fault]) as server:
        for name in NAMES:
            data = dataset(f"{server.url}/{name}", timeout_seconds=timeout, threads=1, **SHAPE)
            assert checksum(data) == checksum(dataset(files / name, **SHAPE))
    assert server.broken[fault] > 10


def test_all_faults_at_once_are_counted(files):
    with FaultServer(files, FAULTS[1:], rate=0.4) as server:
        data = dataset(f"{server.url}/raw.jsonl.gz", **SHAPE)
        assert checksum(data.loader(1)) == checksum(dataset(files / "raw.jsonl.gz", **SHAPE))
    stats = data.stats()
    assert stats["retries"] > 0 and stats["wait_seconds"] > 0
    assert stats["bytes_read"] >= (files / "raw.jsonl.gz").stat().st_size


def test_a_server_that_always_ignores_range(files):
    with FaultServer(files, ["no range"], rate=1) as server:
        assert checksum(dataset(f"{server.url}/shards", **SHAPE)) == checksum(dataset(files / "shards", **SHAPE))


def test_retry_after_is_honoured_and_there_is_a_deadline(files):
    with FaultServer(files, ["429 1"], rate=1) as server, pytest.raises(StorageError, match=r"gave up.*HTTP 429"):
        dataset(f"{server.url}/raw.jsonl", retry_seconds=1.9)
    times = [at for at, _ in server.requests]
    assert 1 <= len(times) <= 2 and all(later - times[0] >= 1 for later in times[1:])


@pytest.mark.parametrize(("fault", "message"), [("403", "HTTP 403"), ("404", "is missing .HTTP 404")])
def test_403_and_404_fail_at_once_with_no_secret(files, fault, message, caplog):
    caplog.set_level("DEBUG", "streampack")
    with FaultServer(files, ["503"]) as server:
        url = server.url.replace("//", "//user:hunter2@") + "/shards?X-Amz-Signature=hunter2"
        data = dataset(url, storage_options={"headers": {"X-Token": "hunter2"}}, **SHAPE)
        assert len(checksum(data)) == 130 and all("Signature=hunter2" in path for _, path in server.requests)
        said = json.dumps([data.state_dict(), data.stats(), repr(data)])
        server.faults, server.rate = [fault], 1
        with pytest.raises(StorageError, match=rf"shards/shard-\d+.tar.zst.*{message}") as caught:
            next(iter(data))
    assert "retrying" in caplog.text and data.stats()["retries"] == 0
    assert "hunter2" not in said + caplog.text + "".join(traceback.format_exception(caught.value)).replace(
        "/tests/", ""
    )


def test_secrets_in_options_are_hidden():
    options = {"client_kwargs": {"aws_secret_access_key": "s3cr3t"}, "region": "north"}
    assert (
        failures.redact("s3cr3t in north at https://a:b@host/x?sig=1&y=2 failed", options)
        == "*** in north at https://host/x failed"
    )


def test_a_start_on_shards_reads_the_manifest_and_nothing_else(files):
    with FaultServer(files) as server:
        dataset(f"{server.url}/shards", **SHAPE)
    assert {path for _, path in server.requests} == {"/shards/manifest.json"}


def test_remote_shards_that_spell_special_tokens_are_refused_before_the_first_batch(tmp_path):
    shards = make_shards(tmp_path, [f"<bos>{number}<eos>" for number in range(400)])
    with FaultServer(shards) as server:
        with pytest.raises(ConfigError, match="special_tokens"):
            next(iter(dataset(server.url, steps=2)))
        assert len(list(dataset(server.url, steps=2, special_tokens="keep"))) == 2


def test_eight_ranks_fetch_what_one_does(large_shards):
    def fetched(world_size):
        with FaultServer(large_shards) as server:
            for rank in range(world_size):
                shape = {"rank": rank, "world_size": world_size, "batch_size": 8 // world_size}
                checksum(dataset(server.url, seq_len=8192, lanes=(8, 1), steps=300, **shape))
        return server.bytes_sent

    assert fetched(8) <= 1.15 * fetched(1)


def test_a_long_stall_is_logged_and_can_be_left(files, as_if_large, monkeypatch, caplog):
    monkeypatch.setattr(retry, "STALL_SECONDS", 0.05)
    with FaultServer(files, delay=0.2) as server:
        batches = iter(dataset(f"{server.url}/shards", threads=1, seq_len=4096, batch_size=8, steps=10**6))
        next(batches)
        assert f"for {server.url}/shards/shard-" in caplog.text
        server.faults, server.rate = ["timeout"], 1
        next(batches)
        batches.close()
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("streampack")]


def test_a_missing_store_library_names_its_extra():
    script = (
        "import sys; sys.modules['gcsfs'] = None; import streampack.cli as c; sys.exit(c.main(['verify', 'gs://b/c']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "`gcs` extra" in done.stderr


def test_a_failed_write_publishes_nothing(tmp_path, monkeypatch):
    def fill_up(path, data):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(StorageError, match="No space"):
        Store(str(tmp_path), None, 1, 1).write(str(tmp_path / "a"), b"whole")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("name", NAMES)
def test_a_second_epoch_that_fits_the_cache_makes_no_requests(files, tmp_path, name):
    with FaultServer(files) as server:
        data = dataset(f"{server.url}/{name}", cache_dir=tmp_path, **SHAPE)
        expected = checksum(data)
        server.requests.clear()
        data.set_epoch(1)
        checksum(data)
        assert not server.requests and data.stats()["cache_hits"] > 0 == data.stats()["bytes_read"]

        for number, entry in enumerate(tmp_path.rglob("*.block")):
            stored = entry.read_bytes()
            entry.write_bytes([b"", stored[:-1], stored[:-1] + bytes([stored[-1] ^ 1])][number % 3])
        data.set_epoch(0)
        assert checksum(data) == expected


def test_a_full_disk_only_costs_the_cache(files, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError("No space left on device")

    expected = checksum(dataset(files / "shards", **SHAPE))
    monkeypatch.setattr(Path, "write_bytes", refuse)
    with FaultServer(files) as server:
        assert checksum(dataset(f"{server.url}/shards", cache_dir=tmp_path, **SHAPE)) == expected
    assert "No space" in caplog.text


def test_the_cache_stays_bounded_and_right_among_processes_that_are_killed(tmp_path):
    script = f"""
from streampack.storage.cache import Cache
import random
cache = Cache({str(tmp_path)!r}, 1 << 20)
for turn in range(10**6):
    key = random.randrange(100)
    assert cache.get(str(key)) in (None, bytes([key]) * 50_000)
    cache.put(str(key), bytes([key]) * 50_000)
    turn == 200 and print(flush=True)
"""
    (tmp_path / "mine.block").write_text("not the cache's")
    jobs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert all(job.stdout.readline() for job in jobs)
        time.sleep(0.1)
    finally:
        for job in jobs:
            job.kill()
    assert [job.wait() for job in jobs] == [-9] * 3
    assert 500_000 < sum(path.stat().st_size for path in tmp_path.glob("*/*.block")) <= 1 << 20
    cache = Cache(str(tmp_path), 1 << 20)
    cache.put("new", b"data")
    assert cache.get("new") == b"data" and (tmp_path / "mine.block").exists()
    assert all(cache.get(str(key)) in (None, bytes([key]) * 50_000) for key in range(100))


def test_a_signed_url_is_sent_as_given_and_a_plain_one_is_quoted(saved, tmp_path):
    saved("a b é.jsonl", b'{"text": "a"}')
    query = "?X-Amz-Credential=key%2F20270101%2Fs3&sig=a%2Bb%3D%7E&when=10%3A00"
    with FaultServer(tmp_path) as server:
        assert documents(f"{server.url}/a b é.jsonl{query}") == ["a"]
    assert {path for _, path in server.requests} == {f"/a%20b%20%C3%A9.jsonl{query}"}


def test_a_proxy_from_the_environment_is_used(saved, tmp_path, monkeypatch):
    saved("a.jsonl", b'{"text": "a"}')
    url = f"http://127.0.0.1:{free_port()}/a.jsonl"  # where nothing listens
    with FaultServer(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert documents(url, retry_seconds=0) == ["a"]
    assert {path for _, path in proxy.requests} == {url}


def test_a_host_that_does_not_exist_is_not_waited_for(monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setattr(retry, "_UNKNOWN_HOST_SECONDS", 0.2)
    with pytest.raises(StorageError, match="host is unknown"):
        dataset("http://localhost/a.jsonl")


@pytest.mark.parametrize("name", ["shards", "raw.jsonl", "a.jsonl.gz"])
def test_a_small_source_is_fetched_once_however_many_epochs_it_runs(tmp_path, saved, name):
    make_shards(tmp_path, ["a", "b", "c"])
    saved("a.jsonl.gz", gzip.compress(b'{"text": "a"}'))
    with FaultServer(tmp_path) as server:
        data = dataset(f"{server.url}/{name}", steps=20)
        server.requests.clear()
        assert len(list(data)) == 20 and data.stats()["sources"]["default"]["epochs"] > 100
    assert len(server.requests) <= 2


def test_forked_workers_read_over_http(files):
    with FaultServer(files) as server:
        data = dataset(f"{server.url}/shards", lanes=(2, 1), **SHAPE)
        found = checksum(data.loader(2, multiprocessing_context="fork", timeout=60))
    assert found == checksum(dataset(files / "shards", lanes=(2, 1), **SHAPE))
