"""Raw text to shards to causal batches, into a real model."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter

import fsspec
import psutil
import pytest
import tokenizers
import torch
from helpers import GPT2, cli, dataset, digest, documents, make_shards, plain, python, segments_of, tiny_model

from streampack import Batch, ConfigError, PackedDataset, StreampackError


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_packed_batch_gives_the_logits_of_each_segment_alone(texts, kind, attention):
    model = tiny_model(kind, attn_implementation=attention)
    (batch,) = dataset(texts[:6], seq_len=256, batch_size=6)
    segments = list(segments_of(batch))
    assert len(segments) > 6 and batch.padding_mask.any()
    with torch.no_grad():
        output, total = model(**batch), 0
        for row, span in segments:
            ids = batch["input_ids"][None, row, span]
            alone = model(ids, labels=ids)
            torch.testing.assert_close(output.logits[row, span], alone.logits[0], atol=1e-4, rtol=1e-4)
            total += alone.loss * (ids.numel() - 1)
    torch.testing.assert_close(output.loss, total / batch.num_targets)


def test_a_causal_batch_is_exactly_what_transformers_reads():
    (batch,) = dataset(["ab", "cdef"], seq_len=6, shuffle=False)
    assert plain(batch)[1] == {
        "input_ids": [[256, 97, 98, 257, 256, 99], [100, 101, 102, 257, 258, 258]],
        "labels": [[-100, 97, 98, 257, -100, 99], [-100, 101, 102, 257, -100, -100]],
        "position_ids": [[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 1]],
        "seq_idx": [[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1]],
        "cu_seq_lens_q": [0, 4, 6, 10, 12],
        "cu_seq_lens_k": [0, 4, 6, 10, 12],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }
    assert [batch[key].dtype for key in ("input_ids", "labels", "position_ids", "cu_seq_lens_q")] == [
        torch.int64
    ] * 3 + [torch.int32]
    assert (batch.step, batch.num_targets, batch.target_bytes, batch.sources) == (0, 7, 5, ["default"] * 2)
    assert batch.to("meta")["labels"].is_meta and batch.to("meta").num_targets == 7
    assert type(batch)(dict(batch)).num_targets == 7 and isinstance(batch, Batch)


def test_the_segments_of_one_pass_are_exactly_the_corpus(large_shards, large_texts):
    reference = tokenizers.Tokenizer.from_pretrained(GPT2)
    whole = {
        text.partition(":")[0]: [*found.ids, 50256]
        for text, found in zip(large_texts, reference.encode_batch_fast(large_texts), strict=True)
    }
    data = PackedDataset(large_shards, tokenizer=GPT2, seq_len=2048, batch_size=8)
    segments = [batch["input_ids"][row, span].tolist() for batch in data for row, span in segments_of(batch)]
    assert Counter(token for ids in segments for token in ids) == Counter(
        token for ids in whole.values() for token in ids
    )

    # Each document can be put together again from its segments, and none is left over.
    left = Counter(map(tuple, segments))
    heads = {
        reference.decode(ids[:4]).partition(":")[0]: ids for ids in segments if ":" in reference.decode(ids[:4])[1:]
    }
    for name, ids in whole.items():
        cuts = [len(heads[name])] if heads.get(name) == ids[: len(heads.get(name, ()))] else range(1, 4)
        first = next(cut for cut in cuts if left[tuple(ids[:cut])])
        left.subtract([tuple(ids[:first]), *(tuple(ids[at : at + 2048]) for at in range(first, len(ids), 2048))])
    assert not +left and not -left
    assert data.stats()["documents"] == len(large_texts)


def test_the_seed_alone_sets_the_order(shards, texts):
    assert digest(dataset(shards, seed=1)) == digest(dataset(shards, seed=1, threads=3)) != digest(dataset(shards))
    assert documents(shards) == texts
    shuffled = documents(shards, shuffle=True, lanes=(1, 1))
    assert sorted(shuffled) == sorted(texts) and shuffled != texts


@pytest.mark.parametrize(
    ("end", "steps"), [({"steps": 5}, 5), ({"num_tokens": 256 * 5}, 5), ({"num_tokens": 256 * 5 + 1}, 6)]
)
def test_where_the_stream_ends(shards, end, steps):
    data = dataset(shards, global_batch_size=4, **end)
    assert [batch.step for batch in data] == [step for step in range(steps) for _ in range(2)]
    assert len(data) == 2 * steps


def test_any_fsspec_location(shards, tmp_path):
    assert (
        cli(
            "shard",
            shards.parent / "raw.jsonl",
            "-o",
            "memory://corpus",
            "--workers",
            1,
            "--shard-size",
            "1KB",
            "--no-shuffle",
        )
        == 0
    )
    assert digest(dataset("memory://corpus")) == digest(dataset(shards))
    fsspec.filesystem("memory").rm("corpus", recursive=True)


@pytest.mark.parametrize("flags", [[], ["--plain-tar"]])
def test_a_cut_flipped_swapped_or_missing_shard_is_named(texts, tmp_path, flags):
    folder = make_shards(tmp_path, texts[:40], "--shard-size", "2KB", *flags)
    first, victim = sorted(folder.glob("shard-*"))[:2]
    data, expected = victim.read_bytes(), documents(folder)
    for damaged in [data[:-1], data[: len(data) // 2], b"", first.read_bytes(), None]:
        victim.unlink() if damaged is None else victim.write_bytes(damaged)
        with pytest.raises(StreampackError, match=victim.name):
            list(dataset(folder, steps=1000, threads=1, on_error="skip"))

    places, noticed = [*range(0, len(data), len(data) // 100), len(data) - 1], 0
    for at in places:
        victim.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        assert cli("verify", folder, "--workers", 1) == 1
        try:  # a few flips change no byte of the content, such as one that points a match at other zeros
            assert documents(folder) == expected
        except StreampackError as error:
            assert victim.name in str(error)
            noticed += 1
    assert noticed > 0.9 * len(places)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("leave", ["break", "raise"])
def test_leaving_early_leaves_nothing_running(large_shards, num_workers, leave):
    gc.collect()
    before = set(threading.enumerate()), psutil.Process().children()
    loader = dataset(large_shards, steps=10**9, threads=2).loader(num_workers)

    def train():
        for _ in loader:
            assert (set(threading.enumerate()), psutil.Process().children()) != before
            if leave == "break":
                return
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if leave == "raise" else torch.no_grad():
        train()
    for thread in set(threading.enumerate()) - before[0]:
        assert thread.name == "QueueFeederThread"  # multiprocessing's, which has been told to end
        thread.join(10)
    assert set(threading.enumerate()) <= before[0] and set(psutil.Process().children()) <= set(before[1])


@pytest.mark.parametrize("num_workers", [0, 2])
def test_ctrl_c_ends_the_whole_job(large_shards, num_workers):
    script = f"""
import signal, streampack
signal.signal(signal.SIGINT, signal.default_int_handler)
data = streampack.PackedDataset({str(large_shards)!r}, tokenizer="bytes", seq_len=512, batch_size=8, steps=10**9)
batches = iter(data.loader({num_workers}))
print(next(batches).step, flush=True)
for _ in batches: pass
"""
    job = subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    )
    assert job.stdout.readline() == b"0\n"
    children = psutil.Process(job.pid).children(recursive=True)
    os.killpg(job.pid, signal.SIGINT)
    assert b"KeyboardInterrupt" in job.communicate(timeout=60)[1]
    assert job.returncode == -signal.SIGINT
    assert not psutil.wait_procs(children, timeout=10)[1]


def test_the_command_line_starts_without_heavy_libraries(shards, tmp_path):
    script = "import sys, streampack.cli as c; {}; print({{'torch', 'numpy'}} & sys.modules.keys())"
    assert python("-c", script.format("c.make_parser().format_help()")) == "set()\n"
    copy = shutil.copy(shards.parent / "raw.jsonl", tmp_path)
    sharding = f"c.main(['shard', {copy!r}, '-o', {str(tmp_path / 'out')!r}, '--workers', '1'])"
    assert python("-c", script.format(sharding)).endswith("{'numpy'}\n")


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"seq_length": 8}, "did you mean `seq_len`"),
        ({"seq_len": 0}, "seq_len=0.*>= 1"),
        ({"batch_size": "many"}, "batch_size='many'.*int"),
        ({"batch_size": True}, "batch_size=True"),
        ({"global_batch_size": 3}, "multiple of batch_size x world size"),
        ({"global_batch_size": 2**22}, "rows, not tokens"),
        ({"where": [["score", ">="]]}, "it is a list like"),
        ({"where": [["language", "in", ["da", False]]]}, "quote words"),
        ({"steps": 1, "epochs": 1}, "give one"),
        ({"rank": 2, "world_size": 2}, "not in a world of 2"),
        ({"rank": 1}, "give both"),
        ({"packing": "bestfit"}, "best_fit"),
        ({"packing": {"kind": "concat", "max_docs": 2}}, "`max_docs` is not a setting"),
        ({"on_error": "ignore"}, "'raise', 'skip'"),
        ({"lanes": (3, 1)}, "G must divide"),
        ({"split": "validation"}, "`holdout`"),
        ({"encoding": "klingon"}, "cp1252"),
        ({"eos": 9999}, "not one of the tokenizer's 260"),
        ({"shuffle_mb": float("nan")}, "shuffle_mb"),
    ],
)
def test_impossible_settings_are_refused_with_the_remedy(shards, settings, remedy):
    with pytest.raises(ConfigError, match=remedy):
        dataset(shards, **settings)


def test_yaml_and_keywords_are_one_schema(shards, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"source: {shards}\ntokenizer: bytes\nseq_len: 64\nbatch_size: 2\nnum_tokens: 1e3\n")
    assert digest(PackedDataset.from_config(path, seed=3)) == digest(dataset(shards, seed=3, steps=8))
    assert len(PackedDataset.from_config(path, steps=2)) == 2
    for text, message in [
        ("sorce: x", "source"),
        ("a: [", "line 1"),
        ("- a", "must map"),
        ("source: x", "`tokenizer`"),
    ]:
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            PackedDataset.from_config(path)
