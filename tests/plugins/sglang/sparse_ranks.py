"""Steps of V3.2 as one of several ranks sees them, through SGLang's own metadata and indexer. Runs in a worker."""

import torch
from sglang.kernels.ops.quantization.dsa_quant_k_cache import quantize_k_cache
from sglang.srt.layers.dp_attention import DpPaddingMode

from tests.plugins.sglang.worker import mla_layer, new_batch


def planned(runner, mode, cached, new, **fields):
    batch = new_batch(runner, mode, cached, new, extend_prefix_lens=torch.tensor(cached, dtype=torch.int32), **fields)
    batch.seq_lens_cpu, batch.extend_num_tokens = batch.seq_lens, sum(new)
    runner.attn_backend.init_forward_metadata(batch)
    return batch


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
