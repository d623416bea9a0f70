"""Adapters on `kv_b_proj`, in the expanded form. vLLM itself adds them only in the absorbed form."""

from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather


def adapters_of(layer: Any) -> Any:
    """vLLM's wrapper of the layer's `kv_b_proj`, or None. It wraps the layer's reference, and not the backend's."""
    return layer.kv_b_proj if hasattr(layer.kv_b_proj, "apply_mla_absorbed_kv_b_lora") else None


def add_adapters(adapters: Any, latent: torch.Tensor, expanded: torch.Tensor, tokens: torch.Tensor | slice) -> None:
    """Each row gets the adapter of one of the batch's `tokens`. vLLM's kernels know no rows but the batch's own."""
    a, b = adapters.lora_a_stacked[0][:, 0], adapters.lora_b_stacked[0][:, 0]  # [slots, rank, in], [slots, out, rank]
    if adapters.lora_config.fully_sharded_loras:
        a = tensor_model_parallel_all_gather(a, dim=1)
    slots = adapters.punica_wrapper.token_lora_indices[tokens]  # -1 without an adapter
    shrunk = (latent.to(a.dtype) @ a.flatten(0, 1).T).unflatten(1, a.shape[:2])
    shrunk.masked_fill_((slots[:, None] != torch.arange(len(a), device=a.device))[..., None], 0)
    expanded.addmm_(shrunk.flatten(1).to(expanded.dtype), b.transpose(1, 2).flatten(0, 1).to(expanded.dtype))
