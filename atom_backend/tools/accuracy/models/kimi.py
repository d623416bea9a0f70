"""A small Kimi-Linear that computes what a DeepSeek-V3 does, so that either can judge the other.

Before Blackwell no stock backend serves Kimi over an fp8 cache. The subfolder `as-v3` reads the same weights as V3.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from atom_backend.tools.accuracy.models.files import VOCABULARY, write_config, write_tokenizer, write_variant
from atom_backend.tools.accuracy.models.sparse import draw

AS_V3 = "as-v3"

_WIDTH, _LINEAR_HEADS, _LINEAR_HEAD_DIM, _CONVOLVED = 1024, 4, 128, 4
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "first_k_dense_replace": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 8448,
    "rms_norm_eps": 1e-6,
    "dtype": "bfloat16",
}
# Kimi has no rope. At this base, V3's turns only the first few channels by more than 1e-5, and the keys leave those 0.
_ROPE_BASE, _TURNED_CHANNELS = 1e36, 16


def write_kimi(folder: Path) -> None:
    """Two MLA layers, then a linear-attention layer that adds nothing, and which V3 takes for its MTP layer."""
    write_tokenizer(folder)
    torch.manual_seed(0)
    v3 = DeepseekV3Config(
        **_SIZES,
        architectures=["DeepseekV3ForCausalLM"],
        num_hidden_layers=2,
        num_nextn_predict_layers=1,
        initializer_range=0.05,
        rope_parameters={"rope_type": "default", "rope_theta": _ROPE_BASE},
    )
    weights = DeepseekV3ForCausalLM(v3).state_dict()
    for layer in range(v3.num_hidden_layers):
        weights[f"model.layers.{layer}.self_attn.kv_a_proj_with_mqa.weight"][v3.kv_lora_rank :][:_TURNED_CHANNELS] = 0
    weights |= {f"model.layers.2.{name}": weight for name, weight in _idle_linear_layer().items()}
    save_file({name: weight.bfloat16() for name, weight in weights.items()}, folder / "model.safetensors")
    v3.save_pretrained(folder)
    write_variant(folder, AS_V3, {})

    linear = {"num_heads": _LINEAR_HEADS, "head_dim": _LINEAR_HEAD_DIM, "short_conv_kernel_size": _CONVOLVED}
    linear_attn_config = {**linear, "full_attn_layers": [1, 2], "kda_layers": [3]}  # counted from 1
    kimi = {"architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear", "mla_use_nope": True}
    write_config(folder, {**_SIZES, **kimi, "num_hidden_layers": 3, "linear_attn_config": linear_attn_config})


def _idle_linear_layer() -> dict[str, torch.Tensor]:
    inner = _LINEAR_HEADS * _LINEAR_HEAD_DIM
    shapes: dict[str, tuple[int, ...]] = {"b_proj": (_LINEAR_HEADS, _WIDTH), "o_norm": (_LINEAR_HEAD_DIM,)}
    for part in "qkv":
        shapes |= {f"{part}_proj": (inner, _WIDTH), f"{part}_conv1d": (inner, 1, _CONVOLVED)}
    for gate in "fg":
        shapes |= {f"{gate}_a_proj": (_LINEAR_HEAD_DIM, _WIDTH), f"{gate}_b_proj": (inner, _LINEAR_HEAD_DIM)}
    shapes = {f"self_attn.{module}": shape for module, shape in shapes.items()}
    shapes |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (_WIDTH, _WIDTH))
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (_WIDTH,))
    return {f"{module}.weight": draw(f"{module}.weight", shape) for module, shape in shapes.items()} | {
        "self_attn.A_log": torch.zeros(1, 1, _LINEAR_HEADS, 1),
        "self_attn.dt_bias": torch.zeros(inner),
        "self_attn.o_proj.weight": torch.zeros(_WIDTH, inner),
        "mlp.down_proj.weight": torch.zeros(_WIDTH, _WIDTH),
    }
