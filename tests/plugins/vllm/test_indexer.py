"""Our indexer inside vLLM's own layers, with its builder and its writers of keys."""

from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as stock
from vllm.v1.attention.backends.mla import indexer as stock_metadata

from atom_backend.ops.indexer.reference import unpack_keys
from atom_backend.ops.indexer.workspace import workspace_bytes
from atom_backend.serving import scratch
from atom_vllm import indexer_metadata
from tests.helpers.common import new_builds
from tests.helpers.selection import in_full
from tests.ops.indexer.batches import FP8
from tests.plugins.vllm.indexer_steps import IndexerSteps
from tests.plugins.vllm.sparse_worker import MAX_LENGTH, TOPK, PagedCache, V4Worker, V32Worker, sparse_config
from tests.plugins.vllm.worker import DEVICE

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")

CACHED = {0: 900, 1: 600, 3: 530}


def steps_of(folder, name, drafts=0, **arguments):
    if drafts:
        arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
    config = sparse_config(folder, name, **arguments)
    worker = V4Worker(config, {}, 1) if name == "v4" else V32Worker(config, {})
    worker.lengths = [CACHED.get(request, 0) for request in range(4)]
    return IndexerSteps(worker)


@pytest.fixture(autouse=True)
def _deep_gemm_is_present_and_raises(monkeypatch):
    monkeypatch.setattr(stock_metadata, "has_deep_gemm", lambda: True)
    for name in "fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits":
        monkeypatch.setattr(stock, name, mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr("vllm.utils.deep_gemm._lazy_init", mock.Mock(side_effect=AssertionError))


@pytest.mark.parametrize("name", ["v32", "v4", in_full("glm")])
def test_a_decode_a_short_prompt_and_the_ends_of_long_ones(tmp_path, monkeypatch, name):
    monkeypatch.setattr("vllm.envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", 0.001)
    steps = steps_of(tmp_path, name)
    with new_builds() as built:
        assert torch.equal(*steps.step({0: 1, 1: 3, 2: 2, 3: 2}))  # V4's short prompt has no key yet
    assert [len(call.args[0]) for call in steps.calls] == [1, 7] and not built
    assert all(call.kwargs["workspace"] is scratch.workspace(DEVICE) for call in steps.calls)


@pytest.mark.parametrize(("name", "drafts"), [("v32", 1), ("v4", 2), in_full("v32", 2), in_full("v4", 3)])
def test_draft_tokens_share_a_row_of_the_table(tmp_path, name, drafts):
    """vLLM gives DeepGEMM 2 or 4 tokens together, and makes a request of each of 3."""
    steps = steps_of(tmp_path, name, drafts)
    assert torch.equal(*steps.step({0: drafts + 1, 1: drafts + 1}))
    assert [len(call.args[3]) for call in steps.calls] == [2]
    assert torch.equal(*steps.step({0: drafts + 1, 1: 1}))


@pytest.mark.parametrize("name", ["v32", in_full("v4")])
def test_a_drafts_later_step_reuses_the_metadata(tmp_path, name):
    steps = steps_of(tmp_path, name, drafts=2)
    steps.step({0: 1, 1: 1})
    steps.metadata.seq_lens += 8
    steps.cache.builder.update_draft_decode_metadata(steps.metadata)
    q, weights, want = steps.queries({0: torch.tensor([908]), 1: torch.tensor([608])})
    steps.call(steps.metadata, q, weights)
    assert torch.equal(steps.worker.picks[:2].cpu(), want)


def test_rows_that_pad_a_step_pick_nothing(tmp_path):
    steps = steps_of(tmp_path, "v4")
    q, weights, want = steps.queries({0: torch.tensor([900] * 3)})
    steps.call(steps.cache.describe({0: torch.tensor([900])}), q, weights)
    assert torch.equal(steps.worker.picks[0].cpu(), want[0]) and (steps.worker.picks[1:3] == -1).all()


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_our_scratch_is_reserved_and_vllms_scores_are_not(tmp_path, name):
    with mock.patch.object(scratch, "reserve", wraps=scratch.reserve) as reserve:
        steps = steps_of(tmp_path, name, max_num_batched_tokens=4096)
    assert mock.call(DEVICE, workspace_bytes(4096, MAX_LENGTH // steps.ratio, TOPK), 0) in reserve.call_args_list
    q, weights, _ = steps.queries({0: torch.arange(1)})
    with mock.patch("torch.empty", wraps=torch.empty) as allocate:
        steps.call(None, q, weights)
    assert max(call.args[0] for call in allocate.call_args_list) < 256 << 20


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_a_top_k_that_the_user_names_keeps_vllms_scoring(tmp_path, name):
    steps = steps_of(tmp_path, name, sparse_indexer_topk_backend="persistent")
    assert not isinstance(steps.cache.builder, indexer_metadata.Builder)
    with pytest.raises(AssertionError):  # DeepGEMM's
        steps.step({0: 1})


def test_v32_scores_nothing_for_prompts_that_take_the_expanded_form(tmp_path):
    steps = steps_of(tmp_path, "v32")
    layer, cache, spans = steps.worker.layer, steps.worker.cache, {2: torch.arange(3)}
    cache.builder.reorder_batch_threshold = 2
    step = {layer.layer_name: cache.describe(spans), steps.indexer.k_cache.prefix: steps.cache.describe(spans)}
    slots = {name: metadata.slot_mapping for name, metadata in step.items()}
    with (
        torch.no_grad(),
        set_forward_context(step, steps.worker.config, slot_mapping=slots),
        mock.patch("atom_vllm.indexer.index_topk") as select,
    ):
        layer(spans[2].to(DEVICE), torch.randn(3, 128).to(DEVICE, torch.bfloat16))
    assert step[layer.layer_name].prefill.route.name == "DENSE_MHA" and not select.called


@pytest.mark.parametrize(
    ("batch", "changes", "scored"),
    [
        pytest.param({0: 1, 2: 3}, {}, [1], id="a decode and a short prompt"),
        pytest.param({0: 1, 1: 2, 2: 3}, {}, [1, 5], id="an extend that is a decode only to attention"),
        pytest.param({1: 2, 2: 3}, {}, [5], id="the same, with no decode of the indexer's"),
        pytest.param({0: 1, 2: 3, 3: 3}, {}, [1, 6], id="a long prompt too"),
        pytest.param({0: 1, 2: 3}, {"graphs": CUDAGraphMode.FULL}, [1, 3], id="in a whole graph"),
        pytest.param({0: 1, 2: 3}, {"is_draft": True}, [1, 3], id="in a draft, which reuses its picks"),
    ],
)
def test_v32_scores_the_chunks_of_a_mixed_batch_that_attention_reads(tmp_path, batch, changes, scored):
    steps = steps_of(tmp_path, "v32")
    worker, layer = steps.worker, steps.worker.layer
    worker.cache.builder.reorder_batch_threshold = 2
    if "is_draft" in changes:
        layer._dense_mha_metadata_layer_name = ""
    spans = worker.advance(batch)
    q, weights, want = steps.queries(spans)
    attention = worker.cache.describe(spans)
    attention.num_actual_tokens = 0  # so that the layer stops after its indexer
    steps.call(steps.cache.describe(spans), q, weights, attention, changes.get("graphs", CUDAGraphMode.NONE))
    assert [len(call.args[0]) for call in steps.calls] == scored
    rows = sum(scored)
    assert torch.equal(worker.picks[:rows].cpu(), want[:rows]) and (worker.picks[rows:] == -1).all()


def test_v4s_compressor_writes_keys_as_we_read_them(tmp_path):
    """It normalises each key. The self-check's test covers V3.2's writer."""
    steps = steps_of(tmp_path, "v4")
    config, compressor, spans = steps.worker.config, steps.indexer.compressor, {2: torch.arange(8)}
    states = PagedCache(compressor.state_cache, compressor.state_cache.prefix, config)
    steps.cache.memory.fill_(0xFF)
    compressor.ape.data.zero_()
    compressor.norm.weight.data.fill_(3)
    step = {
        compressor.state_cache.prefix: states.describe(spans),
        steps.indexer.k_cache.prefix: steps.cache.describe(spans),
    }
    with torch.no_grad(), set_forward_context(step, config):
        compressor(torch.randn(8, 512, device=DEVICE), spans[2].to(DEVICE), steps.worker.layer.rotary_emb)
    codes, scales = unpack_keys(steps.cache.memory[steps.cache.table[2, :1]], FP8)
    sizes = (codes.float() * scales[..., None]).square().mean(2).sqrt()[0].cpu()
    assert sizes[:2].tolist() == pytest.approx([3, 3], rel=0.15) and sizes[2:].isnan().all()
