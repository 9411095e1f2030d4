"""The shard format, read by other tools, and a sharder that can be killed."""

import gzip
import hashlib
import json
import shutil
import struct
import subprocess
import sys
import tarfile
import time

import datasets
import distributed
import numpy as np
import psutil
import pytest
import webdataset
import zstandard
from helpers import ROOT, cli, dataset, documents, make_shards, python, write_jsonl

from streampack import DataError
from streampack.sharder import job, tasks

needs_zstd = pytest.mark.skipif(not shutil.which("zstd"), reason="needs the zstd program")
IMITATION = "x" * 257 + "ustar\x0000" + "\0" * 600  # a text that looks like a tar header
RECORDS = [
    {"id": f"d{n}", "text": text, "meta": {"n": n, "tags": ["é"]}}
    for n, text in enumerate(["a", "日本\n", "x" * 512, IMITATION, "y" * 300_000])
]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def samples(url):
    found = webdataset.WebDataset(url, shardshuffle=False)
    return [{**json.loads(sample["json"]), "text": sample["txt"].decode()} for sample in found]


@needs_zstd
def test_tar_and_stock_webdataset_read_a_shard(tmp_path):
    shard = make_shards(tmp_path, RECORDS, "--no-shuffle") / "shard-000000.tar.zst"
    listed = subprocess.run(["tar", "tf", shard], capture_output=True, text=True, check=True)
    assert (
        listed.stdout.split() == [f"000000-{n:07d}.{kind}" for n in range(5) for kind in ("txt", "json")]
        and not listed.stderr
    )
    assert samples(f"pipe:zstd -dc {shard}") == RECORDS
    assert documents(shard.parent) == documents(shard) == [record["text"] for record in RECORDS]


def test_plain_tars_open_directly_in_other_readers(tmp_path):
    shard = make_shards(tmp_path, RECORDS, "--no-shuffle", "--plain-tar") / "shard-000000.tar"
    with tarfile.open(shard) as archive:
        assert len(archive.getnames()) == 10
    assert samples(str(shard)) == RECORDS
    theirs = datasets.load_dataset(
        "webdataset", data_files=str(shard), split="train", streaming=True, cache_dir=tmp_path / "hf"
    )
    assert [row["txt"] for row in theirs] == documents(shard.parent) == documents(shard)


def test_a_reader_written_from_the_specification(large_shards, large_texts):
    found = []
    for entry in json.loads((large_shards / "manifest.json").read_text())["shards"]:
        data = (large_shards / entry["name"]).read_bytes()
        assert hashlib.sha256(data).hexdigest() == entry["sha256"]
        assert struct.unpack("<IBI", data[-9:]) == (entry["num_blocks"], 0x80, 0x8F92EAB1)
        start = 0
        for stored, size, _ in struct.iter_unpack("<III", data[-9 - 12 * entry["num_blocks"] : -9]):
            block = zstandard.decompress(data[start : start + stored])
            start, at, text_bytes = start + stored, 0, 0
            while at < size and block[at]:
                length = int(block[at + 124 : at + 135], 8)
                if block[at : at + 100].rstrip(b"\0").endswith(b".txt"):
                    found.append(block[at + 512 : at + 512 + length].decode())
                    text_bytes += length
                at += 512 + -(-length // 512) * 512
            assert 240_000 < text_bytes < 285_000
    assert sorted(found) == sorted(large_texts)


@pytest.fixture(scope="module")
def raw(large_shards):
    return large_shards.parent / "raw.jsonl"


def test_any_number_of_workers_writes_the_same_bytes(raw, large_shards, tmp_path):
    python(
        ROOT / "tools/shard.py",
        shutil.copy(raw, tmp_path),
        "-o",
        tmp_path / "out",
        "--shard-size",
        "6MB",
        "--workers",
        3,
    )
    assert contents(tmp_path / "out") == contents(large_shards)


def test_the_order_depends_on_the_seed_alone_however_finely_it_is_spilled(texts, tmp_path, monkeypatch):
    many = [f"{copy} {text}" for copy in range(8) for text in texts]
    expected = documents(make_shards(tmp_path / "one", many))
    assert sorted(expected) == sorted(many) and expected != many
    assert documents(make_shards(tmp_path / "seed", many, "--seed", 1)) != expected
    monkeypatch.setattr(job, "_SPILL_BYTES", 100_000)
    folder = make_shards(tmp_path / "fine", many, "--shard-size", "1KB")  # over 256 shards take a second pass
    assert documents(folder) == expected and len(list(folder.iterdir())) > 400
    assert documents(make_shards(tmp_path / "kept", many, "--shard-size", "20KB", "--no-shuffle")) == many


def test_a_corpus_sorted_by_topic_comes_out_well_mixed(tmp_path):
    folder = make_shards(tmp_path, [topic * 400 for topic in "abcd" for _ in range(10_000)])
    shares = [
        (batch["input_ids"][:, 1] == ord("a")).float().mean()
        for batch in dataset(folder, packing="none", seq_len=402, batch_size=32)
    ]
    assert np.var(shares) < 1.2 * 0.25 * 0.75 / 32


def wait_for(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.005)
    raise TimeoutError


@pytest.mark.parametrize(
    "moment", [".streampack-work/job", ".streampack-work/read-1.done", ".streampack-work/shard-0.done"]
)
def test_the_same_command_finishes_a_killed_job(raw, tmp_path, moment):
    command = ["shard", raw, "--shard-size", "2MB", "--level", 9, "-o"]
    out = tmp_path / "out"
    running = subprocess.Popen([sys.executable, "-m", "streampack", *map(str, command), out, "--workers", "2"])
    wait_for((out / moment).exists)
    workers = psutil.Process(running.pid).children(recursive=True)
    running.kill()
    assert running.wait() == -9
    wait_for(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))
    with pytest.raises(DataError, match="did not finish"):
        dataset(out)

    done = [out / f"shard-{int(path.stem[6:]):06d}.tar.zst" for path in out.glob(".*/shard-*.done")]
    before = [path.stat().st_mtime_ns for path in done]
    assert cli(*command, out, "--seed", 5) == 1  # another job may not take the folder over
    assert cli(*command, out, "--workers", 1) == cli(*command, tmp_path / "whole", "--workers", 1) == 0
    assert contents(out) == contents(tmp_path / "whole")
    assert [path.stat().st_mtime_ns for path in done] == before


def test_a_job_that_fails_while_writing_does_not_read_its_input_again(shards, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    command = ["shard", shards.parent / "raw.jsonl", "-o", tmp_path, "--workers", 1]
    for step, status in [("_write_shard", 1), ("_scatter", 0)]:
        with monkeypatch.context() as patch:
            patch.setattr(tasks.Workspace, step, fail)
            assert cli(*command) == status


def test_dask_with_a_worker_killed_mid_job(raw, tmp_path):
    command = ["shard", raw, "--shard-size", "2MB", "--level", 9, "-o"]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        arguments = [*map(str, command), tmp_path / "dask", "--scheduler", cluster.scheduler_address]
        running = subprocess.Popen([sys.executable, "-m", "streampack", *arguments])
        wait_for((tmp_path / "dask/.streampack-work/shard-0.done").exists)
        psutil.Process(cluster.workers[0].pid).kill()
        assert not (tmp_path / "dask/manifest.json").exists()
        assert running.wait(120) == 0
    assert cli(*command, tmp_path / "local", "--workers", 1) == 0
    assert contents(tmp_path / "dask") == contents(tmp_path / "local")


def test_it_never_overwrites_or_reads_its_own_output(tmp_path, capsys):
    folder = make_shards(tmp_path, ["a"])
    before, other = contents(folder), write_jsonl(tmp_path / "other/a.jsonl", ["b"])
    for source, output, message in [
        (other, folder, "another corpus"),
        (tmp_path / "raw.jsonl", other.parent, "not empty"),
        (tmp_path, tmp_path / "new", "overlaps"),
        (f"{tmp_path}/*", tmp_path / "new", "overlaps"),
        (other, other.parent, "overlaps"),
    ]:
        assert cli("shard", source, "-o", output) == 1
        assert message in capsys.readouterr().err
    assert cli("shard", tmp_path / "raw.jsonl", "-o", folder) == 0
    assert cli("shard", f"{tmp_path}/*.jsonl", "-o", tmp_path / "new", "--workers", 1) == 0
    assert contents(folder) == before and not list(other.parent.glob(".*"))


def test_shards_without_their_manifest_are_not_a_corpus(tmp_path):
    folder = make_shards(tmp_path, ["a"])
    manifest = (folder / "manifest.json").read_text()
    for text, message in [
        (manifest[:150], "damaged"),
        (manifest.replace('"version": 1', '"version": 2'), "upgrade"),
        (manifest.replace("shard-0", "../shard-0"), "damaged"),
        ("", "did not finish"),
    ]:
        (folder / "manifest.json").write_text(text)
        with pytest.raises(DataError, match=message):
            dataset(folder)


def test_flags_that_select(tmp_path, capsys):
    rows = [
        {"body": {"main": f"t{n}"}, "score": n, "lang": "en" if n % 2 else "de", "odd": "\ud800", "nan": float("nan")}
        for n in range(6)
    ]
    lines = "\n".join(map(json.dumps, [*rows, {"score": 9, "lang": "en"}, {**rows[5], "body": {"main": ""}}]))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    command = [
        "shard",
        tmp_path / "a.jsonl.gz",
        "--text-field",
        "body.main",
        "--where",
        "score>=2",
        "--where",
        'lang in ["en"]',
        "--workers",
        1,
    ]
    assert cli(*command, "-o", tmp_path / "strict") == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert cli(*command, "-o", tmp_path / "out", "--on-error", "skip", "--no-shuffle", "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert [summary[name] for name in ("documents", "filtered_records", "empty_records", "bad_records")] == [2, 4, 1, 1]
    assert documents(tmp_path / "out") == documents(tmp_path / "out", text_field="body.main") == ["t3", "t5"]
    assert documents(tmp_path / "out", where=[["score", "==", 5], ["odd", "==", "\ufffd"]]) == ["t5"]


def test_verify_lists_all_damage(texts, tmp_path, capsys):
    folder = make_shards(tmp_path, texts, "--shard-size", "12KB")
    assert cli("verify", folder, "--workers", 1) == 0
    missing, cut, flipped, miscounted, sound, *_ = sorted(folder.glob("shard-*"))
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-3])
    flipped.write_bytes(flipped.read_bytes()[:99] + b"xx" + flipped.read_bytes()[101:])
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["shards"][3]["num_documents"] += 1
    (folder / "manifest.json").write_text(json.dumps(manifest))
    capsys.readouterr()
    assert cli("verify", folder, "--json") == 1
    damage = " ".join(json.loads(capsys.readouterr().out)["damage"])
    assert all(path.name in damage for path in (missing, cut, flipped, miscounted)) and sound.name not in damage
