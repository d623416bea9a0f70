"""Steps of a layer's indexer, through SGLang's own metadata. Runs in a worker."""

from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

from atom_backend.ops.indexer.reference import indexer_reference
from tests.ops.indexer.batches import FP8, whole_numbers
from tests.plugins.sglang.sparse_ranks import planned
from tests.plugins.sglang.worker import mla_layer


def draw_inputs(runner, indexer, tokens):
    """Fills the cache. Scores are whole numbers, and a token's first weight is its number."""
    cache = runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=indexer.layer_id)
    cache[:, :8192] = whole_numbers(len(cache), 8192).to(FP8).view(torch.uint8)
    cache.view(torch.float32)[:, 2048:] = torch.randint(1, 3, (len(cache), 64))
    weights = whole_numbers(tokens, indexer.n_heads, 1)
    weights[:, 0, 0] = torch.arange(tokens)
    return whole_numbers(tokens, indexer.n_heads, 128).to(FP8), weights


def requests_in(select):
    ((args, call),) = select.call_args_list
    if "cu_seqlens_q" in call:
        return len(call["cu_seqlens_q"]) - 1
    return len(call["block_table"] if "block_table" in call else args[3])


def positions_of(cached, new):
    return torch.cat([torch.arange(count) + old for old, count in zip(cached, new, strict=True)]).int()


def v32_step(runner, mode, cached, new, is_mapped):
    """Our picks, with a row of padding; the reference's; and the requests that `index_topk` was given."""
    from atom_sglang import v32_indexer

    backend, indexer = runner.attn_backend, mla_layer(runner).indexer
    drafts = new[0] if mode == "TARGET_VERIFY" else 0
    with (
        mock.patch.object(backend, "speculative_num_draft_tokens", drafts),
        mock.patch(
            f"{type(backend).__base__.__module__}.seqlens_expand_triton", lambda *_: positions_of(cached, new) + 1
        ),
        mock.patch.object(backend, "use_fused_topk", is_mapped),
        mock.patch.object(v32_indexer, "index_topk", wraps=v32_indexer.index_topk) as select,
    ):
        batch = planned(runner, mode, cached, new, seq_lens=torch.tensor(cached) + torch.tensor(new) - drafts)
        q, weights = draw_inputs(runner, indexer, sum(new) + 1)
        call = {"q_fp8": q, "weights": weights, "metadata": backend.get_indexer_metadata(0, batch)}
        pick = indexer._get_topk_ragged if mode == "EXTEND" else indexer._get_topk_paged
        picks = pick(forward_batch=batch, layer_id=0, **call)
    slots = runner.req_to_token_pool.req_to_token[batch.req_pool_indices].repeat_interleave(torch.tensor(new), 0)
    cache = runner.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=0).unflatten(1, (64, 132))
    inputs = (
        q[:-1],
        weights[:-1, :, 0],
        cache,
        slots[:, ::64] // 64,
        positions_of(cached, new) + 1,
        indexer.index_topk,
    )
    want = indexer_reference(*inputs, **({"page_table": slots, "page_size": 1} if is_mapped else {}))
    return picks, want, requests_in(select)


def v4_step(runner, mode, cached, new, captured=False):
    """Our picks; those from SGLang's loop and its PyTorch scorer; and the requests that `index_topk` was given."""
    from sglang.srt.layers.attention.dsv4 import indexer as stock

    from atom_sglang import v4_indexer

    backend, indexer, tokens = runner.attn_backend, runner.model.model.layers[1].self_attn.indexer, sum(new)
    q, weights = draw_inputs(runner, indexer, tokens)
    positions, lengths = positions_of(cached, new), torch.tensor(cached) + torch.tensor(new)
    table = torch.randperm(64)[: 16 * len(new)].int().view(-1, 16).repeat_interleave(torch.tensor(new), 0)
    batch = ForwardBatch(ForwardMode[mode], len(new), positions, None, lengths, None, int(lengths.sum()))
    batch.seq_lens_cpu, batch.extend_seq_lens_cpu = lengths, new
    with mock.patch.object(type(backend).__base__, "init_forward_metadata_prefill"):
        for planned_tokens in [1] * 1000, new:  # the first leaves nothing behind
            backend.init_forward_metadata_prefill(extend_seq_lens=torch.tensor(planned_tokens))

    def picks_of(forward):
        picks = torch.full((tokens, indexer.index_topk), -7, dtype=torch.int32)
        pages = stock.PagedIndexerMetadata(256, 64, table, (positions + 1) // 4, use_topk_v2=False)
        core = SimpleNamespace(positions=positions, c4_sparse_page_indices=picks, c4_sparse_raw_indices=None)
        with mock.patch.object(
            backend, "forward_metadata", SimpleNamespace(indexer_metadata=pages, core_metadata=core)
        ):
            forward(backend, x=q, q_lora=q, c4_indexer=indexer, forward_batch=batch)
        return picks

    with (
        stock.envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.override(True),
        mock.patch.object(backend, "speculative_num_draft_tokens", new[0] if mode == "TARGET_VERIFY" else None),
        mock.patch.object(backend._picker, "_ragged_drafts", mode == "TARGET_VERIFY" and len(set(new)) > 1),
        mock.patch.object(backend, "_forward_prepare_normal", lambda **_: (q, weights)),
        mock.patch.object(v4_indexer, "is_capturing", lambda q: captured),
        mock.patch.object(v4_indexer, "index_topk", wraps=v4_indexer.index_topk) as select,
    ):
        ours, theirs = (picks_of(cls.forward_c4_indexer) for cls in (type(backend), type(backend).__base__))
    return ours, theirs, requests_in(select)
