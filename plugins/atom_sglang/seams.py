"""The places where the plugin relies on SGLang's internals, checked before it uses them."""

import functools

import sglang

from atom_backend._serving.seams import Engine

SGLANG = Engine("SGLang", lambda: sglang.__version__, tested_releases=("1.0", "0.5.23"))

_BACKEND = "sglang.srt.layers.attention.base_attn_backend:AttentionBackend"
_POOLS = "sglang.srt.mem_cache.memory_pool"
_HANDLERS = "sglang.srt.models.deepseek_common.attention_backend_handler"
_BATCH = "sglang.srt.model_executor.forward_batch_info:ForwardBatch"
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
    f"{_HANDLERS}:AttentionBackendRegistry.register": "backend_name handler_func",
    f"{_HANDLERS}:is_in_breakable_cuda_graph": "",
    f"{_HANDLERS}:is_in_tc_piecewise_cuda_graph": "",
    _BATCH: "forward_mode seq_lens req_pool_indices extend_seq_lens extend_seq_lens_cpu extend_prefix_lens_cpu",
    f"{_BATCH}.get_max_chunk_capacity": "",
    "sglang.srt.speculative.eagle_info:EagleVerifyInput": "draft_token_num",
}
_CHUNK_FIELDS = "attn_attend_prefix_cache mha_one_shot mha_return_lse prefix_chunk_cu_seq_lens prefix_chunk_idx"

# The same two kinds for the sparse models, checked only when such a model is served.
_ATTENTION = "sglang.srt.layers.attention"
_V32 = f"{_ATTENTION}.dsa_backend:DeepseekSparseAttn"
_V4 = f"{_ATTENTION}.deepseek_v4_backend:DeepseekV4"
_SPARSE_REPLACED = {
    "V3.2": {
        f"{_V32}Backend._build_topk_v2_plan": "self seqlens_expanded",
        f"{_V32}Backend._forward_fa3": (
            "self q_rope kv_cache v_head_dim q_nope page_table cache_seqlens cu_seqlens_q cu_seqlens_k max_seqlen_q"
            " sm_scale logit_cap page_size"
        ),
        f"{_V32}Backend._forward_standard_mha": "self q k v layer forward_batch metadata",
    },
    "V4": {
        f"{_V4}AttnBackend._use_sparse_prefill": "self forward_batch num_qo_tokens",
        f"{_V4}MultiStepBackend._make_step_backend": "self model_runner step_id",
        f"{_ATTENTION}.dsv4.indexer:topk_transform_flashinfer_fused": (
            "scores seq_lens page_tables out_page_indices page_size out_raw_indices"
        ),
    },
}
_SPARSE_USED = {
    "V3.2": {
        f"{_V32}Backend": "speculative_step_id topk speculative_num_steps seed_dsa_topk_from_draft_extend",
        f"{_V32}MultiStepBackend": "topk speculative_num_steps seed_dsa_topk_from_draft_extend",
        f"{_ATTENTION}.dsa_backend:DSAMetadata": (
            "real_page_table page_size token_to_batch_idx cu_seqlens_q cu_seqlens_k max_seq_len_q"
        ),
        f"{_ATTENTION}.dsa.dsa_topk_backend:DSATopKBackend.topk_transform": (
            "logits lengths topk topk_transform_method attn_metadata row_starts batch_idx_list force_unfused_topk"
        ),
    },
    "V4": {f"{_V4}AttnBackend": "speculative_step_id topk speculative_num_steps"},
}


def check_sparse(family: str) -> None:
    SGLANG.require_all(_SPARSE_REPLACED[family], _SPARSE_USED[family])


@functools.cache
def check_all() -> None:
    for field in _CHUNK_FIELDS.split():
        SGLANG.find(f"{_BATCH}.{field}")
    SGLANG.check(_REPLACED, _USED)
