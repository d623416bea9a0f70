"""The Triton merge kernel. A row is one head of one token; a block owns whole rows, so it can write in place."""

import torch
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from atom_backend.kernels.triton_math import merge_weights, weighted
from atom_backend.runtime import params
from atom_backend.runtime.devices import processor_of
from atom_backend.runtime.placeholders import or_placeholder
from atom_backend.runtime.strides import lse_strides
from atom_backend.runtime.triton_kernel import TritonKernel, device_function

_WARPS = 4
_NARROWEST_STRIP = 64  # one cache line of 16-bit values
_MOST_STRIPS = 4


@device_function
def _encode_e4m3(value: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The byte of the nearest e4m3 number, saturating, for GPUs that have no such conversion."""
    BIAS: tl.constexpr = 8 if FNUZ else 7
    magnitude = tl.minimum(tl.abs(value), 240.0 if FNUZ else 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - BIAS) << 3)  # ties go to even
    # Adding 2^23 leaves the rounded count of subnormal steps in the low bits.
    subnormal = (magnitude * (4 << BIAS) + 8388608.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(magnitude < 2.0 / (1 << BIAS), subnormal, normal)
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:  # which has no negative zero: that byte is its NaN
        sign = tl.where(code == 0, 0, sign)
    return tl.where(value != value, 0x80 if FNUZ else 0x7F, code | sign).to(tl.uint8)


@TritonKernel
def atom_merge_states(
    out: params.Rows,
    out_token_stride: params.RowStride,
    out_head_stride: params.RowStride,
    out_dim_stride: params.UnitStride,
    a: params.Rows,
    a_token_stride: params.RowStride,
    a_head_stride: params.RowStride,
    a_dim_stride: params.UnitStride,
    b: params.Rows,
    b_token_stride: params.RowStride,
    b_head_stride: params.RowStride,
    b_dim_stride: params.UnitStride,
    out_lse: params.Pointer,
    out_lse_token_stride: params.Long,
    out_lse_head_stride: params.Long,
    a_lse: params.Pointer,
    a_lse_token_stride: params.Long,
    a_lse_head_stride: params.Long,
    b_lse: params.Pointer,
    b_lse_token_stride: params.Long,
    b_lse_head_stride: params.Long,
    device_scale: params.Pointer,
    host_scale: params.Float,
    has_device_scale: params.Int,
    writes_lse: params.Int,
    tokens: params.Int,
    tokens_with_context: params.Int,
    heads: params.Int,
    HEAD_DIM: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    FNUZ: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.uint32)
    token, head = row // heads.to(tl.uint32), row % heads.to(tl.uint32)
    in_a, in_b = token.to(tl.int32) < tokens_with_context, token.to(tl.int32) < tokens
    token, head = token.to(tl.int64), head.to(tl.int64)
    a += (token * a_token_stride + head * a_head_stride)[:, None]
    b += (token * b_token_stride + head * b_head_stride)[:, None]
    out += (token * out_token_stride + head * out_head_stride)[:, None]
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()

    # No load waits for another, so the whole block costs one trip to memory. Taking a row in narrow strips gives a
    # thread several vectors of one row, and so one row's arithmetic.
    lse_a = tl.load(a_lse + token * a_lse_token_stride + head * a_lse_head_stride, in_a, float("-inf"))
    lse_b = tl.load(b_lse + token * b_lse_token_stride + head * b_lse_head_stride, in_b, float("-inf"))
    strips = ()  # type: tuple[tl.tuple, ...]
    for first in tl.static_range(0, HEAD_DIM, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        strip_a = tl.load(a + column.to(tl.int64) * a_dim_stride, in_a[:, None] & (column < HEAD_DIM))
        strip_b = tl.load(b + column.to(tl.int64) * b_dim_stride, in_b[:, None] & (column < HEAD_DIM))
        strips += ((column, strip_a, strip_b),)
    tl.debug_barrier()  # several warps may read an input element that one of them overwrites

    weight_a, weight_b, lse = merge_weights(lse_a, lse_b)
    for index in tl.static_range(len(strips)):
        column, strip_a, strip_b = strips[index]
        merged = weighted(weight_a, strip_a) + weighted(weight_b, strip_b)
        if out.dtype.element_ty.primitive_bitwidth == 8:
            merged /= host_scale * tl.load(device_scale, has_device_scale != 0, 1.0)
        if out.dtype.element_ty == tl.uint8:
            merged = _encode_e4m3(merged, FNUZ)
        tl.store(out + column.to(tl.int64) * out_dim_stride, merged, in_b[:, None] & (column < HEAD_DIM))
    if writes_lse != 0:
        tl.store(out_lse + token * out_lse_token_stride + head * out_lse_head_stride, lse, in_b)


def merge_portable(
    out: torch.Tensor,
    out_lse: torch.Tensor | None,
    a: tuple[torch.Tensor, torch.Tensor],
    b: tuple[torch.Tensor, torch.Tensor],
    tokens_with_context: int,
    host_scale: float,
    device_scale: torch.Tensor | None,
) -> None:
    (tokens, heads, head_dim), device = out.shape, out.device
    processor = processor_of(device)
    fnuz = out.dtype == torch.float8_e4m3fnuz
    converts_to_e4m3 = processor.backend == "cuda" and int(processor.arch) >= 89
    if fnuz or (out.dtype == torch.float8_e4m3fn and not converts_to_e4m3):
        out = out.view(torch.uint8)
    strip = max(_NARROWEST_STRIP, (1 << (head_dim - 1).bit_length()) // _MOST_STRIPS)
    block_rows = _WARPS * 32 * 8 // strip  # eight values a thread in each strip
    if processor.backend == "interpreter":  # whose time goes by blocks, not by elements
        block_rows *= 64
    atom_merge_states(
        (-(-tokens * heads // block_rows),),
        *(out, *out.stride()),
        *(a[0], *a[0].stride()),
        *(b[0], *b[0].stride()),
        *(or_placeholder(out_lse, torch.float32, device), *lse_strides(out_lse)),
        *(a[1], *a[1].stride()),
        *(b[1], *b[1].stride()),
        *(or_placeholder(device_scale, torch.float32, device), host_scale, int(device_scale is not None)),
        *(int(out_lse is not None), tokens, tokens_with_context, heads),
        HEAD_DIM=head_dim,
        STRIP=strip,
        BLOCK_ROWS=block_rows,
        FNUZ=fnuz,
        DEPENDENT_LAUNCH=processor.has_dependent_launch,
        num_warps=_WARPS,
        **({"launch_pdl": True} if processor.has_dependent_launch else {}),
    )
