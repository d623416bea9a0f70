"""How the portable kernel reads a step's keys from each format of cache."""

import triton.language as tl

from atom_backend.kernels.triton_math import load_rows, rounded
from atom_backend.ops.sparse.formats import V4_ROW_BYTES, KvFormat
from atom_backend.runtime.triton_kernel import device_function

_V32, _V4 = tl.constexpr(int(KvFormat.DEEPSEEK_V32)), tl.constexpr(int(KvFormat.DEEPSEEK_V4))
_V4_ROW_BYTES = tl.constexpr(V4_ROW_BYTES)


@device_function
def _scaled_fp8(starts: tl.tensor, seen: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """float32 `[keys, groups, 512 / groups]`, for scales of `[keys, groups]`."""
    KEYS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    values = load_rows(starts, 1, seen, 512, tl.float32, False).to(tl.float32)
    return tl.reshape(values, [KEYS, GROUPS, 512 // GROUPS]) * scales[:, :, None]


@device_function
def load_values(
    page_starts: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    step: tl.tensor,
    page_size: tl.tensor,
    seen: tl.tensor,
    LATENT: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FNUZ: tl.constexpr,
) -> tl.tensor:
    """`[keys, LATENT]`, with zeros for the keys that are not seen."""
    KEYS: tl.constexpr = seen.shape[0]
    starts = page_starts + rows * row_stride
    if FORMAT == _V32:
        scales = load_rows((starts + 512).to(tl.pointer_type(tl.float32)), 1, seen, 4, tl.float32, False)
        values = rounded(_scaled_fp8(starts, seen, scales), DTYPE)
    elif FORMAT == _V4:
        scale_starts = page_starts + page_size.to(tl.int64) * _V4_ROW_BYTES + rows * 8
        exponents = tl.load(scale_starts[:, None] + tl.arange(0, 8)[None, :], seen[:, None], 0)
        exponents = tl.where(tl.arange(0, 8)[None, :] < 7, exponents, 0)  # the eighth byte is padding
        scaled = _scaled_fp8(starts, seen, (exponents.to(tl.uint32) << 23).to(tl.float32, bitcast=True))
        rope = load_rows((starts + 448).to(tl.pointer_type(tl.bfloat16)), 1, seen, 64, DTYPE, False).to(tl.float32)
        values = rounded(tl.where(tl.arange(0, 8)[None, :, None] == 7, rope[:, None, :], scaled), DTYPE)
    else:
        values = load_rows(starts, step, seen, LATENT, DTYPE, FNUZ)
    return tl.reshape(values, [KEYS, LATENT])


@device_function
def load_rope(
    starts: tl.tensor,
    step: tl.tensor,
    seen: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FNUZ: tl.constexpr,
) -> tl.tensor:
    if FORMAT == _V32:
        rope = load_rows((starts + 528).to(tl.pointer_type(tl.bfloat16)), 1, seen, ROPE, DTYPE, False).to(DTYPE)
    else:
        rope = load_rows(starts + LATENT * step, step, seen, ROPE, DTYPE, FNUZ)
    return rope
