"""Builds and launches the Hopper sparse kernels."""

import functools

import torch

from atom_backend._runtime.cuda_kernel import CudaKernel, divisor_fields
from atom_backend._runtime.devices import only_building, processor_of
from atom_backend._runtime.placeholders import address
from atom_backend._runtime.strides import lse_strides
from atom_backend._runtime.tensor_map import NO_TENSOR_MAP
from atom_backend.sparse.call import Source, SparseCall
from atom_backend.sparse.formats import KvFormat, slot_stride
from atom_backend.sparse.hopper.deal import deal_tokens
from atom_backend.sparse.workspace import widest_tile, workspace_for

_SOURCE_FIELDS = "3P4qiII2i4x"
_CALL_FIELDS = f"128s128s15P12qiIIiII9i2f36x{_SOURCE_FIELDS * 2}2iiIIQ"  # `SparseCall` in call.cuh
_NOTES_BYTES = 5 * 1024  # what `SparseShared` holds beside keys and queries
_ALL_SHARED_BYTES = 227 * 1024
_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
LAB: dict[str, int] = {}


def can_serve(call: SparseCall) -> bool:
    return (
        call.out.dtype in (torch.bfloat16, torch.float16)
        and call.cache_dtype != torch.float8_e4m3fnuz
        and call.q_latent.shape[2] in (256, 512)
        and call.q_rope.shape[2] in (0, 64)
        and call.is_aligned()
    )


@functools.cache
def _kernels(
    device: torch.device,
    dtype: torch.dtype,
    kv_format: KvFormat,
    fp8: bool,
    latent: int,
    rope: int,
    tile_rows: int,
    building: bool,
) -> tuple[CudaKernel, CudaKernel]:
    """`building` keeps kernels that were only compiled apart from loaded ones."""
    variant = {"BFLOAT16": dtype == torch.bfloat16, "LATENT": latent, "TILE_ROWS": tile_rows}
    key = {"ROPE": rope, "FORMAT": kv_format, "FP8_CACHE": fp8}
    roles = {"WIDE": tile_rows == 64, "BFLOAT16_WEIGHTS": dtype == torch.bfloat16}
    keeps_fp8 = fp8 and tile_rows == 16
    shared_bytes = _ALL_SHARED_BYTES if keeps_fp8 else (2 * 64 + tile_rows) * (latent + 64) * 2 + _NOTES_BYTES
    key |= {"READ_AHEAD": 0, "INDEX_FIRST": 1, "HALVES": 1, "BATCH": 1, "ALL_ARRIVE": 1, "STAGE_COUNT": 4}
    key |= {name: value for name, value in LAB.items() if name.isupper()}
    shared_bytes = LAB.get("SHARED", shared_bytes)
    attend = CudaKernel(
        "sparse/hopper/fp8/attend.cu" if keeps_fp8 else "sparse/hopper/attend.cu",
        "atom_sparse_hopper_fp8" if keeps_fp8 else "atom_sparse_hopper",
        variant | key | roles | {"SHARED_BYTES": shared_bytes},
        fields=_CALL_FIELDS,
        threads=512,
        shared_bytes=shared_bytes,
        device=device,
    )
    threads = 512 if tile_rows == 64 else 256
    combine = CudaKernel(
        "sparse/hopper/combine.cu",
        "atom_sparse_hopper_combine",
        variant | {"THREADS": threads},
        fields=_CALL_FIELDS,
        threads=threads,
        shared_bytes=0,
        device=device,
    )
    return attend, combine


def _source_fields(source: Source, kv_format: KvFormat) -> tuple[int, ...]:
    cache, indices = source.cache, source.indices
    return (
        *(cache.data_ptr(), indices.data_ptr(), address(source.lengths)),
        *(cache.stride(0) * cache.element_size(), slot_stride(cache, kv_format) * cache.element_size()),
        *indices.stride(),
        *divisor_fields(cache.shape[1]),
        *(source.slots, indices.shape[1]),
    )


def launch(call: SparseCall) -> None:
    (tokens, heads, latent), device = call.out.shape, call.out.device
    is_fp8 = call.cache_dtype.itemsize == 1
    tile_rows = LAB.get("tile_rows", 16 if is_fp8 and heads <= 32 else widest_tile(heads))
    attend, combine = _kernels(
        device, call.out.dtype, call.kv_format, is_fp8, latent, call.q_rope.shape[2], tile_rows, only_building()
    )
    row_tiles, sm_count = -(-heads // tile_rows), processor_of(device).sm_count
    deal = deal_tokens(tokens, min(call.most_splits, LAB.get("splits", 1 << 30)), max(sm_count // row_tiles, 1))
    workspace = workspace_for(call) if deal.split_tokens else None
    pieces = address(workspace)
    piece_stats = pieces + row_tiles * 2 * deal.workers * tile_rows * latent * 2
    fields: tuple[bytes | float, ...] = (
        *(NO_TENSOR_MAP, NO_TENSOR_MAP),
        *map(address, (call.q_latent, call.q_rope, None, None, None, None, None)),
        *map(address, (call.sink, None, call.kv_scale, None, call.out, call.lse)),
        *(pieces, piece_stats),
        *(*call.q_latent.stride()[:2], *call.q_rope.stride()[:2], 0, 0, 0, 0),
        *(*call.out.stride()[:2], *lse_strides(call.lse)),
        *(*divisor_fields(heads), *divisor_fields(1)),
        *(deal.workers, tokens, tokens, 1, 0, 0, 0, 0, 0),
        *(call.logit_scale, call.value_scale),
        *_source_fields(call.sources[0], call.kv_format),
        *_source_fields(call.sources[1], call.kv_format),
        *(deal.whole_tokens, deal.split_tokens, *divisor_fields(deal.sharers)),
        _EVICT_FIRST if LAB.get("once", row_tiles == 1 and tokens <= 4 * sm_count) else _EVICT_NORMAL,
    )
    attend((deal.workers, row_tiles), *fields)
    if deal.split_tokens:
        combine((deal.sharers, row_tiles), *fields)
