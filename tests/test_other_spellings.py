"""Ids, masks and settings mean the same however they are spelled, or else they are refused."""

import enum
import gc
import weakref
from concurrent.futures import Future

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import EOS, cli, dataset, documents
from other_writers import write_mds
from writers import jsonl

from streampack import ConfigError, DataError, StreampackError
from streampack.core.retry import Retrier


def learnt(source, **settings):
    return [
        label for batch in dataset(source, **settings) for label in batch["labels"].flatten().tolist() if label >= 0
    ]


@pytest.fixture(params=["jsonl", "csv", "parquet", "mds"])
def stored(request, saved, tmp_path):
    """Store one record of lists in a format."""

    def write(record):
        if request.param == "jsonl":
            return saved("a.jsonl", jsonl([record]))
        if request.param == "csv":
            cells = ",".join(f'"{value}"' for value in record.values())
            return saved("a.csv", f"{','.join(record)}\n{cells}\n".encode())
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
            return tmp_path / "a.parquet"
        arrays = {name: np.array(value, np.int32) for name, value in record.items()}
        return write_mds(tmp_path / "mds", [arrays], dict.fromkeys(record, "ndarray:int32"))

    return write


@pytest.mark.parametrize(
    ("name", "mask"), [("Labels", [-100, -100, 7]), ("label", [-100, -100, 7]), ("lossMasks", [0, 0, 1])]
)
def test_ids_and_their_masks_in_another_case_or_number(stored, name, mask):
    assert learnt(stored({"INPUT_IDS": [5, 6, 7], name: mask})) == [7, EOS]


def test_a_mask_that_is_not_known_is_refused(stored):
    with pytest.raises(DataError, match=r"`response_mask`.*`loss_mask`"):
        learnt(stored({"input_ids": [5, 6, 7], "response_mask": [0, 0, 1]}))


def test_fields_that_only_sound_like_masks_are_harmless(saved):
    record = {"input_ids": [5, 6, 7], "label": [1, 0], "Labels": 3, "mask": "a.png", "word_mask": [1, 1, 1]}
    assert learnt(saved("a.jsonl", jsonl([record]))) == [5, 6, 7, EOS]


def test_ids_in_a_text_are_never_learnt_as_digits(saved, tmp_path):
    path = saved("a.csv", b'tokenIds,encoded\n"[104, 105]","[104, 105]"\n')
    assert cli("shard", path, "-o", tmp_path / "shards", "--workers", 1, "--text-field", "tokenIds") == 0
    assert documents(path, text_field="tokenIds") == documents(tmp_path / "shards") == ["hi"]
    with pytest.raises(ConfigError, match="call their field `input_ids`"):
        documents(path, text_field="encoded")
    assert documents(path, text_field="encoded", special_tokens="text") == ["[104, 105]"]


def test_an_mds_folder_of_tokens_can_be_sharded(tmp_path):
    folder = write_mds(tmp_path / "mds", [{"tokens": np.array([104, 105, EOS], np.int32)}], {"tokens": "ndarray:int32"})
    assert cli("shard", folder, "-o", tmp_path / "shards", "--workers", 1) == 0
    assert documents(tmp_path / "shards") == ["hi"]


def test_separators_on_lines_of_their_own_are_not_spelled_out(saved):
    path = saved("stories.txt", b"Once\nupon\na time\n<eos>\n" * 9)
    with pytest.raises(ConfigError, match="special_tokens"):
        dataset(path, document="line")


@pytest.mark.parametrize(
    ("ids", "mask"),
    [("a.bin", "a.bin.mask"), ("aIds.bin", "aLossmask.bin"), ("shard_0.npy", "mask_0.npy"), ("data.bin", "loss.bin")],
)
def test_a_token_files_mask_under_other_names(saved, ids, mask):
    path = saved(f"tokens/{ids}", np.array([5, 6, 7, EOS], np.uint16).tobytes())
    saved(f"tokens/{mask}", bytes([0, 0, 1, 1]))
    assert learnt(path, dtype="uint16") == learnt(path.parent, dtype="uint16") == [7, EOS]


def test_masks_in_a_folder_of_their_own_are_not_read_as_ids(saved, tmp_path):
    saved("all/ids/0.bin", np.array([5, 6, 7, EOS], np.uint16).tobytes())
    saved("all/masks/0.bin", bytes([0, 0, 1, 1]))
    with pytest.raises(DataError, match=r"masks/0\.bin may give the loss of ids/0\.bin"):
        dataset(tmp_path / "all", dtype="uint16")


def test_wide_ids_are_found_among_padding(saved):
    path = saved("a.bin", np.array([104, 105, EOS, 0, 0, 0, 0, 0] * 9, np.int64).tobytes())
    with pytest.raises(DataError, match="int64"):
        dataset(path, dtype="uint16")


@pytest.mark.parametrize(("mask", "status"), [([0, 0, 0, 1], 0), ([0, 1, 0, 1], 1)])
def test_tokenize_loses_no_mark_of_a_special_token(saved, tmp_path, mask, status):
    path = saved("a.jsonl", jsonl([{"input_ids": [5, 6, 7, EOS], "special_tokens_mask": mask}]))
    assert cli("tokenize", path, "-o", tmp_path / "tokens", "--tokenizer", "bytes", "--workers", 1) == status


@pytest.mark.parametrize("where", ["lang != de,fr", "lang != None", "lang != \u201cde\u201d", "lang != de # German"])
def test_a_value_that_would_match_nothing_by_mistake_is_refused(saved, where):
    with pytest.raises(ConfigError, match="double quotes"):
        dataset(saved("a.jsonl", jsonl([{"text": "a", "lang": "de"}])), where=where)


def test_settings_from_flags_and_enums(saved):
    path = saved("a.jsonl", jsonl([{"text": "a", "lang": "en"}, {"text": "b", "lang": "de"}]))
    assert documents(path, where='lang NOT IN ["de"]') == ["a"]
    assert documents(path, where="") == ["a", "b"]
    assert len(dataset(path, steps="1_000", packing=enum.Enum("Packing", {"GREEDY": "greedy"}).GREEDY)) == 1000


@pytest.mark.parametrize("is_in_future", [False, True])
def test_a_failed_call_keeps_nothing_of_its_callers(is_in_future):
    def attempt():
        if is_in_future:
            future = Future()
            future.set_exception(FileNotFoundError())
            future.result()
        try:
            raise KeyError
        except KeyError as error:
            raise FileNotFoundError from error

    def caller():
        held = np.zeros(1)
        try:
            Retrier(None).call(str, attempt)
        except StreampackError:
            return weakref.ref(held)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
