"""The configs of the small sparse models: what all have, and what each family's record adds."""

from collections.abc import Mapping
from typing import Any

from atom_backend.serving.models import SPARSE_FAMILIES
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
_OUTSIDE_TEXT_CONFIG = ("architectures", "model_type", "torch_dtype", "vision_config", "language_model_only")
CONFIGS: dict[str, dict[str, Any]] = {
    name: {**_COMMON, "architectures": [family.architectures[0]], "model_type": family.model_type, **entries}
    for family in SPARSE_FAMILIES
    for name, entries in family.random_models.items()
}


def as_published(config: Mapping[str, Any]) -> dict[str, Any]:
    """In the layout of the family's own config.json."""
    family = next((each for each in SPARSE_FAMILIES if each.model_type == config["model_type"]), None)
    if family is None or family.text_model_type is None:
        return dict(config)
    outer = {name: value for name, value in config.items() if name in _OUTSIDE_TEXT_CONFIG}
    text = {name: value for name, value in config.items() if name not in outer}
    return outer | {"text_config": text | {"model_type": family.text_model_type, "torch_dtype": config["torch_dtype"]}}
