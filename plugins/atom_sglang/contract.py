"""What the plugin calls or reads of SGLang's internals. `CONTRACT` finds what it overrides, assigns and patches."""

import functools

import sglang

from atom_backend.serving.contract import Contract
from atom_backend.serving.engine import Engine

SGLANG = Engine("SGLang", lambda: sglang.__version__, tested_releases=("1.0", "0.5.23"))
CONTRACT = Contract(SGLANG, engine_package="sglang", plugin_package="atom_sglang")

_BACKEND = "sglang.srt.layers.attention.base_attn_backend:AttentionBackend"
_POOLS = "sglang.srt.mem_cache.memory_pool"
_HANDLERS = "sglang.srt.models.deepseek_common.attention_backend_handler"
_EXPANDED = "sglang.srt.models.deepseek_common.attention_forward_methods.forward_mha"
_BATCH = "sglang.srt.model_executor.forward_batch_info:ForwardBatch"
_ZIGZAG = "sglang.srt.layers.cp.zigzag:Zigzag"

# What must keep its exact parameters, though no class of ours overrides it: we rely on its default.
_INHERITED = {
    f"{_BACKEND}.init_forward_metadata": "self forward_batch",
    f"{_BACKEND}.init_forward_metadata_out_graph": "self forward_batch in_capture",
}

# What we call, build or read, with the parameters or fields that we use.
_USED = {
    f"{_POOLS}:KVWriteLoc.for_batch": "forward_batch",
    f"{_POOLS}:MLATokenToKVPool.get_key_buffer": "layer_id",
    f"{_POOLS}:MLATokenToKVPool.set_kv_buffer": "layer loc_info cache_k cache_v",
    f"{_POOLS}:MLATokenToKVPool.set_mla_kv_buffer": "layer loc_info cache_k_nope cache_k_rope",
    "sglang.srt.layers.attention.verify_mask:VerifyMask": "buffer mode max_bs is_read",
    f"{_HANDLERS}:AttentionBackendRegistry.register": "backend_name handler_func",
    f"{_HANDLERS}:is_in_breakable_cuda_graph": "",
    f"{_HANDLERS}:is_in_tc_piecewise_cuda_graph": "",
    _BATCH: "forward_mode seq_lens req_pool_indices extend_seq_lens extend_seq_lens_cpu extend_prefix_lens_cpu",
    "sglang.srt.layers.cp.utils:is_cp_active": "forward_batch",
    f"{_ZIGZAG}CPStrategy.materialize_full_mla_kv": "forward_batch layer k_nope k_rope",
    f"{_ZIGZAG}ContextParallelMetadata": "kv_len_combined_tensor cu_seqlens_q_combined_tensor max_seqlen_q_combined",
    "sglang.srt.layers.dcp.metadata:DecodeContextParallelMetadata": "dcp_kv_buffer dcp_kv_indices dcp_kv_indptr",
    "sglang.srt.model_executor.model_runner:ModelRunner": "draft_attention_backend",
    f"{_BATCH}.get_max_chunk_capacity": "",
    f"{_BATCH}.set_prefix_chunk_idx": "idx",
    f"{_EXPANDED}:DeepseekMHAForwardMixin._get_mla_kv_buffer": "kv_indices dst_dtype forward_batch",
    f"{_EXPANDED}:all_gather_kv_cache_for_mha_chunk_extend": "kv_a k_pe prefix_kv_lens_cpu prefix_starts_cpu",
    "sglang.srt.speculative.eagle_info:EagleVerifyInput": "draft_token_num",
}
_BATCH_FIELDS = (
    "lora_ids attn_attend_prefix_cache mha_one_shot mha_return_lse prefix_chunk_cu_seq_lens prefix_chunk_idx "
    "num_prefix_chunks prefix_chunk_kv_indices prefix_chunk_seq_lens_cpu prefix_chunk_starts_cpu"
)


@functools.cache
def check_all() -> None:
    for field in _BATCH_FIELDS.split():
        SGLANG.find(f"{_BATCH}.{field}")
    CONTRACT.require_read("set_lora", by="sglang.srt.lora.layers")
    for name in "current_attention_backend", "_is_hip", "_get_mla_kv_buffer_rocm":
        CONTRACT.require_read(name, by=_EXPANDED)
    SGLANG.check(_INHERITED, _USED)
