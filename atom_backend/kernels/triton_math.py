"""Device functions that several portable kernels use."""

import math

import triton.language as tl

from atom_backend.runtime.triton_kernel import INTERPRETED, device_function

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# Stands in for a sink of +inf, whose LSE a merge would read as an empty side.
LARGEST_SINK = tl.constexpr(1e30)
FLOAT16_LIFT = tl.constexpr(14)  # the largest float16 weight is 2 to this power


@device_function
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """accumulator + a @ b, in full precision for float32. The interpreter has no bfloat16 arithmetic."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")


@device_function
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest value of `dtype` to a float32. The interpreter's own conversion to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(value == value, nearest, value)
    return value.to(dtype)


@device_function
def add_values(weights: tl.tensor, values: tl.tensor, accumulator: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """accumulator * decay + weights @ values, for a decay of each row.

    Tensor cores round their sums toward zero, which float16 would show over a long row, so there they sum one step.
    """
    if values.dtype == tl.float16:
        product = dot(weights, values, tl.zeros_like(accumulator))
        accumulator = tl.fma(accumulator, tl.broadcast_to(decay[:, None], accumulator.shape), product)
    else:
        accumulator = dot(weights, values, accumulator * decay[:, None])
    return accumulator


@device_function
def lifted(logit_log2: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What stands for a row's max. In float16 it lies lower, so that small weights stay above the subnormals."""
    if dtype == tl.float16:
        # Where float32 is coarse, the difference could round so far down that a weight overflows.
        logit_log2 = tl.where(tl.abs(logit_log2) < 2.0**20, logit_log2 - FLOAT16_LIFT, logit_log2)
    return logit_log2


@device_function
def merge_weights(lse_a: tl.tensor, lse_b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The shares of two sides in their union, and its LSE. An infinite LSE marks an empty side, of share 0."""
    lse_a = tl.where(lse_a == float("inf"), float("-inf"), lse_a)
    lse_b = tl.where(lse_b == float("inf"), float("-inf"), lse_b)
    max_lse = tl.maximum(lse_a, lse_b)
    empty = max_lse == float("-inf")
    max_lse = tl.where(empty, 0.0, max_lse)
    mass_a, mass_b = tl.exp(lse_a - max_lse), tl.exp(lse_b - max_lse)
    total = tl.where(empty, 1.0, mass_a + mass_b)
    return mass_a / total, mass_b / total, tl.where(empty, float("-inf"), max_lse + tl.log(total))


@device_function
def weighted(weight: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Each row times its weight. An empty side's rows may hold NaN, which a zero weight would not cancel."""
    return tl.where(weight[:, None] == 0, 0.0, weight[:, None] * rows.to(tl.float32))


@device_function
def finish_softmax(row_max_log2: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises an online softmax's accumulator, and the LSE. A sink of -inf has no effect."""
    has_keys = total != 0
    total = tl.where(has_keys, total, 1.0)
    lse = tl.where(has_keys, (row_max_log2 + tl.log2(total)) * LN_2, float("-inf"))
    share, _, lse = merge_weights(lse, tl.minimum(sink, LARGEST_SINK))
    return share / total, lse


@device_function
def load_rows(
    starts: tl.tensor, step: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr, FNUZ: tl.constexpr
) -> tl.tensor:
    """`[rows, WIDTH]`, with zeros in the rows that are not real. Bytes are read as e4m3."""
    rows = tl.load(starts[:, None] + tl.arange(0, WIDTH)[None, :] * step, real[:, None], 0)
    if rows.dtype == tl.uint8:
        # Moved into a float16's fields, the bits give the value over 2^8, or over 2^7 in the fnuz dialect.
        bits = rows.to(tl.uint16)
        is_nan = (bits == 0x80) if FNUZ else ((bits & 0x7F) == 0x7F)
        bits = tl.where(is_nan, 0x7E00, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        rows = (bits.to(tl.float16, bitcast=True) * (128.0 if FNUZ else 256.0)).to(tl.float16)
        if not INTERPRETED:
            rows = rows.to(DTYPE)
    return rows
