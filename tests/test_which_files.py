"""Which files of a folder are the corpus: the same for a dataset and for the sharder."""

import gzip
import io
import json
import os
import tarfile
import tempfile
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.dataset
import pytest
import webdataset
from helpers import check_promises, cli, dataset, documents, make_shards, make_texts
from writers import COMPRESS, RECORDS, TEXTS, jsonl, parquet, tar

from streampack import ConfigError, DataError, StateError, StreampackError


@pytest.fixture
def folder(saved, tmp_path):
    """Files whose one document is their own name, unless their bytes are given."""

    def make(*names, root="corpus"):
        for name in names:
            name, data = (name, None) if isinstance(name, str) else name
            rows = [{"text": name}]
            data = data or (
                parquet(rows) if name.endswith("parquet") else name.encode() if "json" not in name else None
            )
            saved(f"{root}/{name}", data or jsonl(rows))
        return tmp_path / root

    return make


def read(source, **settings):
    """The documents, once the sharder has been seen to give the same ones."""
    found = documents(source, **settings)
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    with tempfile.TemporaryDirectory() as output:
        inputs = source if isinstance(source, list) else [source]
        assert cli("shard", *inputs, "-o", output, "--workers", 1, "--no-shuffle", *flags) == 0
        assert documents(output) == found
    return sorted(found)


LAYOUTS = [
    ["train.jsonl", "valid.jsonl", "test.jsonl"],
    ["c4-train.00000-of-01024.jsonl", "c4-validation.00000-of-00008.jsonl", "c4-test.00000-of-00008.jsonl"],
    ["my_training1.jsonl", "my_dev1.jsonl", "my_eval1.jsonl"],
    ["train/0.jsonl", "val/0.jsonl", "testing/0.jsonl"],
    ["en/train-a/test_cases.jsonl", "en/dev/x.jsonl", "de/test 2/x.jsonl"],
    [f"data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test")],
]


@pytest.mark.parametrize("names", LAYOUTS, ids=lambda names: names[0])
def test_splits_are_those_that_datasets_finds(folder, names):
    root = folder(*names, root="my test data")
    theirs = datasets.data_files.DataFilesDict.from_patterns(
        datasets.data_files.get_data_patterns(str(root)), str(root)
    )
    for split, name in zip(("train", "validation", "test"), names, strict=True):
        assert read(root, split=split) == [name] == [str(Path(path).relative_to(root)) for path in theirs[split]]
    assert documents(root) == documents(f"{root}/**/*.*") == names[:1]
    assert documents(root, split="dev") == [names[1]]
    assert read(root, split="all") == sorted(names)


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["Train.jsonl", "TEST.jsonl"], "train", ["Train.jsonl"]),
        (["trainset.jsonl", "devset.jsonl"], "dev", ["devset.jsonl"]),
        (["TrainData.jsonl", "testsets.jsonl"], "train", 0),
        (["mytrain.jsonl", "mytest.jsonl"], "train", 0),
        (["QATestV2/0.jsonl", "QATrainV2/0.jsonl"], "test", 0),
        (["wiki.train.tokens", "wiki.valid.tokens"], "validation", ["wiki.valid.tokens"]),
        (["split=train/0.parquet", "split=test/0.parquet"], "test", ["split=test/0.parquet"]),
        (["protest.jsonl", "constraint.jsonl"], "train", ["constraint.jsonl", "protest.jsonl"]),
        (["part-00000-of-00002.jsonl", "web.jsonl"], "train", ["part-00000-of-00002.jsonl", "web.jsonl"]),
        (["train_sft-00000-of-00001.parquet", "test_sft-00000-of-00001.parquet"], "train", 0),
        (["unsupervised-00000-of-00001.parquet", "train-00000-of-00001.parquet"], "unsupervised", 0),
    ],
)
def test_other_ways_to_name_splits(folder, names, split, expected):
    assert read(folder(*names), split=split) == (expected or names[:1])


@pytest.mark.parametrize(
    "names",
    [
        ["corpus.jsonl", "test.jsonl"],
        ["train.jsonl", "extra.jsonl"],
        ["corpus.jsonl", "testset.jsonl"],
        ["trainbig.jsonl", "smalltest.jsonl"],
        ["train_test.jsonl"],
        ["train/a.jsonl", "train/test.jsonl"],
        ["test.jsonl"],
        ["train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet"],
    ],
)
def test_an_ambiguous_split_names_the_files_and_its_remedy_works(folder, tmp_path, capsys, names):
    root = folder(*names)
    with pytest.raises(ConfigError, match=f'{names[-1]}.*"all"'):
        documents(root)
    assert cli("shard", root, "-o", tmp_path / "out") == 1 and names[-1] in capsys.readouterr().err
    assert read(root, split="all") == read([root / name for name in names]) == sorted(names)


def test_a_split_that_the_user_names_is_read(folder):
    root = folder("train-0.jsonl", "valid-0.jsonl", "test/a.jsonl")
    assert read(f"{root}/valid-*") == read(root / "valid-0.jsonl") == ["valid-0.jsonl"]
    assert read(root / "test") == read(f"{root}/test/*.jsonl") == ["test/a.jsonl"]


def test_a_holdout_comes_from_the_training_files_alone(folder):
    root = folder(("train.jsonl", jsonl()), "valid.jsonl", "test.jsonl")
    train, validation = (documents(root, holdout=0.3, split=split) for split in ("train", "validation"))
    assert validation and sorted(train + validation) == sorted(TEXTS)
    assert documents(root, holdout=0.3, split="test") == ["test.jsonl"]


def test_saved_data_sets_and_shards_are_split_when_given_by_their_parent(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "unlabelled", "valid")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved/corpus")
    for name, split in [("train", "train"), ("unlabelled", "unlabelled"), ("valid", "validation")]:
        assert read(tmp_path / "saved", split=split) == [name]
    for name in ("train", "val"):
        make_shards(tmp_path / "raw" / name, [name]).rename(tmp_path / "raw" / f"{name}-shards")
        (tmp_path / "sharded").mkdir(exist_ok=True)
        (tmp_path / "raw" / f"{name}-shards").rename(tmp_path / "sharded" / name)
    assert [read(tmp_path / "sharded", split=split) for split in ("train", "validation")] == [["train"], ["val"]]


def test_a_run_that_read_a_whole_folder_resumes_with_split_all(folder):
    root = folder("test.jsonl", "train.jsonl")
    state = dataset([root / "test.jsonl", root / "train.jsonl"]).state_dict()
    with pytest.raises(StateError, match='`split` to "all"'):
        dataset(root).load_state_dict(state)
    dataset(root, split="all").load_state_dict(state)


def test_a_datasets_cache_gives_each_row_once(saved, tmp_path):
    files = {"train": str(saved("a.jsonl", jsonl())), "test": str(saved("b.jsonl", jsonl([{"id": 0, "text": "b"}])))}
    datasets.load_dataset("json", data_files=files, cache_dir=tmp_path / "cache").map(lambda row: row)
    assert list((tmp_path / "cache").rglob("cache-*.arrow"))
    assert read(tmp_path / "cache") == sorted(TEXTS)


def test_a_file_is_read_once_however_it_is_reached(folder, tmp_path, caplog):
    root = folder("v1/a.jsonl", "b.jsonl")
    (root / "latest").symlink_to(root / "v1")
    (root / "c.jsonl").symlink_to(root / "b.jsonl")
    os.link(root / "b.jsonl", root / "d.jsonl")
    twice = [root, root / "v1", root / "v1/../b.jsonl"]
    for source in (root, twice, f"{root}/**/*.jsonl", f"{root}/{{b.jsonl,c.jsonl,latest}}", f"{root}/*"):
        assert read(source) == ["b.jsonl", "v1/a.jsonl"]
    assert "3 that another path reaches too" in caplog.text
    (tmp_path / "link").symlink_to(shards := make_shards(tmp_path / "made", ["a"]))
    assert documents([shards, tmp_path / "link"]) == ["a"]


def test_links_and_splits(folder):
    root = folder("train.jsonl", "test.jsonl")
    (root / "latest.jsonl").symlink_to(root / "test.jsonl")
    assert read(root) == ["train.jsonl"]
    (root / "valid.jsonl").symlink_to(root / "train.jsonl")
    with pytest.raises(ConfigError, match="one file, named for two splits"):
        documents(root)


@pytest.mark.parametrize("names", [("a.jsonl", "a.jsonl.gz"), ("a.txt.xz", "a.txt.zst"), ("a.tar", "a.tgz")])
def test_a_file_beside_its_compressed_copy_is_ambiguous(folder, names):
    root = folder(*names)
    for source in (root, f"{root}/a.*", [root / name for name in names]):
        with pytest.raises(ConfigError, match=f"{names[0]} lies beside .*{names[1]}"):
            documents(source)


@pytest.mark.parametrize(
    "leftover",
    [
        "_temporary/0/attempt_1/part-0.jsonl",
        "__MACOSX/data/a.jsonl",
        ".ipynb_checkpoints/a-checkpoint.jsonl",
        "_SUCCESS",
        "README_zh.md",
        "urls.txt",
        "data/sources.md",
        "docs/LICENSE.txt",
        "test.py",
        ("config.json", b'{\n "model": "x", "sizes": [1, 2]}'),
        ("classes.json", b'["spam", "ham"]'),
        ("labels.json", b'[[0, "spam"], [1, "ham"]]'),
        ("manifest.json", b'[{"file": "a.jsonl"}]'),
        ("dataset_infos.json", b'{"default": {"features": {"text": {"dtype": "string"}}}}'),
    ],
    ids=str,
)
def test_leftovers_are_passed_over_and_named_once(folder, caplog, leftover):
    root = folder("data/a.jsonl", leftover)
    assert documents(root) == ["data/a.jsonl"]
    assert caplog.text.count(leftover if isinstance(leftover, str) else leftover[0]) == 1
    assert read(root) == ["data/a.jsonl"]


def test_a_record_file_is_never_dropped_for_its_name(folder):
    names = ["citation.jsonl", "LICENSE.parquet", "readme.json", "_2020.jsonl", "_old/a.jsonl", "manifest.json"]
    root = folder(*names, ("state.json", b'[{"text": "state.json"}]'), "books/b.txt")
    assert read(root) == sorted([*names, "state.json", "books/b.txt"])


def test_code_is_not_taken_for_notes(folder, saved):
    code = ["License.java", "__init__.py", "checksum.c", "license.py", "readme_parser.py"]
    assert read(folder(*code, "LICENSE", "LICENSE.MIT", "Readme.md", "license"), format="txt") == code
    members = [(name, name.encode()) for name in ("a/__init__.py", "a/license.py", "LICENSE.txt")]
    assert documents(saved("a.tar", tar(members)), text_field="py") == ["a/__init__.py", "a/license.py"]


def test_text_is_not_taken_for_notes_when_it_may_be_the_corpus(folder):
    assert read(folder("a.txt", ("vocab.json", b'{"a": 0}'), root="with a vocabulary")) == ["a.txt"]
    root = folder(("book.txt", b"word " * 300_000), "a.jsonl")
    with pytest.raises(ConfigError, match=r"book\.txt.*too much to be notes"):
        documents(root)
    assert len(documents(f"{root}/*.txt", seq_len=1 << 18)) == 1


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 12345\n" % (b"a" * 64)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["part-0.parquet", "_delta_log/00000000000000000000.json"], "Delta table"),
        (["data/0.parquet", "metadata/v1.metadata.json"], "Iceberg table"),
        (["shard.00000.mds.zstd"], "MDS.*index.json"),
        (["index.json", "chunk-0-0.zstd.bin"], "LitData.*index.json"),
        *[(["a.jsonl", (f"b.{end}", POINTER)], rf"b\.{end} is a Git LFS") for end in ("parquet", "jsonl.gz", "csv")],
        *[([f"a.jsonl.{end}"], f"not compressed as .{end} says") for end in COMPRESS],
        ([("a.jsonl.zst", gzip.compress(jsonl(), mtime=0))], r"end its name, or `format`, with \.gz"),
        ([("a.tar", gzip.compress(tar([]), mtime=0))], r"with \.gz"),
        (["a.jsonl", "b.jsonl.lz4"], r"compressed as \.lz4"),
    ],
    ids=str,
)
def test_what_cannot_be_read_is_refused_by_its_true_name(folder, tmp_path, capsys, names, message):
    root = folder(*names)
    with pytest.raises(StreampackError, match=message) as caught:
        documents(root, on_error="skip")
    assert cli("shard", root, "-o", tmp_path / "out", "--workers", 1) == 1
    assert str(caught.value) in capsys.readouterr().err


def test_a_glob_in_a_delta_table_is_refused_and_its_own_files_are_not(folder):
    root = folder("old.parquet", "new.parquet", "_delta_log/0.json")
    with pytest.raises(ConfigError, match="Delta"):
        documents(f"{root}/*.parquet")
    assert read([root / "new.parquet"]) == ["new.parquet"]


@pytest.mark.parametrize("count", [3, 9000])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_a_json_array_called_jsonl(saved, indent, count):
    texts = make_texts(count, longest=20)
    path = saved("a.jsonl", json.dumps([{"text": text} for text in texts], indent=indent).encode())
    with pytest.raises(DataError, match=r'JSON array.*`format` to "json"'):
        documents(path, on_error="skip", shuffle=True)
    assert documents(path, format="json", seq_len=1 << 18) == texts


@pytest.mark.parametrize("count", [1, 9000])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("key", ["data", "articles"])
def test_records_under_one_key(saved, key, indent, count):
    texts = make_texts(count, longest=20)
    whole = {"version": 1.5, "tags": ["a"], key: [{"text": text} for text in texts], "by": [{"name": "x"}]}
    data = json.dumps(whole, indent=indent).encode()
    assert documents(saved("a.json", data), seq_len=1 << 18) == texts
    assert documents(saved("b.json.gz", gzip.compress(data)), seq_len=1 << 18) == texts


def test_an_object_that_is_itself_a_record_is_not_unwrapped(saved):
    post = {"comments": [{"text": "a comment"}], "text": "a post"}
    assert documents(saved("one.json", json.dumps(post, indent=1).encode())) == ["a post"]
    assert documents(saved("lines.json", jsonl([post] * 2))) == ["a post"] * 2
    with pytest.raises(DataError, match="both `train` and `test`"):
        documents(saved("both.json", json.dumps({"train": RECORDS, "test": RECORDS}).encode()))


def test_chained_urls(saved, tmp_path, large_texts):
    large = jsonl([{"text": text} for text in large_texts[:900]])
    members = {"d/train.jsonl": jsonl(), "d/test.parquet": parquet(), "large.jsonl": large}
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    saved("a.tar", tar(members.items()))
    for kind in ("zip", "tar"):
        for inner in ("d/train.jsonl", "d/test.parquet", "d", "d/*.jsonl"):
            assert read(f"{kind}://{inner}::{tmp_path}/a.{kind}") == sorted(TEXTS)
        assert documents(f"{kind}://*.jsonl::file://{tmp_path}/a.{kind}", seq_len=1 << 18) == large_texts[:900]
    url = f"zip://d::{tmp_path}/a.zip"
    check_promises(url, seq_len=400)
    assert len(list(dataset(url, steps=3).loader(1))) == 3
    assert documents(f"simplecache::file://{saved('x.jsonl', jsonl())}") == TEXTS
    with pytest.raises(StreampackError, match="missing"):
        documents(f"zip://a.jsonl::{tmp_path}/absent.zip")


def test_globs_under_brackets_and_through_links(folder, tmp_path):
    root = folder("a.jsonl", "b.parquet", "deep/c.jsonl", root="run [1]")
    (root / "link").symlink_to(folder("far/d.jsonl", root="elsewhere"))
    (root / "deep/loop").symlink_to(root)
    assert read(f"{root}/*.jsonl") == read(f"{root}/[ac].jsonl") == ["a.jsonl"]
    assert read(f"{root}/**/*.jsonl") == ["a.jsonl", "deep/c.jsonl", "far/d.jsonl"]
    assert read(f"{root}/*/*/d.jsonl") == ["far/d.jsonl"]


def test_tar_members_with_dotted_extensions(saved, tmp_path):
    data = io.BytesIO()
    with webdataset.TarWriter(data) as writer:
        for n in range(4):
            members = {
                "txt": f"t{n}",
                "en.txt": f"e{n}",
                "json": {"id": n},
                "meta.json": {"score": n},
                "x.small.jpg": b"\xff",
            }
            writer.write({"__key__": f"s{n}", **members})
    assert read(saved("a.tar", data.getvalue()), text_field="en.txt") == ["e0", "e1", "e2", "e3"]
    where = [["id", "<", 2], ["meta.score", ">", 0]]
    assert documents(tmp_path / "a.tar", text_field="en.txt", where=where) == ["e1"]
    members = [("a.meta.json", b'{"score": 1}'), ("a.txt", b"a"), ("b.txt", b"b"), ("b.meta.json", b'{"score": 2}')]
    path = saved("b.tar", tar(members))
    assert read(path) == ["a", "b"]
    assert documents(path, where=[["meta.score", ">", 1]]) == ["b"]
    sites = [(f"{site}.json", json.dumps({"text": site}).encode()) for site in ("a.example", "a.example.au")]
    assert read(saved("c.tar", tar(sites))) == ["a.example", "a.example.au"]


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_hard_links_in_a_tar(saved, tmp_path, kind):
    files = saved(f"files/{'d' * 120}/a.txt", b"same").parent
    (files / "b.txt").write_bytes(b"other")
    os.link(files / "a.txt", files / "c.txt")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz", format=kind) as archive:
        archive.add(files, files.name)
        assert archive.getmembers()[-1].islnk()
    assert documents(tmp_path / "a.tar.gz") == ["same", "other", "same"]


def test_notes_in_a_tar_are_passed_over_and_named_once(saved, caplog):
    notes = ["README.txt", "NOTES.md", "LICENSE", "d/._a.txt"]
    members = [*((name, b"a note") for name in notes), ("stats.json", b'{"n": 2}'), ("a.txt", b"a")]
    path = saved("a.tar", tar([*members, ("citation.json", b'{"text": "b"}')]))
    assert documents(path, epochs=2) == ["a", "b"] * 2
    assert caplog.text.count("passing over 5 members") == 1 and all(name in caplog.text for name in notes)
    with pytest.raises(DataError, match=r"no samples, only \['a.md'\]"):
        documents(saved("b.tar", tar([("a.md", b"a")])))


def test_partition_folders_are_fields(tmp_path):
    rows = [{"text": f"t{n}", "lang": ["en", "pt br", None][n % 3], "year": 2018 + n} for n in range(6)]
    pyarrow.dataset.write_dataset(
        pa.Table.from_pylist(rows),
        tmp_path / "in",
        format="parquet",
        partitioning=["lang", "year"],
        partitioning_flavor="hive",
    )
    assert cli("shard", tmp_path / "in", "-o", tmp_path / "out", "--workers", 1) == 0
    for source in (tmp_path / "in", tmp_path / "out", f"{tmp_path}/in/*/*/*.parquet"):
        assert documents(source, where=[["lang", "==", "pt br"], ["year", ">", 2020]]) == ["t4"]
        assert sorted(documents(source, where=[["lang", "==", None]])) == ["t2", "t5"]


@pytest.mark.parametrize("root", ["", "./", "reviews/"])
def test_a_tar_with_folders_for_splits_is_refused_until_all_are_asked_for(saved, root):
    path = saved("a.tar", tar([(f"{root}{name}/pos/1.txt", name.encode()) for name in ("Train", "dev")]))
    with pytest.raises(DataError, match=r"'train', 'validation'.*\"all\""):
        documents(path, on_error="skip")
    assert documents(path, split="all") == ["Train", "dev"]
    code = saved("b.tar", tar([("one/train/a.txt", b"a"), ("two/test/b.txt", b"b")]))
    assert documents(code) == ["a", "b"]
    dataset(code, split="all").load_state_dict(dataset(code).state_dict())
