"""The portable tier of sparse MLA: launches the two Triton kernels."""

from typing import Any

import torch

from atom_backend.ops.sparse.args import Source, SparseCall
from atom_backend.ops.sparse.formats import KvFormat, slot_stride
from atom_backend.ops.sparse.portable.kernels import atom_sparse_portable, atom_sparse_portable_combine
from atom_backend.ops.sparse.workspace import widest_tile, workspace_for
from atom_backend.runtime.devices import Processor, processor_of
from atom_backend.runtime.placeholders import or_placeholder
from atom_backend.runtime.strides import lse_strides


def _tiling(processor: Processor, heads: int, dtype: torch.dtype, aligned: bool) -> dict[str, int]:
    if processor.backend == "interpreter":
        return {"TILE_ROWS": widest_tile(heads), "STEP_KEYS": 64}
    if dtype == torch.float32 or processor.shared_bytes < 160 * 1024 or not aligned:
        return {"TILE_ROWS": 16, "STEP_KEYS": 16, "num_warps": 8, "num_stages": 1}
    return {"TILE_ROWS": widest_tile(heads), "STEP_KEYS": 32, "num_warps": 8, "num_stages": 2}


def _source_arguments(source: Source, kv_format: KvFormat) -> tuple[Any, ...]:
    cache, indices = source.cache, source.indices
    return (
        cache.view(torch.uint8) if cache.element_size() == 1 else cache,  # not every GPU has the fp8 types
        *(cache.stride(0), slot_stride(cache, kv_format), cache.stride(2)),
        *(cache.shape[1], source.slots),
        *(indices, *indices.stride(), indices.shape[1]),
        *(or_placeholder(source.lengths, torch.int32, cache.device), source.lengths is not None),
    )


def launch(call: SparseCall) -> None:
    (tokens, heads, latent), device = call.out.shape, call.out.device
    processor = processor_of(device)
    tiling = _tiling(processor, heads, call.out.dtype, call.is_aligned())
    row_tiles = -(-heads // tiling["TILE_ROWS"])
    splits = max(min(processor.sm_count // max(tokens * row_tiles, 1), call.most_splits), 1)
    partial_rows = tokens * heads * splits if splits > 1 else 0
    scratch = workspace_for(call)[: 4 * partial_rows * (latent + 1)].view(torch.float32) if partial_rows else None
    partials = or_placeholder(scratch, torch.float32, device)
    shared = (
        *(call.out, *call.out.stride()),
        *(or_placeholder(call.lse, torch.float32, device), *lse_strides(call.lse), call.lse is not None),
        *(partials, partials[partial_rows * latent :], heads, splits),
    )
    atom_sparse_portable(
        (tokens * splits * row_tiles,),
        *shared,
        *(call.q_latent, *call.q_latent.stride(), call.q_rope, *call.q_rope.stride()),
        *_source_arguments(call.sources[0], call.kv_format),
        *_source_arguments(call.sources[1], call.kv_format),
        *(or_placeholder(call.sink, torch.float32, device), call.sink is not None),
        *(or_placeholder(call.kv_scale, torch.float32, device), call.kv_scale is not None),
        *(call.logit_scale, call.value_scale),
        LATENT=latent,
        ROPE=call.q_rope.shape[2],
        FORMAT=int(call.kv_format),
        FNUZ=call.cache_dtype == torch.float8_e4m3fnuz,
        **tiling,
    )
    atom_sparse_portable_combine((partial_rows // splits,), *shared, LATENT=latent, num_warps=4)
