"""Block drafts, and drafts without MLA: which backend each gets, and their steps through SGLang's own workers."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from sglang.kernels.ops.quantization.dsa_quant_k_cache import quantize_k_cache
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.plugins import load_plugins

from atom_backend.runtime.devices import H100
from atom_backend.tools.accuracy.models.sparse import write_sparse
from atom_sglang import stand_ins
from tests.helpers.selection import in_full
from tests.helpers.sparse_models import write_config
from tests.ops.sparse.batches import cache_of
from tests.plugins.sglang import servers
from tests.plugins.sglang.test_cpu_servers import MEDIUM, SHORT, served, serving
from tests.plugins.sglang.test_launch import ATOM, CHAIN, resolve
from tests.plugins.sglang.worker import mla_layer, new_batch, sparse_worker

pytestmark = pytest.mark.sglang_on_cpu

BFLOAT16_TOLERANCE = 0.08  # of the mean log-probability: float16's, for three bits fewer
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
BLOCK = {"model_type": "qwen3", "block_size": 3, "num_target_layers": 2}
BLOCK["dflash_config"] = {"target_layer_ids": [0], "mask_token_id": 2}
DRAFTS = {
    "DFLASH": BLOCK | {"architectures": ["DFlashDraftModel"]},
    "DSPARK": BLOCK | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16, "markov_head_type": "vanilla"},
    "EAGLE3": {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"},
}


def draft_flags(folder, method):
    (folder := folder / "draft").mkdir(exist_ok=True)
    shared = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 1024, "max_position_embeddings": 81920}
    (folder / "config.json").write_text(json.dumps(shared | SIZES | DRAFTS[method] | {"dtype": "float16"}))
    chain = CHAIN if method == "EAGLE3" else ""
    return f"{chain} --speculative-algorithm {method} --speculative-draft-model-path {folder}"


@pytest.mark.parametrize("method", DRAFTS)
@pytest.mark.parametrize("target", ["v3", "glm"])
def test_a_draft_without_mla_gets_sglangs_choice(small_model, tmp_path, target, method):
    load_plugins()
    model = str(small_model.folder) if target == "v3" else write_config(tmp_path, target)
    with stand_ins.as_if_on(H100):
        ours = resolved_view(resolve(model, f"--device cuda {ATOM} {draft_flags(tmp_path, method)}"))
    # Left without one, DSpark's worker takes FlashInfer, as it does beside SGLang's own sparse backend.
    choice = "fa3" if target == "v3" else None if method == "DSPARK" else "flashinfer"
    assert (ours.attention_backend, ours.speculative_draft_attention_backend) == ("atom", choice)


@pytest.mark.parametrize("method", [in_full("DSPARK"), "DFLASH"])
def test_a_dense_target_verifies_block_drafts(small_model, tmp_path, method):
    drafts = [*draft_flags(tmp_path, method).split(), "--speculative-draft-load-format", "dummy"]
    # SGLang 0.5.23 feeds a block draft bfloat16, whatever the model's dtype.
    with serving(small_model, tmp_path, *servers.ATOM, *drafts, "--dtype", "bfloat16") as server:
        in_graphs = served(server, [SHORT, MEDIUM], tolerance=BFLOAT16_TOLERANCE)
        server.probe("stop_replaying_graphs")
        eager = served(server, [SHORT], tolerance=BFLOAT16_TOLERANCE)
    assert in_graphs["drafted"] and in_graphs["decode graph"] and eager["TARGET_VERIFY MLA"]
    assert "atom for verification, triton for the draft model" in server.log_path.read_text()


def verify_a_block(runner):
    """The attention of a block of four after 70 cached tokens, all of which top-k keeps, and the right one."""
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.speculative.draft_worker_common import make_draft_block_spec_info

    backend, layer, cached = runner.attn_backend, mla_layer(runner).attn_mqa, torch.tensor([70])
    block = make_draft_block_spec_info(draft_token_num=4, device="cpu")
    batch = new_batch(runner, "TARGET_VERIFY", [70], [4], seq_lens=cached, seq_lens_cpu=cached, spec_info=block)
    keys = torch.randint(-7, 8, (74, 576)).bfloat16()
    keys[:, ::64] = 7  # so that fp8 loses nothing
    slots = runner.req_to_token_pool.req_to_token[batch.req_pool_indices[0], :74]
    packed = quantize_k_cache(keys[:, None, None])[:, 0]
    runner.token_to_kv_pool.get_key_buffer(0).view(torch.uint8)[slots] = packed.view(torch.uint8)
    expand = mock.patch.object(torch.Tensor, "is_cuda", True)(dsa_backend.seqlens_expand_triton)  # which asserts that
    with mock.patch.object(dsa_backend, "seqlens_expand_triton", expand):
        backend.init_forward_metadata(batch)
    picks = backend.get_indexer_metadata(0, batch).topk_transform(torch.randn(4, 128), 2048)
    q = (torch.randn(4, 2, 576) / 4).bfloat16()
    parts = {"q_rope": q[..., 512:].contiguous(), "topk_indices": picks}
    out = backend.forward(q[..., :512].contiguous(), None, None, layer, batch, save_kv_cache=False, **parts)
    logits = (q.float() @ keys.float().T * layer.scaling).masked_fill(
        torch.ones(4, 74).triu(71)[:, None] > 0, -torch.inf
    )
    return out.view(4, 2, 512).float(), logits.softmax(-1) @ keys[:, :512].float()


def worst_error(out, want):
    return ((out - want).norm(dim=-1) / want.norm(dim=-1)).max()


def test_a_sparse_target_verifies_a_block_causally(tmp_path):
    with sparse_worker(tmp_path, "v32", *servers.FP8, *draft_flags(tmp_path, "DSPARK").split()) as run:
        assert worst_error(*run(verify_a_block)) < 0.02


def dspark_worker(runner):
    """Built as the scheduler builds it."""
    from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2

    target = SimpleNamespace(model_runner=runner, device="cpu", random_seed=0, model_config=runner.model_config)
    runner.dspark = DSparkWorkerV2(server_args=runner.server_args, gpu_id=0, nccl_port=0, target_worker=target)
    runner.dspark.alloc_memory_pool(
        runner.memory_pool_config, runner.req_to_token_pool, runner.token_to_kv_pool_allocator
    )
    runner.dspark.init_attention_backends()
    return type(runner.dspark.draft_model_runner.attn_backend).__module__


def weights_not_in(runner, checkpoint):
    """Of the target and of its draft."""
    models = runner.model, runner.dspark.draft_model_runner.model
    parameters = [item for model in models for item in model.named_parameters() if item[1].is_floating_point()]
    for _, parameter in parameters:
        parameter.fill_(torch.nan)
    with mock.patch.object(runner.model, "_prewarm_mhc_kernels", create=True):
        for model in models:
            model.load_weights(load_file(checkpoint).items())
    return [name for name, parameter in parameters if parameter.isnan().any()]


def draft_block_step(runner):
    """The attention of the draft's block after 200 cached tokens, and the right one."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    worker, draft = runner.dspark, runner.dspark.draft_model_runner
    backend, layer, pool = draft.attn_backend, draft.model.stages[0].self_attn, draft.token_to_kv_pool

    cached, block = 200, worker.gamma
    slots = runner.page_size + torch.arange(cached + block)
    runner.req_to_token_pool.req_to_token[1, : len(slots)] = slots
    runner.token_to_kv_pool_allocator.full_to_swa_index_mapping[slots] = slots
    cache = pool.get_swa_key_buffer_radix(0).view(torch.uint8)
    keys = torch.randint(-7, 8, (2 * runner.page_size, 512)) / 4  # exact in fp8
    pages = cache_of(keys.unflatten(0, (-1, pool.swa_page_size)), "v4").flatten(1)
    cache[: len(pages), : pages.shape[1]] = pages
    lengths = torch.tensor([cached])
    batch = ForwardBatch(
        forward_mode=ForwardMode.TARGET_VERIFY,
        batch_size=1,
        input_ids=torch.zeros(block, dtype=torch.int64),
        positions=cached + torch.arange(block),
        req_pool_indices=torch.tensor([1]),
        seq_lens=lengths,
        seq_lens_cpu=lengths,
        seq_lens_sum=cached,
        out_cache_loc=slots[cached:],
        spec_info=worker._draft_block_spec_info,
    )
    with mock.patch(
        "sglang.srt.layers.attention.deepseek_v4_backend._create_flashmla_metadata"
    ):  # a compiled library's
        backend.init_forward_metadata(batch)
    q, sink, unused = torch.randn(block, 64, 512).bfloat16(), torch.randn(64) + 4, torch.zeros(block, 512).bfloat16()
    out = backend.forward(q, unused, unused, layer.attn, batch, compress_ratio=0, attn_sink=sink, save_kv_cache=False)
    seen = keys[slots[cached - 128 :]]
    logits = torch.cat([q[:, :2].float() @ seen.T * 512**-0.5, sink[:2, None].expand(block, 2, 1)], -1)
    return out[:, :2].float(), logits.softmax(-1)[..., :-1] @ seen


def test_v4s_dspark_draft_runs_on_atom_sees_its_whole_block_and_is_in_the_random_checkpoint(tmp_path):
    with sparse_worker(tmp_path, "v4-dspark", "--speculative-algorithm", "DSPARK") as run:
        assert run(dspark_worker) == "atom_sglang.models.deepseek_v4"
        assert worst_error(*run(draft_block_step)) < 0.02
        write_sparse(tmp_path, json.loads((tmp_path / "config.json").read_text()))
        assert run(weights_not_in, tmp_path / "model.safetensors") == []
