"""An index is only a list of files.

The index and the states in tests/stored/indexes were written once, with commit 55043d9 first on the path, by
`python tests/test_indexes.py`. Never write them again.
"""

import json
import os
import shutil
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import cli, dataset, global_rows, make_texts, write_jsonl
from servers import FaultServer
from test_released import next_digest
from test_token_files import megatron

from streampack import ConfigError, DataError, StateError

STORED = Path(__file__).parent / "stored/indexes"
WIDE = {"steps": 30, "batch_size": 64}


def indexed(folder):
    assert cli("index", folder, "--output", folder.with_suffix(".index.json")) == 0
    return folder.with_suffix(".index.json")


def write_many(root):
    """So many files that their lanes depend on a look into them."""
    for part in range(80):
        write_jsonl(root / f"many/{part}.jsonl", (f"{part} {n} {'abc ' * 250}" for n in range(30)))
    return root / "many"


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_many(tmp_path_factory.mktemp("indexes"))


def test_an_index_gives_its_folders_stream(many):
    assert next_digest(dataset(indexed(many), **WIDE)) == next_digest(dataset(many, **WIDE))


def twice(index, exclude):
    mix = {"a": {"path": index}, "b": {"path": index.parent / "other"}}
    return dataset(mix, steps=30, phases=[{"step": 0, "exclude": exclude}])


def write_other(root):
    for part in range(3):
        write_jsonl(root / f"other/{part}.jsonl", make_texts(50, seed=part))


def test_a_state_of_a_released_index_resumes_the_same_stream(many):
    index = Path(shutil.copy(STORED / "index.json", many.parent))
    stored = json.loads((STORED / "states.json").read_text())
    for source in (index, indexed(many)):
        data = dataset(source, **WIDE)
        data.load_state_dict(stored["alone"]["state"])
        assert next_digest(data) == stored["alone"]["digest"]
    write_other(many.parent)
    with pytest.raises(ConfigError, match="different files"):
        twice(index, ["1.jsonl"])
    with pytest.raises(StateError, match="phases"):
        twice(index, {"a": ["1.jsonl"]}).load_state_dict(stored["mix"]["state"])
    data = twice(index, {"a": ["1.jsonl"], "b": ["1.jsonl"]})
    data.load_state_dict(stored["mix"]["state"])
    assert next_digest(data) == stored["mix"]["digest"]


def test_a_released_index_notices_a_replaced_file(many, tmp_path):
    path = shutil.copytree(many, tmp_path / "many") / "0.jsonl"
    path.write_text(path.read_text().replace("abc", "xyz"))
    with pytest.raises(DataError, match=r"0\.jsonl was cut or replaced"):
        dataset(shutil.copy(STORED / "index.json", tmp_path), **WIDE)


@pytest.mark.parametrize("most_bytes", [0, 1 << 30])
def test_an_index_tells_a_replaced_file_from_a_copy(many, tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr("streampack.corpus.index.MOST_CHECKSUM_BYTES", most_bytes)
    index = indexed(shutil.copytree(many, tmp_path / "many"))
    path = tmp_path / "many/1.jsonl"  # which no state samples
    os.utime(path, (1, 1))
    running = dataset(index, lanes=(1, 1), shuffle=False, steps=2000)
    path.write_text(path.read_text().replace("abc", "xyz"))
    with pytest.raises(DataError, match=r"/1\.jsonl was cut or replaced"):
        list(running)
    with pytest.raises(DataError, match=r"/1\.jsonl was cut or replaced"):
        dataset(index, steps=1)
    path.unlink()
    with pytest.raises(DataError, match=r"/1\.jsonl is gone.*exclude"):
        dataset(index, steps=1)


def test_an_index_keeps_its_counts(tmp_path, monkeypatch):
    write_other(tmp_path)
    index, without = indexed(tmp_path / "other"), {"phases": [{"step": 0, "exclude": "1.jsonl"}]}
    lengths = len(dataset(index)), len(dataset(index, **without))
    monkeypatch.setattr("streampack.lanes.count.MOST_UNCOUNTED_BYTES", 0)
    assert len(dataset(index)) == lengths[0]
    (tmp_path / "other/1.jsonl").unlink()
    assert len(dataset(index, **without)) == lengths[1] < lengths[0]


def write_kind(path):
    texts = [f"{path.stem} {n} {'abc ' * 250}" for n in range(600)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=100)
    elif path.suffix == ".bin":
        megatron(path.parent, [list(text.encode()) for text in texts[:50]])
        for suffix in (".bin", ".idx"):
            (path.parent / f"web{suffix}").rename(path.with_suffix(suffix))
    else:
        write_jsonl(path, texts)


@pytest.mark.parametrize(
    ("kind", "is_remote"), [("jsonl", False), ("json", False), ("parquet", False), ("bin", False), ("parquet", True)]
)
def test_an_excluded_file_may_be_gone(tmp_path, kind, is_remote):
    (folder := tmp_path / "raw").mkdir()
    for part in range(3):
        write_kind(folder / f"{part}.{kind}")
    with FaultServer(folder) as server:
        index = tmp_path / "index.json"
        assert cli("index", f"{server.url}/{{0..2}}.{kind}" if is_remote else folder, "--output", index) == 0
        make = partial(dataset, index, steps=12, seq_len=1024, phases=[{"step": 0, "exclude": f"0.{kind}"}])
        first = make()
        batches = list(first)
        for path in folder.glob("0.*"):
            path.unlink()
        second = make()
        assert global_rows([second]) == global_rows([batches])
        second.load_state_dict(first.state_dict(batches[4]))
        assert global_rows([second]) == global_rows([batches[5:]])


def moment(data):
    list(islice(data, 3))
    state = data.state_dict()
    data.load_state_dict(state)
    return {"state": state, "digest": next_digest(data)}


if __name__ == "__main__":
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        written = indexed(write_many(Path(temporary)))
        write_other(written.parent)
        shutil.copy(written, STORED / "index.json")
        found = {"alone": moment(dataset(written, **WIDE)), "mix": moment(twice(written, ["1.jsonl"]))}
        (STORED / "states.json").write_text(json.dumps(found) + "\n")
