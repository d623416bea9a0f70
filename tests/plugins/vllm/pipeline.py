"""One of two pipeline stages of a small DeepSeek V3, against transformers in float32."""

import torch
from safetensors.torch import load_file
from transformers import AutoModel
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.helpers.common import new_builds
from tests.plugins.vllm.sparse_worker import PagedCache, worst_error
from tests.plugins.vllm.worker import DTYPE, engine_config, join_ranks


@torch.no_grad()
def serve(model, folder, rank):
    torch.ops._C.silu_and_mul = None  # the layer looks it up, and then runs its plain form
    plain = {"compilation_config": {"mode": 0, "custom_ops": ["none"]}, "max_model_len": 1024}
    config = engine_config(model, pipeline_parallel_size=2, **plain)
    join_ranks(config, folder, int(rank), ranks=2)
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE):
        stage = DeepseekV3ForCausalLM(vllm_config=config)
        stage.load_weights(load_file(f"{model}/model.safetensors").items())
        ((name, layer),) = config.compilation_config.static_forward_context.items()
        layer.process_weights_after_loading()
        cache = PagedCache(layer, name, config)
    torch.manual_seed(0)
    tokens, stages = torch.randint(100, (2, 141)), get_pp_group()
    want = AutoModel.from_pretrained(model, dtype=torch.float32)(tokens).last_hidden_state
    for spans in {0: torch.arange(140)}, {0: torch.arange(140, 141), 1: torch.arange(3)}:  # expanded, then absorbed
        requests = [request for request, span in spans.items() for _ in span]
        positions, metadata = torch.cat(list(spans.values())), cache.describe(spans)
        received = None if stages.is_first_rank else IntermediateTensors(stages.recv_tensor_dict())
        context = set_forward_context({name: metadata}, config, slot_mapping={name: metadata.slot_mapping})
        with context, new_builds() as built:
            out = stage(tokens[requests, positions], positions, received)
        assert not built
        if stages.is_first_rank:
            stages.send_tensor_dict(out.tensors)
        else:
            assert worst_error(out, want[requests, positions]) < 0.01
    print("every row is right")
