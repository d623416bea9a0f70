"""Inputs for the training tests, and the check against float64 autograd."""

import math

import torch

from atom_backend import sink_attention
from atom_backend.ops.training.reference import sink_attention_reference
from tests.ops.prefill.cases import random_call

LEAVES = ("q", "k", "v", "sink")


def packed_call(q_lengths, k_lengths, device, *, heads=4, kv_heads=2, dims=(64, 64), dtype=torch.float16):
    """Keyword arguments, and `grad_out`. The sinks lie near the LSE: far above it, every gradient would be about 0."""
    call = random_call(q_lengths, k_lengths, device, heads=heads, kv_heads=kv_heads, dims=dims, dtype=dtype)
    call["sink"] = math.log(1 + max(k_lengths, default=0)) + torch.randn(heads, device=device)
    call["grad_out"] = torch.randn(sum(q_lengths), heads, dims[1], dtype=dtype, device=device)
    return call


def batched_call(batch, rows, keys, device, **options):
    call = packed_call([rows] * batch, [keys] * batch, device, **options)
    del call["cu_seqlens_q"], call["cu_seqlens_k"]
    lengths = {"q": rows, "grad_out": rows, "k": keys, "v": keys}
    return call | {name: call[name].unflatten(0, (batch, length)) for name, length in lengths.items()}


def differentiate(call, attend=sink_attention, dtype=None):
    """The output under "out", and each leaf's gradient under its name."""
    leaves = {name: call[name].detach().to(dtype).requires_grad_() for name in LEAVES if call[name] is not None}
    out = attend(**{name: value for name, value in call.items() if name != "grad_out"} | leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), call["grad_out"].to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_accurate(call, got=None):
    """float32 has fixed tolerances. The other dtypes may err twice as much as plain PyTorch does in them."""
    got, want = got or differentiate(call), differentiate(call, sink_attention_reference, torch.float64)
    is_float32 = call["q"].dtype == torch.float32
    plain = None if is_float32 else differentiate(call, sink_attention_reference)
    for name in want:
        like = call["grad_out" if name == "out" else name]
        assert (got[name].shape, got[name].dtype) == (like.shape, like.dtype)
        if is_float32:
            assert torch.allclose(got[name].double(), want[name], rtol=1e-4, atol=1e-4), f"{name} is wrong"
            continue
        for order in (2, math.inf):
            ours, theirs = (float((each[name] - want[name]).flatten().norm(order)) for each in (got, plain))
            assert ours <= 2 * theirs, f"{name} is wrong by {ours:.3g}, and plain PyTorch by {theirs:.3g}"


def assert_same_bits(got, want):
    for name in want:
        assert torch.equal(got[name], want[name]), name
