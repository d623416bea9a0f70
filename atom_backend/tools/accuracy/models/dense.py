"""A small DeepSeek-V3, and its log-probabilities in float32."""

import threading
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, logging

from atom_backend.tools.accuracy.clients import Tokens
from atom_backend.tools.accuracy.models.files import VOCABULARY, write_tokenizer, write_variant


def write_v3(folder: Path, dtype: torch.dtype = torch.bfloat16, heads: int = 16, width: int = 1024) -> None:
    """Two layers and an MTP layer. The subfolders are drafts."""
    write_tokenizer(folder)
    torch.manual_seed(0)
    config = DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=3,
        first_k_dense_replace=3,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=width // 2,
        max_position_embeddings=8448,
        initializer_range=0.05 * (1024 / width) ** 0.5,
        num_nextn_predict_layers=1,
        moe_layer_freq=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )
    weights = DeepseekV3ForCausalLM(config).state_dict()
    weights |= {  # the third layer becomes the MTP module
        "model.layers.2.enorm.weight": torch.ones(width),
        "model.layers.2.hnorm.weight": torch.ones(width),
        "model.layers.2.eh_proj.weight": torch.randn(width, 2 * width) * 0.02,
        "model.layers.2.embed_tokens.weight": weights["model.embed_tokens.weight"],
        "model.layers.2.shared_head.norm.weight": torch.ones(width),
        "model.layers.2.shared_head.head.weight": weights["lm_head.weight"],
    }
    save_file({name: weight.to(dtype, copy=True) for name, weight in weights.items()}, folder / "model.safetensors")
    config.num_hidden_layers, config.dtype = 2, dtype
    config.save_pretrained(folder)

    # The whole model as its own draft: of a draft that calls itself V3, an engine would load only the MTP layer.
    write_variant(folder, "vllm-draft", {"model_type": "deepseek_v2"})
    write_variant(folder, "sglang-draft", {"architectures": ["DeepseekV2ForCausalLM"]})
    # SGLang gives an MTP layer experts, so that draft gets a few, of dummy weights.
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    write_variant(folder, "sglang-mtp", experts | {"moe_intermediate_size": 256})


class Float32Judge:
    """Transformers' own implementation; by default on the GPU, if there is one."""

    def __init__(self, folder: Path, device: torch.device | str | None = None) -> None:
        self._device, self._lock = device or ("cuda" if torch.cuda.is_available() else "cpu"), threading.Lock()
        logging.set_verbosity_error()  # it would list the MTP layer's tensors as unexpected
        logging.disable_progress_bar()
        self._model = DeepseekV3ForCausalLM.from_pretrained(folder, dtype=torch.float32).to(self._device).eval()

    def __call__(self, prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> list[list[float]]:
        return [self._score(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]

    def _score(self, prompt: Tokens, answer: Tokens) -> list[float]:
        with self._lock, torch.no_grad():
            tokens = torch.tensor([prompt + answer[:-1]], device=self._device)
            logits = self._model(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0]
            return list(logits.log_softmax(-1).cpu()[range(len(answer)), answer].tolist())
