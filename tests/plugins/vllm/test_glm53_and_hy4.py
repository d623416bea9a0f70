"""GLM-5.3-Flash and HY V4 in vLLM's own layers, and what vLLM offers them only under certain backends."""

import sys
from unittest import mock

import pytest
import torch
import vllm
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention

from atom_backend.serving import self_check
from tests.helpers.common import new_builds
from tests.helpers.selection import in_full
from tests.helpers.sparse_models import HY_V4_FLASH
from tests.plugins.vllm import without_gpu
from tests.plugins.vllm.sparse_worker import FlashWorker, MlaWorker, sparse_config
from tests.plugins.vllm.test_self_check import passed
from tests.plugins.vllm.test_sparse_layers import EXACT_CACHE, FP8_CACHE
from tests.plugins.vllm.worker import ON_GPU

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")

SPECIALISED = "vllm.models.glm5next.nvidia.specialized_decode"


def config_of(folder, name, **arguments):
    without_gpu.allow_vision_imports()
    text_only = {"language_model_only": True, "block_size": 256} if name == "glm53" else {}
    return sparse_config(folder, name, {"num_key_value_heads": 2}, **text_only | arguments)


def worker_of(folder, name, cached, **arguments):
    config = config_of(folder, name, **arguments)
    with mock.patch("vllm.models.glm5next.nvidia.sparse_indexer.has_deep_gemm", lambda: True):
        return stepping(MlaWorker(config, cached))


def stepping(worker):
    if not ON_GPU:  # the group maps picks on a second stream
        streams = dict.fromkeys(["side_stream", "physical_topk_ready", "_current_stream"], mock.MagicMock())
        vars(worker.attention.impl.index_group).update(streams)
    worker.cache.builder.reorder_batch_threshold = 2  # so that three tokens are a prefill
    return worker


@pytest.mark.parametrize(
    ("name", "cache", "allowed", "short_prompts"),
    [
        ("glm53", "auto", EXACT_CACHE, "DENSE_MHA"),
        ("glm53", "fp8", FP8_CACHE, "DENSE_MHA"),
        ("glm53", "fp8_ds_mla", FP8_CACHE, "SPARSE_MQA"),
        ("hy4", "auto", EXACT_CACHE, "SPARSE_MQA"),
    ],
)
def test_a_step_attends_to_the_picks_and_builds_nothing(tmp_path, name, cache, allowed, short_prompts):
    worker = worker_of(tmp_path, name, {0: 300, 1: 20}, kv_cache_dtype=cache)
    with new_builds() as built:
        assert worker.step({1: 1, 0: 3}) < allowed
        assert worker.step({0: 1, 1: 3}) < allowed
    assert worker.metadata.prefill.route.name == short_prompts
    assert not built


def test_a_sharded_prefill_of_hy4_takes_every_ranks_sinks(tmp_path):
    worker = worker_of(tmp_path, "hy4", {})
    impl, sinks = worker.attention.impl, worker.sinks
    impl.use_shardq, two_ranks = (
        True,
        mock.Mock(device=sinks.device, all_gather=lambda own, dim: torch.cat([own, -own])),
    )
    with mock.patch("vllm.models.hy_v4.common.sinks.get_tp_group", return_value=two_ranks):
        impl.process_weights_after_loading(torch.bfloat16)
    assert impl.sink_for(2) is sinks and torch.equal(impl.sink_for(4), torch.cat([sinks, -sinks]))


@pytest.mark.parametrize(("name", "width", "stored_as"), [("glm53", 512, "fp8_e4m3"), ("hy4", 576, "fp8_ds_mla")])
@pytest.mark.usefixtures("with_flashinfer")
def test_an_fp8_cache_has_the_format_of_the_backend_that_stock_ends_up_on(tmp_path, name, width, stored_as):
    with set_current_vllm_config(config_of(tmp_path, name, kv_cache_dtype="fp8_e4m3")):
        backend = mla_attention.get_attn_backend(width, torch.bfloat16, "fp8_e4m3", use_mla=True, use_sparse=True)
    assert mla_attention._canonicalize_sparse_mla_kv_cache_dtype(backend, "fp8_e4m3") == stored_as


def flash_config(folder, **arguments):
    return sparse_config(folder, "hy4", HY_V4_FLASH | {"architectures": ["HYV4FlashForCausalLM"]}, **arguments)


@pytest.mark.parametrize(("layer", "cache"), [(1, "auto"), in_full(0, "auto"), in_full(1, "fp8"), in_full(0, "fp8")])
def test_hy4_flash_attends_to_its_picks_or_its_window(tmp_path, monkeypatch, layer, cache):
    monkeypatch.setenv("ATOM_SELF_CHECK", "1")
    worker = stepping(FlashWorker(flash_config(tmp_path, kv_cache_dtype=cache), {0: 300, 1: 20}, layer))
    assert worker.attention.attn_backend.get_name() == "ATOM"
    with new_builds() as built:
        assert worker.step({1: 1, 0: 3}) < (FP8_CACHE if cache == "fp8" else EXACT_CACHE)
    assert not built


def test_hy4_flash_pairs_with_the_backend_that_its_layer_names(tmp_path):
    connector = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    worker = FlashWorker(flash_config(tmp_path, kv_transfer_config=connector), {}, 1)
    assert worker.attention.attn_backend.stock_peer.__name__ == "FlashSWABackend"


@pytest.mark.full
def test_hy4_with_vision_has_the_same_layers(tmp_path):
    vision = {"architectures": ["HYV4VLForConditionalGeneration"], "model_type": "hy_v4_vl", "num_key_value_heads": 2}
    without_gpu.allow_vision_imports()
    assert stepping(MlaWorker(sparse_config(tmp_path, "hy4", vision), {0: 300})).step({0: 3}) < EXACT_CACHE


@pytest.mark.parametrize(("name", "checked"), [("glm53", "heads of 512+0,"), ("hy4", "heads of 512+64 with sinks")])
def test_the_self_check_covers_the_layer(tmp_path, monkeypatch, server_log, name, checked):
    monkeypatch.setenv("ATOM_SELF_CHECK", "1")
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "check_prefill", mock.Mock())
    worker_of(tmp_path, name, {})
    assert checked in passed(server_log)["sparse attention"]


@pytest.mark.skipif(vllm.__version__.startswith("0.35."), reason="it has no such stages on Hopper")
def test_glm53_keeps_every_stage_of_the_specialised_decode(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.utils.flashinfer.has_flashinfer_sm90_nope_mla", lambda: True)
    stock = config_of(tmp_path, "glm53", attention_backend=None)
    worker = worker_of(tmp_path, "glm53", {})
    from vllm.models.glm5next.nvidia.specialized_decode.policy import platform_policy

    assert platform_policy(worker.config, {}, strict=True) == platform_policy(stock, {}, strict=True)

    with mock.patch.dict(sys.modules):
        if not ON_GPU:  # the stages' kernels need CuTe
            kernels = "cutedsl.host", "cutedsl.primitives", "mega_moe", "shared_expert", "linear"
            for module in "cutlass", "cutlass.cute", *(f"{SPECIALISED}.{name}" for name in kernels):
                sys.modules[module] = mock.MagicMock()
        from vllm.models.glm5next.nvidia.specialized_decode.dsa_attention import DsaAttentionStage
        from vllm.models.glm5next.nvidia.specialized_decode.kpool import KpoolStage

        assert DsaAttentionStage(worker.layer, set()).split_query
        assert KpoolStage([worker.layer], 8, worker.picks.device).fuse

    packed = config_of(tmp_path, "glm53", kv_cache_dtype="fp8_ds_mla")
    assert not platform_policy(packed, {}, strict=False)["dsa_attn"]
