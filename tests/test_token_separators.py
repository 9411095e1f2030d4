"""A token file gives its own ids, boundaries and loss, however its writer cut, ended or masked its documents."""

import numpy as np
import pytest
from helpers import GPT2, SMOLLM2, dataset
from servers import FaultServer
from test_token_files import BOS, DOCUMENTS, EOS, datatrove, edit, flat, framed, megatron, npy, rows_of

from streampack import ConfigError, DataError, StateError
from streampack.formats import tokens

END_OF_TEXT, TURN_START, TURN_END = 0, 1, 2  # SmolLM2's, whose EOS ends a turn
GPT2_END = 50256


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(tokens, "_UNIT_BYTES", 512)


def indexed(folder, entries, name="web", dtype="<u2"):
    megatron(folder, entries, dtype, ends=())
    for ending in (".bin", ".idx"):
        (folder / f"web{ending}").rename(folder / f"{name}{ending}")


def in_order(source, **given):
    """The ids, the places where documents start, and the ids that have a loss."""
    given = {"bos": False, "shuffle": False, "seq_len": 1 << 15, "batch_size": 1, "lanes": (1, 1), **given}
    (batch,) = dataset(source, **given)
    ids, positions, labels = (
        batch[key][~batch.padding_mask].numpy() for key in ("input_ids", "position_ids", "labels")
    )
    return ids.tolist(), np.flatnonzero(positions == 0).tolist(), labels[labels >= 0].tolist()


def starts_after(ids, end):
    return [0, *(place + 1 for place, token in enumerate(ids[:-1]) if token == end)]


def rows(ids, length):
    return [ids[start : start + length] for start in range(0, len(ids), length)]


@pytest.mark.parametrize("given", [{}, {"transform": dict}, {"eos": False}])
@pytest.mark.parametrize("length", [3, 64, 2000])
def test_packed_entries_give_the_files_ids_and_boundaries(length, given, tmp_path):
    ids = [EOS, *flat(DOCUMENTS[:90]).tolist(), EOS, 11, 12]  # as shuffled chunks start, meet and stop
    indexed(tmp_path, rows(ids, length))
    assert in_order(tmp_path, **given)[:2] == (ids, starts_after(ids, EOS))


def test_a_file_whose_separators_stop_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_SAMPLED_TOKENS", (100,))
    indexed(tmp_path, [[11, 12, EOS]] * 50 + [[13] * (1 + number % 5) for number in range(300)])
    with pytest.raises(DataError, match="have none"):
        in_order(tmp_path)


def test_a_cut_file_gets_neither_bos_nor_eos(tmp_path):
    ids = [11, EOS, BOS, 12, 13, EOS, BOS, 14]
    np.save(tmp_path / "ids.npy", ids)
    assert in_order(tmp_path, bos=True)[0] == ids


def test_a_text_that_mentions_eos_does_not_overrule_the_index(tmp_path):
    documents = [[11, EOS, 12], *DOCUMENTS]
    indexed(tmp_path, documents)
    assert rows_of(tmp_path) == framed(documents)


@pytest.mark.parametrize("given", [{}, {"transform": dict}, {"packing": "greedy"}])
@pytest.mark.parametrize("layout", ["documents", "rows", "flat"])
def test_another_special_token_may_end_the_documents(layout, given, tmp_path):
    documents = [[*document, END_OF_TEXT] for document in DOCUMENTS[:40]]
    ids = np.concatenate(documents).tolist()
    if layout == "flat":
        np.save(tmp_path / "ids.npy", ids)
    else:
        indexed(tmp_path, documents if layout == "documents" else rows(ids, 100))
    assert in_order(tmp_path, tokenizer=SMOLLM2, **given)[:2] == (ids, starts_after(ids, END_OF_TEXT))


def test_fim_keeps_the_files_own_end(tmp_path):
    indexed(tmp_path, [[50, 51, 52, END_OF_TEXT], [53, END_OF_TEXT]])
    ids, *_ = in_order(tmp_path, tokenizer=SMOLLM2, objective={"kind": "causal", "fim": 1, "fim_tokens": [7, 8, 9]})
    assert starts_after(ids, END_OF_TEXT) == [0, 7] and ids[-1] == END_OF_TEXT and TURN_END not in ids


@pytest.mark.parametrize("end", [[], [198], [END_OF_TEXT]])
def test_a_conversation_is_not_cut_at_its_turns(end, tmp_path):
    chats = [[TURN_START, *[50] * size, TURN_END, TURN_START, 60, TURN_END, *end] for size in (1, 2, 3)]
    indexed(tmp_path, chats)
    ids, starts, _ = in_order(tmp_path, tokenizer=SMOLLM2)
    assert (ids, starts) == (np.concatenate(chats).tolist(), [0, len(chats[0]), len(chats[0]) + len(chats[1])])


@pytest.mark.parametrize("given", [{}, {"bos": True}, {"bos": True, "eos": False}])
@pytest.mark.parametrize("is_first", [True, False])
def test_one_token_for_bos_and_eos_is_never_doubled(is_first, given, tmp_path):
    documents = DOCUMENTS[:20]
    indexed(tmp_path, [[GPT2_END, *ids] if is_first else [*ids, GPT2_END] for ids in documents])
    expected = [[GPT2_END, *ids] if "eos" in given else [*ids, GPT2_END] for ids in documents]
    assert in_order(tmp_path, tokenizer=GPT2, **given)[0] == np.concatenate(expected).tolist()


IDS = np.array([11, 12, 13, EOS, 14, 15, EOS], "<u4")
HAS_LOSS = np.array([0, 0, 1, 1, 0, 1, 1], bool)
LABELS = np.where(HAS_LOSS, IDS.astype("<i4"), -100)


def masked(folder, ids="token_ids_part_0000.npy", mask="labels_mask_part_0000.npy", values=HAS_LOSS):
    IDS.tofile(folder / ids)
    values.tofile(folder / mask)
    return folder / ids


@pytest.mark.parametrize(
    "names",
    [(), ("input_ids.npy", "label_mask.npy"), ("web.bin", "web-loss-mask.bin"), ("web.bin", "web_labels.bin", LABELS)],
)
def test_a_mask_beside_a_flat_file_gives_the_loss(names, tmp_path):
    path = masked(tmp_path, *names)
    for source in (path, tmp_path, tmp_path / "*"):
        assert in_order(source, dtype="uint32") == (IDS.tolist(), [0, 4], IDS[HAS_LOSS].tolist())


def test_labels_beside_an_indexed_file_give_the_loss_and_keep_turns_together(tmp_path):
    indexed(tmp_path, [[11, EOS, 12, EOS]], "sft_chat_document", "<i4")
    indexed(tmp_path, [[-100, -100, 12, EOS]], "sft_chat_label_document", "<i4")
    with FaultServer(tmp_path) as server:
        for source in (tmp_path, tmp_path / "*.idx", f"{server.url}/sft_chat_document"):
            assert in_order(source) == ([11, EOS, 12, EOS], [0], [12, EOS])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("labels_mask_part_0000.npy", HAS_LOSS[1:], "one number for each token"),
        ("labels_mask_part_0000.npy", HAS_LOSS.astype("u1") * 2, "not 0 or 1"),
        ("labels_part_0000.npy", LABELS, "Move all but one"),
        ("token_ids_part_0001.npy", IDS, "no loss mask beside it"),
    ],
)
def test_a_mask_that_cannot_be_used_is_refused(name, values, message, tmp_path):
    masked(tmp_path)
    values.tofile(tmp_path / name)
    with pytest.raises(DataError, match=message):
        in_order(tmp_path, dtype="uint32")


def test_a_state_from_without_a_mask_resumes_once_the_mask_hides_nothing(tmp_path):
    IDS.tofile(path := tmp_path / "token_ids_part_0000.npy")
    state = dataset(path, dtype="uint32").state_dict()
    with pytest.raises(StateError):
        dataset(masked(tmp_path), dtype="uint32").load_state_dict(state)
    resumed = dataset(masked(tmp_path, values=np.ones(7, bool)), dtype="uint32")
    resumed.load_state_dict(state)
    assert next(iter(resumed))["input_ids"].max() > 0


@pytest.mark.parametrize("write", [megatron, datatrove])
def test_a_trainers_caches_are_no_data(write, tmp_path):
    write(tmp_path, DOCUMENTS)
    (cache := tmp_path / "web/cache/GPTDataset_indices").mkdir(parents=True)
    (cache / "0f-GPTDataset-train-description.txt").write_text("{}" * 9000)
    np.save(cache / "0f-GPTDataset-train-sample_index.npy", np.ones((3, 2), int))
    np.save(tmp_path / "web_train_indexmap_9ns_8sl_1s_doc_idx.npy", np.arange(9))
    assert rows_of(tmp_path) == framed(DOCUMENTS)
    assert write is datatrove or rows_of(tmp_path / "web") == framed(DOCUMENTS)


@pytest.mark.parametrize(
    ("written", "given"),
    [("int64", "uint16"), ("int64", "int32"), ("int64", "uint8"), ("uint32", "int16"), ("uint16", "uint8")],
)
def test_wide_ids_are_not_read_as_narrow_ones(written, given, tmp_path):
    flat(DOCUMENTS, written).tofile(tmp_path / "ids.bin")
    with pytest.raises(DataError, match=f'"{written}"'):
        rows_of(tmp_path, dtype=given)


def test_a_byte_cannot_be_an_id_of_a_large_vocabulary(tmp_path):
    np.arange(9000, 9100, dtype="<u2").tofile(tmp_path / "ids.bin")
    with pytest.raises(ConfigError, match="one byte"):
        in_order(tmp_path, dtype="uint8", tokenizer=GPT2, eos=False)


@pytest.mark.parametrize("place", range(0, 72, 3))
def test_a_damaged_npy_header_names_its_file(place, tmp_path):
    npy(tmp_path, [[11, 12]])
    edit(tmp_path / "ids.npy", lambda data: data[:place] + b"(" + data[place + 1 :] if data[place] != 40 else data[:-1])
    with pytest.raises(DataError, match=r"ids\.npy"):
        rows_of(tmp_path, dtype="int64")


@pytest.mark.parametrize("field", ["input_ids", "token_ids", "tokens"])
@pytest.mark.parametrize("text", ["[104, 105]", "[104\n 105]", "104 105", "{104,105}"])
def test_ids_that_a_table_holds_as_text(field, text, tmp_path):
    (tmp_path / "a.csv").write_text(f'{field}\n"{text}"\n')
    assert rows_of(tmp_path, text_field=field) == framed([b"hi"])


def test_a_tables_labels_and_shortened_lists(tmp_path):
    (tmp_path / "a.csv").write_text('input_ids,labels\n"[11, 12, 13]","[-100, -100, 13]"\n')
    assert in_order(tmp_path)[2] == [13, EOS]
    (tmp_path / "a.csv").write_text("input_ids\n[11 12 ... 13]\n")
    with pytest.raises(DataError, match="not a whole list"):
        in_order(tmp_path)
    (tmp_path / "a.csv").write_text("text\n[11]\n")
    assert rows_of(tmp_path) == framed([b"[11]"])
