"""`streampack.isolate`: each family gives what it gives each document alone, or is refused."""

import copy
import inspect
import io
import json
import re
from unittest import mock

import lightning
import peft
import pytest
import torch
import transformers
from families import DECODERS, ENCODERS, TEXTS, batch_for, gaps, logits_and_gradients, model_of
from helpers import ROOT, dataset, torchrun
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.varlen import varlen_attn

from streampack import ConfigError, isolate
from streampack.integrations.lightning import DataModule
from streampack.integrations.transformers import Trainer
from streampack.isolation import kernels
from streampack.isolation.kernels import Reach, Segments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROUNDING = 2e-5


def outcomes():
    """What the manual's table says of each family."""
    rows = re.findall(
        r"^\| (By segment|Dense mask|Refused).*?\|(.*?)\|$", (ROOT / "docs/how-to/models.md").read_text(), re.M
    )
    return {family: outcome for outcome, listed in rows for family in re.findall(r"`(\w+)`", listed)}


def test_the_manual_lists_every_family_that_is_tested():
    assert set(outcomes()) == {*DECODERS, *ENCODERS}


@pytest.mark.parametrize(("family", "outcome"), outcomes().items())
def test_a_family_matches_each_document_alone_or_is_refused(family, outcome):
    model = model_of(family)
    if outcome == "Refused":
        with pytest.raises(ConfigError, match=r"packing.*isolate: false.*kernels"):
            isolate(model)
        assert "streampack" not in model.config._attn_implementation
        return
    assert isolate(model) is model
    with mock.patch.object(kernels, "one_by_one", wraps=kernels.one_by_one) as by_segment:
        assert max(gaps(model, model_of(family), batch_for(family))) < ROUNDING
    assert by_segment.called == (outcome == "By segment")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_sees_a_faint_leak(dtype):
    config = model_of("jamba").config
    config.initializer_range = 0.02
    with pytest.raises(ConfigError, match="see each other"):
        isolate(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))


def test_a_decoder_that_sees_later_tokens_is_refused():
    config = model_of("bert").config
    with pytest.raises(ConfigError, match="see later ones"):
        isolate(transformers.BertLMHeadModel(config))  # which is no decoder unless its config says so


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v32", "modernbert"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_both_implementations_and_flat_batches(family, attention):
    flat = {} if family in ENCODERS else {"objective": {"kind": "causal", "flatten": True}}
    model = isolate(model_of(family, attn_implementation=attention))
    assert max(gaps(model, model_of(family), batch_for(family, **flat))) < ROUNDING


@pytest.mark.parametrize("family", ["modernbert", "roberta"])
def test_the_model_gives_the_window_the_positions_and_the_type_of_a_dense_mask(family):
    batch = batch_for(family, objective={"kind": "mlm", "isolate": True})  # this tokenizer knows nothing of the model
    assert gaps(model_of(family), model_of(family), batch)[0] > 0.01
    assert max(gaps(isolate(model_of(family)), model_of(family), batch)) < ROUNDING
    assert isolate(model_of(family, attn_implementation="eager").bfloat16())(**batch).loss.isfinite()


def test_other_calls_are_left_as_they_were(tmp_path):
    plain, isolated = model_of("gemma3_text"), isolate(model_of("gemma3_text"))
    prompts = {
        "input_ids": torch.tensor([[258, 5, 6], [7, 8, 9]]),
        "attention_mask": torch.tensor([[0, 1, 1], [1] * 3]),
    }
    assert isolated.generate(**prompts, max_new_tokens=12).equal(plain.generate(**prompts, max_new_tokens=12))
    batch = batch_for("llama")
    own_mask = {**batch, "attention_mask": torch.zeros(2, 1, 56, 56)}
    assert isolated(**own_mask).logits.equal(plain(**own_mask).logits)
    assert inspect.signature(isolated.forward) == inspect.signature(plain.forward)
    isolated.save_pretrained(tmp_path)
    assert "streampack" not in (tmp_path / "config.json").read_text()
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits.equal(plain(**batch).logits)


def test_a_cache_or_a_mask_of_ones_does_not_undo_it():
    batch = batch_for("llama")
    batch.update(use_cache=True, attention_mask=torch.ones(2, 56))
    assert max(gaps(isolate(model_of("llama")), model_of("llama"), batch)) < ROUNDING


def test_calls_that_would_go_wrong_are_refused():
    model, batch = isolate(model_of("gemma3")), batch_for("gemma3")
    with pytest.raises(ConfigError, match="image"):
        model(**batch_for("gemma3", objective={"kind": "causal", "token_type_ids": True}))
    with pytest.raises(ConfigError, match="no `attention_mask`"):
        model(**batch, attention_mask=batch["position_ids"] > 0)
    with pytest.raises(ConfigError, match="112 tokens"):
        model(**{**batch, **{key: batch[key][:1] for key in ("input_ids", "labels", "position_ids")}})
    model.set_attn_implementation("eager")
    with pytest.raises(ConfigError, match="again"):
        model(**batch)
    assert max(gaps(isolate(model), model_of("gemma3"), batch)) < ROUNDING


def test_what_is_no_model_to_isolate():
    with pytest.raises(ConfigError, match="check_isolation"):
        isolate(torch.nn.Linear(2, 2))
    with pytest.raises(ConfigError, match="meta device"):
        isolate(model_of("llama").to("meta"))


def test_it_leaves_modes_and_random_numbers_alone_and_survives_copying():
    model = model_of("deepseek_v32").train()
    before = torch.get_rng_state()
    assert isolate(model).training and torch.get_rng_state().equal(before)
    torch.save(model, stored := io.BytesIO())
    stored.seek(0)
    for twin in (copy.deepcopy(model), torch.load(stored, weights_only=False)):
        assert max(gaps(twin, model_of("deepseek_v32"), batch_for("llama"))) < ROUNDING
        assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v32"])
@pytest.mark.parametrize("is_isolated_first", [True, False])
def test_lora(family, is_isolated_first):
    def with_lora(model):
        torch.manual_seed(1)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["o_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, lora)

    model = with_lora(isolate(model_of(family))) if is_isolated_first else isolate(with_lora(model_of(family)))
    assert max(gaps(model, with_lora(model_of(family)), batch_for(family))) < ROUNDING


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_gradient_checkpointing(family):
    model = isolate(model_of(family)).train()
    model.activation_checkpointing_enable()
    assert max(gaps(model, model_of(family), batch_for(family))) < ROUNDING


def test_it_compiles_whole_and_not_again_for_each_batch():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = torch.compile(isolate(model_of("gemma3_text")), backend=backend, fullgraph=True)
    batches = list(dataset(TEXTS * 2, seq_len=56, drop_last=True))
    assert len({batch["max_length_q"] for batch in batches}) > 2
    for batch in batches:
        assert max(gaps(model, model_of("gemma3_text"), batch)) < ROUNDING
    assert len(graphs) <= 2  # the second for any number of segments


def test_ddp_and_fsdp_on_two_ranks():
    assert json.loads(torchrun(2, ROOT / "tests/isolated_ranks.py")) == ["ddp", "fsdp, before", "fsdp, after"]


def densely(query, key, value, edges, reach, scale):
    places = torch.arange(len(query))
    numbers = torch.bucketize(places, edges, right=True)
    distances = places[:, None] - places
    may_attend = numbers[:, None] == numbers
    may_attend &= (distances <= reach[0]) | (reach[0] < 0)
    may_attend &= (distances >= -reach[1]) | (reach[1] < 0)
    key, value = (shared.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for shared in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~may_attend, -torch.inf).softmax(-1), value)


def stand_in_for_the_cuda_kernel(*given, **options):
    """Takes only what torch's own function takes, and does what its documentation says."""
    named = inspect.signature(varlen_attn).bind(*given, **options).arguments
    query, key, value, edges = (named[name] for name in ("query", "key", "value", "cu_seq_q"))
    assert edges.dtype == torch.int32 and edges.equal(named["cu_seq_k"])
    assert min(named["max_q"], named["max_k"]) >= edges.diff().max()
    assert query.shape[2] == key.shape[2] == value.shape[2]
    assert named["enable_gqa"] or query.shape[1] == key.shape[1]
    return densely(query, key, value, edges, named["window_size"], named["scale"])


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=5),
    reach=st.sampled_from([(-1, 0), (-1, -1), (0, 0), (3, 0), (11, 0), (2, 2), (9, 9)]),
    key_heads=st.sampled_from([1, 2, 4]),
    value_width=st.sampled_from([4, 8]),
)
def test_both_kernels_equal_a_dense_mask(lengths, reach, key_heads, value_width):
    torch.manual_seed(0)
    shapes = [(4, 8), (key_heads, 8), (key_heads, value_width)]
    tensors = [torch.randn(sum(lengths), *shape) for shape in shapes]
    segments = Segments(torch.tensor([0, *lengths]).cumsum(0).int(), max(lengths))
    expected = densely(*tensors, segments.edges, reach, 0.3)
    with mock.patch.multiple(kernels, varlen_attn=stand_in_for_the_cuda_kernel, _QUERIES_AT_ONCE=7):
        torch.testing.assert_close(kernels.one_by_one(*tensors, segments, Reach(*reach), 0.3, 0.0), expected)
        torch.testing.assert_close(kernels.in_one_call(*tensors, segments, Reach(*reach), 0.3), expected)


def shared_pairs(**options):
    records = [{"prompt": TEXTS[n][:14], "chosen": TEXTS[n + 1][:20], "rejected": TEXTS[n + 2][:20]} for n in range(5)]
    objective = {"kind": "preference", "share_prompt": True, "dense_mask": False, **options}
    return next(iter(dataset(records, seq_len=112, shuffle=False, objective=objective)))


def gaps_of_pairs(model, reference, batch):
    """How far the answers' logits and their gradients are from those of each conversation alone."""
    places = torch.arange(batch["input_ids"].numel()).view_as(batch["input_ids"])
    ids, positions = batch["input_ids"].flatten(), batch["position_ids"].flatten()
    logits, ours, theirs = model(**batch).logits.flatten(0, 1), [], []
    for pair in zip(*batch.by_pair(places), strict=True):
        prompt = ids[pair[0][0] - positions[pair[0][0]] : pair[0][0]]
        for targets in (answer[answer > 0] for answer in pair):
            ours.append(logits[targets - 1])
            alone = reference(input_ids=torch.cat([prompt, ids[targets]])[None], use_cache=False).logits[0]
            theirs.append(alone[len(prompt) - 1 : -1])
    found = logits_and_gradients(model, torch.cat(ours)), logits_and_gradients(reference, torch.cat(theirs))
    return [float((packed - alone).abs().max() / alone.abs().max()) for packed, alone in zip(*found, strict=True)]


@pytest.mark.parametrize("family", [family for family in DECODERS if outcomes()[family] != "Refused"])
def test_answers_that_share_a_prompt_match_each_conversation_alone_or_are_refused(family):
    model = isolate(model_of(family))
    refused = re.search(r"^\| No `share_prompt` \|.*", (ROOT / "docs/how-to/models.md").read_text(), re.M)[0]
    for batch in (shared_pairs(), shared_pairs(dense_mask=True)):
        if f"`{family}`" in refused:
            with pytest.raises(ConfigError, match="Leave `share_prompt` out"):
                model(**batch)
            continue
        with mock.patch.object(kernels, "one_by_one", wraps=kernels.one_by_one) as by_segment:
            assert max(gaps_of_pairs(model, model_of(family), batch)) < ROUNDING
        assert by_segment.called == (outcomes()[family] == "By segment")


def test_a_shared_prompt_goes_to_the_cuda_kernel_as_torch_takes_it():
    model = isolate(model_of("gemma3_text")).train()
    model.activation_checkpointing_enable()
    kernel = mock.Mock(wraps=stand_in_for_the_cuda_kernel)
    with mock.patch.multiple(kernels, varlen_attn=kernel, flash_dtype=lambda *_: torch.float32):
        assert max(gaps_of_pairs(model, model_of("gemma3_text"), shared_pairs())) < ROUNDING
    assert kernel.called


@pytest.mark.parametrize("dense_mask", [True, False])
def test_a_recurrent_layer_that_keeps_documents_apart_still_cannot_share_a_prompt(dense_mask):
    def running_sum(_, given, named):
        positions, hidden = named["position_ids"][..., None], given[0]
        sums = hidden.cumsum(1)
        starts = torch.arange(hidden.shape[1])[:, None].where(positions == 0, 0).cummax(1).values
        return (sums - (sums - hidden).gather(1, starts.expand_as(hidden)),), named

    model = model_of("llama")
    model.model.layers[0].register_forward_pre_hook(running_sum, with_kwargs=True)
    isolate(model)(**shared_pairs(share_prompt=False, dense_mask=True))
    with pytest.raises(ConfigError, match="see the chosen one"):
        model(**shared_pairs(dense_mask=dense_mask))


def with_trainer(model, data, folder, **options):
    arguments = transformers.TrainingArguments(folder, max_steps=1, report_to=[], use_cpu=True, save_strategy="no")
    Trainer(model, arguments, train_dataset=data, **options).train()


def evaluated_by_trainer(model, data, folder, **options):
    Trainer(model, transformers.TrainingArguments(folder, report_to=[], use_cpu=True), **options).evaluate(data)


def with_lightning(model, data, folder, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module = DataModule(lambda split: data if split == "train" else None, **options)
    lightning.Trainer(max_steps=1, accelerator="cpu", **quiet).fit(Module(), datamodule=module)


@pytest.mark.parametrize("run", [with_trainer, evaluated_by_trainer, with_lightning])
def test_trainers_isolate_the_model_or_stop(tmp_path, run):
    run(model := model_of("deepseek_v32"), dataset(TEXTS), tmp_path)
    assert model.streampack_fit.is_flat
    with pytest.raises(ConfigError, match="BloomForCausalLM lets packed documents see each other"):
        run(model_of("bloom"), dataset(TEXTS), tmp_path)
    run(model_of("bloom"), dataset(TEXTS, packing="none"), tmp_path)
    run(model_of("bloom"), dataset(TEXTS, objective={"kind": "causal", "isolate": False}), tmp_path)
    run(model_of("bloom"), dataset(TEXTS), tmp_path, isolate=False)
