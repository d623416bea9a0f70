"""Device functions that several portable kernels use."""

import math

import triton.language as tl

from atom_backend._runtime.triton_kernel import INTERPRETED, device_function

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
# Stands in for a sink of +inf, whose LSE a merge would read as an empty side.
LARGEST_SINK = tl.constexpr(1e30)


@device_function
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """accumulator + a @ b, in full precision for float32. The interpreter has no bfloat16 arithmetic."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator, input_precision="ieee")


@device_function
def merge_weights(lse_a: tl.tensor, lse_b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The shares of two sides in their union, and its LSE. An infinite LSE marks an empty side, of share 0."""
    lse_a = tl.where(lse_a == float("inf"), float("-inf"), lse_a)
    lse_b = tl.where(lse_b == float("inf"), float("-inf"), lse_b)
    top = tl.maximum(lse_a, lse_b)
    empty = top == float("-inf")
    top = tl.where(empty, 0.0, top)
    mass_a, mass_b = tl.exp(lse_a - top), tl.exp(lse_b - top)
    total = tl.where(empty, 1.0, mass_a + mass_b)
    return mass_a / total, mass_b / total, tl.where(empty, float("-inf"), top + tl.log(total))


@device_function
def finish_softmax(top_log2: tl.tensor, total: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises an online softmax's accumulator, and the LSE. A sink of -inf has no effect."""
    has_keys = total != 0
    total = tl.where(has_keys, total, 1.0)
    lse = tl.where(has_keys, (top_log2 + tl.log2(total)) * LN_2, float("-inf"))
    share, _, lse = merge_weights(lse, tl.minimum(sink, LARGEST_SINK))
    return share / total, lse
