"""`streampack tokenize` writes the ids that the text gives, in Megatron's format, whoever runs its tasks."""

import gzip
import hashlib
import json
import shutil
import struct
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import distributed
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from helpers import BOS, EOS, GPT2, T5, XLMR, Integers, cli, dataset, digest, documents, make_texts, python, write_jsonl

from streampack import ConfigError, DataError

STORED = Path(__file__).parent / "stored/v1/tokens"  # written once from STORED_TEXTS; never write it again
STORED_TEXTS = [f"{number}: café <eos> " + "ab" * number for number in range(12)]
CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


class Wide(Integers):
    def encode(self, text):
        return [70_000 + byte for byte in text.encode()]


def tokenize(source, output, *flags):
    return cli("tokenize", source, "-o", output, "--tokenizer", "bytes", "--workers", 1, *flags)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def read_by_the_specification(folder):
    manifest, found = json.loads((folder / "manifest.json").read_text()), []
    for entry in manifest["parts"]:
        data, index = ((folder / f"{entry['name']}.{kind}").read_bytes() for kind in ("bin", "idx"))
        assert [hashlib.sha256(one).hexdigest() for one in (data, index)] == [entry["bin_sha256"], entry["idx_sha256"]]
        count, code = entry["num_documents"], {"uint16": 8, "int32": 4}[manifest["dtype"]]
        fields = struct.unpack(f"<9sQBQQ{count}i{count}q{count + 1}q", index)
        assert fields[:5] == (b"MMIDIDX\0\0", 1, code, count, count + 1)
        lengths, offsets, firsts = fields[5 : 5 + count], fields[5 + count : 5 + 2 * count], fields[5 + 2 * count :]
        assert firsts == tuple(range(count + 1)) and sum(lengths) == entry["num_tokens"]
        found += [np.frombuffer(data, manifest["dtype"], *span).tolist() for span in zip(lengths, offsets, strict=True)]
    return found


def same_batches(folder, text, **settings):
    def batches(source):
        data = dataset(source, shuffle=False, batch_size=1, **settings)
        return [(batch["input_ids"].tolist(), batch["position_ids"].tolist()) for batch in data]

    return batches(folder) == batches(text)


@pytest.fixture
def raw(tmp_path, texts):
    return write_jsonl(tmp_path / "raw.jsonl", texts)


@pytest.fixture
def folder(raw, tmp_path):
    assert tokenize(raw, tmp_path / "out") == 0
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("name", "suffix", "dtype"), [(GPT2, [50256], "uint16"), (T5, [], "uint16"), (XLMR, [], "int32")]
)
def test_the_ids_are_those_of_the_tokenizers_own_library(raw, texts, tmp_path, name, suffix, dtype):
    assert tokenize(raw, tmp_path / "out", "--tokenizer", name) == 0
    theirs = tokenizers.Tokenizer.from_pretrained(name)
    assert read_by_the_specification(tmp_path / "out") == [theirs.encode(text).ids + suffix for text in texts]
    assert json.loads((tmp_path / "out/manifest.json").read_text())["dtype"] == dtype


def test_a_tokenizer_written_in_python_may_have_wide_ids(raw, texts, tmp_path):
    assert tokenize(raw, tmp_path / "out", "--tokenizer", f"{__name__}:Wide") == 0
    assert read_by_the_specification(tmp_path / "out") == [[*Wide().encode(text), 2] for text in texts]
    assert same_batches(tmp_path / "out", raw, tokenizer=Wide(), seq_len=512)


@pytest.mark.parametrize("flags", [[], ["--bos", "false"], ["--eos", "false"], ["--bos", "<eos>"]], ids=str)
def test_the_folder_gives_the_documents_of_the_text_under_any_bos_and_eos(tmp_path, flags, caplog):
    raw = write_jsonl(tmp_path / "raw.jsonl", [f"{text}<eos> and <bos>more" for text in make_texts(20, longest=5)])
    assert tokenize(raw, tmp_path / "in/out", "--special-tokens", "keep", *flags) == 0
    for settings in [{}, {"bos": False}, {"eos": False}, {"eos": "<pad>"}, {"packing": "best_fit"}]:
        assert same_batches(tmp_path / "in/out", raw, special_tokens="keep", **settings)
    for source in ["in", "in/out/*.bin", "in/out/tokens-000000-0000"]:
        assert same_batches(tmp_path / source, raw, special_tokens="keep")
    assert not caplog.records


def test_filters_and_other_sources(folder, shards, texts, tmp_path):
    assert tokenize(shards, tmp_path / "kept", "--where", "id < 7") == 0
    assert documents(tmp_path / "kept") == texts[:7]
    assert tokenize(folder, tmp_path / "again") == 0
    assert read_by_the_specification(tmp_path / "again") == read_by_the_specification(folder)
    packed = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [5, 6, EOS, 7], "position_ids": [0, 1, 2, 0]}])
    assert tokenize(packed, tmp_path / "ids") == 0
    assert read_by_the_specification(tmp_path / "ids") == [[BOS, 5, 6, EOS], [BOS, 7, EOS]]


def test_it_writes_to_a_remote_store(raw, texts, tmp_path):
    url = f"memory://{tmp_path.name}"
    assert tokenize(raw, url) == cli("verify", url, "--workers", 1) == 0
    assert documents(url) == texts
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        (CHAT, [], "conversation"),
        (CHAT, ["--text-field", "messages"], "conversation"),
        ({"prompt": "a", "completion": "b"}, [], "conversation"),
        ({"input_ids": [5, 6], "labels": [-100, 6]}, [], "no loss"),
        ({"text": "ab", "input_ids": [5, 6], "completion_mask": [0, 1]}, [], "no loss"),
        ({"text": "a<eos>"}, [], "spell special tokens"),
    ],
)
def test_what_it_cannot_keep_is_an_error_even_where_bad_records_are_skipped(tmp_path, capsys, record, flags, message):
    pq.write_table(pa.Table.from_pylist([record] * 20), tmp_path / "a.parquet")
    for source in (write_jsonl(tmp_path / "a.jsonl", [record] * 20), tmp_path / "a.parquet"):
        assert tokenize(source, tmp_path / source.suffix[1:], "--on-error", "skip", *flags) == 1
        assert message in capsys.readouterr().err


def test_another_tokenizer_is_refused_however_the_files_are_named(folder, raw, tmp_path, capsys):
    assert cli("index", folder, "-o", tmp_path / "index.json") == 0
    for source in (folder, folder / "*.bin", folder / "tokens-000000-0000.idx", tmp_path / "index.json"):
        with pytest.raises(ConfigError, match="another tokenizer"):
            dataset(source, tokenizer=Integers())
    assert tokenize(raw, folder, "--tokenizer", "helpers:Integers") == 1
    assert "another corpus" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bin", "idx"])
def test_verify_finds_damage(folder, capsys, kind):
    assert cli("verify", folder) == 0
    path = folder / f"tokens-000000-0000.{kind}"
    data = path.read_bytes()
    for damaged in (data[:99] + b"\xff" + data[100:], data[:-2], data + b"\0\0", None):
        path.unlink() if damaged is None else path.write_bytes(damaged)
        capsys.readouterr()
        assert cli("verify", folder, "--json") == 1
        (damage,) = json.loads(capsys.readouterr().out)["damage"]
        assert path.name in damage


@pytest.fixture(scope="module", params=["raw.jsonl", "raw.jsonl.gz"])
def large(request, tmp_path_factory):
    """A file that many tasks share, or that one must read, and its output from one process."""
    folder = tmp_path_factory.mktemp("tokenized")
    texts = [f"{number} " + "ab" * (number % 2000) for number in range(4000)]
    plain = write_jsonl(folder / "raw.jsonl", texts)
    (folder / "raw.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    assert tokenize(folder / request.param, folder / "out", "--part-size", "300KB") == 0
    assert len(contents(folder / "out")) > 20 and documents(folder / "out", subsample=0.01)[0] in texts
    return folder / request.param, contents(folder / "out")


def test_a_killed_job_is_refused_and_then_finished_with_any_number_of_workers(large, tmp_path):
    source, expected = large
    out = tmp_path / "out"
    command = ["tokenize", source, "--tokenizer", "bytes", "--part-size", "300KB", "-o", out]
    running = subprocess.Popen([sys.executable, "-m", "streampack", *map(str, command), "--workers", "1"])
    while running.poll() is None and not (out / ".streampack-work/tokens-000000-0000.done").exists():
        time.sleep(0.001)
    running.kill()
    assert running.wait() == -9
    for unfinished in (out, out / "*.bin"):
        with pytest.raises(DataError, match="did not finish"):
            dataset(unfinished)
    before = (out / "tokens-000000-0000.bin").stat().st_mtime_ns
    assert cli(*command, "--workers", 2) == 0
    assert contents(out) == expected and (out / "tokens-000000-0000.bin").stat().st_mtime_ns == before


def test_dask_writes_the_same_bytes(large, tmp_path):
    source, expected = large
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp://", **options) as cluster:
        assert tokenize(source, tmp_path, "--part-size", "300KB", "--scheduler", cluster.scheduler_address) == 0
    assert contents(tmp_path) == expected


def test_memory_does_not_grow_with_the_input(large, tmp_path):
    source, _ = large
    tracemalloc.start()
    try:
        assert tokenize(source, tmp_path, "--part-size", "300KB", "--special-tokens", "text") == 0
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # the text alone takes 8 MB
    finally:
        tracemalloc.stop()


def test_it_does_not_import_torch(raw, tmp_path):
    script = "import sys; from streampack.cli import main; assert not main(sys.argv[1:]) and 'torch' not in sys.modules"
    assert "tokens" in python("-c", script, "tokenize", raw, "--tokenizer", "bytes", "-o", tmp_path / "out")


def test_the_stored_format_is_still_written_and_read(tmp_path):
    assert read_by_the_specification(STORED) == [[BOS, *text.encode(), EOS] for text in STORED_TEXTS]
    assert documents(STORED) == STORED_TEXTS and cli("verify", STORED) == 0
    assert digest(dataset(STORED, steps=8, seed=1)) == "c8ac5110bf068c38"
    raw = write_jsonl(tmp_path / "raw.jsonl", STORED_TEXTS)
    assert tokenize(raw, tmp_path / "out", "--special-tokens", "text") == 0
    assert contents(tmp_path / "out") == contents(STORED)


def test_a_folder_without_a_sound_manifest_is_refused(tmp_path):
    manifest = shutil.copytree(STORED, tmp_path / "copy") / "manifest.json"
    text = manifest.read_text()
    for changed, message in [(text[:150], "damaged"), (text.replace('"version": 1', '"version": 2'), "upgrade")]:
        manifest.write_text(changed)
        with pytest.raises(DataError, match=message):
            dataset(manifest.parent)
    manifest.unlink()
    with pytest.raises(DataError, match="did not finish"):
        dataset(manifest.parent)
    assert documents(manifest.parent / "*.bin") == STORED_TEXTS
