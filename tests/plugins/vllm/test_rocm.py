"""vLLM's code for AMD's GPUs either reaches atom or is refused by name."""

import importlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.platforms import current_platform

from atom_vllm.backend import AtomBackend
from tests.helpers.sparse_models import write_config
from tests.plugins.vllm.test_selection import select
from tests.plugins.vllm.worker import engine_config, write_model

pytestmark = pytest.mark.usefixtures("one_rank")

KIMI = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 4},
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}


def test_the_rocm_platform_takes_our_backend(model):
    with mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(gcnArchName="gfx942")):
        rocm = importlib.import_module("vllm.platforms.rocm").RocmPlatform
    assert rocm.fp8_dtype() == torch.float8_e4m3fnuz
    config = engine_config(model, max_num_seqs=3)
    with mock.patch.object(current_platform, "get_attn_backend_cls", wraps=rocm.get_attn_backend_cls) as asked:
        assert select(config, head_size=320, kv_cache_dtype="fp8_e4m3") is AtomBackend  # which no other test has cached
    assert asked.called


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "on ROCm, Kimi's layer takes an fp8 cache"),
        ({"additional_config": {"decode_backend": "latency_specialized"}}, "latency_specialized decode runs its own"),
    ],
)
def test_kimis_own_paths_are_refused(tmp_path, arguments, message):
    with mock.patch("atom_backend.serving.config.ServingConfig.on_amd", True), pytest.raises(ValueError, match=message):
        engine_config(write_model(tmp_path, **KIMI), **arguments)


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_sparse_models_are_refused(tmp_path, name):
    amd = mock.patch("atom_vllm.config.current_platform", SimpleNamespace(is_cuda=lambda: False))
    with (
        amd,
        mock.patch("torch.version.hip", "7"),
        pytest.raises(ValueError, match=r"DeepseekV\w+ in layers of its own"),
    ):
        engine_config(write_config(tmp_path, name), dtype="bfloat16", block_size=256)
