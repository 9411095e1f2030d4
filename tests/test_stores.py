"""S3, GCS and Azure, through their real clients, against servers and emulators on loopback."""

import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import fsspec
import pytest
from helpers import checksum, cli, dataset, documents, free_port, global_rows
from moto.server import ThreadedMotoServer
from servers import FaultServer, S3Handler
from writers import jsonl

from streampack import ConfigError, DataError, StorageError
from streampack.storage import File, Reader, Store

SHAPE = {"seq_len": 4096, "batch_size": 8, "steps": 130}
AZURITE = Path(sys.prefix, "node_modules/.bin/azurite-blob")
AZURE_KEY = "ZHVtbXlkdW1teQ=="  # "dummydummy"
pytestmark = pytest.mark.xdist_group("stores")


def options_for(protocol, endpoint):
    azure = f"DefaultEndpointsProtocol=http;AccountName=lab;AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/lab"
    return {
        "s3": {"key": "dummy", "secret": "dummy-secret", "endpoint_url": endpoint},
        "gs": {"token": "anon", "endpoint_url": endpoint, "project": "lab"},
        "az": {"connection_string": azure},
    }[protocol]


class Bucket(NamedTuple):
    protocol: str
    options: dict

    @property
    def url(self):
        return f"{self.protocol}://bucket"

    @property
    def fs(self):
        return fsspec.filesystem(self.protocol, **self.options, use_listings_cache=False)

    def put_encoded(self, name, data):
        """With `Content-Encoding: gzip`."""
        options = {
            "s3": {"ContentEncoding": "gzip"},
            "gs": {"fixed_key_metadata": {"content_encoding": "gzip"}},
            "az": {"content_settings": {"content_encoding": "gzip"}},
        }
        self.fs.pipe_file(f"bucket/{name}", gzip.compress(data), **options[self.protocol])


@contextmanager
def serving(command, port, **environment):
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert process.poll() is None
                time.sleep(0.1)
            yield
        finally:
            process.kill()


@contextmanager
def moto(port):
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    yield
    server.stop()


def gcs_emulator(port):
    flags = ["--host", "127.0.0.1", "--port", port, "--in-memory"]
    return serving([sys.executable, "-m", "gcp_storage_emulator", "start", *flags], port)


def azurite(port):
    if not AZURITE.exists() and not os.environ.get("STREAMPACK_REQUIRE_AZURE"):
        pytest.skip("Azure's emulator needs Node.js; with that, `make test` installs it")
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    return serving(
        [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", port, *flags], port, AZURITE_ACCOUNTS=f"lab:{AZURE_KEY}"
    )


@pytest.fixture(scope="module", params=["s3", "gs", "az"])
def bucket(request):
    port = free_port()
    with {"s3": moto, "gs": gcs_emulator, "az": azurite}[request.param](port):
        found = Bucket(request.param, options_for(request.param, f"http://127.0.0.1:{port}"))
        found.fs.mkdir("bucket")
        yield found


def test_shard_to_a_store_train_from_it_with_forked_workers_and_resume(files, bucket):
    url, flags = f"{bucket.url}/corpus", ["--storage-options", json.dumps(bucket.options), "--workers", 2]
    assert cli("shard", files / "raw.jsonl", "-o", url, "--shard-size", "1MB", *flags) == 0
    assert cli("verify", url, *flags) == 0
    stored = {Path(path).name: bucket.fs.cat_file(path) for path in bucket.fs.find("bucket/corpus")}
    assert stored == {path.name: path.read_bytes() for path in (files / "shards").iterdir()}

    data, resumed = (dataset(url, storage_options=bucket.options, lanes=(2, 2), **SHAPE) for _ in range(2))
    head = checksum(islice(data.loader(2, multiprocessing_context="fork", timeout=60), 50))
    resumed.load_state_dict(data.state_dict())
    assert head + checksum(resumed) == checksum(dataset(files / "shards", lanes=(2, 2), **SHAPE))


@pytest.mark.parametrize("name", ["raw.jsonl", "raw.jsonl.gz", "raw.parquet"])
def test_a_raw_file_gives_the_same_stream_from_a_store(files, bucket, name):
    bucket.fs.pipe_file(f"bucket/{name}", (files / name).read_bytes())
    local, remote = (
        dataset(files / name, **SHAPE),
        dataset(f"{bucket.url}/{name}", storage_options=bucket.options, **SHAPE),
    )
    batches = list(local)
    remote.load_state_dict(local.state_dict(batches[9]))
    assert checksum(remote) == checksum(batches[10:])


def test_raw_files_by_folder_glob_and_braces(bucket):
    def read(pattern):
        return documents(f"{bucket.url}/{pattern}", storage_options=bucket.options)

    folder = "texts 1" if bucket.protocol == "az" else "texts [1]"  # adlfs cannot write a name with brackets
    for number, text in enumerate("ab"):
        bucket.fs.pipe_file(f"bucket/{folder}/{number}.jsonl", jsonl([{"text": text}]))
        assert read(folder) == list("ab"[: number + 1])  # no stale listing
    for pattern in ("texts*/*.jsonl", folder + "/{0..1}.jsonl", f"{folder}/", f"{folder}/*.jsonl", "texts*"):
        assert read(pattern) == ["a", "b"]
    for pattern in ("nothing", "nothing.jsonl", "no*"):
        with pytest.raises((StorageError, ConfigError), match=r"is missing|matches no file"):
            read(pattern)


def notices_replacement(url, publish, **settings):
    publish(jsonl([{"text": "old"}] * 5), 1000)
    data = dataset(url, steps=3, **settings)
    assert global_rows([data])
    publish(jsonl([{"text": "new"}] * 5), 2000)
    with pytest.raises(DataError, match=r"a.jsonl was cut or replaced"):
        global_rows([data])


def test_an_object_that_is_replaced_mid_run_is_noticed(bucket):
    def publish(data, _):
        bucket.fs.pipe_file("bucket/a.jsonl", data)

    notices_replacement(f"{bucket.url}/a.jsonl", publish, storage_options=bucket.options)


@pytest.mark.parametrize("is_served", [False, True])
def test_a_file_that_is_replaced_mid_run_is_noticed(saved, tmp_path, is_served):
    with FaultServer(tmp_path) as server:
        url = f"{server.url if is_served else tmp_path}/a.jsonl"
        notices_replacement(url, lambda data, mtime: os.utime(saved("a.jsonl", data), (mtime, mtime)))


def test_content_encoding_is_read_or_refused_by_that_name(bucket):
    for name in ("encoded.jsonl", "also-encoded.jsonl.gz"):
        bucket.put_encoded(name, jsonl([{"text": "a"}]))
    options = {"storage_options": bucket.options}
    assert documents(f"{bucket.url}/also-encoded.jsonl.gz", **options) == ["a"]
    with pytest.raises(DataError, match="Content-Encoding: gzip"):
        documents(f"{bucket.url}/encoded.jsonl", **options)
    assert documents(f"{bucket.url}/encoded.jsonl", format="jsonl.gz", **options) == ["a"]


def test_content_encoding_over_http(saved, tmp_path):
    saved("a.jsonl", gzip.compress(jsonl([{"text": "a"}])))
    with FaultServer(tmp_path, ["gzip"], rate=1) as server:
        with pytest.raises(DataError, match="Content-Encoding: gzip"):
            documents(f"{server.url}/a.jsonl")
        assert documents(f"{server.url}/a.jsonl", format="jsonl.gz") == ["a"]


class Refusing(S3Handler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        self.reply(self.server.status, b"", {})

    do_GET = do_HEAD


@pytest.mark.parametrize("status", [400, 401, 403, 404])
@pytest.mark.parametrize("protocol", ["s3", "gs", "az"])
def test_a_permanent_error_is_not_retried(tmp_path, caplog, protocol, status):
    caplog.set_level("DEBUG", "streampack")
    with FaultServer(tmp_path) as server:
        server.RequestHandlerClass, server.status = Refusing, status
        store = Store(f"{protocol}://bucket", options_for(protocol, server.url), 5, 5)
        for name in ("corpus", "a.jsonl", "*.jsonl"):
            with pytest.raises((StorageError, ConfigError)):
                dataset(
                    f"{protocol}://bucket/{name}", storage_options=options_for(protocol, server.url), retry_seconds=5
                )
        with Reader() as reader, pytest.raises(StorageError, match=str(status) if status != 404 else "missing"):
            reader.read(File(store, "bucket/a", 9, None), 0, 9)
    assert not [record for record in caplog.records if record.name == "streampack" and "retrying" in record.message]


def test_s3_makes_one_request_a_range_and_48_at_once(saved, tmp_path):
    saved("bucket/a.bin", bytes(range(96)))
    with FaultServer(tmp_path) as server, Reader() as reader:
        server.RequestHandlerClass = S3Handler
        file = Store("s3://bucket", options_for("s3", server.url), 60, 0).stat("bucket/a.bin")
        server.requests.clear()
        server.together = threading.Barrier(48)
        coming = [reader.read_ahead(file, at, at + 1) for at in range(96)]
        assert b"".join(wait() for wait in coming) == bytes(range(96))
    assert len(server.requests) == 96
