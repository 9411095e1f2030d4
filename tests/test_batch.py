"""A batch's boundaries, its flat form, its masks and its shares for context parallelism."""

import pickle
import random
from copy import deepcopy
from itertools import islice, pairwise
from string import ascii_letters

import pytest
import torch
from helpers import check_promises, dataset, global_rows, plain, tiny_model
from torch.distributed.tensor.experimental._context_parallel._load_balancer import _HeadTailLoadBalancer
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from transformers import DynamicCache

from streampack import ConfigError, CustomObjective, StateError
from streampack.objectives import base

FLAT = {"kind": "causal", "flatten": True}
SHIFTED = {"kind": "causal", "shift": True}
LAYOUTS = ["contiguous", "zigzag"]
UNMASKED = {"kind": "mlm", "isolate": True, "dense_mask": False}
CHAT = {"kind": "chat", "template": "{% for m in messages %}<bos>{{ m.content }}<eos>{% endfor %}"}
BOUNDARY_KEYS = {"seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def random_dataset(seed, objective, seq_len=None, **settings):
    """Make a few documents of any length from one token to several rows, in any packing that has boundaries."""
    draw = random.Random(seed)
    seq_len = seq_len or draw.randint(4, 300)
    longest = draw.choice([3, seq_len // 2, 3 * seq_len])
    texts = ["".join(draw.choices(ascii_letters, k=draw.randint(1, longest))) for _ in range(draw.randint(1, 30))]
    drawn = {"packing": draw.choice(["concat", "best_fit", "greedy"]), "batch_size": draw.randint(1, 3)}
    return dataset(texts, objective=objective, seq_len=seq_len, **drawn | settings)


def assert_boundaries_agree(batch, first_position=0):
    """Check that `seq_idx`, the positions and the variable-length keys all describe the same segments."""
    is_start = batch["position_ids"] == first_position
    assert batch["seq_idx"].dtype == batch["cu_seq_lens_q"].dtype == torch.int32
    assert batch["seq_idx"].tolist() == (is_start.cumsum(1) - 1).tolist() == batch.segment_ids.tolist()
    edges = [*is_start.flatten().nonzero()[:, 0].tolist(), is_start.numel()]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == edges
    assert batch["max_length_q"] == batch["max_length_k"] == max(stop - start for start, stop in pairwise(edges))
    padding_changes = batch.padding_mask.diff(dim=1)
    assert is_start[:, 1:][padding_changes].all()


@pytest.mark.parametrize("seed", range(12))
def test_a_flat_batch_is_the_usual_one_end_to_end(seed, monkeypatch):
    monkeypatch.setattr(base, "_RUN_TOKENS", 1000)  # so that a pass has several runs
    options = {"kind": "causal", "shift": seed % 2 == 1, "token_type_ids": True}
    pairs = zip(random_dataset(seed, options), random_dataset(seed, options | FLAT), strict=True)
    for usual, flat in islice(pairs, 12):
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


def blocks_of(mask):
    """Give a BlockMask's partial and its full blocks, each as booleans of [rows, 1, query blocks, key blocks]."""
    listed = [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
    return [BlockMask.from_kv_blocks(*own, compute_q_blocks=False).to_dense().bool() for own in listed]


def allowed_by(mask):
    """Say for each query and key what a kernel would: it skips unlisted blocks, and asks nothing in full ones."""
    num_rows, _, num_queries, num_keys = mask.shape
    partial, full = (
        blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :num_queries, :num_keys]
        for blocks in blocks_of(mask)
    )
    assert not (partial & full).any()
    return full | (partial & create_mask(mask.mask_mod, num_rows, 1, num_queries, num_keys, "cpu"))


@pytest.mark.parametrize("objective", ["causal", FLAT, UNMASKED])
def test_a_block_mask_is_the_one_that_torch_builds(objective):
    num_full = 0
    for seed, seq_len in enumerate([5, 128, 129, 256, 300, 384, 511, 640]):
        batch = next(iter(random_dataset(seed, objective, seq_len, batch_size=2)))
        is_allowed = batch.additive_mask() == 0
        num_rows, width = batch["input_ids"].shape
        expected = create_block_mask(
            lambda b, h, q, k, own=is_allowed: own[b, 0, q, k], num_rows, None, width, width, "cpu"
        )
        found = batch.block_mask()
        assert found.shape == expected.shape and allowed_by(found).equal(is_allowed)
        for kind in ("kv", "full_kv", "q", "full_q"):
            for name in (f"{kind}_num_blocks", f"{kind}_indices"):
                torch.testing.assert_close(getattr(found, name), getattr(expected, name), check_stride=True)
        num_full += found.full_kv_num_blocks.sum()
    assert num_full > 0


class LargestTensor(TorchDispatchMode):
    num_elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if torch.is_tensor(result):
            self.num_elements = max(self.num_elements, result.numel())
        return result


def test_a_long_rows_block_mask_compares_only_blocks():
    (batch,) = dataset(["a" * 70_000, "b" * 9], seq_len=131_072, batch_size=1)
    with LargestTensor() as largest:
        mask = batch.to("meta").block_mask()  # so that a fault here takes no memory
    assert mask.shape == (1, 1, 131_072, 131_072) and 0 < largest.num_elements < 2 * 1024**2


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_the_layouts_are_torchs(texts, count):
    batch = next(iter(dataset(texts, objective=SHIFTED, seq_len=48)))
    head_tail = _HeadTailLoadBalancer(48, count, "cpu")._generate_indices()[0].long()
    for layout, order in [("contiguous", torch.arange(48)), ("zigzag", head_tail)]:
        for index, columns in enumerate(order.chunk(count)):
            share = batch.shard(index, count, layout)
            assert share.columns.equal(columns) and share["inputs"].equal(batch["inputs"][:, columns])


def test_the_shares_of_a_batch_from_a_worker_have_their_target_bytes(texts):
    data = dataset(texts, steps=2, objective=SHIFTED)

    def share_bytes(batches):
        return [batch.shard(index, 2).target_bytes for batch in batches for index in range(2)]

    expected = share_bytes(data)
    assert all(expected)
    assert share_bytes(DataLoader(data, None, num_workers=1, multiprocessing_context="fork")) == expected


def test_labels_that_are_no_ids_can_be_sent(texts):
    class Scores(CustomObjective):
        name = "scores"

        def batch(self, rows):
            return {"input_ids": rows.ids, "labels": rows.random()}

    batch = next(iter(dataset(texts, objective=Scores())))
    sent = deepcopy(batch)
    assert plain(sent) == plain(batch)
    with pytest.raises(StateError, match="not ids"):
        _ = sent.target_bytes


@pytest.mark.parametrize("seed", range(12))
def test_shares_add_up_to_the_whole_batch(seed):
    draw = random.Random(seed)
    count, layout = draw.randint(1, 4), LAYOUTS[seed % 2]
    objective = SHIFTED | draw.choice([{}, {"flatten": True}, {"isolate": False}, {"token_type_ids": True}])
    batch = next(iter(random_dataset(seed, objective | {"ignore_index": -1}, 2 * count * draw.choice([3, 64, 75]))))
    shares = [batch.shard(index, count, layout) for index in range(count)]
    assert sorted(torch.cat([share.columns for share in shares]).tolist()) == batch.columns.tolist()
    assert sum(share.num_targets for share in shares) == batch.num_targets
    assert sum(share.target_bytes for share in shares) == batch.target_bytes
    whole_mask = batch.additive_mask(reach=50)
    for share in [*shares, shares[-1].shard(1, 2), pickle.loads(pickle.dumps(shares[0]))]:
        columns = share.columns
        expected = {key: value[:, columns] if getattr(value, "ndim", 0) == 2 else value for key, value in batch.items()}
        torch.testing.assert_close(dict(share), expected)
        assert all(value.is_contiguous() for value in share.values() if torch.is_tensor(value))
        for name in ("padding_mask", "original_ids", "segment_ids"):
            assert getattr(share, name).equal(getattr(batch, name)[:, columns])
        assert (share.step, share.sources) == (batch.step, batch.sources)
        assert share.num_targets == (share["targets"] != -1).sum()
        assert share.additive_mask(reach=50).equal(whole_mask[:, :, columns])
        assert allowed_by(share.block_mask()).equal(share.additive_mask() == 0)


class Gathered(DynamicCache):
    """This stands in for the other ranks: attention gets the whole row's keys and values, with the share's own."""

    def __init__(self, whole, columns):
        super().__init__()
        self.whole, self.columns = whole, columns

    def update(self, keys, values, layer, *_, **__):
        whole = self.whole.layers[layer]
        return whole.keys.index_copy(2, self.columns, keys), whole.values.index_copy(2, self.columns, values)


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_the_shares_losses_add_up_to_the_whole_batchs(layout):
    model = tiny_model("llama")
    batch = next(iter(dataset(["a few words", "and " * 20, "more", "of them " * 3], objective=SHIFTED, shuffle=False)))

    def run(own, **options):
        output = model(own["inputs"], position_ids=own["position_ids"], **options)
        return cross_entropy(output.logits.transpose(1, 2), own["targets"], reduction="none"), output.cache

    expected, _ = run(batch, use_cache=False)  # transformers keeps the documents apart by their positions
    _, whole = run(batch, attention_mask=batch.additive_mask(), use_cache=True)
    total = 0
    for index in range(4):
        share = batch.shard(index, 4, layout)
        losses, _ = run(share, attention_mask=share.additive_mask(), cache=Gathered(whole, share.columns))
        torch.testing.assert_close(losses, expected[:, share.columns], atol=1e-4, rtol=1e-4)
        total += losses.sum() / batch.num_targets
    torch.testing.assert_close(total, expected[batch["targets"] != -100].mean())


def test_a_share_keeps_its_place_and_its_device(texts):
    data = dataset(texts, objective=SHIFTED, packing={"kind": "none", "pad_to": 4})
    batch = next(iter(data))
    share = batch.shard(1, 2, "zigzag")
    assert data.state_dict(share) == data.state_dict(batch)
    assert share["attention_mask"].equal((~share.padding_mask).long())
    for moved in (share.to("meta"), batch.to("meta").shard(1, 2, "zigzag")):
        assert moved["inputs"].is_meta and moved.columns.is_meta and moved.num_targets == share.num_targets


def test_a_batch_that_cannot_be_shared_out_is_refused(texts):
    for objective in ("causal", "mlm"):
        with pytest.raises(ConfigError, match="`shift: true`"):
            next(iter(dataset(texts, objective=objective))).shard(0, 2)
    batch = next(iter(dataset(texts, objective=SHIFTED, seq_len=6)))
    for arguments, remedy in [
        ((0, 4), "6 tokens.*`seq_len` a multiple of 4"),
        ((0, 2, "zigzag"), "`seq_len` a multiple of 4"),
        ((2, 2), "no share 2 of 2"),
        ((-1, 2), "no share -1 of 2"),
        ((0, 2, "striped"), "no layout 'striped'"),
    ]:
        with pytest.raises(ConfigError, match=remedy):
            batch.shard(*arguments)
