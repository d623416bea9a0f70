"""The fp8 queries and keys of V3.2's indexer before sm_89, where Triton has no fp8 type for vLLM's fused kernels."""

import functools
import inspect
from typing import Any

import torch
from vllm.platforms import current_platform

from atom_vllm.contract import CONTRACT, VLLM

_LAYER = "vllm.models.deepseek_v32.attention"
_PACKER_KEYS = "vllm.v1.attention.ops.common:PackSeqTritonKernel.get_warmup_keys"
_WRITER = "vllm._custom_ops:indexer_k_quant_and_cache"
USED = {
    _WRITER: "k kv_cache slot_mapping quant_block_size kv_cache_dtype",
    f"{_LAYER}:fused_norm_rope": "index_k slot_mapping indexer_slot_mapping indexer_k_cache has_indexer index_k_out",
}
_FP8 = torch.float8_e4m3fn
_LEAST_PEAK = 1e-4  # vLLM's
_signature = functools.cache(inspect.signature)  # each layer asks at every step


def lacks_fp8() -> bool:
    return not current_platform.has_device_capability(89)


@functools.cache
def install() -> None:
    VLLM.require_all({}, USED)
    VLLM.require(f"{_LAYER}:fused_q", list(inspect.signature(prepare_queries).parameters), exactly=True)
    for name, ours in ("fused_norm_rope", write_keys), ("fused_q", lambda _, *args, **kw: prepare_queries(*args, **kw)):
        CONTRACT.patch(f"{_LAYER}:{name}", functools.partial(_without_fp8, ours), read_by=_LAYER)
    CONTRACT.patch(
        _PACKER_KEYS, functools.partial(_without_fp8, _packer_keys), read_by="vllm.model_executor.warmup.jit_warmup"
    )


def _without_fp8(ours: Any, stock: Any) -> Any:
    return lambda *args, **kwargs: ours(stock, *args, **kwargs) if lacks_fp8() else stock(*args, **kwargs)


def _packer_keys(stock: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """vLLM's warm-up would build the kernel that pads fp8 queries for DeepGEMM, which our indexer never calls."""
    return [key for key in stock(*args, **kwargs) if key.dtype != _FP8]


def write_keys(fused: Any, *args: Any, **kwargs: Any) -> Any:
    """The fused kernel leaves the indexer's keys in 16 bits, and vLLM's CUDA writer quantises them."""
    call = _signature(fused).bind(*args, **kwargs).arguments
    if (cache := call.pop("indexer_k_cache", None)) is None or not call.get("has_indexer", True):
        return fused(**call)
    slots = call.get("indexer_slot_mapping")
    keys = call["index_k"].new_empty(call["index_k"].shape)
    q_c = fused(**call | {"index_k_out": keys})
    VLLM.find(_WRITER)(keys, cache, call["slot_mapping"] if slots is None else slots, keys.shape[1], "ue8m0")
    return q_c


def prepare_queries(
    positions: torch.Tensor,
    q_pe: torch.Tensor,
    q_pe_cos_sin_cache: torch.Tensor,
    index_q: Any,
    index_q_cos_sin_cache: Any,
    ql_nope: torch.Tensor,
    q_scale: torch.Tensor,
    index_weights: Any,
    index_weights_softmax_scale: float,
    index_weights_head_scale: float,
    has_indexer: bool = True,
    index_rope_interleave: bool = False,
    quantize_mqa: bool = True,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The indexer's queries in fp8, its weights times their scales, and the rope of attention's queries."""
    assert not quantize_mqa  # which only an fp8 cache asks for
    rope = _rotated(q_pe, q_pe_cos_sin_cache[positions], interleaved=True).to(q_pe.dtype)
    if not has_indexer:
        return q_pe.new_empty((1, 1, 1), dtype=_FP8), q_scale.new_empty(1, 1), rope
    q = _rotated(index_q, index_q_cos_sin_cache[positions], interleaved=index_rope_interleave)
    peaks = torch.linalg.vector_norm(q, torch.inf, dim=2).clamp_(min=_LEAST_PEAK)
    scales = peaks.div_(torch.finfo(_FP8).max).log2_().ceil_().exp2_()
    weights = (index_weights * scales).mul_(index_weights_softmax_scale * index_weights_head_scale)
    return q.div_(scales[..., None]).to(_FP8), weights, rope


def _rotated(x: torch.Tensor, cos_sin: torch.Tensor, *, interleaved: bool) -> torch.Tensor:
    """A float32 copy of [tokens, heads, width]. The rope takes the first columns, as many as `cos_sin` has."""
    out = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    rope, (cos, sin) = out[..., : cos_sin.shape[1]], cos_sin[:, None].float().chunk(2, 2)
    first, second = (rope[..., ::2], rope[..., 1::2]) if interleaved else rope.chunk(2, 2)
    turned = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(turned)
    return out
