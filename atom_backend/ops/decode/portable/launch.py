"""The portable tier of decode: launches its Triton kernels."""

import functools

import torch

from atom_backend.ops.decode.args import DecodeCall
from atom_backend.ops.decode.plan import PlanState
from atom_backend.ops.decode.portable.attend import atom_decode_portable
from atom_backend.ops.decode.portable.attend_bundles import atom_decode_portable_bundles
from atom_backend.ops.decode.portable.combine import atom_decode_portable_combine
from atom_backend.ops.decode.sharing.kernels import BUNDLE_ROWS
from atom_backend.runtime.checks import FP8_DTYPES
from atom_backend.runtime.devices import Processor, processor_of
from atom_backend.runtime.placeholders import or_placeholder
from atom_backend.runtime.strides import lse_strides

_COMBINE_SHARES = 8  # programs for each boundary


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """The kernel decodes fp8 from its bytes, since not every GPU has the type."""
    return tensor.view(torch.uint8) if tensor.dtype in FP8_DTYPES else tensor


def _tiling(processor: Processor, tile_rows: int, dtype: torch.dtype, aligned: bool) -> dict[str, int]:
    if processor.backend == "interpreter":
        return {"STEP_KEYS": 64}
    if dtype == torch.float32 or processor.shared_bytes < 96 * 1024:
        return {"STEP_KEYS": 16, "num_warps": 4, "num_stages": 1}
    if not aligned:  # a rare layout: small steps keep its build short
        return {"STEP_KEYS": 16, "num_warps": 8, "num_stages": 1}
    step_keys = 64 if processor.shared_bytes >= 200 * 1024 and tile_rows < 64 else 32
    return {"STEP_KEYS": step_keys, "num_warps": 8, "num_stages": 2}


def launch(call: DecodeCall, plan: PlanState) -> None:
    layout, device = plan.layout, call.out.device
    tokens, heads, latent = call.q_latent.shape
    shared = (
        call.out,
        *call.out.stride(),
        or_placeholder(call.lse, torch.float32, device),
        *lse_strides(call.lse),
        call.lse is not None,
        or_placeholder(call.sink, torch.float32, device),
        call.sink is not None,
        plan.partial_out,
        plan.partial_lse,
        plan.boundaries,
        or_placeholder(call.cu_seqlens_q, torch.int32, device),
        call.seqlen_q,
        call.requests,
        tokens,
        heads,
        layout.group_rows,
        call.block_table.shape[0],
        or_placeholder(call.table_rows, torch.int32, device),
        call.table_rows is not None,
        call.seq_lens,
        call.most_keys,
        layout.partial_rows,
    )
    workers = layout.workers if tokens else 0
    # A batch-invariant block holds two sets of sums, which do not fit at 64 rows.
    tile_rows = min(layout.tile_rows, 32) if layout.split_tiles else layout.tile_rows
    inputs = (
        _as_stored(call.q_latent),
        *call.q_latent.stride(),
        _as_stored(call.q_rope),
        *call.q_rope.stride(),
        _as_stored(call.kv_cache),
        *call.kv_cache.stride(),
        *call.kv_cache.shape[:2],
        call.block_table,
        *call.block_table.stride(),
        call.causal,
        call.logit_scale,
        call.value_scale,
        or_placeholder(call.q_scale, torch.float32, device),
        call.q_scale is not None,
        or_placeholder(call.kv_scale, torch.float32, device),
        call.kv_scale is not None,
    )
    constants = {"LATENT": latent, "ROPE": call.q_rope.shape[2], "FNUZ": call.kv_cache.dtype == torch.float8_e4m3fnuz}
    tiling = functools.partial(_tiling, processor_of(device), dtype=call.out.dtype, aligned=call.is_aligned())
    atom_decode_portable(
        (workers, layout.group_rows // tile_rows),
        *shared,
        *inputs,
        **constants,
        SPLIT_TILES=layout.split_tiles,
        TILE_ROWS=tile_rows,
        **tiling(layout.tile_rows),
    )
    absent = or_placeholder(None, torch.int32, device)
    bundles = (absent, absent, 0)
    if bundler := plan.bundler:
        bundles = (bundler.members, bundler.member_tokens, plan.max_seqlen_q)
        atom_decode_portable_bundles((workers,), *shared, *inputs, *bundles, **constants, **tiling(BUNDLE_ROWS.value))
    shares = 1 if device.type == "cpu" else _COMBINE_SHARES
    atom_decode_portable_combine(
        (workers, shares), *shared, *bundles, LATENT=latent, SPLIT_TILES=layout.split_tiles, num_warps=4
    )
