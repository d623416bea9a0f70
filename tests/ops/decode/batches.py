"""Builds decode inputs in which every slot that must not be read holds NaN."""

import itertools
import math

import torch

from atom_backend import DecodePlan, mla_decode
from atom_backend.ops.decode.reference import decode_reference
from tests.helpers.common import assert_attention_close, nans


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(keys_of_requests, device, *, page_size=64, dtype=torch.float16):
    """Scatter each request's `[length, width]` keys over shuffled pages. Unused table entries name a page of NaN."""
    counts = [math.ceil(len(keys) / page_size) for keys in keys_of_requests]
    cache = torch.full((sum(counts) + 1, page_size, keys_of_requests[0].shape[1]), math.nan)
    table = torch.zeros(len(counts), max(counts) + 1, dtype=torch.int32)
    for row, pages in enumerate((torch.randperm(sum(counts)) + 1).split(counts)):
        keys = keys_of_requests[row]
        table[row, : len(pages)] = pages
        positions = torch.arange(len(keys))
        cache[pages[positions // page_size], positions % page_size] = keys
    lengths = ints([len(keys) for keys in keys_of_requests], device)
    return {"kv_cache": cache.to(device).to(dtype), "block_table": table.to(device), "seq_lens": lengths}


def filled(values_of_requests, device, *, heads=16, new_tokens=1, dtype=torch.float16, **paging):
    """Zero queries over keys that are each filled with one value: the output is the mean of the visible values."""
    keys = [torch.tensor(values, dtype=torch.float32)[:, None].expand(-1, 576) for values in values_of_requests]
    q = torch.zeros(len(keys) * new_tokens, heads, 576, dtype=dtype, device=device)
    return {"q": q, "scale": 1.0, **paged(keys, device, dtype=dtype, **paging)}


def random_batch(lengths, device, *, heads=16, new_tokens=1, latent=512, rope=64, dtype=torch.float16, **paging):
    """`new_tokens` is one count, or a list for a ragged batch."""
    width, ragged = latent + rope, isinstance(new_tokens, list)
    tokens = sum(new_tokens) if ragged else new_tokens * len(lengths)
    batch = paged([torch.randn(length, width) for length in lengths], device, dtype=dtype, **paging)
    batch |= {"q": torch.randn(tokens, heads, width).to(device, dtype), "kv_lora_rank": latent}
    if ragged:
        batch["cu_seqlens_q"] = ints([0, *itertools.accumulate(new_tokens)], device)
    return batch | {"scale": 2 * width**-0.5}


def plan_for(batch, **settings):
    """A plan for the batch whose scratch starts as NaN."""
    q = batch["q"] if isinstance(batch["q"], torch.Tensor) else batch["q"][0]
    offsets, requests = batch.get("cu_seqlens_q"), len(batch["seq_lens"])
    longest = len(q) // requests if offsets is None else int(offsets.diff().max())
    plan = DecodePlan(
        **{"max_requests": requests, "max_seqlen_q": max(longest, 1)} | settings,
        heads=q.shape[1],
        device=q.device,
        kv_lora_rank=batch.get("kv_lora_rank", 512),
        kv_dtype=batch["kv_cache"].dtype,
        allocate_workspace=lambda size: torch.full((size,), 255, dtype=torch.uint8, device=q.device),
    )
    plan.update(batch["seq_lens"], cu_seqlens_q=offsets, seqlen_q=longest if offsets is None else None)
    return plan


def decode(batch, *, plan=None, **settings):
    """Run the batch into outputs that start as NaN."""
    q = batch["q"] if isinstance(batch["q"], torch.Tensor) else batch["q"][0]
    dtype = torch.float16 if q.element_size() == 1 else q.dtype
    out = nans(*q.shape[:2], batch.get("kv_lora_rank", 512), dtype=dtype, device=q.device)
    lse = nans(*q.shape[:2], dtype=torch.float32, device=q.device)
    return mla_decode(**batch, plan=plan or plan_for(batch, **settings), out=out, out_lse=lse)


def assert_matches_reference(batch, **settings):
    assert_attention_close(*decode(batch, **settings), *decode_reference(**batch))


def assert_near_in_fp8(batch, **settings):
    """With fp8 queries, cache and arithmetic, whose products keep 14 bits: the output is as good as bfloat16's."""
    batch = batch | {name: batch[name].to(torch.float8_e4m3fn) for name in ("q", "kv_cache")}
    (out, lse), (want, want_lse) = decode(batch | {"fp8_arithmetic": True}, **settings), decode_reference(**batch)
    assert_attention_close(out.bfloat16(), None, want, None)
    torch.testing.assert_close(lse.double(), want_lse.double(), atol=1e-2, rtol=0)


def assert_rows(result, outs, lses):
    """Each token's rows are filled with its value in `outs`, and have its LSE in `lses`."""
    out, lse = result
    outs, lses = torch.tensor(outs, dtype=torch.float64), torch.tensor(lses, dtype=torch.float64)
    assert_attention_close(out, lse, outs[:, None, None].expand(out.shape), lses[:, None].expand(lse.shape))
