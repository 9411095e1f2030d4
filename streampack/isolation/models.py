"""Find the cheapest form in which a transformers model keeps documents apart, by trying each on a probe."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from streampack.errors import ConfigError
from streampack.isolation.attention import PREFIX, REPLACEABLE
from streampack.isolation.backbone import ThroughModel
from streampack.isolation.check import evaluating
from streampack.isolation.fit import Fit, forward_fitted
from streampack.isolation.probe import Probe

_WINDOWS = ("sliding_window", "attention_chunk_size", "local_attention")  # settings that a dense mask would override
_SPANS = (*_WINDOWS, "window_size")  # likewise, or that a model counts in columns and not in positions
_REMEDIES = (
    'Give it one document a row with `packing: "none"`, or accept that documents see each other with the '
    "objective's `isolate: false`. A model with recurrent layers may only lack its kernels: install those that it "
    "names, such as flash-linear-attention, mamba-ssm or causal-conv1d, and move it to the GPU first."
)


def isolate[Model: torch.nn.Module](model: Model) -> Model:
    """Make a transformers model keep packed documents apart at the least cost, or raise ConfigError with the remedy.

    The model is changed in place, and returned. It may be wrapped for LoRA, DDP, FSDP or `torch.compile`, before or
    after. It runs a short batch, so call this on every rank, once the weights are on their device.
    """
    if not isolate_all(model):
        raise ConfigError(
            f"`isolate` takes a transformers model of text, and {type(model).__name__} is none and holds none. "
            "A model of your own reads the batch's boundaries itself: try it with `check_isolation`."
        )
    return model


def isolate_all(module: torch.nn.Module) -> int:
    """Isolate each transformers model that a module is or holds, and return their number."""
    found = list(_text_models_in(module))
    for inner in found:
        _isolate(inner, _runnable(module, inner))
    return len(found)


def backbone_of(model: torch.nn.Module) -> Any:
    """Return the part of a transformers model, however it is wrapped, that gives its hidden states."""
    return next(_text_models_in(model)).base_model


def isolate_backbone(model: torch.nn.Module) -> None:
    """Isolate a decoder below its head, which may pool the tokens or call the backbone in a way of its own."""
    backbone = backbone_of(model)
    runnable = _runnable(model, backbone)
    _isolate(backbone, runnable if runnable is backbone else ThroughModel(runnable, backbone), is_decoder=True)


def _isolate(inner: Any, runnable: torch.nn.Module, is_decoder: bool = False) -> None:
    config = inner.config.get_text_config()
    fit = getattr(inner, "streampack_fit", None)
    if fit and fit.implementation == config._attn_implementation:
        return
    if inner.device.type == "meta":
        raise ConfigError("`isolate` runs the model, whose weights are on the meta device: load them first")
    if inner.config.is_encoder_decoder:
        raise ConfigError(f"{type(inner).__name__} has an encoder and a decoder, which cannot be packed. {_REMEDIES}")
    if not hasattr(inner, "streampack_fit"):  # not a hook, since PEFT calls `forward` directly
        inner.forward = update_wrapper(partial(forward_fitted, inner, inner.forward), inner.forward)
    implementation, inner.streampack_fit = config._attn_implementation, None
    try:
        with evaluating(runnable):
            _find_fit(runnable, inner, is_decoder or _is_causal(inner))
    except BaseException:
        config._attn_implementation_internal, inner.streampack_fit = implementation, None
        raise


def _text_models_in(module: torch.nn.Module) -> Iterator[Any]:
    """Yield the outermost transformers models that take token ids, among a module and all that it holds."""
    if isinstance(module, PreTrainedModel):
        if module.main_input_name == "input_ids":
            yield module
        return
    for child in module.children():
        yield from _text_models_in(child)


def _runnable(model: Any, inner: Any) -> Any:
    """Return what to call. FSDP gathers weights in its root's call; no other wrapper has a part in a probe."""
    while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
        (model,) = model.children()
    is_sharded = hasattr(type(model), "reshard") or hasattr(type(model), "summon_full_params")
    return model if is_sharded else inner


def _is_causal(model: Any) -> bool:
    is_causal = model.can_generate() or any(getattr(module, "is_causal", False) for module in model.modules())
    return is_causal and getattr(model.config.get_text_config(), "is_causal", True)


def _find_fit(call: Any, model: Any, is_causal: bool) -> None:
    """Leave the model with the first fit that passes the probe."""
    config = model.config.get_text_config()
    own = Fit(config._attn_implementation.removeprefix(PREFIX), is_causal, _first_position(model))
    probe = Probe(call, model, is_causal)
    faults: dict[Fit, str | Exception] = {}
    for fit in _fits(model, own):
        config._attn_implementation_internal, model.streampack_fit = fit.implementation, fit
        fault = _tried(probe.fault)
        if fault is None:
            model.streampack_fit = replace(fit, branch_fault=_branch_fault(config, fit, probe))
            return
        faults[fit] = fault
    found = faults[own]
    if isinstance(found, Exception):
        raise ConfigError(f"{type(model).__name__} cannot take a packed batch ({found}). {_REMEDIES}") from found
    raise ConfigError(f"{type(model).__name__} {found}. {_REMEDIES}")


def _tried(find_fault: Callable[[], str | None]) -> str | Exception | None:
    try:
        return find_fault()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each family refuses a form in its own way
        return error


def _branch_fault(config: Any, fit: Fit, probe: Probe) -> str | None:
    """Say why a model cannot take pairs that share their prompts. The probe is too short to show a window."""
    if not fit.is_causal:
        return "it is no decoder"
    if fit.implementation.removeprefix(PREFIX) not in REPLACEABLE:
        return f'it runs {fit.implementation}, and was not loaded with attn_implementation="sdpa"'
    if getattr(config, "index_topk", None):
        return "its sparse attention would choose keys among those of both answers"
    if not fit.implementation.startswith(PREFIX) and any(getattr(config, name, None) for name in _SPANS):
        return "its window of attention does not go by position"
    fault = _tried(probe.branch_fault)
    if isinstance(fault, Exception):
        return str(fault) or repr(fault)
    return fault and f"it {fault}"


def _first_position(model: Any) -> int:
    """Find a model's first position id. RoBERTa and its kin keep one for padding, and count on from there."""
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(module.padding_idx) + 1
    return 0


def _fits(model: Any, own: Fit) -> Iterator[Fit]:
    """Yield the forms to try, from the cheapest to the dearest."""
    config = model.config.get_text_config()
    fits = [own]
    if own.implementation in REPLACEABLE and model._can_set_attn_implementation() and not config.output_attentions:
        fits.insert(0, replace(own, implementation=PREFIX + own.implementation))
    if not any(getattr(config, name, None) for name in _WINDOWS):
        fits.append(replace(own, is_dense=True))
    for fit in fits:
        yield fit
        if not fit.is_dense:
            yield replace(fit, is_flat=True)
            yield replace(fit, has_position_axes=True)
            yield replace(fit, is_flat=True, has_position_axes=True)
