"""Our top-k and sparse attention inside vLLM's own layers, over caches that vLLM's own kernels wrote."""

from unittest import mock

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.v1.attention.backends.mla import indexer, sparse_utils

from atom_backend import mla_prefill, sparse_mla
from atom_backend.serving import scratch
from tests.helpers.common import new_builds
from tests.plugins.vllm import without_gpu
from tests.plugins.vllm.sparse_worker import TOPK, V4Worker, V32Worker, sparse_config
from tests.plugins.vllm.worker import DEVICE

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")

EXACT_CACHE, FP8_CACHE = 0.02, 0.09  # the worst head's relative error; the second includes the rounding of the keys


@pytest.mark.parametrize(
    ("name", "cache", "allowed"),
    [("v32", "auto", EXACT_CACHE), ("v32", "fp8_e4m3", FP8_CACHE), ("glm", "fp8", FP8_CACHE)],
)
@pytest.mark.usefixtures("with_flashinfer")
def test_v32_attends_to_the_best_keys_and_builds_nothing_after_start_up(tmp_path, name, cache, allowed):
    prefill = mock.patch("atom_vllm.expanded.mla_prefill", wraps=mla_prefill)
    worker = V32Worker(sparse_config(tmp_path, name, kv_cache_dtype=cache), cached={0: 300, 1: 20})
    worker.cache.builder.reorder_batch_threshold = 2  # so that three tokens are a prefill
    with new_builds() as built, prefill as attend:
        for batch, route in ({1: 1, 0: 3}, "SPARSE_MQA"), ({0: 1, 1: 3}, "DENSE_MHA"):
            assert worker.step(batch) < allowed
            assert worker.metadata.prefill.route.name == route
    assert not built
    assert [type(call.args[1]) for call in attend.call_args_list] == [tuple, tuple]  # the keys stay in two parts


@pytest.mark.parametrize(("cache", "allowed"), [("auto", EXACT_CACHE), ("fp8_ds_mla", FP8_CACHE)])
def test_v32_folds_the_contexts_of_short_prompts_into_their_output(tmp_path, cache, allowed):
    """After a decode come two prompts whose contexts take three chunks, with one between them that has none."""
    worker = V32Worker(sparse_config(tmp_path, "v32", kv_cache_dtype=cache), cached={0: 300, 1: 100, 3: 50})
    worker.cache.builder.reorder_batch_threshold, worker.cache.builder.chunked_prefill_workspace_size = 2, 64
    with new_builds() as built, mock.patch("atom_vllm.prefill.merge_states") as merge:
        assert worker.step({0: 1, 1: 3, 2: 4, 3: 3}) < allowed
    assert len(worker.metadata.prefill.chunked_context.chunks) == 3
    assert not merge.called and not built


def test_v32_declares_a_step_with_a_prompt_a_prefill(tmp_path):
    worker = V32Worker(sparse_config(tmp_path, "v32"), cached={0: 300, 1: 20})
    worker.cache.builder.reorder_batch_threshold = 2
    with mock.patch("atom_vllm.models.deepseek_v32.sparse_mla", wraps=sparse_mla) as attend:
        worker.step({1: 1, 0: 3})
        worker.step({1: 1, 0: 1})
    assert [call.kwargs["prefill"] for call in attend.call_args_list] == [True, False]


@pytest.mark.parametrize(("layer", "ratio"), [(0, 1), (1, 4), (2, 128)])
def test_v4_attends_to_its_window_compressed_keys_and_sink(tmp_path, layer, ratio):
    """A verify, a first token and a prefill in one step. The first and the last each complete a key at ratio 128."""
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    worker = V4Worker(sparse_config(tmp_path, "v4", speculative_config=drafts), {0: 636, 1: 126}, layer)
    assert worker.layer.compress_ratio == ratio
    with new_builds() as built, mock.patch("atom_vllm.window.sparse_mla", wraps=sparse_mla) as attend:
        assert worker.step({1: 3, 2: 1, 0: 5}) < EXACT_CACHE
    assert [call.kwargs["sliding"] for call in attend.call_args_list] == [False, ratio != 4]
    assert [call.kwargs["prefill"] for call in attend.call_args_list] == [False, True]
    window = worker.metadata[worker.layer.swa_cache_layer.prefix]
    assert (window.num_decode_tokens, window.num_prefill_tokens) == (4, 5)
    assert not built


def test_the_tokens_of_an_image_see_each_other_in_v4(tmp_path):
    without_gpu.allow_vision_imports()
    config = sparse_config(tmp_path, "v4", {"vision_n_layers": 1, "vision_max_n_token": 64})
    assert config.model_config.architecture == "DeepseekV4ForConditionalGeneration"
    assert V4Worker(config, {0: 2}, 0).step({0: 5}, image=range(3, 6)) < EXACT_CACHE


@pytest.mark.parametrize(("name", "cache"), [("v32", "auto"), ("glm", "fp8"), ("v4", "fp8")])
def test_vllm_warms_up_the_kernels_around_its_indexer(tmp_path, name, cache):
    config = sparse_config(tmp_path, name, kv_cache_dtype=cache)
    config.kernel_config.enable_jit_warmup = True
    registry = JitWarmupRegistry(config)
    with registry.activate():
        worker = V4Worker(config, {}, 1) if name == "v4" else V32Worker(config, {0: 200})
    asked = registry._registrations
    assert {indexer._PREPARE_UNIFORM_DECODE_KERNEL, indexer._BUILD_PREFILL_CHUNK_METADATA_KERNEL} <= asked.keys()
    if name != "v4":
        to_rows = sparse_utils._CONVERT_REQ_INDEX_TO_GLOBAL_INDEX_KERNEL
        ((args, kwargs),) = asked[to_rows]
        with mock.patch.object(sparse_utils, "_CONVERT_REQ_INDEX_TO_GLOBAL_INDEX_KERNEL", wraps=to_rows) as launch:
            assert worker.step({0: 1}) < FP8_CACHE
        used = {name: value for name, value in launch.call_args.kwargs.items() if name != "workspace_rank_stride"}
        assert to_rows.dispatch(**used) in to_rows.get_warmup_keys(*args, **kwargs)


@pytest.mark.parametrize("lengths", [[[200], [1]], [[199, 200], [0, 1]]], ids=["for each request", "for each row"])
def test_decode_picks_are_those_of_vllms_plain_top_k(tmp_path, lengths):
    layer = V32Worker(sparse_config(tmp_path, "v32"), cached={}).layer
    scores, lengths = torch.randn(4, 260, device=DEVICE)[:, :256], torch.tensor(lengths, device=DEVICE).int()
    ours, plain = torch.zeros(2, 4, 2 * TOPK, dtype=torch.int32, device=DEVICE)[..., :TOPK]
    get_indexer_topk(layer.indexer.indexer_op.topk_backend)(scores, lengths, 2, ours, TOPK, 200)
    get_indexer_topk("torch")(scores, lengths, 2, plain, TOPK, 200)
    assert torch.equal(ours.sort().values, plain.sort().values)
    assert (ours >= 0).sum(1).tolist() == [TOPK, TOPK, 0, 1]


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_every_call_works_in_scratch_that_was_reserved_with_the_layer(tmp_path, monkeypatch, name):
    monkeypatch.setattr(scratch, "_buffers", {})
    config = sparse_config(tmp_path, name, kv_cache_dtype="fp8")
    worker = V4Worker(config, {0: 200}, 1) if name == "v4" else V32Worker(config, {0: 200})
    reserved, module = (
        scratch.workspace(DEVICE),
        "atom_vllm.window" if name == "v4" else "atom_vllm.models.deepseek_v32",
    )
    with mock.patch(f"{module}.sparse_mla", wraps=sparse_mla) as attend:
        worker.step({0: 2})
    assert attend.call_count == 1 and attend.call_args.kwargs["workspace"] is reserved


def test_the_memory_profile_covers_v32s_output(tmp_path):
    worker = V32Worker(sparse_config(tmp_path, "v32", max_num_batched_tokens=65_536), {})
    with (
        set_forward_context(None, worker.config, slot_mapping={}),
        mock.patch(f"{type(worker.layer).__module__}.sparse_attn_indexer"),
        mock.patch("torch.empty", wraps=torch.empty) as allocate,
    ):
        worker.layer(torch.arange(1, device=DEVICE), torch.zeros(1, 128, dtype=torch.bfloat16, device=DEVICE))
    assert mock.call(65_536 * 2 * 512 * 2, dtype=torch.uint8, device=DEVICE) in allocate.call_args_list
