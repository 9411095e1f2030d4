"""States of version 2, and an index, resume the same stream.

Each stream in tests/stored/v2 was written once, with commit 2c96a65 or 55043d9 first on the path, by
`python tests/test_released_2.py`, which adds only those that are missing. Never write one again.
"""

import json
import shutil
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from helpers import GPT2, dataset, write_jsonl
from test_released import CHATS, ID_LISTS, RECORDS, TEXTS, moments, next_digest, write_moments
from test_token_files import flat, megatron
from torchdata.stateful_dataloader import StatefulDataLoader

from streampack import CustomFormat, CustomObjective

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


class Reversed(CustomFormat):
    name = "reversed"

    def read(self, file):
        return ({"text": json.loads(line)["text"][::-1]} for line in file)


class Labelled(CustomObjective):
    name = "labelled"

    def tokenize(self, record, tokenizer):
        ids = tokenizer.ids(record["text"] + record["label"])
        return ids, [False] * (len(ids) - 1) + [True]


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
    shards = V1 / "zstd/shards"
    recipes = {**mix, "chats": {"path": V1 / "files/chats.jsonl", "objective": chat, "packing": "greedy"}}
    later = [
        {"step": 4, "weights": {"text": 1, "chats": 3}, "ramp_steps": 5},
        {"step": 11, "global_batch_size": 8, "seq_len": 300},
        {"step": 15, "where": {"text": [["id", "<", 90]]}},
    ]
    sized = {**mix, "once": {"path": V1 / "files/jsonl", "epochs": 0.5}}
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
        "stages of a mix": (recipes, {"steps": 40, "seq_len": 256, "phases": later, "skip_steps": [[20, 21]]}),
        "weights by size": (sized, {"steps": 40, "temperature": 2}),
        "excluded file": (V1 / "files/txt", {"steps": 200, "phases": [{"step": 3, "exclude": "2.txt"}]}),
        "longer best_fit rows": (shards, {"steps": 40, "packing": "best_fit", "phases": [{"step": 9, "seq_len": 99}]}),
        "batch ramp in a pass": (shards, {"phases": [{"step": 5, "global_batch_size": 12}], "epochs": 2}),
        "fim": (shards, {"objective": {"kind": "causal", "fim": 0.5, "fim_tokens": [1, 2, 3]}, "steps": 30}),
        "isolated mlm": (shards, {"packing": "greedy", "objective": {"kind": "mlm", "isolate": True}}),
        "sorted": (shards, {"packing": {"kind": "none", "sort_by_length": True}}),
        "own format": (scratch / "raw.jsonl", {"format": Reversed(), "steps": 30}),
        "own objective": (scratch / "raw.jsonl", {"objective": Labelled(), "packing": "best_fit"}),
        "large holdout": (V1 / "files/large.parquet", {**large, "holdout": 0.1, "shuffle_mb": 1}),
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


# From these moments on, the release passed over text at a phase, or went on giving what a phase had filtered out.
BEFORE_PHASES = ("start", "within a step", "another epoch")
MENDED = {
    "stages": (*BEFORE_PHASES, "two ranks"),
    "stages of a mix": BEFORE_PHASES,
    "excluded file": BEFORE_PHASES,
    "longer best_fit rows": BEFORE_PHASES,
}


@pytest.mark.parametrize("name", streams(STORED))
def test_a_released_state_resumes_the_same_stream(scratch, name):
    stored = json.loads((STORED / "released.json").read_text())[name]
    data = make(scratch, name)
    assert (next_digest(data) == stored["start"]["digest"]) == (name not in MENDED)
    for label, moment in stored.items():
        data.load_state_dict(moment["state"])
        assert (next_digest(data) == moment["digest"]) == (label not in MENDED.get(name, ()))


@pytest.mark.parametrize("name", MENDED)
def test_a_released_state_from_before_a_phase_goes_on_as_its_run_now_would(scratch, name):
    stored = json.loads((STORED / "released.json").read_text())[name]
    data = make(scratch, name)
    data.load_state_dict(stored["start"]["state"])
    expected = next_digest(islice(data, 3, None))
    data.load_state_dict(stored["within a step"]["state"])
    assert next_digest(data) == expected


def test_a_filter_that_a_released_state_has_seen_acts_where_that_state_stands(scratch):
    state = json.loads((STORED / "released.json").read_text())["stages"]["two ranks"]["state"]
    data = make(scratch, "stages")
    data.load_state_dict(state)
    segments = [segment for batch in list(islice(data, 8)) for segment in data.trace(batch)]
    places = [(one.epoch, one.file, one.record, one.token_start) for one in segments]
    assert len(places) == len(set(places)) and data.stats()["filtered_records"]


def stateful_loader():
    data = dataset(V1 / "zstd/shards", global_batch_size=4, lanes=(2, 1), steps=30)
    return StatefulDataLoader(data, batch_size=None, num_workers=2, multiprocessing_context="fork")


def test_the_states_of_a_stateful_dataloaders_workers_resume():
    stored = json.loads((STORED / "workers.json").read_text())
    loader = stateful_loader()
    loader.load_state_dict(stored["state"])
    assert next_digest(loader) == stored["digest"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_scratch(Path(temporary))
        found = json.loads((STORED / "released.json").read_text())
        found |= {name: moments(partial(make, folder, name)) for name in streams(folder) if name not in found}
        write_moments(STORED, found)
    if not (STORED / "workers.json").exists():
        loader = stateful_loader()
        batches = iter(loader)
        assert len(list(islice(batches, 5))) == 5
        (STORED / "workers.json").write_text(json.dumps({"state": loader.state_dict(), "digest": next_digest(batches)}))
