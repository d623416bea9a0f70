"""Builds and launches the Hopper sparse kernels."""

import functools
from typing import NamedTuple

import torch

from atom_backend.ops.sparse.args import SparseCall
from atom_backend.ops.sparse.formats import KvFormat
from atom_backend.ops.sparse.hopper.parameter import PACKER, SPARSE_CALL, schedule_fields, shape_fields
from atom_backend.ops.sparse.hopper.schedule import schedule_tokens
from atom_backend.ops.sparse.hopper.unpacking import UnpackedCopy, copy_for
from atom_backend.ops.sparse.workspace import widest_tile, workspace_for
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import only_building, processor_of
from atom_backend.runtime.placeholders import address

_NO_COPY = (0,) * 5
_META_BYTES = 5 * 1024  # what `SparseSharedStorage` holds beside keys and queries
_ALL_SHARED_BYTES = 227 * 1024
_EVICT_NORMAL, _EVICT_FIRST = 0x10 << 56, 0x12F << 52  # Hopper's codes for these L2 policies
_MOST_DECODE_ROUNDS = 4  # more tokens than this for each SM are a prefill's, which pick the same keys again
_UNPACKING_BLOCKS = 2  # for each SM
_MOST_NARROW_TILES = 4  # for each SM, up to which fp8 tiles of 16 heads finish sooner than those of 64


class _Variant(NamedTuple):
    dtype: torch.dtype
    kv_format: KvFormat
    fp8: bool
    latent: int
    rope: int
    tile_heads: int  # 8 only for fp8, in a tile of 16 rows
    reads_copy: bool = False

    @property
    def tile_rows(self) -> int:
        return max(self.tile_heads, 16)

    @property
    def macros(self) -> dict[str, int]:
        tile = {"BFLOAT16": self.dtype == torch.bfloat16, "LATENT": self.latent, "TILE_ROWS": self.tile_rows}
        return {**tile, "ROPE": self.rope, "FORMAT": self.kv_format, "FP8_CACHE": self.fp8}


def has_variant(dtype: torch.dtype, kv_dtype: torch.dtype, latent: int, rope: int) -> bool:
    return (
        dtype in (torch.bfloat16, torch.float16)
        and kv_dtype != torch.float8_e4m3fnuz
        and latent in (256, 512)
        and rope in (0, 64)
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
    rows = variant.tile_rows
    roles: dict[str, int] = {"WIDE": rows == 64, "BFLOAT16_WEIGHTS": variant.dtype == torch.bfloat16}
    if variant.fp8 and rows == 16:
        path, name, shared_bytes = "ops/sparse/hopper/fp8/attend.cu", "atom_sparse_hopper_fp8", _ALL_SHARED_BYTES
        roles["MMA_HEADS"] = variant.tile_heads
    else:
        path, name = "ops/sparse/hopper/attend.cu", "atom_sparse_hopper"
        shared_bytes = (2 * 64 + rows) * (variant.latent + 64) * 2 + _META_BYTES
        # Holding back gains nothing on V4's short key lists, which are those without a rope.
        roles |= {"READS_COPY": variant.reads_copy, "HOLDS_BACK": rows == 64 and variant.rope > 0 and not variant.fp8}
    build = functools.partial(CudaKernel, parameter=SPARSE_CALL, device=device)
    macros = {**variant.macros, **roles, "SHARED_BYTES": shared_bytes}
    attend = build(path, name, macros, threads=512, shared_bytes=shared_bytes)
    threads = 512 if rows == 64 else 256
    macros = {name: variant.macros[name] for name in ("BFLOAT16", "LATENT", "TILE_ROWS")} | {"THREADS": threads}
    return attend, build(
        "ops/sparse/hopper/combine.cu", "atom_sparse_hopper_combine", macros, threads=threads, shared_bytes=0
    )


@functools.cache
def _unpacking_kernels(device: torch.device, variant: _Variant, building: bool) -> list[CudaKernel]:
    """In the order of their launches."""
    macros = {**variant.macros, "WIDE": False, "THREADS": 512}
    build = functools.partial(CudaKernel, parameter=SPARSE_CALL, threads=512, shared_bytes=0, device=device)
    return [
        build(f"ops/sparse/hopper/unpack/{name}.cu", f"atom_sparse_hopper_{name}", macros, starts_early=name != "mark")
        for name in ("mark", "place", "fill")
    ]


class _Attention:
    """One launch of an attention kernel, and of its combine."""

    def __init__(self, call: SparseCall, variant: _Variant, sm_count: int, copy: UnpackedCopy | None) -> None:
        tokens, heads, latent = call.out.shape
        self._attend, self._combine = _kernels(call.out.device, variant, only_building())
        self._row_tiles = row_tiles = -(-heads // variant.tile_rows)
        self._schedule = schedule = schedule_tokens(tokens, call.most_splits, max(sm_count // row_tiles, 1))
        self._workspace = workspace_for(call) if schedule.split_tokens else None
        partials, partial_rows = address(self._workspace), row_tiles * 2 * schedule.workers * variant.tile_rows
        reads_keys_once = row_tiles == 1 and tokens <= _MOST_DECODE_ROUNDS * sm_count
        fields = {
            "key_policy": _EVICT_FIRST if reads_keys_once else _EVICT_NORMAL,
            "copy.all_groups": copy.all_groups if copy else 0,
            "copy.capacity": copy.capacity if copy else 0,
            "reads_copy": variant.reads_copy,
        }
        pack = PACKER.bind(shape_fields(call) | schedule_fields(schedule) | fields)
        scratch = (
            partials,
            partials + 2 * latent * partial_rows,
            *(copy.addresses(copy.workspace.data_ptr()) if copy else _NO_COPY),
        )
        self.parameter = pack((*map(address, (*call.inputs, call.out, call.lse)), *scratch))

    def launch(self) -> None:
        self._attend.launch((self._schedule.workers, self._row_tiles), self.parameter)
        if self._schedule.split_tokens:
            self._combine.launch((self._schedule.split_workers, self._row_tiles), self.parameter)


def launch(call: SparseCall) -> None:
    device = call.out.device
    sm_count = processor_of(device).sm_count
    variant = _variant_for(call, sm_count)
    if copy := copy_for(call):
        call.workspace, tile_heads = copy.workspace, widest_tile(call.out.shape[1])
        unpacked = variant._replace(kv_format=KvFormat.PLAIN, fp8=False, tile_heads=tile_heads, reads_copy=True)
        over_copy = _Attention(call, unpacked, sm_count, copy)
        unpacking = _unpacking_kernels(device, variant._replace(tile_heads=16), only_building())
        unpacking[0].clear(copy.words, copy.words_to_clear)
        for kernel in unpacking:
            kernel.launch((_UNPACKING_BLOCKS * sm_count, 1), over_copy.parameter)
        over_copy.launch()
    _Attention(call, variant, sm_count, copy).launch()
