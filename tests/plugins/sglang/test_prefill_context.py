"""Two real ranks of a sparse model divide a prefill's tokens, through SGLang's own strategy, metadata and gather."""

from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.layers.attention.dsa_backend import prepare_kv_for_attention
from sglang.srt.layers.cp.bcg import supports_prefill_cp_bcg
from sglang.srt.layers.cp.cp_decode_attn_tp import get_cp_decode_attn_tp_ctx
from sglang.srt.layers.cp.utils import cp_shard_hidden_states, prepare_cp_forward
from sglang.srt.runtime_context import get_parallel

from tests.helpers.common import assert_attention_close, new_builds
from tests.plugins.sglang.test_sparse_kernels import exact_keys, quant_to_nope_fp8_rope_bf16_pack_triton
from tests.plugins.sglang.worker import mla_layer, new_batch, sparse_workers

pytestmark = pytest.mark.sglang_on_cpu

PREFILL_CP = ["--tp", "2", "--enable-prefill-cp", "--cp-strategy", "interleave", "--enable-cp-decode-attn-tp"]
CACHED, NEW = [300, 0, 140], [3, 1, 3]  # rank 0 has no token of the second request, and rank 1 a row of padding
PICKS = 128


def divided_batch(runner):
    """The batch, and the slots that each of this rank's tokens may see."""
    prefixes = torch.tensor(CACHED, dtype=torch.int32)
    batch = new_batch(runner, "EXTEND", CACHED, NEW, extend_prefix_lens=prefixes)
    batch.seq_lens_cpu, batch.extend_num_tokens = batch.seq_lens, sum(NEW)
    tables = runner.req_to_token_pool.req_to_token[batch.req_pool_indices].long()
    seen = [slots[: old + n + 1] for slots, old, new in zip(tables, CACHED, NEW, strict=True) for n in range(new)]
    batch.positions = torch.tensor([len(slots) - 1 for slots in seen])
    prepare_cp_forward(batch)
    return batch, seen[get_parallel().attn_cp_rank :: 2]


def attention(q, keys, scale, sink):
    logits = torch.cat([q.double() @ keys.double().T * scale, sink.double()[:, None]], 1)
    return logits.softmax(1)[:, :-1] @ keys[:, :512].double()


def glm_prefill(runner):
    """A table stands in for DeepGEMM's scores."""
    backend, layer, (batch, seen) = runner.attn_backend, mla_layer(runner), divided_batch(runner)
    backend.init_forward_metadata(batch)
    keys, new = runner.token_to_kv_pool.get_key_buffer(0)[:, 0].clone(), torch.randn(sum(NEW), 1, 576).bfloat16()
    keys[batch.out_cache_loc] = new[:, 0]
    own = cp_shard_hidden_states(new, batch)
    latent, rope = prepare_kv_for_attention(layer, batch, *own.split([512, 64], -1), defer_materialization=False)

    metadata, scores = backend.get_indexer_metadata(0, batch), torch.randn(len(seen), 512)
    starts, q = metadata.get_indexer_kvcache_range()[0], (torch.randn(len(own), 2, 576) / 4).bfloat16()
    with new_builds() as built:
        picks = metadata.topk_transform(scores, PICKS, ks=starts)
        parts = {"q_rope": q[..., 512:].contiguous(), "k_rope": rope, "topk_indices": picks}
        out = backend.forward(q[..., :512].contiguous(), latent, latent, layer.attn_mqa, batch, **parts)
    want = []
    for row, start, slots, query in zip(scores, starts, seen, q, strict=False):
        picked = slots[row[start : start + len(slots)].topk(min(PICKS, len(slots))).indices]
        want.append(attention(query, keys[picked], layer.attn_mqa.scaling, torch.full((2,), -torch.inf)))
    return out.view(len(q), 2, 512)[: len(seen)], torch.stack(want), list(built)


def v4_prefill(runner):
    """Of a layer with a window only. The model gathers and writes its keys itself, in a compiled kernel."""
    backend, layer, pool = runner.attn_backend, mla_layer(runner), runner.token_to_kv_pool
    with mock.patch.object(pool, "get_key_buffer", lambda _: torch.zeros(8 * runner.page_size, 1, 1)):
        batch, seen = divided_batch(runner)
    pool.full_to_swa_index_mapping[: 8 * runner.page_size] = torch.arange(8 * runner.page_size)
    keys, used = exact_keys(8 * runner.page_size, 512, 64, "cpu"), torch.cat([s[-128:] for s in seen]).unique()
    pool.swa_kv_pool.set_key_buffer(0, used, quant_to_nope_fp8_rope_bf16_pack_triton(keys[used]))
    compiled = dict.fromkeys(["_create_flashmla_metadata", "create_paged_compressor_data"], mock.DEFAULT)
    with (
        mock.patch.multiple(type(backend).__base__.__module__, **compiled),
        mock.patch.object(backend, "init_forward_metadata_indexer"),
    ):
        backend.init_forward_metadata(batch)
    q, sink = (
        torch.randn(len(cp_shard_hidden_states(batch.positions, batch)), 2, 512).bfloat16(),
        torch.tensor([3.0, 5]),
    )
    with new_builds() as built:
        out = backend.forward(q, q, q, layer.attn_mqa, batch, compress_ratio=0, save_kv_cache=False, attn_sink=sink)
    assert backend._prefill and not backend._sliding  # a rank's tokens are not neighbours
    want = [attention(row, keys[slots[-128:]], 512**-0.5, sink) for row, slots in zip(q, seen, strict=False)]
    return out[: len(seen)], torch.stack(want), list(built)


def v4_heads_in_decode(runner):
    batch = mock.Mock(forward_mode=mock.Mock(is_context_parallel_extend=lambda: False), attn_cp_metadata=None)
    with get_cp_decode_attn_tp_ctx().maybe_use_decode_attn_tp(batch, [], radix_attn=mla_layer(runner).attn_mqa):
        return runner.attn_backend._heads


def captures_graphs(runner):
    return supports_prefill_cp_bcg(runner.server_args)


@pytest.mark.parametrize(("name", "prefill"), [("glm", glm_prefill), ("v4", v4_prefill)])
def test_each_rank_attends_its_own_tokens_and_may_capture_them(tmp_path, name, prefill):
    with sparse_workers(
        tmp_path, name, *PREFILL_CP, ranks=2, **({"index_topk": PICKS} if name == "glm" else {})
    ) as run:
        results = run(prefill)
        assert run(captures_graphs) == [not sglang.__version__.startswith("0.")] * 2  # 0.5.23 has none
        if name == "v4":
            assert run(v4_heads_in_decode) == [1, 1]
    assert [len(out) for out, _, _ in results] == [4, 3]
    for out, want, built in results:
        assert_attention_close(out, None, want, None)
        assert not built
