"""A record for each family of models. The support check, warm-up, the random models and docs/support.md read them.

"Adding a model" in CONTRIBUTING.md lists what a new sparse model needs besides its record.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SparseAttention:
    module: str  # its name in each plugin's `models` package
    packed_format: str  # the `kv_format` of its packed fp8 cache
    always_packed: bool = False  # it has no 16-bit cache
    expands_short_prompts: bool = True  # a prompt so short that top-k keeps every key takes the expanded form
    shards_queries: bool = True  # a rank may attend its share of a prefill with every rank's heads
    window: int = 0  # the latest tokens, which every query attends to beside its picks
    unindexed_ratio: int = 0  # of a compressed cache whose every entry a query attends to


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    model_type: str
    architectures: tuple[str, ...]  # the model's own, then those of its drafts and of its form with vision
    sparse: SparseAttention | None = None
    lookalikes: tuple[str, ...] = ()  # model types that take those architectures' names, and have other attention
    text_model_type: str | None = None  # where its config.json keeps the sizes under `text_config`
    our_indexer: bool = False  # whether the plugins can score its keys with `index_topk`
    # For the accuracy cases' `random:NAME`: what its config.json adds to the entries that all sparse ones have.
    random_models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


# A dense model needs no record: any whose sizes the kernels take is served as this one is.
DEEPSEEK_V3 = Family("DeepSeek V3", "deepseek_v3", ("DeepseekV3ForCausalLM",))
KIMI_LINEAR = Family("Kimi-Linear", "kimi_linear", ("KimiLinearForCausalLM",))

_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 20480, "beta_fast": 32, "beta_slow": 1}
_RANDOM_V32 = {
    "hidden_size": 1024,
    "first_k_dense_replace": 3,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "index_topk": 2048,
    "scoring_func": "sigmoid",
}
DEEPSEEK_V32 = Family(
    "DeepSeek V3.2",
    "deepseek_v32",
    ("DeepseekV32ForCausalLM", "DeepseekV32MTPModel", "DeepseekV3ForCausalLMNextN"),
    SparseAttention("deepseek_v32", packed_format="deepseek_v32"),
    our_indexer=True,
    random_models={
        "v32": _RANDOM_V32 | {"rope_scaling": _YARN},
        "v32-moe": _RANDOM_V32 | {"rope_scaling": _YARN, "first_k_dense_replace": 1},
    },
)

GLM_5 = Family(
    "GLM-5",
    "glm_moe_dsa",
    ("GlmMoeDsaForCausalLM", "GlmMoeDsaForCausalLMNextN"),
    DEEPSEEK_V32.sparse,
    our_indexer=True,
    random_models={
        "glm": {
            **_RANDOM_V32,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "index_n_heads": 32,
            "index_topk_pattern": "FSF",  # the second layer reuses the first one's picks
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        }
    },
)

_RANDOM_V4 = {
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
}
_HEADS_64 = {"num_attention_heads": 64, "o_groups": 8}
_DSPARK = {  # in place of the MTP layer
    "dspark_block_size": 5,
    "dspark_noise_token_id": 2,
    "dspark_target_layer_ids": [2, 3],
    "dspark_markov_rank": 256,
    "n_mtp_layers": 2,  # the draft's stages, which SGLang counts by its target layers
    "num_hidden_layers": 4,  # the fewest that SGLang takes
    "compress_ratios": [0, 4, 128, 0, 0, 0],
}
DEEPSEEK_V4 = Family(
    "DeepSeek V4",
    "deepseek_v4",
    (
        *("DeepseekV4ForCausalLM", "DeepSeekV4MTPModel", "DeepseekV4ForCausalLMNextN"),
        *("DSparkDraftModel", "DeepseekV4ForCausalLMDSpark", "DeepseekV4ForConditionalGeneration"),
    ),
    SparseAttention(
        "deepseek_v4",
        packed_format="deepseek_v4",
        always_packed=True,
        expands_short_prompts=False,
        shards_queries=False,
        window=128,
        unindexed_ratio=128,
    ),
    lookalikes=("deepseek_v41",),
    our_indexer=True,
    # SGLang pads heads to the 64 that its stock kernels need only under tensor parallelism.
    random_models={
        "v4": _RANDOM_V4,
        "v4-h64": _RANDOM_V4 | _HEADS_64,
        "v4-dspark": _RANDOM_V4 | _DSPARK,
        "v4-h64-dspark": _RANDOM_V4 | _HEADS_64 | _DSPARK,
    },
)

DEEPSEEK_V41 = Family(
    "DeepSeek V4.1",
    "deepseek_v41",
    # SGLang gives it V4's names.
    ("DeepseekV41ForCausalLM", "DSparkV41DraftModel", "DeepseekV4ForCausalLM", "DeepseekV4ForCausalLMDSpark"),
    SparseAttention(
        "deepseek_v41",
        packed_format="deepseek_v4",
        always_packed=True,
        expands_short_prompts=False,
        shards_queries=False,
        window=128,
    ),
    lookalikes=("deepseek_v4",),
    text_model_type="deepseek_v41_text",
    random_models={
        "v41": {
            **_RANDOM_V4,
            "hidden_size": 5120,
            "num_attention_heads": 64,
            "o_groups": 8,
            "q_lora_rank": 1280,
            "index_n_heads": 32,
            "num_hidden_layers": 5,
            "num_nextn_predict_layers": 0,
            # The third layer reuses the second's keys and picks. The fifth picks among the fourth's candidates.
            "compress_ratios": [0, 2, 2, 1, 1],
            "kv_source_layer_ids": [1, 3],
            "index_source_layer_ids": [1, 3, 4],
            "candidate_source_layer_id": 3,
            "candidate_topk_blocks": 2048,
            "candidate_block_size": 8,
            "engram_layer_ids": [],
            # vLLM's class of this config has no defaults.
            "hidden_act": "silu",
            "norm_topk_prob": True,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "tie_word_embeddings": False,
        }
    },
)

_RANDOM_WIDE_HEADS = {**_RANDOM_V32, "v_head_dim": 256, "index_n_heads": 32, "pad_token_id": 2, "eos_token_id": 1}
GLM_53_FLASH = Family(
    "GLM-5.3-Flash",
    "glm5_next",
    (
        "Glm5NextForConditionalGeneration",
        "Glm5NextForCausalLM",
        "Glm5NextMTPModel",
        "Glm5NextForConditionalGenerationNextN",
    ),
    SparseAttention("glm5_next", packed_format="deepseek_v32"),
    text_model_type="glm5_next_text",
    random_models={
        "glm53": {
            **_RANDOM_WIDE_HEADS,
            "num_nextn_predict_layers": 0,
            "layer_types": ["deepseek_sparse_attention", "linear_attention", "deepseek_sparse_attention"],
            "linear_num_heads": 8,
            "linear_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "linear_lower_bound": -5.0,
            "qk_nope_head_dim": 256,
            "qk_rope_head_dim": 0,
            "mla_use_nope": True,
            "index_kpool": 4,
            "index_kpool_always_select_tail": True,
            "index_kpool_compress": True,
            "indexer_rope_interleave": True,
            "mhc": False,  # hyper-connections take minutes to compile, and do not touch attention
            "swiglu_limit": 10.0,
            # SGLang builds a vision tower even for text alone. It gets no weights, and never runs.
            "language_model_only": True,
            "vision_config": {
                "depth": 1,
                "hidden_size": 128,
                "num_heads": 2,
                "out_hidden_size": 128,
                "intermediate_size": 128,
                "projection_intermediate_size": 128,
                "swiglu_limit": 10.0,
            },
        }
    },
)

HY_V4 = Family(
    "HY V4",
    "hy_v4",
    ("HYV4ForCausalLM", "HYV4MTPModel", "HYV4ForCausalLMNextN", "HYV4VLForConditionalGeneration"),
    SparseAttention("hy_v4", packed_format="deepseek_v32", expands_short_prompts=False),
    random_models={
        "hy4": {
            **_RANDOM_WIDE_HEADS,
            "num_nextn_predict_layers": 0,
            "bos_token_id": 0,
            "layer_types": ["deepseek_sparse_attention"] * 3,
            "mlp_layer_types": ["dense"] * 3,
            "indexer_types": ["full", "shared", "full"],
            "qk_nope_head_dim": 192,
            "learnable_sink": True,
            "gated_mla": True,
            "gating_type": "elementwise",
            "enable_ihc": True,
            "hc_mult": 4,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000000},
        }
    },
)

HY_V4_FLASH = Family(
    "HY V4 Flash",
    "hy_v4_flash",
    ("HYV4FlashForCausalLM", "HYV4FlashVLForConditionalGeneration", "HYV4FlashForConditionalGeneration"),
    SparseAttention("hy_v4_flash", packed_format="deepseek_v32", expands_short_prompts=False),
)

SPARSE_FAMILIES = (DEEPSEEK_V32, GLM_5, DEEPSEEK_V4, DEEPSEEK_V41, GLM_53_FLASH, HY_V4, HY_V4_FLASH)
FAMILIES = (DEEPSEEK_V3, KIMI_LINEAR, *SPARSE_FAMILIES)


def pools_picked(text_config: Any) -> int:
    """The k of a model's top-k. A pooled indexer has one key for each `index_kpool` tokens."""
    return int(text_config.index_topk // (getattr(text_config, "index_kpool", None) or 1))


def tokens_picked(text_config: Any) -> int:
    """The most that a query attends to: a pooled indexer adds the unfinished pool."""
    return int(text_config.index_topk + (getattr(text_config, "index_kpool", None) or 1) - 1)


def sparse_family(architecture: str, model_type: str) -> Family | None:
    """Of a model with sparse layers. None if atom does not serve it."""
    for family in SPARSE_FAMILIES:
        if architecture in family.architectures and model_type not in family.lookalikes:
            return family
    return None
