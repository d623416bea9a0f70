"""Prefill steps on each of two real ranks, sharded and not. Runs in their workers. PyTorch stands in for DeepGEMM."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

from atom_backend.serving import sharding as shared
from tests.helpers.common import new_builds
from tests.plugins.sglang.sparse_ranks import Indexed, planned
from tests.plugins.sglang.worker import mla_layer

# The end of a long prompt, a short prompt, a decode and another long one: 11 rows.
CACHED, NEW = [2100, 0, 2090, 3900], [4, 3, 1, 3]
ROWS = sum(NEW)


@contextmanager
def sharding_of(part):
    """Costs under which these few rows are sharded that far."""
    costs = {"_SCORE": shared.US if part else 0, "_ATTEND_LEAST": shared.US if part == "attention" else 0}
    shared.choose.cache_clear()
    with mock.patch.multiple(shared, **costs):
        yield


def v32_step(runner, part, in_graph=False):
    """The picks, the rows scored, attention's output, the shapes of its calls, and the kernels built."""
    from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import enable_breakable_cuda_graph

    from atom_sglang.models import deepseek_v32

    backend, layer, batch = runner.attn_backend, mla_layer(runner), planned(runner, "MIXED", CACHED, NEW)
    keys, scored = sum(CACHED) + ROWS, []
    runner.token_to_kv_pool.get_key_buffer(0).normal_()
    scores, stored = torch.randn(ROWS, keys), (torch.zeros(keys, 128).byte(), torch.zeros(keys, 4).byte())
    q = (torch.randn(2, ROWS + 1, layer.attn_mqa.tp_q_head_num, 576) / 4).bfloat16()[torch.distributed.get_rank()]

    def score(q, keys, weights, starts, ends):
        scored.extend(rows := weights[:, 0].long().tolist())
        return scores[rows]

    with (
        sharding_of(part),
        enable_breakable_cuda_graph() if in_graph else nullcontext(),
        new_builds() as built,
        mock.patch.object(layer.indexer, "_mqa_logits", score),
        mock.patch.object(runner.token_to_kv_pool, "get_index_k_scale_buffer", lambda *_: stored),
        mock.patch.object(deepseek_v32, "sparse_mla", wraps=deepseek_v32.sparse_mla) as attend,
    ):
        index_q, numbers = torch.zeros(ROWS, 1, 128).as_subclass(Indexed), torch.arange(ROWS).float()[:, None, None]
        picks = layer.indexer._get_topk_ragged(batch, 0, index_q, numbers, backend.get_indexer_metadata(0, batch))
        parts = {"q_rope": q[..., 512:].contiguous(), "topk_indices": picks}
        out = backend.forward_extend(q[..., :512].contiguous(), None, None, layer.attn_mqa, batch, False, **parts)
    shapes = [(each[0] if isinstance(each, tuple) else each).shape[:2] for (each, *_), _ in attend.call_args_list]
    return SimpleNamespace(picks=picks, scored=scored, out=out, shapes=shapes, built=list(built))


def v4_step(runner, part):
    """Unsharded, this is SGLang's loop and its PyTorch scorer, which reads the pages. Scores are whole numbers."""
    from sglang.srt.layers.attention.dsv4 import indexer as stock

    from atom_sglang import v4_indexer

    backend, indexer, scored = runner.attn_backend, runner.model.model.layers[1].self_attn.indexer, []
    cache = runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
    cache[:, :8192] = torch.randint(-2, 3, (len(cache), 8192)).to(torch.float8_e4m3fn).view(torch.uint8)
    cache.view(torch.float32)[:, 2048:] = torch.randint(1, 3, (len(cache), 64))
    q = torch.randint(-1, 2, (ROWS, 64, 128)).to(torch.float8_e4m3fn)
    weights = torch.randint(-3, 4, (ROWS, 64, 1)).float()
    weights[:, 0, 0] = torch.arange(ROWS)

    positions = torch.cat([torch.arange(new) + old for old, new in zip(CACHED, NEW, strict=True)]).int()
    table = torch.randperm(len(cache))[:64].int().view(4, 16).repeat_interleave(torch.tensor(NEW), 0)
    picks, lengths = (
        torch.full((ROWS, indexer.index_topk), -1, dtype=torch.int32),
        torch.tensor(CACHED) + torch.tensor(NEW),
    )
    batch = ForwardBatch(ForwardMode.MIXED, 4, positions, None, lengths, None, int(lengths.sum()))
    batch.seq_lens_cpu, batch.extend_seq_lens_cpu = lengths, NEW
    with stock.envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.override(True):
        pages = stock.PagedIndexerMetadata(256, 64, table, (positions + 1) // 4, use_topk_v2=False)
        core = SimpleNamespace(positions=positions, c4_sparse_page_indices=picks, c4_sparse_raw_indices=None)

        def score(q, keys, weights, starts, ends, clean_logits):
            scored.extend(weights[:, 0].long().tolist())
            return (weights[:, None] @ (q.float() @ keys[0].float().T).relu())[:, 0] * keys[1]

        metadata = SimpleNamespace(indexer_metadata=pages, core_metadata=core)
        with (
            sharding_of(part),
            new_builds() as built,
            mock.patch.object(backend, "forward_metadata", metadata),
            mock.patch.object(backend, "_forward_prepare_normal", lambda **_: (q, weights)),
            mock.patch.dict(sys.modules, deep_gemm=SimpleNamespace(fp8_mqa_logits=score)),
            mock.patch.object(v4_indexer, "_SCORE_BYTES", 20000),  # a few rows a call
        ):
            indexer(torch.empty(ROWS, 1), torch.empty(ROWS, 1), batch, backend)
    return SimpleNamespace(picks=picks, scored=scored, built=list(built))
