"""Steps of V3.2 as one of several ranks sees them, through SGLang's own metadata and indexer. Runs in a worker."""

from types import SimpleNamespace
from unittest import mock

import torch
from sglang.kernels.ops.quantization.dsa_quant_k_cache import quantize_k_cache
from sglang.srt.layers.dp_attention import DpPaddingMode

from tests.helpers.common import new_builds
from tests.plugins.sglang.worker import mla_layer, new_batch

CACHED, NEW = [2300, 0, 2100], [5, 3, 3]


class Indexed(torch.Tensor):
    """The indexer wants a device with an index."""

    device = torch.device("cpu", 0)


def planned(runner, mode, cached, new, **fields):
    batch = new_batch(runner, mode, cached, new, extend_prefix_lens=torch.tensor(cached, dtype=torch.int32), **fields)
    batch.seq_lens_cpu, batch.extend_num_tokens = batch.seq_lens, sum(new)
    runner.attn_backend.init_forward_metadata(batch)
    return batch


def prefill_picks(runner, ranks, has_nccl=True, unfused=False):
    """The unsharded picks; each rank's; the rows that each scored; and the kernels built meanwhile.

    The ranks run in turn, twice, so that in the second round the gather has every rank's part. A table stands in for
    DeepGEMM's scores, and a row's weights hold its number.
    """
    from atom_sglang import sharding

    indexer, batch, rows = mla_layer(runner).indexer, planned(runner, "EXTEND", CACHED, NEW), sum(NEW)
    with mock.patch.object(runner.attn_backend, "use_fused_topk", not unfused):
        metadata = runner.attn_backend.get_indexer_metadata(0, batch)
    keys = sum(CACHED) + rows
    scores, parts, scored = torch.randn(rows, keys), {}, {}
    stored = torch.zeros(keys, 128, dtype=torch.uint8), torch.zeros(keys, 4, dtype=torch.uint8)

    def on_rank(rank, ranks):
        def score(q, keys, weights, starts, ends):
            scored[rank] = weights[:, 0].long().tolist()
            return scores[scored[rank]]

        def gather(part, sizes, output):
            assert len(part) == sizes[rank] and sum(sizes) == len(output)
            parts[rank] = part
            if len(parts) == ranks:
                torch.cat([parts[each] for each in range(ranks)], out=output)

        group = SimpleNamespace(world_size=ranks, rank_in_group=rank, all_gatherv=gather)
        group.get_available_pynccl_comm = lambda: object() if has_nccl and ranks > 1 else None
        with (
            mock.patch.object(sharding, "get_parallel", lambda: SimpleNamespace(attn_tp_group=group)),
            mock.patch.object(sharding, "_SCORE_SECONDS", 1.0),  # so that a few rows pay
            mock.patch.object(indexer, "_mqa_logits", score),
            mock.patch.object(runner.token_to_kv_pool, "get_index_k_scale_buffer", lambda *_: stored),
        ):
            q = torch.zeros(rows + 1, 1, 128).as_subclass(Indexed)  # with a row of padding
            return indexer._get_topk_ragged(batch, 0, q, torch.arange(rows + 1.0)[:, None, None], metadata)

    with new_builds() as built:
        whole = on_rank(0, 1)
        picks = [on_rank(rank, ranks) for rank in [*range(ranks)] * 2][ranks:]
    return whole, picks, [scored[rank] for rank in range(ranks)], list(built)


def padded_step(runner, mode, cached, new, padding):
    """The output of a step that DP attention has padded to another rank's size, and its real rows' plain attention.

    Top-k keeps every key. With `cached` None the rank is idle, and its requests are a graph's: the table's row 0.
    """
    backend, attn, tokens = runner.attn_backend, mla_layer(runner).attn_mqa, sum(new)
    sizes = {"global_num_tokens_cpu": [tokens + padding], "dp_padding_mode": DpPaddingMode.MAX_LEN}
    if cached is None:
        cached, sizes["req_pool_indices"] = [0] * len(new), torch.zeros(len(new), dtype=torch.int64)
    batch = planned(runner, mode, cached, new, **sizes)

    requests = zip(runner.req_to_token_pool.req_to_token[batch.req_pool_indices].long(), cached, new, strict=True)
    seen = [slots[: old + place + 1] for slots, old, added in requests for place in range(added)]
    used, cache = torch.cat(seen).unique(), runner.token_to_kv_pool.get_key_buffer(0)
    keys = torch.zeros(len(cache), 576, dtype=torch.bfloat16)
    keys[used] = torch.randint(-7, 8, (len(used), 576)).bfloat16()
    keys[:, ::64] = 7  # so that fp8 loses nothing
    cache.view(torch.uint8)[used] = quantize_k_cache(keys[used, None, None])[:, 0].view(torch.uint8)

    metadata = backend.get_indexer_metadata(0, batch)
    starts = metadata.get_indexer_kvcache_range()[0] if mode == "EXTEND" else None
    picks = metadata.topk_transform(torch.randn(tokens, 256), 2048, ks=starts)
    q = (torch.randn(tokens + padding, attn.tp_q_head_num, 576) / 4).bfloat16()
    q[tokens:] = torch.nan
    parts = {"q_rope": q[..., 512:].contiguous(), "topk_indices": picks}
    out = backend.forward(q[..., :512].contiguous(), None, None, attn, batch, save_kv_cache=False, **parts)
    want = [
        (row.double() @ keys[slots].double().T * attn.scaling).softmax(1) @ keys[slots, :512].double()
        for row, slots in zip(q[:tokens], seen, strict=True)
    ]
    return out.view(len(q), -1, 512), torch.stack(want)
