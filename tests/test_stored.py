"""What a released version stored opens in every later one, and gives the same stream.

tests/stored/v1 was written once, by `python tests/test_stored.py FOLDER`. Never write it again: a new
format version gets a folder of its own. This file also runs under tokenizers 1.x.
"""

import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import pytest
from helpers import BERT, GPT2, cli, dataset, digest, documents, make_shards, make_texts, write_jsonl

STORED = Path(__file__).parent / "stored" / "v1"
TEXTS = make_texts(120, longest=20)
CHAT = {"kind": "chat", "template": "{% for m in messages %}<bos>{{ m.content }}<eos>{% endfor %}"}


def streams(folder):
    shards, raw = folder / "zstd/shards", folder / "zstd/raw.jsonl"
    mix = {"a": {"path": shards, "weight": 2}, "b": {"path": raw}}
    return {
        "gpt2": (shards, {"tokenizer": GPT2, "steps": 40, "lanes": (4, 2), "seed": 7}),
        "one pass": (folder / "plain/shards", {"lanes": (2, 1)}),
        "best_fit": (raw, {"packing": "best_fit", "epochs": 2, "holdout": 0.2}),
        "sorted": (shards, {"packing": {"kind": "none", "sort_by_length": True}}),
        "mlm": (shards, {"tokenizer": BERT, "packing": "sentences", "objective": "mlm", "seq_len": 24, "steps": 40}),
        "mix": (mix, {"steps": 40, "phases": [{"step": 2, "weights": {"a": 1, "b": 3}, "ramp_steps": 9}]}),
        "chat": (folder / "chat.jsonl", {"objective": CHAT, "seq_len": 200}),
    }


def make(folder, name):
    source, settings = streams(folder)[name]
    return dataset(source, global_batch_size=4, **settings)


@pytest.mark.parametrize("name", streams(STORED))
def test_golden_digests_and_stored_states(name):
    data, stored = make(STORED, name), json.loads((STORED / "streams.json").read_text())[name]
    assert digest(data) == stored["whole"]
    data.load_state_dict(stored["state"])
    assert digest(data) == stored["rest"]


@pytest.mark.parametrize("kind", ["zstd", "plain"])
def test_stored_shards_open_whole(kind):
    assert cli("verify", STORED / kind / "shards", "--workers", 1) == 0
    assert sorted(documents(STORED / kind / "shards")) == sorted(TEXTS[: 120 if kind == "zstd" else 20])


@pytest.mark.bytes_only
def test_large_corpora_are_dealt_as_they_were(tmp_path):
    assert large_digests(tmp_path) == json.loads((STORED / "streams.json").read_text())["large"]


def large_digests(folder):
    """Many groups, buffers and slices, which no small file has: of even units, and of files read side by side."""
    for number in range(96):
        paragraphs = "".join(f"{number} {text}\n\n" for text in TEXTS)
        (folder / f"{number}.txt").write_bytes(paragraphs.encode() * (30 + number % 7))
    corpora = {
        "even": ("synthetic://?documents=40000", {"holdout": 0.1, "seq_len": 512}),
        "uneven": (folder, {"document": "paragraph", "lanes": (4, 4), "shuffle_mb": 1, "seq_len": 2048}),
    }
    found = {}
    for name, (source, settings) in corpora.items():
        data = dataset(source, batch_size=4, steps=3010, **settings)
        data.seek(3000)
        found[name] = digest(data)
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    make_shards(folder / "zstd", TEXTS, "--shard-size", "1KB")
    make_shards(folder / "plain", TEXTS[:20], "--shard-size", "1KB", "--plain-tar")
    (folder / "plain/raw.jsonl").unlink()
    write_jsonl(folder / "chat.jsonl", [{"prompt": text[:9], "completion": text[9:]} for text in TEXTS[:60]])
    with tempfile.TemporaryDirectory() as scratch:
        found = {"large": large_digests(Path(scratch))}
    for name in streams(folder):
        data = make(folder, name)
        state = data.state_dict(list(islice(data, 7))[-1])
        found[name] = {"whole": digest(data), "state": state}
        data.load_state_dict(state)
        found[name]["rest"] = digest(data)
    (folder / "streams.json").write_text(json.dumps(found, indent=1) + "\n")
