"""Each packing loses no token uncounted, and keeps the promises. test_docs.py checks the manual's pictures."""

import random
from itertools import pairwise

import pytest
import tokenizers
import torch
from helpers import (
    BERT,
    GPT2,
    PICTURED,
    Integers,
    check_promises,
    counting_documents,
    dataset,
    global_rows,
    make_texts,
    picture,
    tiny_model,
    write_id_files,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streampack import ConfigError, DataError


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"pad": "<eos>", "seq_len": 20}, ["[aaaaa][bbbb][c][ddd", "ddddddd][ee]]]]]]]]]"]),
        (
            {"packing": {"kind": "greedy", "overflow": "drop", "max_docs": 1}},
            ["[aaaaa]___", "[bbbb]____", "[c]_______", "[ee]______"],
        ),
        ({"packing": {"kind": "none", "pad_to": 4, "overflow": "drop"}}, ["[aaaaa]_", "[bbbb]__", "[c]_", "[ee]"]),
        ({"objective": "mlm", "packing": "greedy"}, ["[aaaaa]___", "[bbbb]c]__", "[dddddddd]", "[dd]ee]___"]),
    ],
)
def test_rows_that_the_manual_does_not_draw(settings, rows):
    assert picture(**settings) == rows


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, ["[One. Two!]_____", "[ A third.]Hi.]_", "[\nA very long l]", "[ine]e.g. it]___"]),
        (
            {"across_documents": False},
            [
                "[One. Two!]_____",
                "[ A third.]_____",
                "[Hi.]___________",
                "[\nA very long l]",
                "[ine]___________",
                "[e.g. it]_______",
            ],
        ),
        ({"unit": "line"}, ["[One. Two! A th]", "[ird.]Hi.]______", "[\nA very long l]", "[ine]e.g. it]___"]),
    ],
)
def test_sentences(options, rows):
    texts = ["One. Two! A third.", "Hi.\nA very long line", "e.g. it"]
    assert picture(texts, 16, packing={"kind": "sentences", **options}) == rows


@pytest.mark.parametrize(
    "sentences",
    [
        ["你好吗？", "「很好。」", "谢谢你！"],
        ["今日は。", "元気です。"],
        ["यह घर।", " वह पेड़॥", " हाँ जी"],
        ["كيف حالك؟", " أنا بخير.", " شكرا لك"],
        ['He said "go."', " Then he left."],
        ["Hello there.", " A line that\nwraps,\r\nand ends", "\nA heading line"],
    ],
)
def test_where_sentences_end(sentences):
    seq_len = max(len(sentence.encode()) for sentence in sentences) + 4
    rows = global_rows([dataset(["".join(sentences)], seq_len=seq_len, batch_size=1, packing="sentences")])
    assert [bytes(row[2][1:-1]).decode() for row in rows] == sentences


@pytest.mark.parametrize("name", [GPT2, BERT])
def test_cutting_at_sentences_changes_no_id(name):
    texts = [*make_texts(20), 'A b.  C d.\n\n\nE  \n \n f! "G?" H\r\n\r\nI。J。」K\n', "\n\nx \n", " "]
    reference = tokenizers.Tokenizer.from_pretrained(name)
    expected = [token for found in reference.encode_batch(texts, add_special_tokens=False) for token in found.ids]
    rows = global_rows(
        [dataset(texts, tokenizer=name, packing="sentences", seq_len=12, shuffle=False, bos=False, eos=False)]
    )
    assert [token for row in rows for token in row[2]] == expected


SEQ_LEN = 12
LENGTHS = st.lists(
    st.sampled_from([0, 1, SEQ_LEN - 2, SEQ_LEN - 1, SEQ_LEN, SEQ_LEN + 1, 100 * SEQ_LEN]) | st.integers(0, 30),
    max_size=20,
)
WHOLE = [
    {"kind": kind, "overflow": overflow, **options}
    for kind, options in [
        ("best_fit", {}),
        ("best_fit", {"max_docs": 2}),
        ("greedy", {"max_docs": 3}),
        ("none", {"sort_by_length": True}),
    ]
    for overflow in ("split", "truncate", "drop")
]


@pytest.mark.parametrize("packing", [{"kind": "concat"}, {"kind": "concat", "contiguous": True}, *WHOLE], ids=str)
@settings(max_examples=12)
@given(
    lengths=LENGTHS,
    bos=st.booleans(),
    eos=st.booleans(),
    objective=st.sampled_from(["causal", "mlm"]),
    lanes=st.sampled_from([1, 2]),
)
@example(lengths=[0, 1, SEQ_LEN, SEQ_LEN + 1, 100 * SEQ_LEN], bos=False, eos=False, objective="causal", lanes=2)
def test_tokens_out_are_tokens_in_less_those_counted(tmp_path_factory, packing, lengths, bos, eos, objective, lanes):
    lengths = [2, 3, *lengths]
    documents, room = counting_documents(lengths), SEQ_LEN - bos - eos
    source = write_id_files(tmp_path_factory.mktemp("ids"), documents, 2)
    options = {"packing": packing, "bos": bos, "eos": eos, "objective": objective, "lanes": (lanes, 1)}
    data = dataset(source, tokenizer=Integers(), seq_len=SEQ_LEN, **options)
    rows = [row for batch in data for row in batch.original_ids.tolist()]
    found, stats = sorted(token for row in rows for token in row if token >= 10), data.stats()

    overflow = packing.get("overflow", "split")
    kept = [
        ids if len(ids) <= room or overflow == "split" else ids[: room * (overflow == "truncate")] for ids in documents
    ]
    assert found == [token for ids in kept for token in ids]
    assert len(found) == sum(lengths) - stats["truncated_tokens"] - stats["dropped_tokens"]
    assert (stats["records"], stats["empty_records"]) == (len(lengths), lengths.count(0))
    assert stats["documents"] == sum(map(bool, kept))
    assert stats["tokens"] + stats["padding_tokens"] == sum(map(len, rows))
    if "overflow" in packing:
        fate = {"split": "split", "truncate": "truncated", "drop": "dropped"}[overflow]
        assert stats[f"{fate}_documents"] == sum(length > room for length in lengths)
        for ids in documents:
            assert not 0 < len(ids) <= room or any(set(ids) <= set(row) for row in rows)
        owners = {token: number for number, ids in enumerate(documents) for token in ids}
        most = 1 if packing["kind"] == "none" else packing.get("max_docs", SEQ_LEN)
        assert all(len({owners[token] for token in row if token >= 10}) <= most for row in rows)


@settings(max_examples=40)
@given(
    texts=st.lists(st.text("aB .\n。", max_size=40) | st.just("x" * 1200), max_size=8),
    across=st.booleans(),
    bos=st.booleans(),
    eos=st.booleans(),
)
def test_sentences_lose_no_token(texts, across, bos, eos):
    texts, packing = ["a", *texts], {"kind": "sentences", "across_documents": across}
    rows = [
        row[2]
        for row in global_rows([dataset(texts, seq_len=SEQ_LEN, packing=packing, shuffle=False, bos=bos, eos=eos)])
        if row[2]
    ]
    assert bytes(token for row in rows for token in row if token < 256).decode() == "".join(texts)
    assert all((row[0] == 256, row.count(256), row[-1] == 257) == (bos, bos, eos) for row in rows)


@settings(max_examples=40)
@given(lengths=LENGTHS, stride=st.integers(1, SEQ_LEN - 1), shift=st.booleans())
def test_a_window_scores_each_target_once(lengths, stride, shift):
    lengths = [2, *(min(length, 200) for length in lengths)]
    options = {
        "packing": {"kind": "window", "stride": stride},
        "objective": {"kind": "causal", "isolate": False, "shift": shift},
    }
    data = dataset(
        counting_documents(lengths), tokenizer=Integers(), seq_len=SEQ_LEN, eos=False, shuffle=False, **options
    )
    assert [label for row in global_rows([data]) for label in row[3] if label != -100] == list(
        range(11, 10 + sum(lengths))
    )
    assert data.stats()["documents"] == sum(map(bool, lengths))


def test_window_gives_the_usual_strided_perplexity():
    model, text = tiny_model("gpt2", 50257), "\n\n".join(make_texts(12))
    ids = torch.tensor([tokenizers.Tokenizer.from_pretrained(GPT2).encode(text).ids])
    total = scored = stop = 0
    with torch.no_grad():
        for start in range(0, ids.shape[1], 24):
            window, fresh = ids[:, start : start + 64], min(start + 64, ids.shape[1]) - stop
            labels, stop = window.clone(), stop + fresh
            labels[:, :-fresh] = -100
            count = int((labels[:, 1:] != -100).sum())
            total, scored = total + model(window, labels=labels).loss * count, scored + count
            if stop == ids.shape[1]:
                break
        batches = list(
            dataset([text], tokenizer=GPT2, eos=False, shuffle=False, packing={"kind": "window", "stride": 24})
        )
        ours = sum(model(**batch).loss * batch.num_targets for batch in batches)
    assert sum(batch.num_targets for batch in batches) == scored
    torch.testing.assert_close(ours / scored, total / scored)


@pytest.mark.parametrize("longest", [30, 700, 3000])
def test_best_fit_is_as_tight_as_textbook_best_fit_decreasing(longest):
    draw = random.Random(longest)
    lengths, rooms = [draw.randint(1, longest) for _ in range(500)], []
    pieces = [min(1024, length - start) for length in lengths for start in range(0, length, 1024)]
    for piece in sorted(pieces, reverse=True):
        room = min((room for room in rooms if room >= piece), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((1024 if room is None else room) - piece)
    options = {"seq_len": 1024, "batch_size": 1, "packing": "best_fit", "eos": False}
    assert len(dataset(counting_documents(lengths), tokenizer=Integers(), **options)) <= len(rooms)


def test_sorting_by_length_cuts_padding_and_still_shuffles(large_shards):
    def batches(sort):
        packing = {"kind": "none", "sort_by_length": sort}
        return list(dataset(large_shards, seq_len=9000, batch_size=32, packing=packing, lanes=(4, 1)))

    def padding(found):
        return sum(int(batch.padding_mask.sum()) for batch in found) / sum(
            batch.padding_mask.numel() for batch in found
        )

    grouped = batches(True)
    assert padding(grouped) < 0.1 < 0.4 < padding(batches(False))
    widths = [batch["input_ids"].shape[1] for batch in grouped]
    assert 0.3 < sum(a < b for a, b in pairwise(widths)) / len(widths) < 0.7


def test_contiguous_rows_continue_in_an_endless_stream(tmp_path):
    source = write_id_files(tmp_path, counting_documents([300] * 4), 4)
    options = {"tokenizer": Integers(), "packing": {"kind": "concat", "contiguous": True}, "seq_len": 10, "steps": 20}
    columns = torch.cat([batch["input_ids"] for batch in dataset(source, batch_size=4, **options)], dim=1)
    assert columns.diff().eq(1).all() and sorted(columns[:, 0].tolist()) == [10, 310, 610, 910]
    with pytest.raises(ConfigError, match="Set `epochs`"):
        dataset(source, batch_size=8, **options)


def test_overflow_error_names_the_document():
    with pytest.raises(DataError, match=r"index 3: it has 10 tokens, and a row has room for 8"):
        picture(packing={"kind": "best_fit", "overflow": "error"})


@pytest.mark.parametrize("end", [{"steps": 7}, {"epochs": 2}])
@pytest.mark.parametrize(
    "options",
    [
        {"packing": "best_fit"},
        {"packing": {"kind": "greedy", "overflow": "truncate"}},
        {"packing": "sentences", "objective": {"kind": "mlm", "unit": "word"}},
        {"packing": {"kind": "window", "stride": 200}},
        {"packing": {"kind": "none", "sort_by_length": True}, "objective": {"kind": "mlm", "unit": "span"}},
        {
            "packing": {"kind": "concat", "contiguous": True},
            "objective": {"kind": "causal", "shift": True},
            "lanes": None,
        },
        {"objective": "mlm"},
        {"objective": {"kind": "mlm", "isolate": True}, "seq_len": 160},
        {"objective": {"kind": "classify", "label_field": "id"}},
    ],
    ids=str,
)
def test_each_mode_keeps_the_promises(shards, options, end):
    check_promises(shards, **{"seq_len": 256, "lanes": (2, 2), "subsample": 0.06, **options, **end})


@pytest.mark.parametrize(
    "options",
    [
        {"packing": {"kind": "window", "stride": 65}},
        {"packing": "window"},
        {"packing": {"kind": "window", "stride": 8}, "objective": "mlm"},
        {"packing": "sentences", "objective": {"kind": "mlm", "isolate": True}},
        {"packing": "best_fit", "objective": "classify"},
        {"packing": "greedy", "seq_len": 2},
        {"packing": {"kind": "none", "pad_to": "shortest"}},
        {"objective": {"kind": "mlm", "mask_share": 0.9, "random_share": 0.2}},
        {"objective": "mlm", "tokenizer": GPT2},
    ],
    ids=str,
)
def test_combinations_that_make_no_sense_are_refused(options):
    with pytest.raises(ConfigError):
        dataset(PICTURED, **options)
