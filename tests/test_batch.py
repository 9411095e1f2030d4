"""A batch's boundaries, its flat form, its masks and its shares for context parallelism."""

import random
from itertools import islice, pairwise

import pytest
import torch
from helpers import Integers, check_promises, counting_documents, dataset, global_rows, plain

from streampack import ConfigError
from streampack.objectives import base

FLAT = {"kind": "causal", "flatten": True}
UNMASKED = {"kind": "mlm", "isolate": True, "dense_mask": False}
CHAT = {"kind": "chat", "template": "{% for m in messages %}<bos>{{ m.content }}<eos>{% endfor %}"}
BOUNDARY_KEYS = {"seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def random_dataset(seed, objective, seq_len=None, **settings):
    """Make a few documents of any length from one token to several rows, in any packing that has boundaries."""
    draw = random.Random(seed)
    seq_len = seq_len or draw.randint(4, 300)
    longest = draw.choice([3, seq_len // 2, 3 * seq_len])
    documents = counting_documents([draw.randint(1, longest) for _ in range(draw.randint(1, 30))])
    drawn = {"packing": draw.choice(["concat", "best_fit", "greedy"]), "batch_size": draw.randint(1, 3)}
    return dataset(documents, tokenizer=Integers(), objective=objective, seq_len=seq_len, **drawn | settings)


def assert_boundaries_agree(batch, first_position=0):
    """Check that `seq_idx`, the positions and the variable-length keys all describe the same segments."""
    is_start = batch["position_ids"] == first_position
    assert batch["seq_idx"].dtype == batch["cu_seq_lens_q"].dtype == torch.int32
    assert batch["seq_idx"].tolist() == (is_start.cumsum(1) - 1).tolist() == batch.segment_ids.tolist()
    edges = [*is_start.flatten().nonzero()[:, 0].tolist(), is_start.numel()]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == edges
    assert batch["max_length_q"] == batch["max_length_k"] == max(stop - start for start, stop in pairwise(edges))
    for start, stop in pairwise(edges):
        assert len(batch.padding_mask.flatten()[start:stop].unique()) == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_flat_batch_is_the_usual_one_end_to_end(seed, monkeypatch):
    monkeypatch.setattr(base, "_RUN_TOKENS", 1000)  # so that a pass has several runs
    options = {"kind": "causal", "shift": seed % 2 == 1, "token_type_ids": True}
    for usual, flat in zip(random_dataset(seed, options), random_dataset(seed, options | FLAT), strict=True):
        assert_boundaries_agree(usual)
        assert_boundaries_agree(flat)
        assert list(flat) == list(usual) and flat["token_type_ids"].equal(flat.segment_ids)
        for key in usual.keys() & {"input_ids", "labels", "inputs", "targets", "position_ids"}:
            assert flat[key].equal(usual[key].reshape(1, -1))
        for name in ("padding_mask", "original_ids"):
            assert getattr(flat, name).equal(getattr(usual, name).reshape(1, -1))
        for name in ("step", "num_targets", "target_bytes", "sources"):
            assert getattr(flat, name) == getattr(usual, name)


@pytest.mark.parametrize("objective", [CHAT, {"kind": "causal", "fim": 1, "fim_tokens": [256, 257, 258]}])
@pytest.mark.parametrize("flatten", [False, True])
def test_chat_and_fill_in_the_middle_have_seq_idx(objective, flatten):
    records = [{"text": "x" * n, "prompt": "q", "completion": "a" * n} for n in range(1, 20)]
    for batch in dataset(records, objective={**objective, "flatten": flatten}):
        assert batch["seq_idx"].shape == ((1, 128) if flatten else (2, 64))
        assert_boundaries_agree(batch)


def test_a_batch_without_boundaries_has_no_seq_idx(texts):
    for settings in [{"objective": {"kind": "causal", "isolate": False}}, {"packing": "none"}, {"objective": "mlm"}]:
        assert not BOUNDARY_KEYS & next(iter(dataset(texts, **settings))).keys()


@pytest.mark.parametrize(("usual", "other"), [("causal", FLAT), ({"kind": "mlm", "isolate": True}, UNMASKED)])
def test_the_form_of_a_batch_changes_no_stream_or_state(texts, usual, other):
    first, second = (dataset(texts, objective=objective, steps=6) for objective in (usual, other))
    batches, others = list(first), list(second)
    assert global_rows([others]) == global_rows([batches])
    assert second.state_dict(others[2]) == first.state_dict(batches[2])
    assert second.trace(others[2]) == first.trace(batches[2])
    assert second.stats()["tokens"] == first.stats()["tokens"]
    check_promises(texts, objective=other, steps=4)


def test_flatten_is_refused_where_documents_would_see_each_other(texts):
    with pytest.raises(ConfigError, match="`isolate: false`"):
        dataset(texts, objective=FLAT | {"isolate": False})
    with pytest.raises(ConfigError, match="packing `none`"):
        dataset(texts, objective=FLAT, packing="none")
    with pytest.raises(ConfigError, match="packing `none`"):
        dataset(texts, objective=FLAT, steps=9, phases=[{"step": 5, "packing": "none"}])


def test_flatten_belongs_to_the_stream_in_a_mix(saved):
    path = saved("a.jsonl", b'{"text": "abc"}\n' * 9)
    mix = {"a": {"path": path}, "b": {"path": path, "packing": "none", "objective": "causal"}}
    for batch in dataset(mix, objective=FLAT, steps=2):
        assert batch["input_ids"].shape == (1, 128) and sorted(batch.sources) == ["a", "b"]
        assert_boundaries_agree(batch)
    with pytest.raises(ConfigError, match="`flatten` is the same for a whole batch"):
        dataset({"a": {"path": path}, "b": {"path": path, "objective": FLAT}}, steps=2)


@pytest.mark.parametrize("seed", range(10))
def test_boundaries_say_what_the_dense_mask_does(seed, monkeypatch):
    monkeypatch.setattr(base, "_RUN_TOKENS", 1000)
    options = UNMASKED | {"first_position": 2}
    pairs = zip(random_dataset(seed, options), random_dataset(seed, options | {"dense_mask": True}), strict=True)
    for batch, dense in islice(pairs, 12):
        assert set(dense) == {"input_ids", "labels", "position_ids", "attention_mask"}
        assert set(batch) == {"input_ids", "labels", "position_ids", *BOUNDARY_KEYS}
        assert all(batch[key].equal(dense[key]) for key in batch.keys() & dense.keys())
        assert_boundaries_agree(batch, first_position=2)
        is_same = batch["seq_idx"][:, None, :, None] == batch["seq_idx"][:, None, None, :]
        assert is_same.equal(dense["attention_mask"] == 0)


def test_dense_mask_is_about_isolated_packed_rows_alone(texts):
    with pytest.raises(ConfigError, match="set `isolate: true`"):
        dataset(texts, objective={"kind": "mlm", "dense_mask": False})
    padded, usual = (dataset(texts, objective=UNMASKED | {"dense_mask": on}, packing="none") for on in (False, True))
    assert plain(next(iter(padded))) == plain(next(iter(usual)))
