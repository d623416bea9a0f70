"""Admits a loaded model, and builds every kernel that it can need."""

import dataclasses
import logging
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from atom_backend.ops.prefill.warmup import warm_up_prefill
from atom_backend.runtime.devices import processor_of
from atom_backend.runtime.platforms import platform_name
from atom_backend.serving import self_check
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.plans import DecodePlans, DecodeShape
from atom_sglang import config
from atom_sglang.contract import CONTRACT, SGLANG
from atom_sglang.support import SUPPORT

logger = logging.getLogger("atom_backend")

# SGLang pads batches beyond its own limit on requests, and a plan's size does not depend on this one.
_MOST_REQUESTS = 1 << 20


def is_absorbed(layer: Any, model: Any) -> bool:
    """An MLA layer has two `RadixAttention`s. This one's keys are the cache's rows; the other's are expanded."""
    widths = model.kv_lora_rank + model.qk_rope_head_dim, model.kv_lora_rank
    return bool(layer.tp_k_head_num == 1 and (layer.qk_head_dim, layer.v_head_dim) == widths)


def device_of(runner: Any) -> torch.device:
    """With its index, as the runner's tensors have it."""
    return torch.empty(0, device=runner.device).device


def attention_layers(runner: Any) -> list[Any]:
    return [module for module in runner.model.modules() if isinstance(module, RadixAttention)]


def _expanded_layer(runner: Any) -> Any:
    return next((layer for layer in attention_layers(runner) if not is_absorbed(layer, runner.model_config)), None)


def check_platform(runner: Any) -> None:
    """Before the weights load. The launcher has no device, so it could not tell AMD's GPUs apart."""
    if (processor := processor_of(device_of(runner))).backend != "interpreter":
        serving = config.describe(runner.server_args, runner.model_config)
        SUPPORT.check(dataclasses.replace(serving, platform=platform_name(processor)))


def describe_loaded(runner: Any) -> ServingConfig:
    """Refuses a model that we cannot serve. Needs no cache."""
    serving = config.describe(runner.server_args, runner.model_config)
    layers = attention_layers(runner)
    serving = dataclasses.replace(
        serving,
        sliding_window=any(layer.sliding_window_size > 0 for layer in layers),
        sinks=any(map(config.has_sinks, runner.model.modules())),
        cache=_cache_name(runner),
    )
    if (expanded := _expanded_layer(runner)) is not None:
        serving = dataclasses.replace(serving, qk_dim=expanded.qk_head_dim, v_dim=expanded.v_head_dim)
    SUPPORT.admit(serving, processor_of(device_of(runner)))
    return serving


def drop_kv_scales(runner: Any) -> None:
    """atom keeps the cache unscaled, so a backend that shares it must not apply the checkpoint's scales."""
    scaled = [layer for layer in attention_layers(runner) if {layer.k_scale_float, layer.v_scale_float} - {None, 1.0}]
    for layer in scaled:
        for name in "k_scale", "v_scale":
            getattr(layer, name).data.fill_(1.0)
            CONTRACT.assign(layer, f"{name}_float", 1.0, read_by="sglang.srt.layers.attention.triton_backend")
    if scaled:
        logger.warning("the checkpoint's KV scales are not used: atom keeps the cache unscaled")


def decode_shapes(runner: Any, serving: ServingConfig) -> list[DecodeShape]:
    """The widest first. With decode context parallelism, a third `RadixAttention` takes every rank's heads."""
    absorbed = {layer.tp_q_head_num for layer in attention_layers(runner) if is_absorbed(layer, runner.model_config)}
    return [_decode_shape(runner, serving, heads) for heads in sorted(absorbed or {1}, reverse=True)]


def _decode_shape(runner: Any, serving: ServingConfig, heads: int) -> DecodeShape:
    return DecodeShape(
        max_requests=_MOST_REQUESTS,
        max_query_len=2**30 // heads,  # in a prefill graph, a prompt of any length is absorbed
        usual_query_len=serving.flags["--speculative-num-draft-tokens"] or 1,
        heads=heads,
        kv_lora_rank=serving.kv_lora_rank,
        rope_dim=serving.rope_dim,
        dtype=serving.dtype,
        kv_dtype=runner.kv_cache_dtype,
        batch_invariant=serving.batch_invariant,
        device=device_of(runner),
        prefix_caching=not serving.flags["--disable-radix-cache"],
    )


def prepare(runner: Any) -> tuple[DecodePlans, DecodePlans]:
    """The plans for decode steps, and those for prompts."""
    serving, device = describe_loaded(runner), device_of(runner)
    plans = [DecodePlans(shape) for shape in decode_shapes(runner, serving)]
    for each in plans:
        each.warm_up()
    prefills = serving.our_prefill or serving.is_draft  # a draft may prefill on its decode backend
    if prefills and _expanded_layer(runner) is not None:
        sizes = {"qk_dim": serving.qk_dim, "rope_dim": serving.rope_dim, "v_dim": serving.v_dim}
        warm_up_prefill(**sizes, dtype=serving.dtype, device=device)
        self_check.check_prefill(SGLANG, **sizes, dtype=serving.dtype, device=device)
    return plans[0], plans[-1]


def _cache_name(runner: Any) -> str:
    """A checkpoint can make `auto` mean fp8, and a draft can have a cache dtype of its own."""
    name = str(runner.kv_cache_dtype).removeprefix("torch.")
    return {"float8_e4m3fn": "fp8_e4m3", "float8_e4m3fnuz": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}.get(name, name)
