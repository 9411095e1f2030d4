"""Objectives, against transformers' own collator, tokenizers and models."""

import pickle
from itertools import groupby
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from helpers import (
    BERT,
    MASK,
    MODERNBERT,
    ROBERTA,
    Integers,
    counting_documents,
    dataset,
    global_rows,
    make_texts,
    plain,
    segments_of,
    tiny_model,
)
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from streampack import ConfigError, DataError
from streampack.core import rows
from streampack.objectives import base


def causal(texts=("ab", "cdef"), **options):
    return plain(next(iter(dataset(list(texts), seq_len=6, shuffle=False, objective={"kind": "causal", **options}))))[1]


def test_causal_options():
    ids = [[256, 97, 98, 257, 256, 99], [100, 101, 102, 257, 258, 258]]
    assert causal(isolate=False, ignore_index=-1) == {
        "input_ids": ids,
        "labels": [[-1, 97, 98, 257, 256, 99], [-1, 101, 102, 257, -1, -1]],
    }
    assert causal(loss_on_special=False)["labels"] == [
        [-100, 97, 98, -100, -100, 99],
        [-100, 101, 102, -100, -100, -100],
    ]
    assert causal(token_type_ids=True)["token_type_ids"] == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1]]
    shifted = causal(shift=True)
    assert (shifted["inputs"], shifted["position_ids"]) == (ids, causal()["position_ids"])
    assert shifted["targets"] == [[97, 98, 257, -100, 99, 100], [101, 102, 257, -100, -100, -100]]


@pytest.mark.parametrize("seq_len", [7, 1500])
def test_shifted_rows_lose_no_target(seq_len):
    options = {"objective": {"kind": "causal", "shift": True}, "eos": False, "shuffle": False, "seq_len": seq_len}
    rows = global_rows([dataset(counting_documents([5000]), tokenizer=Integers(), **options)])
    assert [target for row in rows for target in row[3] if target != -100] == list(range(11, 5010))


@pytest.mark.parametrize("packing", ["concat", "best_fit", {"kind": "window", "stride": 60}])
@pytest.mark.parametrize("options", [{}, {"isolate": False}, {"shift": True}, {"loss_on_special": False}])
def test_batches_are_the_same_however_their_flags_are_found(texts, packing, options, monkeypatch):
    def stream(few_flags, run_tokens):
        monkeypatch.setattr(rows, "_FEW_FLAGS", few_flags)
        monkeypatch.setattr(base, "_RUN_TOKENS", run_tokens)
        data = dataset(texts[:60], packing=packing, objective={"kind": "causal", **options})
        return [(plain(batch), data.stats()["tokens"], data.stats()["documents"]) for batch in data]

    assert stream(1, 384) == stream(-1, 384) == stream(1, 1 << 20)


@pytest.mark.parametrize(
    "objective", ["causal", "mlm", {"kind": "causal", "shift": True}, {"kind": "causal", "flatten": True}]
)
def test_a_batch_comes_through_a_pipe_whole(objective):
    documents = [list(range(start, start + 700)) for start in range(70_000, 79_000, 700)]
    for batch in dataset(documents, tokenizer=Integers(), seq_len=1024, objective=objective):
        sent = pickle.loads(ForkingPickler.dumps(batch))
        assert list(sent) == list(batch) and plain(sent) == plain(batch)
        assert [getattr(value, "dtype", None) for value in sent.values()] == [
            getattr(value, "dtype", None) for value in batch.values()
        ]
        for name in ("step", "num_targets", "target_bytes", "sources"):
            assert getattr(sent, name) == getattr(batch, name)
        for name in ("padding_mask", "original_ids", "segment_ids"):
            assert getattr(sent, name).equal(getattr(batch, name))


def test_masks_on_request_isolate_segments(texts):
    batch = next(iter(dataset(texts, seq_len=256)))
    query, key, value = torch.randn(3, 2, 2, 256, 16, generator=torch.Generator().manual_seed(0))
    masked = scaled_dot_product_attention(query, key, value, batch.additive_mask())
    torch.testing.assert_close(flex_attention(query, key, value, block_mask=batch.block_mask()), masked)
    for row, span in segments_of(batch):
        alone = scaled_dot_product_attention(*(part[row, :, span] for part in (query, key, value)), is_causal=True)
        torch.testing.assert_close(masked[row, :, span], alone)
    on_device = batch.to("meta").additive_mask(torch.bfloat16)
    assert on_device.is_meta and on_device.dtype == torch.bfloat16


def masked(name=BERT, texts=None, **options):
    texts = texts or make_texts(300, longest=200)
    batch = next(
        iter(dataset(texts, tokenizer=name, seq_len=512, batch_size=512, steps=1, objective={"kind": "mlm", **options}))
    )
    return batch.original_ids, batch["input_ids"], batch["labels"]


def rates(original, inputs, labels):
    chosen = labels != -100
    assert torch.equal(labels[chosen], original[chosen]) and torch.equal(inputs[~chosen], original[~chosen])
    kept = (inputs == original)[chosen].float().mean()
    return torch.stack([chosen.float().mean(), (inputs == 103)[chosen].float().mean(), kept])


def test_masking_rates_agree_with_the_transformers_collator():
    original, inputs, labels = masked()
    torch.manual_seed(0)
    theirs = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(BERT))(original.tolist())
    # Four standard errors of the difference, for 262,144 tokens of which 39,000 are selected.
    difference = rates(original, inputs, labels) - rates(original, theirs["input_ids"], theirs["labels"])
    assert (difference.abs() < torch.tensor([0.004, 0.012, 0.009])).all()


@pytest.mark.parametrize("unit", ["token", "word", "span"])
def test_electras_shares_with_each_unit(unit):
    found = rates(*masked(unit=unit, mask_share=0.85, random_share=0, probability=0.3))
    torch.testing.assert_close(found, torch.tensor([0.3, 0.85, 0.15]), atol=0.012, rtol=0)


def test_special_tokens_are_never_selected_or_inserted():
    options = {"kind": "mlm", "probability": 1, "mask_share": 0, "random_share": 1}
    for batch in dataset(make_texts(100), packing="greedy", objective=options, seq_len=400):
        is_text = batch.original_ids < 256
        assert torch.equal(batch["labels"] != -100, is_text) and torch.equal(batch["input_ids"] < 256, is_text)
        assert torch.equal(batch["attention_mask"] == 0, batch.padding_mask)
        assert set(batch) == {"input_ids", "labels", "attention_mask"}


@pytest.mark.parametrize("name", [BERT, ROBERTA, "FacebookAI/xlm-roberta-base"])
def test_whole_words_are_masked_together(name):
    text = "Tokenizers unbelievably supercalifragilistic antidisestablishmentarianism of marshmallows " * 8
    words = AutoTokenizer.from_pretrained(name)(text.strip()).word_ids()
    options = {"objective": {"kind": "mlm", "unit": "word", "probability": 0.5}, "packing": "none", "seq_len": 512}
    (batch,) = dataset([text.strip()] * 2, tokenizer=name, **options)
    for chosen in (batch["labels"] != -100).tolist():
        outcomes = [
            {flag for _, flag in group} for _, group in groupby(zip(words, chosen, strict=True), lambda pair: pair[0])
        ]
        assert len(outcomes) < 0.6 * len(words)
        assert all(len(outcome) == 1 for outcome in outcomes) and 10 < outcomes.count({True}) < 40


def test_spans_are_runs_of_tokens():
    def mean_run(unit):
        chosen = (masked(unit=unit)[2] != -100).int()
        return chosen.sum() / (chosen.diff() == 1).sum()

    assert mean_run("token") < 1.3 < 3.5 < mean_run("span")


def test_masks_differ_between_rows_and_epochs():
    data = dataset(["x" * 200] * 2, packing="none", objective="mlm", seq_len=256, epochs=2, shuffle=False)
    masks = [tuple(row) for batch in data for row in (batch["input_ids"] == MASK).tolist()]
    data.set_epoch(1)
    assert len({*masks, *(tuple(row) for batch in data for row in (batch["input_ids"] == MASK).tolist())}) == 8


def encoder(kind, data, task="AutoModelForMaskedLM", **options):
    pad = data.tokenizer.roles["pad"]
    return tiny_model(kind, data.tokenizer.size, task, pad_token_id=pad, **options)


@pytest.mark.parametrize(("kind", "name"), [("bert", BERT), ("roberta", ROBERTA), ("modernbert", MODERNBERT)])
def test_encoders_take_the_batch_and_learn(texts, kind, name):
    data = dataset(texts, tokenizer=name, objective="mlm", seq_len=32, batch_size=4, steps=20)
    model, losses = encoder(kind, data, initializer_range=0.02), []
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for batch in data:
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert sum(losses[-4:]) < 0.7 * sum(losses[:4])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("kind", "name"), [("bert", BERT), ("roberta", ROBERTA), ("modernbert", MODERNBERT)])
def test_isolated_documents_give_the_logits_of_each_alone(kind, name, attention):
    texts = make_texts(20, longest=120)  # some longer than ModernBERT's window
    data = dataset(
        texts,
        tokenizer=AutoTokenizer.from_pretrained(name),
        objective={"kind": "mlm", "isolate": True},
        packing="greedy",
        seq_len=300,
        steps=1,
    )
    model, (batch,) = encoder(kind, data, attn_implementation=attention), data
    with torch.no_grad():
        logits = model(**batch).logits
        for row, span in segments_of(batch):
            torch.testing.assert_close(
                logits[row, span], model(batch["input_ids"][None, row, span]).logits[0], atol=1e-3, rtol=1e-3
            )


@pytest.mark.parametrize(("kind", "name"), [("bert", BERT), ("roberta", ROBERTA)])
@pytest.mark.parametrize("pair_field", [None, "b"])
def test_classify_gives_what_the_transformers_tokenizer_does(kind, name, pair_field):
    firsts, seconds = make_texts(30, longest=16), make_texts(30, longest=16, seed=1)
    records = [{"text": a, "b": b, "label": n % 3} for n, (a, b) in enumerate(zip(firsts, seconds, strict=True))]
    data = dataset(
        records,
        tokenizer=name,
        objective={"kind": "classify", "pair_field": pair_field},
        seq_len=22,
        batch_size=30,
        shuffle=False,
    )
    (batch,) = data
    expected = AutoTokenizer.from_pretrained(name)(
        firsts, pair_field and seconds, padding=True, truncation=True, max_length=22
    )
    expected = {key: value for key, value in expected.items() if pair_field or key != "token_type_ids"}
    assert plain(batch)[1] == {**expected, "labels": [record["label"] for record in records]}
    assert encoder(kind, data, "AutoModelForSequenceClassification", num_labels=3)(**batch).loss.isfinite()


def test_labels_by_name_by_number_and_as_scores():
    def labels(values, **options):
        records = [{"text": "a", "label": value} for value in values]
        return next(iter(dataset(records, objective={"kind": "classify", **options}, batch_size=3, shuffle=False)))[
            "labels"
        ].tolist()

    assert labels(["good", "Bad"], labels=["bad", "good"]) == [1, -100, 0]  # with an empty row
    assert labels(["2", True, 0.0]) == [2, 1, 0]
    assert labels([0.5, "-2", 3], regression=True) == [0.5, -2, 3]
    with pytest.raises(ConfigError, match="drop_last"):
        labels([0.5], regression=True)
    for bad in ("good", -1, 0.5, None):
        with pytest.raises(DataError, match="index 1: the label"):
            labels([0, bad])
