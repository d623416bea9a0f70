"""Draft methods beside sparse targets, and the random checkpoints whose drafts and hybrids the GPU cases load."""

import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.spec_decode.dspark import utils as dspark

from atom_backend.tools.accuracy.models import sparse
from atom_backend.tools.accuracy.models.sparse_configs import CONFIGS
from atom_vllm.attention import AtomAttention
from atom_vllm.models.deepseek_v4 import AtomV4Attention
from tests.helpers.common import new_builds
from tests.plugins.vllm.sparse_worker import SMALL, V4Worker, V32Worker, sparse_config, start_worker
from tests.plugins.vllm.test_selection import select
from tests.plugins.vllm.test_sparse_layers import EXACT_CACHE
from tests.plugins.vllm.worker import DEVICE, ON_GPU, engine_config, write_model

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")

DSPARK = {"method": "dspark", "num_speculative_tokens": 5}
QWEN = {"model_type": "qwen3", "head_dim": 64, "markov_rank": 16, "mask_token_id": 2, "target_layer_ids": [1]}
WITHOUT_MLA = {
    "dspark": QWEN | {"architectures": ["Qwen3DSparkModel"]},
    "dflash": QWEN | {"architectures": ["DFlashDraftModel"]},
    "eagle3": {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "head_dim": 64},
}


def drafts(folder, method, **settings):
    model = {} if method == "ngram" else {"model": write_model(folder / "draft", **WITHOUT_MLA[method])}
    return {"method": method, "num_speculative_tokens": 3, **model, **settings}


def dspark_draft_config(config):
    """What vLLM's own loader builds the draft with."""
    with (
        mock.patch("vllm.model_executor.model_loader.get_model", side_effect=InterruptedError) as load,
        pytest.raises(InterruptedError),
    ):
        dspark.load_dspark_model(None, config)
    return load.call_args.kwargs["vllm_config"]


def build_model(config, **which):
    """To load weights into. On the CPU it lacks its compiled kernels, and so cannot run."""
    with ExitStack() as stack:
        if not ON_GPU:
            stack.enter_context(mock.patch("torch.cuda.Stream"))
            sys.modules.setdefault("vllm.model_executor.kernels.mhc.tilelang_kernels", mock.MagicMock())
            for name in "silu_and_mul", "silu_and_mul_with_clamp":
                stack.enter_context(mock.patch.object(torch.ops._C, name, create=True))
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), DEVICE:
            return initialize_model(config, **which)


def test_v4s_dspark_draft_sees_its_window_and_its_whole_block(tmp_path):
    config = dspark_draft_config(sparse_config(tmp_path, "v4-dspark", speculative_config=dict(DSPARK)))
    worker = V4Worker(config, {0: 300, 1: 7}, layer_index=4)
    assert isinstance(worker.layer, AtomV4Attention)
    with new_builds() as built:
        assert worker.step({0: 5, 1: 5}, causal=False) < EXACT_CACHE
    assert worker.metadata[worker.layer.swa_cache_layer.prefix].decode_swa_lens.tolist() == [133] * 5 + [12] * 5
    assert not built


def test_v4s_dspark_draft_finds_all_its_weights_in_the_random_checkpoint(tmp_path):
    sparse.write_sparse(tmp_path, CONFIGS["v4-dspark"] | SMALL)
    target = sparse_config(tmp_path, "v4-dspark", speculative_config=dict(DSPARK))
    start_worker(target)
    config = dspark_draft_config(target)
    draft = build_model(config, model_config=config.speculative_config.draft_model_config)
    loaded = draft.load_weights(load_file(tmp_path / "model.safetensors").items())
    assert dict(draft.named_parameters()).keys() - loaded == {"model.embed_tokens.weight", "lm_head.weight"}
    model = build_model(target)
    assert dict(model.named_parameters()).keys() <= model.load_weights(
        load_file(tmp_path / "model.safetensors").items()
    )
    assert [type(layer.attn) for layer in draft.model.layers] == [AtomV4Attention] * 2


@pytest.mark.parametrize("method", [*WITHOUT_MLA, "ngram"])
def test_a_sparse_target_verifies_on_atom_and_a_draft_without_mla_gets_vllms_choice(tmp_path, method):
    ours, stock = (
        sparse_config(tmp_path, "glm", speculative_config=drafts(tmp_path, method), attention_backend=backend)
        for backend in ("atom", None)
    )
    assert V32Worker(ours, {0: 200, 1: 3}).step({0: 4, 1: 4}) < EXACT_CACHE
    layer = {"head_size": 64, "dtype": torch.bfloat16, "use_mla": False}
    assert select(ours, **layer) is select(stock, **layer)


def test_a_sparse_target_follows_the_lengths_that_adaptive_verification_leaves_on_the_device(tmp_path):
    adaptive = drafts(tmp_path, "dspark", enable_adaptive_verification=True)
    worker = V32Worker(sparse_config(tmp_path, "glm", speculative_config=adaptive), {0: 200, 1: 3})
    assert worker.cache.builder.get_varlen_cudagraph_max_query_len(worker.config, worker.cache.spec) == 4
    assert worker.step({0: 4, 1: 2}, query_start_loc_cpu=torch.tensor([0, 3, 6], dtype=torch.int32)) < EXACT_CACHE


def test_the_random_kimi_loads_whole_and_its_keys_are_those_that_v3s_rope_leaves_alone(tmp_path, monkeypatch):
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    from atom_backend.tools.accuracy.models import kimi

    monkeypatch.setenv("VLLM_KIMI_K3_GEMM_AR", "0")  # which needs CuTe
    kimi.write_kimi(tmp_path)
    weights, models = load_file(tmp_path / "model.safetensors"), []
    for view in None, str(tmp_path / kimi.AS_V3):
        config = engine_config(
            str(tmp_path), dtype="bfloat16", kv_cache_dtype="fp8", hf_config_path=view, enforce_eager=True
        )
        models.append(model := build_model(config))
        missing = dict(model.named_parameters()).keys() - model.load_weights(weights.items())
        assert all(name.endswith("_scale") for name in missing), missing
    assert [type(model).__name__ for model in models] == ["KimiLinearForCausalLM", "DeepseekV3ForCausalLM"]
    assert isinstance(models[0].model.layers[0].self_attn.impl, AtomAttention)

    rope = models[1].model.layers[0].self_attn.rotary_emb
    assert isinstance(rope, RotaryEmbedding)
    key = weights["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"][512:, :1].T.to(DEVICE)
    torch.testing.assert_close(rope.forward_native(torch.tensor([8447], device=DEVICE), key)[0], key)
