"""Lets the real vLLM run its CUDA code paths on CPU tensors.

Only the hardware is stood in for: the device queries, as for `explain`, and the few compiled operators that move rows
in and out of the cache. Selection, configuration, builders and layers are vLLM's own.
"""

import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from atom_backend.runtime.devices import H100
from atom_vllm import stand_ins


def install():
    """Call before anything imports vLLM. Changes nothing of vLLM's on a machine with a GPU."""
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    if torch.cuda.is_available():
        return
    stand_ins.install(H100)
    _define_operators()


@contextmanager
def libraries():
    """The layers look for DeepGEMM, FlashMLA and CuTe as they are built. Nothing that these tests run calls them."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            for module in "v4.nvidia.ops.sparse_attn_compress", "v32.nvidia.ops.fused_q":
                unsupported = mock.Mock(is_fused_q_cutedsl_supported=lambda *_, **__: False)
                sys.modules.setdefault(f"vllm.models.deepseek_{module}_cutedsl", unsupported)
            for module in "sparse_mla", "mqa_logits", "topk":
                sys.modules.setdefault(
                    f"vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.{module}", mock.Mock()
                )
            for name, stand_in in {
                "vllm.model_executor.layers.sparse_attn_indexer.has_deep_gemm": lambda: True,
                "vllm.v1.attention.backends.mla.sparse_swa.get_mla_metadata": lambda: (None, None),
                "vllm.platforms.current_platform.is_arch_support_pdl": lambda: False,
                "vllm.v1.attention.backends.mla.index_group.SparseMLAIndexGroup.set_logical_topk_ready": mock.Mock(),
                "torch.cuda.Event": object,
                "torch.cuda.is_current_stream_capturing": lambda: False,
            }.items():
                stack.enter_context(mock.patch(name, stand_in))
        yield


def allow_vision_imports():
    """GLM-5.3-Flash's module imports its processors of images, which need torchvision."""
    for model in "glm4v", "glm5_next", "qwen2_vl":
        for kind in "image", "video":
            sys.modules.setdefault(f"transformers.models.{model}.{kind}_processing_{model}", mock.Mock())


def _rows(cache):
    return cache.view(torch.float8_e4m3fn) if cache.element_size() == 1 else cache


def _write(latent, rope, cache, slots, kv_cache_dtype="auto", scale=None, skip_scale=False):
    rows = torch.cat([latent, rope], -1)[: len(slots)][slots >= 0]
    if kv_cache_dtype == "fp8_ds_mla":
        from atom_backend.ops.sparse.formats import KvFormat, pack

        rows = pack(torch.nn.functional.pad(rows, (0, 576 - rows.shape[1]))[None], KvFormat.DEEPSEEK_V32)[0]
    elif kv_cache_dtype.startswith("fp8"):
        rows = (rows.float() / scale).to(torch.float8_e4m3fn).view(cache.dtype)
    slots = slots[slots >= 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def _write_index_keys(keys, cache, slots, group, scale_format):
    assert (group, scale_format) == (128, "ue8m0") and keys.is_contiguous()
    keys, slots, size = keys[: len(slots)][slots >= 0].float(), slots[slots >= 0], cache.shape[1]
    scales = (keys.abs().amax(1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    parts = cache.view(torch.uint8).flatten(1).split([size * 128, size * 4], 1)
    for part, values in zip(parts, ((keys / scales).to(torch.float8_e4m3fn), scales), strict=True):
        part.unflatten(1, (size, -1))[slots // size, slots % size] = values.view(torch.uint8)


def _gather(cache, out, table, offsets, token_to_request, tokens, kv_cache_dtype, scale, starts):
    request = token_to_request[:tokens].long()
    position = torch.arange(tokens) - offsets[request] + starts[request]
    rows = _rows(cache).float()[table[request, position // cache.shape[1]].long(), position % cache.shape[1]]
    out[:tokens] = rows * scale if kv_cache_dtype.startswith("fp8") else rows


def _gather_as_stored(cache, out, table, offsets, requests, starts):
    token_to_request = torch.repeat_interleave(offsets.diff())
    _gather(cache, out, table, offsets, token_to_request, len(token_to_request), "auto", None, starts)


def _gather_packed(cache, out, table, offsets, requests, starts, *_):
    from atom_backend.ops.sparse.formats import KvFormat, unpack

    rows = unpack(cache, KvFormat.DEEPSEEK_V32, torch.arange(cache.shape[0] * cache.shape[1])).to(out.dtype)
    _gather_as_stored(rows.unflatten(0, cache.shape[:2]), out, table, offsets, requests, starts)


def _kimi_keys(k_nope, rope, out):
    out.copy_(torch.cat([k_nope, rope[:, None].expand(-1, k_nope.shape[1], -1)], -1))


def _kimi_prefill(q, k_nope, rope, latent, out, cache, slots, page_size, positions, cos_sin):
    assert positions is None
    _kimi_keys(k_nope, rope, out)
    _write(latent, rope, cache, slots)


def _kimi_decode(q_latent, q_rope, latent, rope, out, cache, slots, page_size, positions, cos_sin):
    assert positions is None
    out.copy_(torch.cat([q_latent, q_rope], -1))
    _write(latent, rope, cache, slots)


def _define_operators():
    torch.ops._C_cache_ops.concat_and_cache_mla = _write
    torch.ops._C_cache_ops.indexer_k_quant_and_cache = _write_index_keys
    torch.ops._C_cache_ops.gather_and_maybe_dequant_cache = _gather
    torch.ops._C_cache_ops.cp_gather_cache = _gather_as_stored
    torch.ops._C_cache_ops.cp_gather_and_upconvert_fp8_kv_cache = _gather_packed
    torch.ops._C.fused_kimi_k3_mla_kv_concat = _kimi_keys
    torch.ops._C.fused_kimi_k3_mla_key_concat_kv_cache_insert = _kimi_prefill
    torch.ops._C.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert = _kimi_decode
