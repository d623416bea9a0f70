"""DeepSeek V4.1: vLLM's own Hopper layer, with our attention in decode and prefill.

Its indexer and its builders stay. So do the division of a prefill's scoring among ranks, the decode that scores only
candidates, and the graphs of the metadata, which vLLM records only for builders of those exact classes.
"""

import functools
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.attention import DeepseekV41HopperAttention

from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.serving import scratch
from atom_vllm import device, memory, names, self_check
from atom_vllm.config import admit_sparse_layer
from atom_vllm.contract import CONTRACT
from atom_vllm.topk import choose_topk
from atom_vllm.window import WINDOW_METADATA, attend_window

_V41 = "vllm.models.deepseek_v41"
USED = {
    f"{_V41}.common.ops:compute_global_topk_indices_and_lens": (
        "topk_indices token_to_req_indices block_table block_size is_valid_token"
    ),
    f"{_V41}.sparse_mla:DeepseekV4FlashMLAMetadata": "block_table block_size",
    **WINDOW_METADATA,
}


class AtomV41Attention(DeepseekV41HopperAttention):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        admit_sparse_layer(vllm_config, cache=self.kv_cache_dtype)
        gpu = device.worker_device(vllm_config)
        # From the candidates' source on, any top-k but vLLM's default would make decode score every key.
        if not 0 <= self.candidate_source_layer <= self.layer_id:
            choose_topk(self.indexer, gpu)
        dtype = vllm_config.model_config.dtype
        warm_up_sparse(gpu, heads=self.n_local_heads, dtype=dtype, kv_format="deepseek_v4", sliding=True)
        self_check.check_v4(self, vllm_config)
        scratch.reserve_sparse(
            gpu,
            heads=self.n_local_heads,
            max_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
            picks=self.window_size + (self.topk_indices_buffer.shape[1] if self.compress_ratio else 0),
            kv_format="deepseek_v4",
            lanes=memory.lanes(vllm_config),
        )

    def forward_mqa(self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor) -> None:
        metadata = get_forward_context().attn_metadata
        if metadata is None:  # the memory profile
            output.zero_()
            return
        window, compressed = metadata[self.swa_cache_layer.prefix], None
        tokens = window.num_decode_tokens + window.num_prefill_tokens
        if self.compress_ratio and tokens:  # unlike in V4, 1 is a second cache; it and the picks may be another layer's
            source = metadata[self.compressed_cache_prefix]
            slots, counts = compute_global_topk_indices_and_lens(
                self.topk_indices_buffer[:tokens],
                window.token_to_req_indices,
                source.block_table,
                source.block_size // self.compress_ratio,
                window.is_valid_token,
            )
            compressed = self._compressed_kv_cache(), slots, counts
        attend_window(self, q, output, window, compressed, has_picks=compressed is not None)


@functools.cache
def install() -> None:
    """The model picks its layer's class from a fixed list."""

    def wrap(stock: Any) -> Any:
        def select_layer(vllm_config: Any) -> Any:
            return AtomV41Attention if names.is_chosen(vllm_config.attention_config) else stock(vllm_config)

        return select_layer

    CONTRACT.patch(f"{_V41}.nvidia.model:_select_dsv4_attn_cls", wrap, read_by=f"{_V41}.nvidia.model")
