"""Folders that Mosaic's streaming library and LitData wrote are sources like any other."""

import json
from compression import zstd
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from helpers import BOS, EOS, check_promises, cli, dataset, digest, documents, make_texts
from other_writers import write_litdata, write_mds
from servers import FaultServer

from streampack.errors import ConfigError, DataError, StreampackError

TEXTS = make_texts(600, longest=12)
RECORDS = [{"n": number, "text": text} for number, text in enumerate(TEXTS)]
COLUMNS = {"n": "int", "text": "str"}
WRITERS = {
    **{f"mds-{kind}": partial(write_mds, columns=COLUMNS, compression=kind) for kind in (None, "zstd", "gz", "bz2")},
    **{
        f"litdata-{layout}": partial(write_litdata, layout=layout)
        for layout in ("plain", "chunk", "batch", "sample", "arrow", "arrow-zstd")
    },
}
each_layout = pytest.mark.parametrize("layout", WRITERS)
each_tool = pytest.mark.parametrize("layout", ["mds-zstd", "litdata-arrow"])


def edit_index(folder, old, new):
    index = folder / "index.json"
    assert old in index.read_text()
    index.write_text(index.read_text().replace(old, new))


def ids_of(source, **settings):
    batches = dataset(source, shuffle=False, batch_size=1, **settings)
    return [token for batch in batches for token in batch["input_ids"][~batch.padding_mask].tolist()]


@each_layout
def test_a_folder_gives_its_documents_here_and_over_http(tmp_path, layout):
    folder = WRITERS[layout](tmp_path / "data", RECORDS, per_file=400)
    assert documents(folder) == TEXTS
    assert documents(folder / "index.json", where=[["n", ">=", 390]]) == TEXTS[390:]
    with FaultServer(tmp_path) as server:
        assert documents(f"{server.url}/data") == TEXTS


@pytest.mark.parametrize("layout", ["mds-None", "mds-zstd", "litdata-batch", "litdata-arrow"])
def test_a_large_file_of_uneven_samples_gives_each_once(tmp_path, layout):
    texts = [f"{number}" + "x" * (3000 if 5000 < number < 5300 else 3) for number in range(14_000)]
    folder = WRITERS[layout](tmp_path / "data", [{"n": 0, "text": text} for text in texts])
    assert documents(folder, seq_len=1 << 16) == texts


@pytest.mark.parametrize("layout", ["mds-None", "mds-zstd", "litdata-batch", "litdata-arrow"])
def test_the_promises_hold(tmp_path, layout):
    assert check_promises(WRITERS[layout](tmp_path / "data", RECORDS[:60], per_file=25), steps=4)


def test_the_promises_hold_in_a_mix(tmp_path):
    sources = {
        name: {"path": WRITERS[name](tmp_path / name, RECORDS[:60]), "weight": 1}
        for name in ("mds-gz", "litdata-plain")
    }
    assert {row.source for row in check_promises(sources, steps=4)} == set(sources)


@each_tool
def test_a_folder_can_be_sharded_and_indexed(tmp_path, layout):
    folder = WRITERS[layout](tmp_path / "data", RECORDS, per_file=400)
    assert cli("shard", folder, "-o", tmp_path / "shards", "--workers", 1) == 0
    assert sorted(documents(tmp_path / "shards", where=[["n", "<", 50]])) == sorted(TEXTS[:50])
    assert cli("index", folder, "--output", tmp_path / "pinned.json") == 0
    first, second = dataset(folder, steps=6), dataset(tmp_path / "pinned.json", steps=6)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert digest(second) == digest(batches)


def test_split_folders_and_merged_indexes_give_each_file_once(tmp_path):
    parts = [write_mds(tmp_path / "train" / str(part), RECORDS[part::2], COLUMNS) for part in (0, 1)]
    write_litdata(tmp_path / "val", ["held out"])
    assert documents(tmp_path) == TEXTS[::2] + TEXTS[1::2]
    entries = [json.loads((part / "index.json").read_text())["shards"][0] for part in parts]
    for part, entry in enumerate(entries):
        entry["raw_data"]["basename"] = f"{part}/shard.00000.mds"
    (tmp_path / "train/index.json").write_text(json.dumps({"version": 2, "shards": entries[::-1]}))
    assert documents(tmp_path) == TEXTS[1::2] + TEXTS[::2]
    assert documents(tmp_path, split="validation") == ["held out"]


@pytest.mark.parametrize("layout", ["mds-zstd", "litdata-chunk"])
def test_a_decompressed_copy_is_read_only_in_place_of_its_original(tmp_path, layout, caplog):
    folder = WRITERS[layout](tmp_path / "data", RECORDS)
    (original,) = folder.glob("*.zstd*")
    (folder / original.name.replace(".zstd", "")).write_bytes(zstd.decompress(original.read_bytes()))
    assert documents(folder) == TEXTS
    assert "passing over" not in caplog.text
    original.unlink()
    assert documents(folder) == TEXTS


def test_samples_that_litdata_left_uncompressed_are_read(tmp_path):
    folder = write_litdata(tmp_path / "data", RECORDS)
    edit_index(folder, '"compression_level": null', '"compression_level": "sample"')
    assert documents(folder) == TEXTS


def test_ids_give_the_stream_of_their_texts(tmp_path):
    arrays = [np.array(list(text.encode()), np.int32) for text in TEXTS]
    folders = [
        write_mds(tmp_path / "a", [{"input_ids": ids} for ids in arrays], {"input_ids": "ndarray:int32"}),
        write_litdata(tmp_path / "b", arrays, "tokens"),
        write_litdata(tmp_path / "c", [{"tokens": ids} for ids in arrays], "batch"),
        write_litdata(tmp_path / "d", [{"input_ids": ids.tolist()} for ids in arrays], "arrow"),
    ]
    expected = ids_of(TEXTS)
    assert [ids_of(folder) for folder in folders] == [expected] * 4
    assert check_promises(folders[1], steps=3)


def test_packed_rows_of_bytes_need_their_dtype_and_gain_no_eos(tmp_path):
    ids = [token for text in TEXTS for token in (*text.encode(), EOS)][:6400]
    records = [{"n": 1, "tokens": row.tobytes()} for row in np.array(ids, np.int64).reshape(-1, 128)]
    folder = write_mds(tmp_path / "data", records, {"n": "int", "tokens": "bytes"})
    for where in ([], [["n", "==", 1]]):
        assert [token for token in ids_of(folder, dtype="int64", where=where) if token != BOS] == ids
    with pytest.raises(ConfigError, match=r"`tokens` holds bytes.*Set `dtype`"):
        ids_of(folder)
    with pytest.raises(DataError, match='Set `dtype` to "int64"'):
        ids_of(folder, dtype="uint16")


@pytest.mark.parametrize("write", [partial(write_mds, columns={"text": "str", "extra": "pkl"}), write_litdata])
def test_a_pickled_column_is_refused_only_if_it_is_needed(tmp_path, write):
    folder = write(tmp_path / "data", [{"text": "a", "extra": Fraction(1, 2)}])
    assert documents(folder) == documents(folder, transform=dict) == ["a"]
    needs = {"text_field": "extra", "where": [["extra", "==", 1]], "transform": lambda record: record.get("extra")}
    for setting, value in needs.items():
        with pytest.raises(DataError, match="`extra` is needed, but it is pickled"):
            documents(folder, on_error="skip", **{setting: value})


@pytest.mark.parametrize(
    ("layout", "old", "new", "message"),
    [
        ("mds-None", '"version": 2', '"version": 3', "version 3"),
        ("mds-None", '"int"', '"int128"', "`n` the encoding 'int128'"),
        ("mds-None", '"format": "mds"', '"format": "csv"', "format 'csv'"),
        ("mds-zstd", '"compression": "zstd"', '"compression": "br:3"', "compression 'br'"),
        ("mds-None", '"samples": 600', '"samples": 599', "600 samples"),
        ("mds-None", '"samples": 600', '"samples": "many"', r"index\.json is damaged"),
        ("mds-None", '"shards": [', '"shards": ', "missing or damaged"),
        *[("mds-None", '"shard.', f'"{start}shard.', "outside its folder") for start in ("../data/", "/", "a/../../")],
        ("litdata-plain", '"chunk-', '"../data/chunk-', "outside its folder"),
        ("litdata-plain", '"encryption": null', '"encryption": {"algorithm": "fernet"}', "encryption 'fernet'"),
        ("litdata-plain", "PyTreeLoader", "OwnLoader", "loader 'OwnLoader'"),
        ("litdata-plain", '"int"', '"own"', "encoding 'own'"),
    ],
)
def test_what_is_unknown_or_unsafe_in_an_index_is_named(tmp_path, layout, old, new, message):
    folder = WRITERS[layout](tmp_path / "data", RECORDS)
    edit_index(folder, old, new)
    with pytest.raises(StreampackError, match=message):
        documents(folder, on_error="skip")


@each_layout
def test_a_cut_or_missing_file_is_named(tmp_path, layout):
    folder = WRITERS[layout](tmp_path / "data", RECORDS, per_file=400)
    last = max(path for path in folder.iterdir() if path.name != "index.json")
    last.write_bytes(last.read_bytes()[:-5])
    with pytest.raises(DataError, match=f"{last.name} is cut"):
        documents(folder, on_error="skip")
    last.unlink()
    with pytest.raises(StreampackError, match=f"{last.name}.* is missing"):
        documents(folder)


@pytest.mark.parametrize(("compression", "algorithm"), [(None, "sha1"), ("zstd", "xxh64")])
def test_a_checksum_finds_one_changed_letter(tmp_path, compression, algorithm):
    records = [{"n": 0, "text": "Quiz"}]
    folder = write_mds(tmp_path / "data", records, COLUMNS, compression=compression, hashes=[algorithm])
    assert documents(folder) == ["Quiz"]
    (file,) = folder.glob("shard*")
    if compression:  # a change that still decompresses cannot be made at will, so the checksum is changed instead
        edit_index(folder, f'"{algorithm}": "', f'"{algorithm}": "0')
    else:
        file.write_bytes(file.read_bytes().replace(b"Quiz", b"Quit"))
    with pytest.raises(DataError, match=f"{file.name} is cut or damaged: its {algorithm}"):
        documents(folder)
