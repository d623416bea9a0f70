"""Adapters on `kv_b_proj`, in vLLM's own LoRA layer, against the merged weights."""

from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.utils import from_layer, replace_submodule

from tests.plugins.vllm.worker import DEVICE, DTYPE, STOCK_PREFILL, Worker, engine_config

pytestmark = pytest.mark.usefixtures("one_rank")

RANK, ADAPTERS = 8, [1, 2]


class LoraWorker(Worker):
    """Request `n` has adapter `n % 3`, where 0 is none."""

    def __init__(self, model, **arguments):
        config = engine_config(model, **arguments)
        config.lora_config = LoRAConfig(max_lora_rank=RANK, max_loras=len(ADAPTERS), lora_dtype=DTYPE)
        super().__init__(config)

    def _make_builder(self):
        """As in a server, the layer is wrapped after its weights are loaded and before its builder is made."""
        base, lora_config = self.layer.kv_b_proj, self.config.lora_config
        wrapper = replace_submodule(self.layer, "kv_b_proj", from_layer(base, len(ADAPTERS), lora_config, []))
        self.punica = PunicaWrapperCPU(1024, 8, DEVICE, lora_config=lora_config)  # plain PyTorch, on any device
        wrapper.set_mapping(self.punica)
        self.merged = [base.weight.clone()]
        for slot in range(len(ADAPTERS)):
            a, b = torch.randn(RANK, self.rank) * self.rank**-0.5, torch.randn(len(base.weight), RANK) / 4
            wrapper.set_lora(slot, a, b)
            self.merged.append(base.weight.float() + (b @ a).to(DEVICE))
        return super()._make_builder()

    def step(self, batch):
        tokens = [request % 3 for request, count in batch.items() for _ in range(count)]
        self.punica.update_metadata(LoRAMapping(tokens, [request % 3 for request in batch]), ADAPTERS, 3, 1024)
        return super().step(batch)

    def _plain_attention(self, request, q, causal):
        merged = torch.nn.Linear(1, 1)
        merged.weight.data = self.merged[request % 3]
        with mock.patch.dict(self.layer._modules, kv_b_proj=merged):
            return super()._plain_attention(request, q, causal)


def test_each_request_gets_its_adapter_after_a_context_of_any_length(model):
    """A decode and a short extend; then contexts of no chunk, of three, and two that share one."""
    worker = LoraWorker(model)
    worker.builder.chunked_prefill_workspace_size = 64
    worker.preload({1: 40, 2: 20, 5: 150, 3: 16, 7: 16})
    worker.step({1: 1, 2: 5, 4: 129, 5: 130, 3: 129, 7: 131})
    assert (worker.metadata.num_decodes, worker.metadata.num_prefills) == (2, 4)


def test_beside_another_prefill_backend_adapted_prompts_are_absorbed(model):
    worker = LoraWorker(model, attention_config=STOCK_PREFILL)
    worker.preload({1: 20})
    worker.step({1: 130})
