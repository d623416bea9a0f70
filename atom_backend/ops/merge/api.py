"""`merge_states`: checks its arguments and launches a kernel."""

import torch

from atom_backend.ops.merge.hopper.launch import Launch, has_variant
from atom_backend.ops.merge.portable.kernel import merge_portable
from atom_backend.runtime import checks
from atom_backend.runtime.devices import Processor, Tier, announce_tier, hopper_tier_allowed, processor_of
from atom_backend.runtime.launch_cache import LaunchCache, describe
from atom_backend.runtime.strides import are_aligned
from atom_backend.runtime.tracing import untraced

MAX_HEAD_DIM = 2048
_MAX_ROWS = 2**30  # the kernel counts rows in 32 bits

_launch_cache = LaunchCache()


@untraced
def merge_states(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    *,
    tokens_with_context: int | None = None,
    out_scale: float | torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_lse: torch.Tensor | None = None,
    return_lse: bool = True,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Merge the attention results over two disjoint sets of keys into the result over both.

    Args:
        out_a, out_b: `[tokens, heads, head_dim]` of one dtype. Every tensor may have any strides.
        lse_a, lse_b: float32 `[tokens, heads]`, natural log. -inf or +inf marks an empty side, whose values are
            ignored. Two empty sides give (0, -inf).
        tokens_with_context: Tokens from this one on take side b alone, and side a is not read there.
        out_scale: A positive number, or one float32 on the device. With it, `out` is e4m3 and holds the result
            divided by the scale, saturated.
        out, out_lse: Where to write. Each may be one of the inputs, but must not overlap them in any other way.
        return_lse: False skips the LSE's write.

    Returns:
        `(out, lse)`, or `(out, None)` with `return_lse=False`.
    """
    settings = (tokens_with_context, return_lse, out_scale is None)
    signature = describe((out_a, lse_a, out_b, lse_b, out, out_lse), settings)
    if repeated := _launch_cache.repeat(signature, out, out_lse):
        return repeated

    checks.check_tensor("out_a", out_a, ("tokens", "heads", "head_dim"), checks.ACTIVATION_DTYPES)
    (tokens, heads, head_dim), device = out_a.shape, out_a.device
    checks.check_count("out_a's head count", heads, 1)
    checks.check_count("out_a's head size", head_dim, 1, MAX_HEAD_DIM)
    checks.check_count("out_a's token count", tokens, 0, _MAX_ROWS // heads)
    checks.check_tensor("out_b", out_b, out_a.shape, (out_a.dtype,), device)
    checks.check_tensor("lse_a", lse_a, (tokens, heads), (torch.float32,), device)
    checks.check_tensor("lse_b", lse_b, (tokens, heads), (torch.float32,), device)
    if tokens_with_context is None:
        tokens_with_context = tokens
    tokens_with_context = checks.check_count("tokens_with_context", tokens_with_context, 0, tokens)
    host_scale, device_scale = checks.check_scale("out_scale", out_scale, device)
    if host_scale <= 0:
        raise ValueError(f"out_scale is {out_scale}; it must be positive")
    if out_scale is None and isinstance(out, torch.Tensor) and out.dtype in checks.FP8_DTYPES:
        raise ValueError(f"out has dtype {out.dtype}, which needs out_scale")
    out_dtypes = (out_a.dtype,) if out_scale is None else checks.FP8_DTYPES
    out = checks.check_output("out", out, out_a.shape, out_dtypes, device)
    lse = checks.check_lse_output(out_lse, return_lse, tokens, heads, device)
    checks.check_in_place("out", out, out_a=out_a, out_b=out_b)
    checks.check_in_place("out_lse", lse, lse_a=lse_a, lse_b=lse_b)

    processor, a, b = processor_of(device), (out_a, lse_a), (out_b, lse_b)
    tier = tier_for(processor, out.dtype, head_dim, are_aligned(out, out_a, out_b))
    announce_tier("merge_states", tier, processor.name)
    if tier == "Hopper":
        _launch_cache.launch(signature, Launch(out, lse, a, b, tokens_with_context), (*a, *b), out, lse)
    else:
        merge_portable(out, lse, a, b, tokens_with_context, host_scale, device_scale)
    return out, lse


def tier_for(processor: Processor, dtype: torch.dtype, head_dim: int, aligned: bool = True) -> Tier:
    """The tier that serves such calls. `dtype` is out's, and `aligned` rows are contiguous and start on 16 bytes."""
    return "Hopper" if hopper_tier_allowed(processor) and has_variant(dtype, head_dim) and aligned else "portable"
