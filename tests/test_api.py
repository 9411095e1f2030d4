"""The API explains itself, shows no internals, and takes a user's own format and objective."""

import gzip
import inspect
import pydoc
from typing import get_args

import pytest
from helpers import BOS, EOS, ROOT, check_promises, dataset, documents, global_rows
from mypy import api as mypy

from streampack import Batch, ConfigError, CustomFormat, CustomObjective, DataError, PackedDataset, StateError, Stats
from streampack.config import Config, keywords
from streampack.objectives import AnyObjective
from streampack.packing import AnyPacking


def test_the_keywords_are_the_schemas():
    assert {"source", *keywords.Settings.__annotations__} == set(Config.__struct_fields__)
    for names, union in [(keywords.PackingName, AnyPacking), (keywords.ObjectiveName, AnyObjective)]:
        assert set(get_args(names)) == {kind.__struct_config__.tag for kind in get_args(union)}
    assert set(Stats.__annotations__) == set(dataset(["a"]).stats())


def test_help_explains_every_setting_and_method():
    shown = pydoc.render_doc(PackedDataset, renderer=pydoc.plaintext)
    assert "seq_len (required): Tokens in a row" in shown and "packing (default 'concat')" in shown
    assert all(f" {name} (" in shown for name in keywords.Settings.__annotations__)
    assert inspect.signature(PackedDataset).parameters["seed"].default == 0
    for kind in (PackedDataset, Batch):
        assert all(getattr(kind, name).__doc__ for name in public(kind) - {"copy"})


def public(kind):
    return {name for name in vars(kind) if not name.startswith("_")}


def test_every_public_name_is_in_the_manual():
    manual = "".join(path.read_text("utf-8") for path in (ROOT / "docs").rglob("*.md"))
    data = dataset(["a"])
    names = public(PackedDataset) | public(data) | public(Batch) | public(next(iter(data)))
    assert [name for name in names - {"copy", "record_stream"} if name not in manual] == []


TYPED = """
from streampack import PackedDataset, PackedDatset  # wrong

data = PackedDataset("a", tokenizer="bytes", seq_len=8, batch_size=1, where=[["a", ">", 1]], lanes=(2, 1))
PackedDataset("a", seq_length=8)  # wrong
PackedDataset.from_config("a.yaml", seq_len="8")  # wrong
PackedDataset.from_records(["a"], packing="bestfit")  # wrong
data.loader(2, pinned=True)  # wrong
tokens: int = data.stats()["sources"]["a"]["tokens"] + data.state_dict()["step"]
data.stats()["token"]  # wrong
data.load_state_dict(data.gather_state_dict())
"""


def test_a_type_checker_catches_a_wrong_name_or_type(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)  # for the project's settings, and the cache that `make lint` has filled
    (script := tmp_path / "typed.py").write_text(TYPED)
    report, _, _ = mypy.run([str(script)])
    found = {int(line.split(":")[1]) for line in report.splitlines() if "typed.py:" in line and ": error:" in line}
    assert found == {number for number, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}


class Fields(CustomFormat):
    name = "fields"
    extensions = ("dat",)

    def __init__(self, separator=b"|"):
        self.separator = separator.decode()

    def read(self, file):
        for line in file:
            number, text = line.decode().strip().split(self.separator)
            yield {"id": number, "text": text}


def test_a_format_of_ones_own(saved, tmp_path, texts):
    lines = [f"{number}|{text}\n".encode() for number, text in enumerate(texts[:40])]
    saved("a.dat", b"".join(lines[:20])), saved("b.DAT.gz", gzip.compress(b"".join(lines[20:]))), saved("c.bin", b"?")
    assert documents(tmp_path, format=Fields(), where=[["id", ">", 2]]) == texts[3:40]
    check_promises(tmp_path, format=Fields(), seq_len=400, lanes=(2, 1))
    data = dataset(tmp_path, format=Fields(), steps=3)
    assert global_rows([data.loader(1)]) == global_rows([data])
    with pytest.raises(StateError, match="other data"):
        dataset(tmp_path, format=Fields(b";"), steps=3).load_state_dict(data.state_dict())
    with pytest.raises(DataError, match=r"a\.dat: not enough values"):
        dataset(tmp_path / "a.dat", format=Fields(b";"))


class Answers(CustomObjective):
    name = "answers"

    def tokenize(self, record, tokenizer):
        return (tokenizer.ids(record["q"] + record["a"]), [False, True]) if record["a"] else None


class Drifting(CustomObjective):
    name = "drifting"
    calls = 0

    def batch(self, rows):
        Drifting.calls += 1
        return {"input_ids": rows.ids, "labels": rows.ids + Drifting.calls}


def test_an_objective_of_ones_own():
    records = [{"q": "q", "a": "a"}, {"q": "q", "a": ""}]
    (row,) = global_rows([dataset(records, objective=Answers(), batch_size=1)])
    assert (row.ids, row.labels) == ([BOS, ord("q"), ord("a"), EOS], [-100, -100, ord("a"), EOS])
    with pytest.raises(StateError, match="objective"):
        dataset(["a"], objective=Drifting()).load_state_dict(dataset(["a"]).state_dict())
    with pytest.raises(ConfigError, match="`name`"):
        dataset(["a"], objective=CustomObjective())


def test_the_check_fails_for_an_objective_that_breaks_a_promise(texts):
    with pytest.raises(AssertionError, match="another topology"):
        check_promises(texts, objective=Drifting(), steps=4)
