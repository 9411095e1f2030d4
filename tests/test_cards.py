"""A data set's card says which files are read and how, as it does for `datasets`."""

import json
from itertools import chain

import datasets
import fsspec
import pytest
import yaml
from helpers import cli, dataset, documents
from servers import FaultServer, HubHandler
from writers import jsonl

from streampack import ConfigError, DataError, StateError

FILES = ["a.jsonl", "b.jsonl", "web/1/x.jsonl", "web/2/y.jsonl", "web/.old/z.jsonl", "fr/train.jsonl", "fr/test.jsonl"]


def card(*configs):
    return f"---\n{yaml.safe_dump({'license': 'mit', 'configs': list(configs)})}---\n# Title\n---\n".encode()


def config(name="default", **options):
    return {"config_name": name, **options}


def entries(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


@pytest.fixture
def published(saved):
    """A folder with a card, whose files hold their own names."""

    def make(*configs, root="corpus"):
        for name in FILES:
            saved(f"{root}/{name}", jsonl([{"text": name}]))
        return saved(f"{root}/README.md", card(*configs)).parent

    return make


def theirs(root, subset=None):
    loaded = datasets.load_dataset(str(root), subset, cache_dir=str(root.parent / "cache"))
    return {split: sorted(rows["text"]) for split, rows in loaded.items()}


@pytest.mark.parametrize(
    ("configs", "subset"),
    [
        ([config("only", data_files="web/*/*")], None),
        ([config(data_files=["b.jsonl", "web/**", "absent/*"])], None),
        ([config(data_files=entries(train=["./a.jsonl", "web/[1]/*"], test="b.jsonl", extra="fr/train*"))], None),
        ([config("a", data_files="a.jsonl"), config("b", data_files="b.jsonl", default=True)], None),
        ([config("a", data_files="a.jsonl"), config(data_files="**/y.jsonl")], None),
        ([config(data_files="a.jsonl"), config("fr", data_dir="fr")], "fr"),
        ([config(data_files="a.jsonl"), config("web", data_dir="web", data_files="2/*")], "web"),
    ],
)
def test_a_cards_files_are_those_that_datasets_reads(published, configs, subset):
    root = published(*configs)
    expected = theirs(root, subset)
    assert {split: sorted(documents(root, subset=subset, split=split)) for split in expected} == expected
    assert sorted(documents(root, subset=subset, split="all")) == sorted(chain(*expected.values()))


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.csv", b"1:one\n2:two\n", {"sep": ":", "names": ["id", "text"], "header": None}),
        ("a.csv", b'text\n"\\"\xe9\\""\n', {"escapechar": "\\", "encoding": "cp1252"}),
        ("a.json", json.dumps({"x": [{"text": "x"}], "y": [{"text": "y"}]}).encode(), {"field": "y"}),
        ("a.txt", b"one\ntwo\n", {"sample_by": "line"}),
    ],
)
def test_a_cards_options_are_used_here_in_shards_and_in_an_index(saved, tmp_path, name, data, options):
    root = saved(f"corpus/{name}", data).parent
    saved("corpus/README.md", card(config(data_files=name, **options)))
    assert cli("index", root, "-o", tmp_path / "index.json") == 0
    assert cli("shard", root, "-o", tmp_path / "shards", "--workers", 1) == 0
    expected = theirs(root)["train"]
    for source in (root, tmp_path / "index.json", tmp_path / "shards"):
        assert sorted(documents(source)) == expected


def test_the_sharder_and_the_index_take_a_subset(published, tmp_path):
    root = published(config("one", data_files={"train": "b.jsonl", "test": "a.jsonl"}), config("two", data_dir="web"))
    index = tmp_path / "index.json"
    assert cli("shard", root, "-o", tmp_path / "shards", "--workers", 1) == cli("index", root, "-o", index) == 1
    assert cli("shard", root, "-o", tmp_path / "shards", "--workers", 1, "--subset", "one") == 0
    assert cli("index", root, "-o", index, "--subset", "one") == 0
    assert documents(tmp_path / "shards") == documents(index) == documents(index, subset="one") == ["b.jsonl"]
    assert documents(index, split="test") == ["a.jsonl"]
    for source in (index, root / "web"):
        with pytest.raises(ConfigError, match="leave `subset` out"):
            documents(source, subset="two")


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([config("x", data_dir="fr"), config("y", data_dir="web")], r"`subset` to one of \['x', 'y'\]"),
        ([config(), config("y", default=True)], "no one default"),
        ([config(data_files=["a.jsonl", "gone.jsonl"])], r"gone\.jsonl.*no such file"),
        ([config(data_files="../*.jsonl")], "no such file"),
        ([config(data_files=entries(train="*.jsonl", test="b.jsonl"))], r"b\.jsonl.* in both"),
        ([config(data_files=entries(test="b.jsonl"))], "no split 'train'"),
        ([config(skiprows=2)], "skiprows=2"),
        ([config(header=None)], "`columns`"),
        ([config(sep="::")], "separator"),
        (["en", "de"], "cannot read the `configs`"),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused(published, configs, message):
    with pytest.raises(ConfigError, match=message):
        documents(published(*configs))


def test_a_field_that_a_file_lacks(published):
    root = published(config(data_files="c.json", field="rows"))
    (root / "c.json").write_text('{"data": [{"text": "a"}]}')
    with pytest.raises(DataError, match="no key `rows`"):
        documents(root)


def test_cards_below_the_source_and_in_other_stores(published, tmp_path):
    root = published(config(data_files="b.jsonl"), root="all/one")
    published(config(data_files="a.jsonl"), root="all/two")
    assert documents(root.parent) == documents(f"{root.parent}/*") == ["b.jsonl", "a.jsonl"]
    assert documents(f"{root}/*.jsonl") == ["a.jsonl", "b.jsonl"]
    fsspec.filesystem("memory").put(str(root), f"/{tmp_path.name}", recursive=True)
    assert documents(f"memory://{tmp_path.name}") == ["b.jsonl"]


def test_a_card_on_the_hub(saved, tmp_path):
    commit = "c" * 40
    for name in ("a.jsonl", "b.jsonl"):
        saved(f"{commit}/{name}", jsonl([{"text": name}]))
    saved(f"{commit}/README.md", card(config(data_files=entries(train="b.*", test="a.jsonl"))))
    with FaultServer(tmp_path) as server:
        server.RequestHandlerClass, server.revisions = HubHandler, {"main": commit}
        options = {"endpoint": server.url, "token": False}
        assert documents("hf://datasets/org/data", storage_options=options) == ["b.jsonl"]


def test_a_run_that_ignored_the_card_resumes_with_every_subset(saved):
    root = saved("corpus/a.txt", b"one\ntwo\n").parent
    state = dataset(root).state_dict()
    saved("corpus/README.md", card(config(data_files="a.txt")))
    dataset(root).load_state_dict(state)
    saved("corpus/README.md", card(config(data_files="a.txt", sample_by="line")))
    with pytest.raises(StateError, match="document"):
        dataset(root).load_state_dict(state)
    dataset(root, subset="*").load_state_dict(state)


@pytest.mark.parametrize("below", ["web", "**/*.jsonl", "web/*/*.jsonl"])
@pytest.mark.parametrize(
    "configs",
    [
        [config(data_files="web/1/*"), config("sample", data_dir="web/2")],
        [config(data_files=entries(train="web/1/*", test="web/2/*"))],
    ],
)
def test_a_source_below_a_card_may_not_mix_what_the_card_keeps_apart(saved, configs, below):
    for name in ("1/a", "1/b", "2/c"):
        saved(f"corpus/web/{name}.jsonl", jsonl([{"text": name}]))
    root = saved("corpus/README.md", card(*configs)).parent
    with pytest.raises(ConfigError, match=r"keeps apart: web/1/a\.jsonl .* web/2/c\.jsonl"):
        documents(f"{root}/{below}")
    assert documents(f"{root}/{below}", subset="*") == ["1/a", "1/b", "2/c"]
    assert documents(root / "web/1") == ["1/a", "1/b"]


def test_a_card_above_allows_subsets_that_another_one_joins(published):
    root = published(config("x", data_dir="web/1"), config("y", data_dir="web/2"), config("all", data_files="web/**"))
    assert documents(root / "web") == ["web/1/x.jsonl", "web/2/y.jsonl"]
    (root / "README.md").write_text("---\nconfigs: [broken\n---\n")
    assert documents(root / "web") == ["web/1/x.jsonl", "web/2/y.jsonl"]
