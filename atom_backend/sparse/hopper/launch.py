"""Builds and launches the Hopper sparse kernels."""

import functools
import struct
from typing import NamedTuple

import torch

from atom_backend._runtime.cuda_kernel import CudaKernel, divisor_fields
from atom_backend._runtime.devices import only_building, processor_of
from atom_backend._runtime.placeholders import address
from atom_backend._runtime.strides import lse_strides
from atom_backend._runtime.tensor_map import NO_TENSOR_MAP
from atom_backend.decode.hopper.launch import CALL_FIELDS as DENSE_FIELDS
from atom_backend.sparse.call import Source, SparseCall
from atom_backend.sparse.formats import KvFormat, slot_stride
from atom_backend.sparse.hopper.deal import deal_tokens
from atom_backend.sparse.workspace import widest_tile, workspace_for

_SOURCE_FIELDS = "3P4qiII2i4x"
_CALL_FIELDS = f"{DENSE_FIELDS}{-struct.calcsize(DENSE_FIELDS) % 64}x{2 * _SOURCE_FIELDS}2iiIIQ"  # see call.cuh
_NOTES_BYTES = 5 * 1024  # what `SparseShared` holds beside keys and queries
_ALL_SHARED_BYTES = 227 * 1024
_EVICT_NORMAL, _EVICT_FIRST = 0x10 << 56, 0x12F << 52  # Hopper's codes for these L2 policies
_MOST_DECODE_ROUNDS = 4  # more tokens than this for each SM are a prefill's, which pick the same keys again
_MOST_NARROW_TILES = 4  # for each SM, up to which fp8 tiles of 16 heads finish sooner than those of 64


class _Variant(NamedTuple):
    dtype: torch.dtype
    kv_format: KvFormat
    fp8: bool
    latent: int
    rope: int
    tile_heads: int  # 8 only for fp8, in a tile of 16 rows

    @property
    def tile_rows(self) -> int:
        return max(self.tile_heads, 16)


def can_serve(call: SparseCall) -> bool:
    return (
        call.out.dtype in (torch.bfloat16, torch.float16)
        and call.cache_dtype != torch.float8_e4m3fnuz
        and call.q_latent.shape[2] in (256, 512)
        and call.q_rope.shape[2] in (0, 64)
        and call.is_aligned()
    )


def _variant_for(call: SparseCall, sm_count: int) -> _Variant:
    (tokens, heads, latent), fp8 = call.out.shape, call.cache_dtype.itemsize == 1
    is_small = not call.batch_invariant and tokens * heads * call.most_splits <= 16 * _MOST_NARROW_TILES * sm_count
    tile_heads = widest_tile(heads)
    if fp8 and (heads <= 32 or is_small):
        tile_heads = 8 if heads <= 8 else 16
    return _Variant(call.out.dtype, call.kv_format, fp8, latent, call.q_rope.shape[2], tile_heads)


@functools.cache
def _kernels(device: torch.device, variant: _Variant, building: bool) -> tuple[CudaKernel, CudaKernel]:
    """`building` keeps kernels that were only compiled apart from loaded ones."""
    rows, is_bfloat16 = variant.tile_rows, variant.dtype == torch.bfloat16
    tile = {"BFLOAT16": is_bfloat16, "LATENT": variant.latent, "TILE_ROWS": rows}
    keys = {"ROPE": variant.rope, "FORMAT": variant.kv_format, "FP8_CACHE": variant.fp8}
    roles: dict[str, int] = {"WIDE": rows == 64, "BFLOAT16_WEIGHTS": is_bfloat16}
    if variant.fp8 and rows == 16:
        path, name, shared_bytes = "sparse/hopper/fp8/attend.cu", "atom_sparse_hopper_fp8", _ALL_SHARED_BYTES
        roles["PRODUCT_HEADS"] = variant.tile_heads
    else:
        path, name = "sparse/hopper/attend.cu", "atom_sparse_hopper"
        shared_bytes = (2 * 64 + rows) * (variant.latent + 64) * 2 + _NOTES_BYTES
    build = functools.partial(CudaKernel, fields=_CALL_FIELDS, device=device)
    macros = {**tile, **keys, **roles, "SHARED_BYTES": shared_bytes}
    attend = build(path, name, macros, threads=512, shared_bytes=shared_bytes)
    threads = 512 if rows == 64 else 256
    macros = {**tile, "THREADS": threads}
    return attend, build(
        "sparse/hopper/combine.cu", "atom_sparse_hopper_combine", macros, threads=threads, shared_bytes=0
    )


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
    sm_count = processor_of(device).sm_count
    variant = _variant_for(call, sm_count)
    attend, combine = _kernels(device, variant, only_building())
    row_tiles = -(-heads // variant.tile_rows)
    deal = deal_tokens(tokens, call.most_splits, max(sm_count // row_tiles, 1))
    workspace = workspace_for(call) if deal.split_tokens else None
    pieces, piece_rows = address(workspace), row_tiles * 2 * deal.workers * variant.tile_rows
    reads_keys_once = row_tiles == 1 and tokens <= _MOST_DECODE_ROUNDS * sm_count
    parameter = attend.pack(
        # Dense decode's `Call`, without its cache, table and schedule.
        *(NO_TENSOR_MAP, NO_TENSOR_MAP),
        *(call.q_latent.data_ptr(), call.q_rope.data_ptr(), 0, 0, 0, 0, 0),
        *(address(call.sink), 0, address(call.kv_scale), 0, call.out.data_ptr(), address(call.lse)),
        *(pieces, pieces + 2 * latent * piece_rows),  # the statistics follow the pieces
        *(*call.q_latent.stride()[:2], *call.q_rope.stride()[:2], 0, 0, 0, 0),
        *(*call.out.stride()[:2], *lse_strides(call.lse)),
        *(*divisor_fields(heads), 0, 0, 0),
        *(deal.workers, 0, 0, 0, 0, 0, 0, 0, 0),
        *(call.logit_scale, call.value_scale),
        *_source_fields(call.sources[0], call.kv_format),
        *_source_fields(call.sources[1], call.kv_format),
        *(deal.whole_tokens, deal.split_tokens, *divisor_fields(deal.sharers)),
        _EVICT_FIRST if reads_keys_once else _EVICT_NORMAL,
    )
    attend.launch((deal.workers, row_tiles), parameter)
    if deal.split_tokens:
        combine.launch((deal.sharers, row_tiles), parameter)
