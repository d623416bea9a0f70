"""The places where the plugin relies on SGLang's internals, checked before it uses them."""

import functools

import sglang

from atom_backend._serving.seams import Engine

SGLANG = Engine("SGLang", lambda: sglang.__version__, tested_releases=("1.0", "0.5.23"))

_BACKEND = "sglang.srt.layers.attention.base_attn_backend:AttentionBackend"
_POOLS = "sglang.srt.mem_cache.memory_pool"
_FORWARD = "self q k v layer forward_batch save_kv_cache kwargs"

# What we override or replace, with its exact parameters.
_REPLACED = {
    f"{_BACKEND}.init_forward_metadata": "self forward_batch",
    f"{_BACKEND}.init_forward_metadata_in_graph": "self forward_batch",
    f"{_BACKEND}.init_forward_metadata_out_graph": "self forward_batch in_capture",
    f"{_BACKEND}.init_cuda_graph_state": "self max_bs max_num_tokens",
    f"{_BACKEND}.get_cuda_graph_seq_len_fill_value": "self",
    f"{_BACKEND}.shared_read_ends": "self fm",
    f"{_BACKEND}.update_verify_buffers_to_fill_after_draft": "self spec_info cuda_graph_bs",
    f"{_BACKEND}.forward_decode": _FORWARD,
    f"{_BACKEND}.forward_extend": _FORWARD,
    "sglang.srt.layers.attention.merge_state:merge_state": (
        "prefix_output prefix_lse suffix_output suffix_lse output output_lse"
    ),
    "sglang.srt.speculative.draft_utils:DraftBackendFactory._create_backend": (
        "self backend_name backend_map error_template stamps_children"
    ),
}

# What we call, build or read, with the parameters or fields that we use.
_USED = {
    f"{_POOLS}:KVWriteLoc.for_batch": "forward_batch",
    f"{_POOLS}:MLATokenToKVPool.get_key_buffer": "layer_id",
    f"{_POOLS}:MLATokenToKVPool.set_kv_buffer": "layer loc_info cache_k cache_v",
    f"{_POOLS}:MLATokenToKVPool.set_mla_kv_buffer": "layer loc_info cache_k_nope cache_k_rope",
    "sglang.srt.layers.attention.verify_mask:VerifyMask": "buffer mode max_bs is_read",
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch": (
        "forward_mode seq_lens req_pool_indices extend_seq_lens extend_seq_lens_cpu spec_info"
    ),
    "sglang.srt.speculative.eagle_info:EagleVerifyInput": "draft_token_num",
}
_CHUNK_FIELDS = "attn_attend_prefix_cache mha_one_shot mha_return_lse prefix_chunk_cu_seq_lens prefix_chunk_idx"


@functools.cache
def check_all() -> None:
    for field in _CHUNK_FIELDS.split():
        SGLANG.find(f"sglang.srt.model_executor.forward_batch_info:ForwardBatch.{field}")
    SGLANG.check(_REPLACED, _USED)
