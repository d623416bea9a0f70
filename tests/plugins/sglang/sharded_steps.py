"""Prefill steps on each of two real ranks, sharded and not. Runs in their workers."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from atom_backend import index_topk
from atom_backend.serving import sharding as shared
from tests.helpers.common import new_builds
from tests.plugins.sglang import indexer_steps
from tests.plugins.sglang.sparse_ranks import planned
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


def scored_rows(select):
    return [row for call in select.call_args_list for row in call.args[1][:, 0].long().tolist()]


def v32_step(runner, part, in_graph=False):
    """The picks, the rows scored, attention's output, the shapes of its calls, and the kernels built."""
    from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import enable_breakable_cuda_graph

    from atom_sglang import v32_indexer
    from atom_sglang.models import deepseek_v32

    backend, layer, batch = runner.attn_backend, mla_layer(runner), planned(runner, "MIXED", CACHED, NEW)
    runner.token_to_kv_pool.get_key_buffer(0).normal_()
    index_q, weights = indexer_steps.draw_inputs(runner, layer.indexer, ROWS)
    q = (torch.randn(2, ROWS + 1, layer.attn_mqa.tp_q_head_num, 576) / 4).bfloat16()[torch.distributed.get_rank()]
    with (
        sharding_of(part),
        enable_breakable_cuda_graph() if in_graph else nullcontext(),
        new_builds() as built,
        mock.patch.object(v32_indexer, "index_topk", wraps=index_topk) as select,
        mock.patch.object(deepseek_v32, "sparse_mla", wraps=deepseek_v32.sparse_mla) as attend,
    ):
        picks = layer.indexer._get_topk_ragged(batch, 0, index_q, weights, backend.get_indexer_metadata(0, batch))
        parts = {"q_rope": q[..., 512:].contiguous(), "topk_indices": picks}
        out = backend.forward_extend(q[..., :512].contiguous(), None, None, layer.attn_mqa, batch, False, **parts)
    shapes = [(each[0] if isinstance(each, tuple) else each).shape[:2] for (each, *_), _ in attend.call_args_list]
    return SimpleNamespace(picks=picks, scored=scored_rows(select), out=out, shapes=shapes, built=list(built))


def v4_step(runner, part):
    from atom_sglang import v4_indexer

    with (
        sharding_of(part),
        new_builds() as built,
        mock.patch.object(v4_indexer, "index_topk", wraps=index_topk) as select,
    ):
        picks, want, _ = indexer_steps.v4_step(runner, "MIXED", CACHED, NEW)
    return SimpleNamespace(picks=picks, want=want, scored=scored_rows(select), built=list(built))
