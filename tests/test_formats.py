"""Every format, as people really save it, gives the clean file's documents. Bad input is loud."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tarfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zstandard
from helpers import (
    Integers,
    check_promises,
    cli,
    dataset,
    documents,
    global_rows,
    needs_h5py,
    python,
    tokens_of,
    write_jsonl,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from writers import RECORDS, TEXTS, WRITERS, jsonl, parquet, table, tar, wet

from streampack import ConfigError, DataError, PackedDataset, StreampackError
from streampack.core import records
from streampack.formats import csv_rows


@pytest.mark.parametrize("extension", WRITERS)
def test_each_format_streams_shards_and_keeps_the_promises(saved, tmp_path, extension):
    for part in range(2):
        saved(f"in/{part}.{extension}", WRITERS[extension](RECORDS[17 * part : 17 * part + 17]))
    assert documents(tmp_path / "in") == TEXTS
    assert cli("shard", tmp_path / "in", "-o", tmp_path / "out", "--workers", 1, "--no-shuffle") == 0
    assert documents(tmp_path / "out") == TEXTS
    if "wet" not in extension:
        assert (
            documents(tmp_path / "out", where=[["id", "<", 2]])
            == documents(tmp_path / "in", where=[["id", "<", 2]])
            == TEXTS[:2]
        )
    check_promises(tmp_path / "in", seq_len=400, lanes=(2, 1))


def split_in_two(data, compress):
    return compress(data[:333]) + compress(data[333:])


def long_window(data):
    writer = zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=31)
    ).compressobj()
    return writer.compress(data) + writer.flush()


TXT_MEMBERS = [(f"{n}.txt", text.encode()) for n, text in enumerate(TEXTS)]
ORDINARY = {
    "bom.jsonl": b"\xef\xbb\xbf" + jsonl(),
    "joined-boms.jsonl": b"\xef\xbb\xbf" + jsonl(RECORDS[:3]) + b"\xef\xbb\xbf" + jsonl(RECORDS[3:]),
    "crlf.jsonl": jsonl().replace(b"\n", b"\r\n"),
    "cr.jsonl": jsonl().replace(b"\n", b"\r"),
    "blank.jsonl": b"\n \n" + jsonl().replace(b"\n", b"\n\n"),
    "unended.jsonl": jsonl()[:-1],
    "nan.jsonl": jsonl([{**row, "score": float("nan"), "big": 10**30} for row in RECORDS]),
    "varying.jsonl": jsonl([{f"f{row['id']}": [1], "text": row["text"]} for row in RECORDS]),
    "UPPER.JSONL.GZ": gzip.compress(jsonl([{"TEXT": text} for text in TEXTS])),
    "a b [1] {x,y}.jsonl": jsonl(),
    "lines.json": jsonl(),
    "compact.json": b"\xef\xbb\xbf " + json.dumps(RECORDS).encode(),
    "pretty-objects.json": "\n".join(json.dumps(row, indent=2) for row in RECORDS).encode(),
    "members.jsonl.gz": split_in_two(jsonl(), gzip.compress),
    "frames.jsonl.zst": b"\x50\x2a\x4d\x18\x02\0\0\0hi" + split_in_two(jsonl(), zstandard.compress),
    "long.jsonl.zst": long_window(jsonl()),
    "excel.csv": b"\xef\xbb\xbf"
    + table([{"ID": 1, " Text ": text} for text in TEXTS], delimiter=";").replace(b"\n", b"\r\n"),
    "spaced.csv": table(delimiter="\x01").replace(b"\x01", b", "),
    "titled.csv": b"My export, 2026\n\n" + table() + b",\n\n",
    "quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "upper.parquet": parquet([{"Text": text} for text in TEXTS]),
    "binary.parquet": parquet([{"text": text.encode()} for text in TEXTS]),
    "members.tar.gz": split_in_two(tar(TXT_MEMBERS), gzip.compress),
    "joined.tar": tar(TXT_MEMBERS[:3]) + tar(TXT_MEMBERS[3:]),
    "gz-members.tar": tar([(f"{name}.gz", gzip.compress(data)) for name, data in TXT_MEMBERS]),
    "json-members.tar": tar([(f"{row['id']}.json", json.dumps(row).encode()) for row in RECORDS]),
    "dotted.tar": tar([(f"./v1.2/example.com.{name.upper()}", data) for name, data in TXT_MEMBERS]),
    "clutter.tar": tar(
        [
            ("d", (tarfile.DIRTYPE, "")),
            ("l.txt", (tarfile.SYMTYPE, "0.txt")),
            ("._0.txt", b"\xff"),
            ("README", b"x"),
            *TXT_MEMBERS,
        ]
    ),
    **{
        f"long-{kind}.tar": tar([("d" * 90 + "/" + "e" * 80 + name, data) for name, data in TXT_MEMBERS], kind)
        for kind in range(3)
    },
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_give_the_clean_files_documents(saved, name):
    path = saved(f"folder [a]/{name}", ORDINARY[name])
    assert documents(path) == documents(path.parent) == TEXTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("extension", ["jsonl", "csv", "txt"])
def test_other_encodings(saved, encoding, extension):
    text = "café – déjà"
    data = {"jsonl": jsonl([{"text": text}]), "csv": table([{"text": text}]), "txt": text.encode()}[extension]
    path = saved(f"a.{extension}", data.decode().encode(encoding))
    assert documents(path, encoding=encoding) == [text]
    with pytest.raises(DataError, match=rf"a.{extension}.*`encoding`"):
        documents(path)


CSV_PARTS = st.sampled_from(
    [b"a", b"\xc3\xa9", b",", b",", b'"', b'""', b'"a,\nb"', b"\n", b"\r\n", b"\r", b" ", b"\xff"]
)
CSV_CELLS = st.lists(st.lists(st.text('a",\r\n é', max_size=6), min_size=1, max_size=3), max_size=6)


def written_by_python(rows):
    csv.writer(file := io.StringIO()).writerows(rows)
    return file.getvalue().encode()


@settings(max_examples=600)
@given(st.lists(st.one_of(CSV_PARTS, CSV_CELLS.map(written_by_python)), max_size=8).map(b"".join))
def test_csv_rows_are_those_of_pythons_reader(data):
    def until_an_error(rows):
        found = []
        try:
            for row in rows:
                found.append(row or [""])
        except csv.Error:
            found.append("error")
        return found

    text = io.StringIO(data.decode(errors="surrogateescape"), newline="")
    expected = until_an_error(csv.reader(text, strict=True))
    for pieces in ([data], io.BytesIO(data).readlines()):
        assert until_an_error(csv_rows.rows_of(iter(pieces), ",", is_spaced=False)) == expected


def test_large_cells_lone_surrogates_and_unquoted_tsv(saved):
    large = "a, b\n" * 80_000
    assert documents(saved("a.csv", table([{"text": large}, {"text": "b"}]))) == [large, "b"]
    assert documents(saved("a.json", json.dumps([{"text": large}] * 3).encode())) == [large] * 3
    assert documents(saved("a.jsonl", rb'{"text": "a\ud83d b\ud83d\ude42"}')) == ["a\ufffd b🙂"]
    texts = ['"Go" he said', '"never closed', 'a "b" c', '"whole" "line']
    assert documents(saved("a.tsv", "".join(f"{text}\t1\n" for text in ["text", *texts]).encode())) == texts


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_plain_text_documents(saved, line_end):
    path = saved("a.txt", b"\xef\xbb\xbf" + b"\none\ntwo\n \n\n three\n".replace(b"\n", line_end))
    assert documents(path) == ["\none\ntwo\n \n\n three\n"]
    assert documents(path, document="paragraph") == ["one\ntwo", " three"]
    assert documents(path, document="line") == ["one", "two", " three"]


@settings(max_examples=40)
@given(
    lines=st.lists(st.text("ab é", max_size=30), min_size=1, max_size=30),
    chunk_bytes=st.integers(4, 40),
    end=st.sampled_from(["\n", "\r\n"]),
)
def test_pieces_and_byte_ranges_may_fall_anywhere(tmp_path_factory, lines, chunk_bytes, end):
    lines, path = ["start", *lines], tmp_path_factory.mktemp("text") / "a.txt"
    path.write_bytes(end.join(lines).encode())
    paragraphs = "\n".join(line if line.strip() else "\0" for line in lines).split("\0")
    with pytest.MonkeyPatch.context() as patch:
        for module in ("formats.lines", "corpus.units"):
            patch.setattr(f"streampack.{module}.CHUNK_BYTES", chunk_bytes)
        assert documents(path, document="line") == [line for line in lines if line.strip()]
        assert documents(path, document="paragraph") == [p.strip("\n") for p in paragraphs if p.strip()]


@pytest.mark.parametrize("extension", ["jsonl", "parquet", "jsonl.gz"])
def test_large_files_resume_from_their_middle(saved, large_texts, extension):
    rows = [{"text": text} for text in large_texts[:2400]]
    path = saved(f"a.{extension}", gzip.compress(jsonl(rows), 1) if "gz" in extension else WRITERS[extension](rows))
    assert documents(path, seq_len=1 << 18) == large_texts[:2400]
    check_promises(path, seq_len=1 << 12, steps=4, skip_steps=[[1, 1]], shuffle_mb=1)
    data = dataset(path, seq_len=1 << 16, steps=70, shuffle_mb=1)
    batches = list(data)
    data.load_state_dict(data.state_dict(batches[60]))
    assert global_rows([data]) == global_rows([batches[61:]])


def test_one_gzip_file_on_eight_ranks(saved, caplog):
    path = saved("a.jsonl.gz", gzip.compress(jsonl()))
    check_promises(path, global_batch_size=8, seq_len=200)
    assert not caplog.text
    dataset(path, rank=0, world_size=8)
    assert "streampack shard" in caplog.text


def test_a_thousand_files_of_very_uneven_size(tmp_path):
    first = 10
    for number in range(1000):
        length = 1 + 3000 // (1 + number * 7 % 1000)
        write_jsonl(tmp_path / f"{number}.jsonl", [{"input_ids": list(range(first, first + length))}])
        first += length
    rows = check_promises(tmp_path, tokenizer=Integers(), seq_len=2048)
    assert tokens_of(rows) == list(range(10, first))


def test_saved_datasets_with_their_splits(tmp_path):
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(RECORDS[5:]), test=datasets.Dataset.from_list(RECORDS[:5])
    )
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: row)  # which leaves a cache of the same rows
    assert documents(tmp_path) == documents(tmp_path / "train") == TEXTS[5:]
    assert documents(tmp_path, split="test") == TEXTS[:5]
    with pytest.raises(ConfigError, match="'train', 'test'"):
        documents(tmp_path, split="validation")
    data = PackedDataset.from_records(splits["test"], tokenizer="bytes", seq_len=64, batch_size=2, shuffle=False)
    assert global_rows([data]) == global_rows([dataset(TEXTS[:5], shuffle=False)])


def test_ids_in_any_format_get_one_bos_and_eos(saved):
    rows = [
        {"input_ids": [256, 97, 98, 257, 258], "attention_mask": [1, 1, 1, 1, 0]},
        {"input_ids": [99], "attention_mask": [1]},
    ]
    for source in (saved("a.jsonl", jsonl(rows)), saved("a.parquet", parquet(rows)), rows, [[97, 98], np.array([99])]):
        assert global_rows([dataset(source, shuffle=False, batch_size=1)])[0][2] == [256, 97, 98, 257, 256, 99, 257]
    with pytest.raises(DataError, match="outside the tokenizer's 260"):
        dataset([[1, 260]])


@needs_h5py
def test_hdf5_rows_are_masked_afresh(tmp_path):
    import h5py

    ids = np.array([[256, *range(60, 60 + n), 9, 70, 257, *[258] * (20 - n)] for n in range(4, 20)])
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(input_ids=ids, attention_masks=ids != 258, special_tokens_masks=(ids > 255) | (ids == 9))
    options = {
        "seq_len": 24,
        "packing": {"kind": "none", "pad_to": "seq_len"},
        "objective": {"kind": "mlm", "probability": 0.5},
    }
    first, second = dataset(tmp_path, batch_size=16, epochs=2, shuffle=False, **options)
    assert first.original_ids.tolist() == second.original_ids.tolist() == ids.tolist()
    assert (first["labels"] != second["labels"]).any() and not np.isin(first["labels"], [9, 256, 257, 258]).any()
    check_promises(tmp_path, **options)


def test_synthetic_documents():
    url = "synthetic://?documents=30&length=20"
    rows = global_rows([dataset(url, packing="none", epochs=3)])
    assert len({tuple(row[2]) for row in rows}) == 30 and len(rows) == 90
    assert global_rows([dataset(url + "&seed=1", packing="none", epochs=3)]) != rows
    check_promises(url)


def test_synthetic_batches_held_on_a_device():
    data = dataset("synthetic://?documents=30&length=20&device=meta", steps=40)
    batches = list(data)
    assert [batch.step for batch in batches] == list(range(40)) and all(batch["input_ids"].is_meta for batch in batches)
    assert len({id(batch["input_ids"]) for batch in batches}) == 5
    data.load_state_dict(data.state_dict(batches[31]))
    assert [batch.step for batch in data] == list(range(32, 40))


def test_a_folder_means_its_data_files(saved, tmp_path, caplog):
    for name in (
        "README.md",
        "LICENSE",
        "a.jsonl.md5",
        "SHA256SUMS",
        ".hidden.jsonl",
        "._a.jsonl",
        ".git/x.txt",
        "picture.png",
    ):
        saved(f"data/{name}", b"not data")
    for name, text in [("data/part-10", "c"), ("data/part-2", "b"), ("data/a/deep", "a"), ("elsewhere/x", "d")]:
        write_jsonl(tmp_path / f"{name}.jsonl", [text])
    (tmp_path / "data/z").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    assert documents(tmp_path / "data") == ["a", "b", "c", "d"]
    assert "['picture.png']" in caplog.text
    assert documents(f"{tmp_path}/data/part-*") == documents(f"{tmp_path}/data/part-{{2,10}}.jsonl") == ["b", "c"]
    assert documents([tmp_path / "elsewhere", tmp_path / "data/part-2.jsonl"]) == ["d", "b"]
    for pattern, message in [
        ("*.parquet", "matches no file"),
        ("part-{2..3}.jsonl", "part-3.jsonl is missing"),
        ("picture.png", "`format`"),
    ]:
        with pytest.raises(StreampackError, match=message):
            documents(f"{tmp_path}/data/{pattern}")
    assert documents(saved("no-extension", jsonl()), format="jsonl") == TEXTS


@pytest.mark.parametrize("extension", [name for name in WRITERS if name not in ("jsonl", "csv", "tsv")])
def test_a_file_cut_at_any_byte_is_loud(saved, extension):
    data = WRITERS[extension](RECORDS[:9])
    end = len(data.rstrip(b"\0")) + 1024 if extension == "tar" else len(data)
    for size in sorted({*range(1, end, max(1, end // 40)), *range(512, end, 512), end - 1, end - 4, end - 8}):
        with pytest.raises(DataError, match=f"a.{extension}"):
            documents(saved(f"a.{extension}", data[:size]), on_error="skip")


@pytest.mark.parametrize("extension", ["jsonl.gz", "jsonl.zst", "jsonl.xz", "jsonl.bz2", "tar.gz", "tar", "parquet"])
def test_a_bad_checksum_is_loud(saved, extension):
    data = bytearray(WRITERS[extension]())
    data[3 if extension == "tar" else data.index(b"tab") if extension == "parquet" else len(data) // 2] ^= 1
    with pytest.raises(DataError, match=f"a.{extension}"):
        documents(saved(f"a.{extension}", data))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'"text"', "not an object"),
        (b'{"text": null}', "null, not a string"),
        (b'{"text": 5}', "int, not a string"),
        (b'{"text": ["a"]}', "neither a string"),
        (b'{"text": "caf\xe9"}', "`encoding`"),
        (b'{"body": "a", "id": 1}', r"only \['body', 'id'\]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_is_named_or_skipped(saved, line, cause):
    good = jsonl([{"text": "x" * 999}] * 600)  # so that it lies in a later byte range
    path = saved("a.jsonl", good + b"\n" + line + b"\n" + jsonl([{"text": ""}, {"text": "end"}]))
    with pytest.raises(DataError, match=f'a.jsonl, line 602: .*{cause}.*on_error="skip"'):
        dataset(path)
    data = dataset(path, on_error="skip", seq_len=1 << 16)
    list(data)
    assert [data.stats()[name] for name in ("documents", "bad_records", "empty_records")] == [601, 1, 1]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.parquet", parquet([*RECORDS[:9], {"id": 9, "text": None}]), "row 10: `text` is null"),
        ("a.parquet", parquet([{"contents": "a", "url": "b"}]), r"\['contents', 'url'\]"),
        ("a.csv", b"id,body\n1,a\n", r"\['id', 'body'\]"),
        ("a.csv", b"id,text\n1,a\n2,b, unquoted\n", "row 3: it has 3 cells"),
        ("a.csv", b'id,text\n1,"cut', "row 2.*not closed"),
        ("a.tar", tar([("1.jpg", b"\xff")]), "'jpg'"),
        ("a.tar", tar([("1.txt", b"a"), ("1.txt", b"b")]), "duplicate"),
        ("a.wet", wet()[:-9], "does not end"),
        ("a.jsonl.gz", b"", "empty"),
        ("a.jsonl", b"", "nothing to train on"),
        pytest.param("a.h5", b"junk", "damaged", marks=needs_h5py),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_faults(saved, name, data, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        documents(saved(name, data))


@pytest.mark.parametrize(
    ("extension", "compress"),
    [("gz", gzip.compress), ("zst", zstandard.compress), ("xz", lzma.compress), ("bz2", bz2.compress)],
)
def test_compression_that_the_name_does_not_tell(saved, extension, compress):
    path = saved("a.jsonl", compress(jsonl()))
    with pytest.raises(DataError, match=rf"is compressed.*\.{extension}"):
        documents(path)
    assert documents(path, format=f"JSONL.{extension}") == documents(saved("b.jsonl", jsonl()))


def test_tables_and_columns_in_memory_are_read_by_position():
    frame, table = pd.DataFrame({"text": ["a", "b"]}, index=[1, 0]), pa.table({"text": ["a", "b"]})
    settings = {"tokenizer": "bytes", "seq_len": 6, "batch_size": 1, "shuffle": False}
    for items in (frame, frame["text"], table, table["text"]):
        (batch,) = PackedDataset.from_records(items, **settings)
        assert batch["input_ids"].tolist() == [[256, 97, 257, 256, 98, 257]]
    with pytest.raises(ConfigError, match="Pack"):
        PackedDataset.from_records(datasets.Dataset.from_list(RECORDS).to_iterable_dataset(), **settings)


def test_skipping_is_the_same_on_any_topology_and_has_a_limit(saved, tmp_path):
    for part in range(2):
        saved(f"some/{part}.jsonl", jsonl(RECORDS[part::2]).replace(b"\n", b"\n{bad\n", 5))
    check_promises(tmp_path / "some", on_error="skip", seq_len=400, lanes=(2, 1))
    for end in ({}, {"steps": 5}):
        with pytest.raises(DataError, match="68 of 102 records"):
            list(dataset(saved("most.jsonl", jsonl().replace(b"\n", b"\n{bad\n{bad\n")), on_error="skip", **end))


@pytest.mark.parametrize(
    ("name", "start", "options"),
    [
        ("jsonl", b'{"text": "', {}),
        ("json", b'[{"text": "', {}),
        ("txt", b"", {}),
        ("txt", b"", {"document": "line"}),
        ("csv", b"text\n", {}),
    ],
)
def test_an_endless_line_is_refused_at_the_limit(saved, monkeypatch, name, start, options):
    monkeypatch.setattr(records, "MAX_DOCUMENT_BYTES", 1 << 20)
    # It inflates to 4 GB, which would not pass in a test's time or memory.
    path = saved(f"a.{name}.zst", zstandard.compress(start) + zstandard.compress(b"a" * (1 << 24)) * 256)
    with pytest.raises(DataError, match="over the limit"):
        dataset(path, **options)


def test_a_missing_library_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ConfigError, match="`parquet` extra"):
        dataset(saved("a.parquet", b""))


def test_parquet_reads_only_its_columns_and_exits_cleanly_part_way(saved):
    noise = np.random.default_rng(0).bytes
    path = saved("a.parquet", parquet([{"text": "a" * 500, "image": noise(200_000)} for _ in range(70)]))
    script = f"""
import streampack
data = streampack.PackedDataset({str(path)!r}, tokenizer="bytes", seq_len=8, batch_size=1, steps=10**6)
batches = iter(data)
next(batches)
print(data.stats()["bytes_read"])
"""
    assert 0 < int(python("-c", script)) < path.stat().st_size / 10
