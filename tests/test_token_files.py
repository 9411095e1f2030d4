"""Token files, written here from each tool's published layout, against the documents that went into them."""

import gzip
import struct
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from helpers import check_promises, cli, dataset, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import FaultServer

from streampack import ConfigError, DataError, StateError
from streampack.formats import token_index, tokens

BOS, EOS = 256, 257


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(tokens, "_UNIT_BYTES", 512)
    monkeypatch.setattr(tokens, "_OVERHANG_TOKENS", 8)
    monkeypatch.setattr(token_index, "_PAGE", 8)


def make_documents(count=200, longest=120):
    draw = np.random.default_rng(0)
    lengths = [*draw.integers(1, longest, count), 900]
    return [draw.integers(10, 250, length).tolist() for length in draw.permutation(lengths)]


DOCUMENTS = make_documents()


def flat(documents, dtype="<u2"):
    return np.array([token for document in documents for token in (*document, EOS)], dtype)


def megatron(folder, documents, dtype="<u2", ends=(EOS,), sentence=10**6):
    sequences, firsts = [], [0]
    for document in documents:
        ids = [*document, *ends]
        sequences += [ids[start : start + sentence] for start in range(0, len(ids), sentence)]
        firsts.append(len(sequences))
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(sequences), len(firsts))
    (folder / "web.idx").write_bytes(head + lengths.tobytes() + offsets.tobytes() + np.array(firsts, "<i8").tobytes())
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(folder / "web.bin")
    return {}


def datatrove(folder, documents, dtype="<u2"):
    flat(documents, dtype).tofile(folder / "000.ds")
    np.cumsum([len(document) + 1 for document in documents]).astype("<u8").tofile(folder / "000.ds.index")
    (folder / "000.ds.metadata").write_text("bytes|2\n1\n1 T")
    return {}


def npy(folder, documents, dtype="<i8"):
    np.save(folder / "ids.npy", flat(documents, dtype))
    return {}


def nanogpt(folder, documents):
    flat(documents).tofile(folder / "train.bin")
    flat([[1, 2, 3]]).tofile(folder / "val.bin")
    (folder / "input.txt").write_text("the text that they were made from\n" * 1000)
    return {"dtype": "uint16"}


def llm_c(folder, documents, first=EOS):
    ids = np.array([token for document in documents for token in (first, *document)], "<u2")
    (folder / "web_000001.bin").write_bytes(
        struct.pack("<iii", 20240520, 1, len(ids)).ljust(1024, b"\0") + ids.tobytes()
    )
    return {}


def olmo(folder, documents):
    flat(documents, "<u4").tofile(folder / "part-0-00000.npy")
    (folder / "part-0-00000.csv.gz").write_bytes(gzip.compress(b"0,10,id,source,0\n"))
    return {"dtype": "uint32"}


WRITERS = {
    "megatron": megatron,
    "megatron, int32 in sentences": lambda *given: megatron(*given, dtype="<i4", sentence=7),
    "megatron, without EOS": lambda *given: megatron(*given, ends=()),
    "datatrove": datatrove,
    "datatrove, wide": lambda *given: datatrove(*given, dtype="<u4"),
    "npy": npy,
    "npy, big-endian": lambda *given: npy(*given, dtype=">u2"),
    "nanoGPT": nanogpt,
    "llm.c": llm_c,
    "llm.c, with BOS": lambda *given: llm_c(*given, first=BOS),
    "OLMo": olmo,
}


def rows_of(source, **given):
    batches = dataset(source, packing="none", seq_len=1024, **given)
    rows = [
        row[~mask].tolist()
        for batch in batches
        for row, mask in zip(batch["input_ids"], batch.padding_mask, strict=True)
    ]
    return Counter(tuple(row) for row in rows if row)


def framed(documents):
    return Counter((BOS, *document, EOS) for document in documents)


@pytest.mark.parametrize("tool", WRITERS)
def test_each_document_comes_once_with_one_bos_and_one_eos(tool, tmp_path):
    assert rows_of(tmp_path, **WRITERS[tool](tmp_path, DOCUMENTS)) == framed(DOCUMENTS)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 30, 254, 255, 256, 700]), min_size=2, max_size=30),
    tool=st.sampled_from(list(WRITERS)),
)
def test_documents_of_any_length_at_the_edges_of_units(lengths, tool, tmp_path_factory):
    folder, documents = tmp_path_factory.mktemp("ids"), [[10 + n] * length for n, length in enumerate(lengths)]
    assert rows_of(folder, **WRITERS[tool](folder, documents)) == framed(documents)


@pytest.mark.parametrize("name", ["web.idx", "web.bin", "web", "*.idx", "*.bin", "*"])
def test_every_name_for_a_megatron_data_set(name, tmp_path):
    megatron(tmp_path, DOCUMENTS, ends=())
    assert rows_of(tmp_path / name) == framed(DOCUMENTS)


@pytest.mark.parametrize("tool", ["megatron", "OLMo"])
@pytest.mark.parametrize("more", [{"bos": False}, {"packing": "best_fit", "objective": "mlm"}])
def test_the_promises_hold(tool, more, tmp_path):
    check_promises(tmp_path, **WRITERS[tool](tmp_path, DOCUMENTS), **more)


@pytest.mark.parametrize("ends", [(), (EOS,)])
def test_without_bos_and_eos_the_stream_is_the_file(ends, tmp_path):
    ids = [token for document in DOCUMENTS for token in (*document, *ends)]
    np.array(ids, "<u2").tofile(tmp_path / "ids.bin")
    batches = dataset(tmp_path, dtype="uint16", bos=False, eos=False, shuffle=False, batch_size=1)
    assert [token for batch in batches for token in batch["input_ids"][~batch.padding_mask].tolist()] == ids


def test_remote_and_beside_text(tmp_path):
    megatron(tmp_path, DOCUMENTS)
    text = write_jsonl(tmp_path / "more.jsonl", ["ab"])
    assert rows_of([tmp_path / "web", text]) == framed([*DOCUMENTS, b"ab"])
    assert rows_of(tmp_path) == framed([b"ab"])  # a folder of records keeps meaning those
    with FaultServer(tmp_path) as server:
        assert rows_of(f"{server.url}/web") == framed(DOCUMENTS)
    mix = {"ids": {"path": tmp_path / "web"}, "text": {"path": text}}
    assert {name for batch in dataset(mix, steps=4) for name in batch.sources} == {"ids", "text"}


def test_a_transform_and_trace_see_the_documents(tmp_path):
    npy(tmp_path, [[11, 12], [13, 14, 15], [16]])
    assert rows_of(tmp_path, transform=lambda record: record if len(record["input_ids"]) > 3 else None) == framed(
        [[13, 14, 15]]
    )
    data = dataset(tmp_path, shuffle=False)
    places = [segment.record for segment in data.trace(data.at(0)[0])]
    assert places == [f"the document at token {token}" for token in (0, 3, 7)]


def test_datatroves_loss_marks_are_kept(tmp_path):
    datatrove(tmp_path, [[11, 12, 13], [14, 15]])
    (tmp_path / "000.ds.loss").write_bytes(bytes([0, 0, 1, 1, 1, 1, 1]))
    (batch,) = dataset(tmp_path, shuffle=False, batch_size=1, seq_len=7, bos=False)
    assert batch["labels"].tolist() == [[-100, -100, 13, EOS, -100, 15, EOS]]


def test_a_terabyte_gives_many_lanes_and_resumes_at_once(tmp_path, monkeypatch):
    monkeypatch.undo()
    with open(tmp_path / "huge.bin", "wb") as file:
        file.truncate(1 << 40)  # a sparse file of zeros
    given = {"dtype": "uint16", "eos": False, "steps": 10**6, "global_batch_size": 512, "rank": 3, "world_size": 64}
    first, second = dataset(tmp_path, **given), dataset(tmp_path, **given)
    list(islice(first, 8))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    assert second.stats()["bytes_read"] < 16 << 20


def test_an_index_is_searched_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_UNIT_BYTES", 64)
    megatron(tmp_path, make_documents(50_000, longest=9))
    data = dataset(tmp_path, steps=1, lanes=(1, 1), shuffle_mb=0.01)
    list(data)
    assert 0 < data.stats()["bytes_read"] < (tmp_path / "web.idx").stat().st_size / 2


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("write", "name", "change", "message"),
    [
        (megatron, "web.bin", lambda data: data[:-2], "web.bin disagrees with its index"),
        (megatron, "web.bin", lambda data: data[:4000] + b"\xff\xff" + data[4002:], "web.bin: token 2,000 is 65535"),
        (megatron, "web.idx", lambda data: data[:-8], "web.idx is cut"),
        (megatron, "web.idx", lambda data: data[:134] + b"\x7f" + data[135:], "web.bin disagrees"),
        (megatron, "web.idx", lambda data: data[:1638] + bytes(8) + data[1646:], "web.bin disagrees"),
        (datatrove, "000.ds", lambda data: data + b"ab", "000.ds disagrees"),
        (datatrove, "000.ds.index", lambda data: data[:80] + bytes(8) + data[88:], "000.ds disagrees"),
        (npy, "ids.npy", lambda data: data[:-8], "ids.npy is cut"),
        (npy, "ids.npy", lambda data: data[:-8] + b"\xff" * 8, "is -1, outside"),
        (llm_c, "web_000001.bin", lambda data: data[:-2], "its header says"),
        (olmo, "part-0-00000.npy", lambda data: data[:-1], "is cut"),
    ],
)
def test_damage_is_an_error_that_names_the_file(write, name, change, message, tmp_path):
    given = write(tmp_path, DOCUMENTS)
    edit(tmp_path / name, change)
    with pytest.raises(DataError, match=message):
        rows_of(tmp_path, **given)


@pytest.mark.parametrize(
    ("write", "given", "message"),
    [
        (olmo, {}, "Set `dtype`"),
        (olmo, {"dtype": "uint16"}, "wider ids"),
        (olmo, {"dtype": "uint32", "eos": "<pad>"}, "no EOS"),
        (megatron, {"dtype": "uint32"}, "holds uint16"),
        (megatron, {"packing": "sentences"}, "already tokenized"),
        (lambda folder, _: np.save(folder / "a.npy", np.ones((3, 4), int)), {}, "shape"),
        (lambda folder, _: np.save(folder / "a.npy", np.array([{}])), {}, "not token ids"),
    ],
)
def test_what_would_be_misread_is_refused(write, given, message, tmp_path):
    write(tmp_path, DOCUMENTS)
    with pytest.raises((ConfigError, DataError), match=message):
        list(dataset(tmp_path, **given))


def test_another_index_is_other_data(tmp_path):
    megatron(tmp_path, [[11, 12], [13]], ends=())
    state = dataset(tmp_path).state_dict()
    megatron(tmp_path, [[11], [12, 13]], ends=())
    with pytest.raises(StateError):
        dataset(tmp_path).load_state_dict(state)


def test_the_commands_take_them(tmp_path, capsys):
    olmo(tmp_path, DOCUMENTS)
    cli("stats", tmp_path, "--tokenizer", "bytes", "--dtype", "uint32", "--exact", "--json")
    assert str(sum(map(len, DOCUMENTS))) in capsys.readouterr().out
