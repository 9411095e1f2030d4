"""Tiny models of many families, with random weights, and the comparison of a packed batch with its documents alone."""

import torch
import transformers
from helpers import dataset

SIZES = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
COMMON = {**SIZES, "num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": 258}
COMMON |= {"bos_token_id": 256, "eos_token_id": 257}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
SLIDING = {**GROUPED, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 8}
MAMBA = {"num_key_value_heads": 2, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
LINEAR = {**GROUPED, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

DECODERS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 9},
    "mixtral": {**GROUPED, **EXPERTS},
    "qwen3": GROUPED,
    "qwen3_moe": {**GROUPED, **EXPERTS, "moe_intermediate_size": 16},
    "phi3": {"num_key_value_heads": 2},
    "olmo3": SLIDING,
    "smollm3": GROUPED,
    "granite": {"num_key_value_heads": 2, "attention_multiplier": 0.7},
    "cohere2": SLIDING,
    "gemma3_text": SLIDING,
    "gemma4_text": {
        **SLIDING,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 260,
        "hidden_size_per_layer_input": 8,
    },
    "deepseek_v3": LATENT,
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gemma3": {"text_config": SLIDING, "vision_config": {**VISION, "image_size": 16, "patch_size": 4}},
    "qwen2_5_vl": {
        "text_config": {
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
    "gemma2": {**SLIDING, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**SLIDING, **EXPERTS},
    "llama4_text": {**GROUPED, **EXPERTS, "attention_chunk_size": 8, "intermediate_size_mlp": 48},
    "deepseek_v32": {**LATENT, "index_topk": 8, "index_head_dim": 16, "index_n_heads": 16},
    "falcon": {},
    "gptj": {"rotary_dim": 4},
    "mpt": {},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {**MAMBA, **EXPERTS, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 64},
    "bamba": {**MAMBA, "attn_layer_indices": [1]},
    "qwen3_5_text": LINEAR,
    "jamba": {"num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "mamba": {"state_size": 8},
    "bloom": {},
}
ENCODERS = {
    "bert": {},
    "roberta": {},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 256, "sep_token_id": 257},
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 32},
}
TEXTS = [
    "Wind turned the vane.",
    "Ink",
    "Nine boats lay in the harbour all that winter",
    "So.",
    "Bread rose slowly",
] * 3


def model_of(family, **options):
    settings = {**DECODERS, **ENCODERS}[family]
    if "text_config" in settings:
        settings = {**settings, "text_config": {**COMMON, **settings["text_config"]}}
        task = transformers.AutoModelForImageTextToText
    else:
        settings = {**COMMON, **settings}
        task = transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return task.from_config(transformers.AutoConfig.for_model(family, **settings), **options).eval()


def batch_for(family, **settings):
    if family in ENCODERS:
        masked = {"kind": "mlm", "isolate": True, "dense_mask": False, "probability": 0.4}
        settings = {"packing": "greedy", "objective": masked, **settings}
    return next(iter(dataset(TEXTS, **{"seq_len": 56, "shuffle": False, **settings})))


def documents_of(batch):
    """The ids of each segment, but for padding."""
    is_real = ~batch.padding_mask
    numbers = batch.segment_ids + torch.arange(len(is_real), device=is_real.device)[:, None] * is_real.shape[1]
    lengths = numbers[is_real].unique_consecutive(return_counts=True)[1]
    return batch["input_ids"][is_real].split(lengths.tolist())


def logits_and_gradients(model, logits):
    weights = torch.linspace(-1, 1, logits.numel(), device=logits.device).view_as(logits).mul(997).sin()
    model.zero_grad()
    (logits * weights).sum().backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return logits.detach().float(), torch.cat(gradients).float()


def gaps(model, reference, batch):
    """How far the logits and the gradients on a packed batch are from the reference's on each document alone."""
    packed = logits_and_gradients(model, model(**batch).logits[~batch.padding_mask])
    pieces = [reference(input_ids=ids[None], use_cache=False).logits[0] for ids in documents_of(batch)]
    alone = logits_and_gradients(reference, torch.cat(pieces))
    return [float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in zip(packed, alone, strict=True)]
