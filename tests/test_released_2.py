"""States of version 2, and an index, resume the same stream.

tests/stored/v2 was written once, with commit 2c96a65 first on the path, by `python tests/test_released_2.py`.
Never write it again.
"""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import GPT2, cli, dataset, write_jsonl
from test_released import CHATS, ID_LISTS, RECORDS, TEXTS, next_digest, write_moments
from test_token_files import flat, megatron

V1, STORED = (Path(__file__).parent / "stored" / version for version in ("v1", "v2"))
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<bos>{{ m.role }}: {% if loop.last %}{{ m.reasoning_content }}{% endif %}"
    "{{ m.content | trim }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<eos>"
    "{% endfor %}{% if add_generation_prompt %}<bos>assistant: {% endif %}"
)


def with_calls(number):
    question, thought, result, answer = (TEXTS[(number * step) % 80] * (1 + number % 9) for step in (1, 3, 7, 11))
    call = {"function": {"name": "look", "arguments": {"for": question[:20], "at most": number % 4}}}
    messages = [
        {"role": "user", "content": question + "\n" * (number % 5 == 0)},
        {"role": "assistant", "tool_calls": [call], **({"reasoning_content": thought} if number % 3 == 0 else {})},
        {"role": "tool", "content": result + "<eos>" * (number % 11 == 0)},
        {"role": "assistant", "content": answer, "reasoning_content": thought, "weight": number % 7 > 0},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "look"}}]}


def first_turns(record):
    return {"messages": record["messages"][:2]}


def write_scratch(folder):
    write_jsonl(folder / "calls.jsonl", map(with_calls, range(1500)))
    write_jsonl(folder / "raw.jsonl", RECORDS)
    documents = [ids * (1 + number % 40) for number, ids in enumerate(ID_LISTS * 12)]
    megatron(folder, documents)
    np.save(folder / "framed.npy", flat([[256, *ids] for ids in documents], "<u4"))
    return folder


def streams(scratch):
    chat = {"kind": "chat", "template": TEMPLATE}
    large = {"steps": 60, "seq_len": 4096}
    phases = [{"step": 6, "seq_len": 96, "packing": "greedy"}, {"step": 12, "where": [["id", ">", 20]]}]
    mix = {"text": {"path": V1 / "zstd/shards"}, "ids": {"path": scratch / "web.idx"}}
    return {
        "calls": (scratch / "calls.jsonl", {**large, "objective": chat}),
        "chats with a transform": (CHATS, {"objective": chat, "seq_len": 256, "transform": first_turns}),
        "megatron": (scratch / "web.idx", large),
        "npy with BOS": (scratch / "framed.npy", large),
        "text and ids": (mix, {"steps": 40}),
        "stripes of a table": (V1 / "files/large.csv.zst", {**large, "global_batch_size": 64, "steps": 6}),
        "index": (scratch / "index.json", {}),
        "stages": (V1 / "files/jsonl", {"steps": 30, "phases": phases}),
        "BOS": (V1 / "zstd/shards", {"tokenizer": GPT2, "bos": True, "seq_len": 16}),
        "classify from shards": (V1 / "zstd/shards", {"objective": {"kind": "classify", "label_field": "id"}}),
    }


def make(scratch, name, **more):
    source, settings = streams(scratch)[name]
    return dataset(source, **{"global_batch_size": 4, **settings, **more})


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = write_scratch(tmp_path_factory.mktemp("scratch"))
    shutil.copy(STORED / "index.json", folder)
    return folder


@pytest.mark.parametrize("name", streams(STORED))
def test_a_released_state_resumes_the_same_stream(scratch, name):
    stored = json.loads((STORED / "released.json").read_text())[name]
    data = make(scratch, name)
    assert next_digest(data) == stored["start"]["digest"]
    for moment in stored.values():
        data.load_state_dict(moment["state"])
        assert next_digest(data) == moment["digest"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_scratch(Path(temporary))
        assert cli("index", folder / "raw.jsonl", "-o", folder / "index.json") == 0
        STORED.mkdir()
        shutil.copy(folder / "index.json", STORED)
        write_moments(STORED, {name: partial(make, folder, name) for name in streams(folder)})
