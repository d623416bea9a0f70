"""The places where the plugin relies on vLLM's internals, checked before it uses them."""

import functools

import vllm

from atom_backend.serving.engine import Engine

VLLM = Engine("vLLM", lambda: vllm.__version__, tested_releases=("0.36", "0.35"))
require = VLLM.require

_MLA = "vllm.model_executor.layers.attention.mla_attention"
_PREFILL = "vllm.v1.attention.backends.mla.prefill.base"
_MERGE = "output prefix_output prefix_lse suffix_output suffix_lse output_lse prefill_tokens_with_context output_scale"

# What we override or replace, with its exact parameters: one that we do not know may change the meaning.
_REPLACED = {
    f"{_MLA}:MLACommonImpl.forward_mqa": "self q kv_c_and_k_pe_cache attn_metadata layer",
    f"{_MLA}:MLACommonImpl.reserve_workspace": "self",
    f"{_MLA}:MLACommonImpl.forward_mha": (
        "self q kv_c_normed k_pe kv_c_and_k_pe_cache attn_metadata k_scale output output_scale"
    ),
    f"{_MLA}:MLACommonMetadataBuilder._build_decode": (
        "self block_table_tensor seq_lens_device max_seq_len query_start_loc_cpu query_start_loc_device"
        " num_decode_tokens max_query_len dcp_tot_seq_lens_device"
    ),
    f"{_MLA}:MLACommonMetadataBuilder.update_draft_decode_metadata": "self metadata",
    f"{_PREFILL}:MLAPrefillBackend.run_prefill_new_tokens": "self q k v return_softmax_lse out output_scale",
    f"{_PREFILL}:MLAPrefillBackend.run_prefill_context_chunk": "self chunk q k v out",
    "vllm.v1.attention.ops.merge_attn_states:merge_attn_states": _MERGE,
}

# What we call, build or read, with the parameters or fields that we use.
_USED = {
    f"{_MLA}:merge_attn_states": _MERGE,
    f"{_MLA}:_get_kv_b_proj_input_dtype": "kv_b_proj use_fp8_prefill",
    f"{_MLA}:MLACommonImpl._concat_k_nope_k_pe": "k_nope k_pe",
    f"{_MLA}:MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size": "vllm_config",
    f"{_MLA}:MLACommonMetadata": "causal decode prefill",
    f"{_MLA}:MLACommonDecodeMetadata": "block_table seq_lens dcp_tot_seq_lens",
    f"{_MLA}:MLACommonPrefillMetadata": "block_table query_start_loc max_query_len chunked_context prefill_backend",
    f"{_MLA}:MLACommonPrefillMetadata.ChunkedContextMetadata": "workspace chunks",
    f"{_MLA}:MLACommonPrefillMetadata.ContextChunk": (
        "request_slice token_slice num_context_tokens query_start_loc max_query_len cu_seq_lens starts token_to_seq"
    ),
    "vllm._custom_ops:gather_and_maybe_dequant_cache": (
        "src_cache dst block_table cu_seq_lens token_to_seq num_tokens kv_cache_dtype scale seq_starts"
    ),
    "vllm.v1.attention.backend:max_decode_query_len": "vllm_config",
    "vllm.v1.worker.ubatching:dbo_current_ubatch_id": "",
}

# The same two kinds for the sparse models, checked only when such a model is served.
_TOPK = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"
_V32 = "vllm.model_executor.layers.attention.sparse_mla_attention"
_V4 = "vllm.models.deepseek_v4"
_TOPK_REPLACED = {
    f"{_TOPK}.forward": "self logits seq_lens next_n topk_indices topk_tokens max_seq_len",
    f"{_TOPK}.forward_prefill": "self logits row_starts row_ends topk_indices topk_tokens",
}
_SPARSE_REPLACED = {
    "V3.2": {
        f"{_V32}:SparseMLACommonImpl._forward_mqa_kernel": (
            "self q kv_cache topk_indices valid_counts layer block_size is_decode"
        ),
        f"{_V32}:SparseMLACommonMetadataBuilder.update_draft_decode_metadata": "self metadata",
    },
    "V4": {
        f"{_V4}.nvidia.flashmla:DeepseekV4FlashMLAAttention.forward_mqa": "self q kv positions output",
        f"{_V4}.nvidia.flashmla:DeepseekV4FlashMLAAttention.get_padded_num_q_heads": "num_heads",
        f"{_V4}.sparse_mla:DeepseekV4FlashMLAMetadataBuilder._build_c128a_metadata": "self cm req_id_per_token",
    },
}
_SPARSE_USED = {
    "V3.2": {
        f"{_V32}:SparseMLACommonMetadata": "num_decode_tokens query_start_loc req_id_per_token shardq",
        "vllm.v1.attention.backends.mla.sparse_utils:flat_kv_row_view": "kv_cache block_size",
        "vllm.v1.attention.backends.mla.sparse_utils:align_blocks_to_rows": "spec",
        "vllm.v1.attention.ops.metadata:compute_token_to_req_indices": (
            "query_start_loc out num_mapped_tokens num_tokens"
        ),
    },
    "V4": {
        f"{_V4}.common.ops:compute_global_topk_indices_and_lens": (
            "topk_indices token_to_req_indices block_table block_size is_valid_token"
        ),
        f"{_V4}.sparse_mla:build_c128a_topk_metadata": (
            "positions compress_ratio num_decode_tokens token_to_req_indices block_table block_size slot_mapping"
            " global_decode_buffer decode_lens_buffer prefill_buffer max_compressed_tokens"
        ),
        f"{_V4}.sparse_mla:DeepseekV4FlashMLAMetadata": (
            "block_table block_size c128a_global_decode_topk_indices c128a_decode_topk_lens"
        ),
        "vllm.v1.attention.backends.mla.sparse_swa:DeepseekSparseSWAMetadata": (
            "num_decode_tokens num_prefill_tokens is_valid_token token_to_req_indices"
            " decode_swa_indices decode_swa_lens prefill_swa_indices prefill_swa_lens"
        ),
    },
}


def check_sparse(family: str) -> None:
    VLLM.require_all(_TOPK_REPLACED | _SPARSE_REPLACED[family], _SPARSE_USED[family])


@functools.cache
def check_all() -> None:
    VLLM.check(_REPLACED, _USED)
