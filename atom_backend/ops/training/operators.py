"""The two `torch.library` operators behind `sink_attention`. They take packed requests, whose offsets never fall."""

from typing import Any

import torch
from torch import Tensor

from atom_backend.ops.prefill.api import mla_prefill
from atom_backend.ops.training.portable.launch import run_backward
from atom_backend.runtime import checks


def check_packed(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.check_qkv(q, k, v)
    for name, tensor in (("q", q), ("v", v)):
        if tensor.shape[2] % 8:  # the backward reads rows 16 bytes at a time
            raise ValueError(f"{name}'s head size is {tensor.shape[2]}; supported: multiples of 8")


def _new_outputs(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens, heads, _dim = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


def _new_gradients(grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Any:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), lse.new_empty(q.shape[1])


@torch.library.custom_op("atom_backend::sink_attention", mutates_args=())
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the LSE with the sink's term. That is `[heads, tokens]`, as the backward reads it."""
    out, lse = _new_outputs(q, k, v)
    mla_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, causal=causal, sink=sink, out=out, out_lse=lse.T)
    return out, lse


@torch.library.custom_op("atom_backend::sink_attention_backward", mutates_args=())
def attend_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k`, `v` and the sink. The last is float32 `[heads]`, and 0 if there is no sink."""
    check_packed(q, k, v)
    (tokens, heads, _), device = q.shape, q.device
    checks.check_offsets(cu_seqlens_q, cu_seqlens_k, device)
    sink = checks.check_sink(sink, heads, device)
    for name, tensor in (("grad_out", grad_out), ("out", out)):
        checks.check_tensor(name, tensor, (tokens, heads, v.shape[2]), (q.dtype,), device)
    checks.check_tensor("lse", lse, (heads, tokens), (torch.float32,), device)
    return run_backward(grad_out, out, lse, q, k, v, sink, cu_seqlens_q, cu_seqlens_k, scale, causal)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.causal = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or every step would fill a gradient for the LSE with zeros


def _differentiate(ctx: Any, grad_out: Tensor | None, _grad_lse: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 8
    *grad_qkv, grad_sink = attend_backward(grad_out, *ctx.saved_tensors, ctx.scale, ctx.causal)
    return *grad_qkv, grad_sink if ctx.needs_input_grad[3] else None, None, None, None, None


attend.register_fake(_new_outputs)
attend.register_autograd(_differentiate, setup_context=_save)
attend_backward.register_fake(_new_gradients)
