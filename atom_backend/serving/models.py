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
    architectures: tuple[str, ...]  # the model's own, then those that the engines give its drafts
    sparse: SparseAttention | None = None
    lookalikes: tuple[str, ...] = ()  # model types that take those architectures' names, and have other attention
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
    random_models={"v32": _RANDOM_V32 | {"rope_scaling": _YARN}},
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
DEEPSEEK_V4 = Family(
    "DeepSeek V4",
    "deepseek_v4",
    ("DeepseekV4ForCausalLM", "DeepSeekV4MTPModel", "DeepseekV4ForCausalLMNextN"),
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
    random_models={"v4": _RANDOM_V4, "v4-h64": _RANDOM_V4 | {"num_attention_heads": 64, "o_groups": 8}},
)

FAMILIES = (DEEPSEEK_V3, KIMI_LINEAR, DEEPSEEK_V32, GLM_5, DEEPSEEK_V4)
SPARSE_FAMILIES = tuple(family for family in FAMILIES if family.sparse)


def sparse_family(architecture: str, model_type: str) -> Family | None:
    """Of a model with sparse layers. None if atom does not serve it."""
    for family in SPARSE_FAMILIES:
        if architecture in family.architectures and model_type not in family.lookalikes:
            return family
    return None
