"""What the plugin calls or reads of vLLM's internals. `CONTRACT` finds what it overrides, assigns and patches."""

import functools

import vllm

from atom_backend.serving.contract import Contract
from atom_backend.serving.engine import Engine

VLLM = Engine("vLLM", lambda: vllm.__version__, tested_releases=("0.36", "0.35"))
CONTRACT = Contract(VLLM, engine_package="vllm", plugin_package="atom_vllm")

_MLA = "vllm.model_executor.layers.attention.mla_attention"

# What we call, build or read, with the parameters or fields that we use.
_USED = {
    f"{_MLA}:_get_kv_b_proj_input_dtype": "kv_b_proj use_fp8_prefill",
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
    "vllm._custom_ops:cp_gather_and_upconvert_fp8_kv_cache": (
        "src_cache dst block_table workspace_starts batch_size seq_starts"
    ),
    "vllm.v1.attention.backend:max_decode_query_len": "vllm_config",
    "vllm.v1.worker.ubatching:dbo_current_ubatch_id": "",
}


@functools.cache
def check_all() -> None:
    VLLM.check({}, _USED)
