"""Remote reads, against a real S3 server and against one that breaks. All servers are on loopback."""

import gzip
import json
import os
import random
import subprocess
import sys
import threading
import time
import traceback
import zlib
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from helpers import cli, dataset, documents, global_rows, make_shards, write_jsonl
from moto.server import ThreadedMotoServer
from servers import FAULTS, FaultServer, HubHandler

from streampack import ConfigError, DataError, StorageError
from streampack.storage import Store, failures, store
from streampack.storage.cache import Cache

SHAPE = {"seq_len": 4096, "batch_size": 8, "steps": 130}


def checksum(batches):
    return [zlib.crc32(batch["input_ids"].numpy()) for batch in batches]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Text that does not compress well, so that each file takes many requests."""
    folder, draw = tmp_path_factory.mktemp("served"), random.Random(0)
    texts = [draw.randbytes(draw.randrange(1, 2000)).hex() for _ in range(2000)]
    make_shards(folder, texts, "--shard-size", "1MB")
    (folder / "raw.jsonl.gz").write_bytes(gzip.compress((folder / "raw.jsonl").read_bytes(), 1))
    pq.write_table(pa.table({"text": texts}), folder / "raw.parquet", row_group_size=300)
    return folder


NAMES = ["shards", "raw.jsonl", "raw.jsonl.gz", "raw.parquet"]


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_change_no_batch(files, fault):
    with FaultServer(files, [fault]) as server:
        for name in NAMES:
            data = dataset(f"{server.url}/{name}", timeout_seconds=0.5, threads=1, **SHAPE)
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


def test_eight_ranks_fetch_what_one_does(large_shards):
    def fetched(world_size):
        with FaultServer(large_shards) as server:
            for rank in range(world_size):
                shape = {"rank": rank, "world_size": world_size, "batch_size": 8 // world_size}
                checksum(dataset(server.url, seq_len=8192, lanes=(8, 1), steps=300, **shape))
        return server.bytes_sent

    assert fetched(8) <= 1.15 * fetched(1)


def test_a_long_stall_is_logged_and_can_be_left(files, monkeypatch, caplog):
    monkeypatch.setattr(store, "STALL_SECONDS", 0.05)
    with FaultServer(files, delay=0.2) as server:
        batches = iter(dataset(f"{server.url}/shards", threads=1, seq_len=4096, batch_size=8, steps=10**6))
        next(batches)
        assert f"for {server.url}/shards/shard-" in caplog.text
        server.faults, server.rate = ["timeout"], 1
        next(batches)
        batches.close()
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("streampack")]


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "key": "dummy",
        "secret": "dummy-secret",
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
    }
    s3fs.S3FileSystem(**options).mkdir("bucket")
    yield options
    server.stop()


def test_shard_to_s3_train_from_it_with_forked_workers_and_resume(files, s3):
    flags = ["--storage-options", json.dumps(s3), "--workers", 2]
    assert cli("shard", files / "raw.jsonl", "-o", "s3://bucket/corpus", "--shard-size", "1MB", *flags) == 0
    assert cli("verify", "s3://bucket/corpus", *flags) == 0
    fs = s3fs.S3FileSystem(**s3, use_listings_cache=False)
    stored = fs.cat(fs.find("bucket/corpus"))
    assert {Path(path).name: data for path, data in stored.items()} == {
        path.name: path.read_bytes() for path in (files / "shards").iterdir()
    }

    data, resumed = (dataset("s3://bucket/corpus", storage_options=s3, lanes=(2, 2), **SHAPE) for _ in range(2))
    head = checksum(islice(data.loader(2, multiprocessing_context="fork"), 50))
    resumed.load_state_dict(data.state_dict())
    assert head + checksum(resumed) == checksum(dataset(files / "shards", lanes=(2, 2), **SHAPE))


def test_raw_files_on_s3_by_folder_glob_and_braces(s3, tmp_path):
    fs = s3fs.S3FileSystem(**s3)
    for number, text in enumerate("ab"):
        fs.put_file(write_jsonl(tmp_path / "a.jsonl", [text]), f"bucket/raw [1]/{number}.jsonl")
        assert documents("s3://bucket/raw [1]", storage_options=s3) == list("ab"[: number + 1])  # no stale listing
    for pattern in ("raw*/*.jsonl", "raw [1]/{0..1}.jsonl", "raw [1]/", "raw*"):
        assert documents(f"s3://bucket/{pattern}", storage_options=s3) == ["a", "b"]
    for pattern in ("nothing", "nothing.jsonl", "no*"):
        with pytest.raises((StorageError, ConfigError), match=r"is missing|matches no file"):
            documents(f"s3://bucket/{pattern}", storage_options=s3)


@pytest.mark.parametrize("where", ["disk", "http", "s3"])
def test_a_file_that_is_replaced_mid_run_is_noticed(tmp_path, s3, where):
    def publish(text, mtime):
        os.utime(write_jsonl(tmp_path / "a.jsonl", [text] * 5), (mtime, mtime))
        s3fs.S3FileSystem(**s3).put_file(tmp_path / "a.jsonl", "bucket/a.jsonl")

    publish("old", 1000)
    with FaultServer(tmp_path) as server:
        source = {"disk": tmp_path, "http": server.url, "s3": "s3://bucket"}[where]
        data = dataset(f"{source}/a.jsonl", storage_options=s3 if where == "s3" else None, steps=3)
        assert global_rows([data])
        publish("new", 2000)
        with pytest.raises(DataError, match=r"a.jsonl was cut or replaced"):
            global_rows([data])


def test_the_hub_is_read_at_one_commit(tmp_path):
    old, new = "a" * 40, "b" * 40
    write_jsonl(tmp_path / old / "a.jsonl", ["old"])
    write_jsonl(tmp_path / new / "a.jsonl", ["new"])
    with FaultServer(tmp_path) as server:
        server.RequestHandlerClass, server.revisions = HubHandler, {"main": old, "v1": old}
        options = {"storage_options": {"endpoint": server.url, "token": False}}
        data = dataset("hf://datasets/org/data/*.jsonl", steps=2, **options)
        expected, server.revisions["main"] = global_rows([data]), new
        assert global_rows([data]) == expected
        assert documents("hf://datasets/org/data@v1/a.jsonl", **options) == ["old"]
        assert documents("hf://datasets/org/data", **options) == ["new"]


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
