"""The configs of the small DeepSeek V3.2, GLM-5 and DeepSeek V4."""

from typing import Any

from atom_backend.tools.accuracy.models.files import VOCABULARY

_COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "intermediate_size": 512,
    "moe_intermediate_size": 256,
    "moe_layer_freq": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "max_position_embeddings": 81920,
    "torch_dtype": "bfloat16",
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 20480, "beta_fast": 32, "beta_slow": 1}
_V32 = _COMMON | {
    "hidden_size": 1024,
    "first_k_dense_replace": 3,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "index_topk": 2048,
    "scoring_func": "sigmoid",
}
CONFIGS: dict[str, dict[str, Any]] = {
    "v32": _V32 | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "rope_scaling": _YARN},
    "glm": {
        **_V32,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_topk_pattern": "FSF",  # the second layer reuses the first one's picks
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
    },
    "v4": {
        **_COMMON,
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "hidden_size": 4096,
        "intermediate_size": 256,  # transformers takes it for the experts' size
        "first_k_dense_replace": 0,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 2,
        "sliding_window": 128,
        "compress_ratios": [0, 4, 128],
        "compress_rope_theta": 160000,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "num_hash_layers": 0,
        "scoring_func": "sqrtsoftplus",
        "rope_scaling": _YARN,
    },
}
# SGLang pads heads to the 64 that its stock kernels need only under tensor parallelism.
CONFIGS["v4-h64"] = CONFIGS["v4"] | {"num_attention_heads": 64, "o_groups": 8}
