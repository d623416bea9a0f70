"""What one of eight GPUs holds of DeepSeek V3 or V3.2, cut to a few layers. The engine makes up the weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from atom_backend.tools.accuracy.models.files import VOCABULARY, write_config, write_tokenizer
from atom_backend.tools.launch_command import BadCommand, LaunchCommand

RANK = "rank:"
LAYERS = 16  # with fewer, the host sets the pace of decode

_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_size": 7168,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163_840,
    "rope_theta": 10_000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "first_k_dense_replace": 0,
    "intermediate_size": 2304,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 128,  # in bf16, the bytes of a rank's 256 in fp8
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,  # with another and no bias, vLLM would route in bf16, where all scores tie
}
CONFIGS: dict[str, dict[str, Any]] = {
    "v3": _V3,
    "v32": {
        **_V3,
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
}
# A dummy routing bias outweighs dummy logits, and would send every token to the same eight experts.
# In vLLM the router therefore has no bias. SGLang keeps V3's router, and is told to draw the experts.
_ROUTERS: dict[str, dict[str, Any]] = {
    "vllm": {"topk_method": "greedy", "scoring_func": "softmax", "n_group": 1, "topk_group": 1},
    "sglang": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "n_group": 8, "topk_group": 4},
}
_ENVIRONMENTS = {"vllm": {}, "sglang": {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"}}
_CHUNK_FLAGS = {"vllm": "--max-num-batched-tokens", "sglang": "--chunked-prefill-size"}
_PACKED_CACHES = {"vllm": "fp8_ds_mla", "sglang": "fp8_e4m3"}


def rank_name(command: LaunchCommand) -> str | None:
    if not command.model.lower().startswith(RANK):
        return None
    if (name := command.model[len(RANK) :].lower().replace(".", "")) not in CONFIGS:
        raise BadCommand(f"the rank-shaped models are {' and '.join(RANK + name for name in CONFIGS)}")
    return name


def with_rank_settings(command: LaunchCommand, name: str) -> LaunchCommand:
    """The command's own settings win."""
    flags = {"--load-format": "dummy", _CHUNK_FLAGS[command.engine]: "8192"}
    flags |= {"--kv-cache-dtype": _PACKED_CACHES[command.engine]} if name == "v32" else {}
    return replace(command.with_defaults(flags), environment={**_ENVIRONMENTS[command.engine], **command.environment})


def write_rank_model(folder: Path, name: str, engine: str, layers: int) -> Path:
    write_config(folder, CONFIGS[name] | _ROUTERS[engine] | {"num_hidden_layers": layers})
    write_tokenizer(folder)
    return folder
