"""`sparse_mla`: checks its arguments, and hands them to a tier of kernels."""

import torch

from atom_backend.ops.sparse.args import Source, SparseCall
from atom_backend.ops.sparse.formats import FORMATS, PACKED_LATENT, PACKINGS, KvFormat
from atom_backend.ops.sparse.hopper import launch as hopper
from atom_backend.ops.sparse.portable import launch as portable
from atom_backend.ops.sparse.workspace import workspace_bytes
from atom_backend.runtime import checks
from atom_backend.runtime.devices import Processor, Tier, announce_tier, hopper_tier_allowed, processor_of
from atom_backend.runtime.launch_cache import LaunchCache, describe
from atom_backend.runtime.tracing import untraced

_MOST_PICKS = 2**24

_launch_cache = LaunchCache()


@untraced
def sparse_mla(
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float,
    kv_format: str = "plain",
    kv_lora_rank: int = 512,
    lengths: torch.Tensor | None = None,
    extra: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None] | None = None,
    sink: torch.Tensor | None = None,
    kv_scale: float | torch.Tensor | None = None,
    batch_invariant: bool = False,
    prefill: bool = False,
    sliding: bool = False,
    workspace: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_lse: torch.Tensor | None = None,
    return_lse: bool = True,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Absorbed MLA attention of each query token over the cache slots that it picked, for decode and prefill.

    Args:
        q: `[tokens, heads, width]`, or its latent and rope parts as a pair.
        kv_cache: `[pages, page_size, n]`, with any page stride. Slot s is row `s % page_size` of page `s // page_size`.
        indices: int32 `[tokens, k]` of slots. Negative ones, and those past the cache, are skipped.
        kv_format: "plain" (n is `width`, in q's dtype or fp8), "deepseek_v32" (656 bytes) or "deepseek_v4" (584 bytes).
        lengths: int32 `[tokens]`. Only that many of a token's indices count.
        extra: `(cache, indices, lengths)` for a second cache of the same format, under the same softmax.
        sink: `[heads]`, an unscaled logit that joins each softmax and has no value.
        kv_scale: what a plain cache's numbers are multiplied by; a number or one float32 on the device.
        batch_invariant: never splits a token's keys, so that its bits do not depend on the batch.
        prefill: says that the tokens are mostly those of a few prompts, and so pick the same keys again and again.
        sliding: says that a token's indices are mostly the token's before, with one more at one end and perhaps one
            fewer at the other. Neighbours then read those keys once. Other indices give the right result, but later.
        workspace: uint8 scratch. With it the call allocates none; an fp8 prefill unpacks its keys if they have room.

    Returns:
        `out`, `[tokens, heads, kv_lora_rank]` in q's dtype, and the float32 natural log-sum-exp `[tokens, heads]`, or
        None without `return_lse`. A token that sees no key gives (0, -inf).
    """
    q_parts = q if isinstance(q, tuple) and len(q) == 2 else (q, None)
    extra_parts = extra if isinstance(extra, tuple) and len(extra) == 3 else (extra, None, None)
    forms = (q_parts is q, extra_parts is extra)
    settings = (scale, kv_format, kv_lora_rank, batch_invariant, prefill, sliding, return_lse, *forms)
    inputs = (*q_parts, kv_cache, indices, lengths, *extra_parts, sink, kv_scale, workspace)
    signature = describe((*inputs, out, out_lse), settings)
    if repeated := _launch_cache.repeat(signature, out, out_lse):
        return repeated

    layout = FORMATS[checks.check_choice("kv_format", kv_format, tuple(FORMATS))]
    kv_cache = _check_cache("kv_cache", kv_cache, layout, None)
    device = kv_cache.device
    q_latent, q_rope = _check_query(q, kv_cache, layout, kv_lora_rank)
    tokens, heads, latent = q_latent.shape
    if kv_scale is not None and layout != KvFormat.PLAIN:
        raise ValueError(f"kv_scale was given, but a {kv_format} cache holds its own scales; leave it out")
    kv_factor, kv_scale = checks.check_scale("kv_scale", kv_scale, device)
    first = _check_picks(("indices", "lengths"), kv_cache, indices, lengths, tokens)
    call = SparseCall(
        q_latent=q_latent,
        q_rope=q_rope,
        kv_format=layout,
        sources=(first, _check_extra(extra, first, layout)),
        sink=checks.check_sink(sink, heads, device),
        logit_scale=checks.check_finite("scale", scale) * kv_factor,
        value_scale=kv_factor,
        kv_scale=kv_scale,
        batch_invariant=bool(batch_invariant),
        prefill=bool(prefill),
        sliding=bool(sliding),
        workspace=_check_workspace(workspace, device, heads, latent),
        out=checks.check_output("out", out, q_latent.shape, (q_latent.dtype,), device),
        lse=checks.check_lse_output(out_lse, return_lse, tokens, heads, device),
    )
    processor = processor_of(device)
    tier = tier_for(processor, q_latent.dtype, kv_cache.dtype, latent, q_rope.shape[2], call.is_aligned())
    announce_tier("sparse_mla", tier, processor.name)
    if tier == "portable":
        portable.launch(call)
    else:
        _launch_cache.launch(signature, hopper.Launch(call), call.inputs, call.out, call.lse)
    return call.out, call.lse


def tier_for(
    processor: Processor,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    kv_lora_rank: int,
    rope_dim: int,
    aligned: bool = True,
) -> Tier:
    """The tier that serves such calls.

    `dtype` is q's, and `aligned` rows are contiguous and start on 16 bytes. A packed cache has the `kv_dtype` uint8,
    and its widths are in `formats.py`.
    """
    is_built = hopper.has_variant(dtype, kv_dtype, kv_lora_rank, rope_dim)
    return "Hopper" if hopper_tier_allowed(processor) and is_built and aligned else "portable"


def _check_cache(name: str, value: object, layout: KvFormat, like: torch.Tensor | None) -> torch.Tensor:
    if like is not None:
        cache = checks.check_tensor(name, value, ["pages", "page_size", like.shape[2]], (like.dtype,), like.device)
    elif layout == KvFormat.PLAIN:
        cache = checks.check_tensor(name, value, ["pages", "page_size", "width"], checks.CACHE_DTYPES)
    else:
        cache = checks.check_tensor(name, value, ["pages", "page_size", PACKINGS[layout].token_bytes], (torch.uint8,))
    (_, page_size, row_bytes), (page_stride, row_stride, step) = cache.shape, cache.stride()
    checks.check_count(f"{name}'s page size", page_size, 1)
    if layout == KvFormat.PLAIN:
        return cache
    if step != 1 or (cache.data_ptr() | page_stride | row_stride) % 4:
        raise ValueError(
            f"{name} has strides {cache.stride()} and offset {cache.storage_offset()}; "
            "the rows of a packed cache must be contiguous and start on multiples of 4 bytes"
        )
    if layout == KvFormat.DEEPSEEK_V4 and page_size > 1 and row_stride != row_bytes:
        raise ValueError(f"{name} has strides {cache.stride()}; each page of a deepseek_v4 cache must be contiguous")
    return cache


def _check_query(
    q: object, kv_cache: torch.Tensor, layout: KvFormat, kv_lora_rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    dtypes: tuple[torch.dtype, ...]
    if layout == KvFormat.PLAIN:
        latent, width = checks.check_kv_lora_rank(kv_lora_rank), kv_cache.shape[2]
        rope = checks.check_choice(f"kv_cache's width of {width} less kv_lora_rank", width - latent, checks.ROPE_WIDTHS)
        dtypes = (torch.bfloat16, torch.float16) if kv_cache.dtype in checks.FP8_DTYPES else (kv_cache.dtype,)
    else:
        latent = checks.check_choice(
            "kv_lora_rank of a packed cache", checks.check_kv_lora_rank(kv_lora_rank), (PACKED_LATENT,)
        )
        rope, dtypes = PACKINGS[layout].rope, (torch.bfloat16, torch.float32)
    return checks.check_absorbed_query(q, latent, rope, dtypes, kv_cache.device)


def _check_picks(names: tuple[str, str], cache: torch.Tensor, indices: object, lengths: object, tokens: int) -> Source:
    picks = checks.check_tensor(names[0], indices, [tokens, "k"], (torch.int32,), cache.device)
    checks.check_count(f"the width of {names[0]}", picks.shape[1], 0, _MOST_PICKS)
    counts = None if lengths is None else checks.check_index_vector(names[1], lengths, tokens, cache.device)
    return Source(cache, picks, counts)


def _check_extra(extra: object, first: Source, layout: KvFormat) -> Source:
    if extra is None:
        return Source(first.cache, first.indices[:, :0], None)
    if not isinstance(extra, tuple | list):
        raise TypeError(f"extra must be the tuple (cache, indices, lengths), not {type(extra).__name__}")
    if len(extra) != 3:
        raise ValueError(f"extra has {len(extra)} parts; expected (cache, indices, lengths), where lengths may be None")
    cache = _check_cache("extra[0]", extra[0], layout, first.cache)
    return _check_picks(("extra[1]", "extra[2]"), cache, extra[1], extra[2], first.indices.shape[0])


def _check_workspace(value: object, device: torch.device, heads: int, latent: int) -> torch.Tensor | None:
    if value is None:
        return None
    workspace = checks.check_tensor("workspace", value, ["bytes"], (torch.uint8,), device)
    needed = workspace_bytes(device, heads, latent)
    if workspace.shape[0] < needed or workspace.stride(0) != 1 or workspace.data_ptr() % 16:
        raise ValueError(
            f"workspace has {workspace.shape[0]} bytes at offset {workspace.storage_offset()} with stride "
            f"{workspace.stride(0)}; {heads} heads need {needed} contiguous bytes, aligned to 16"
        )
    return workspace
