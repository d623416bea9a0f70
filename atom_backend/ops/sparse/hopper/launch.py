"""Builds and launches the Hopper sparse kernels."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from atom_backend.ops.sparse.args import SparseCall
from atom_backend.ops.sparse.formats import KvFormat
from atom_backend.ops.sparse.hopper.long_calls import is_long
from atom_backend.ops.sparse.hopper.parameter import (
    COPY_ARRAYS,
    NO_COPY,
    PACKER,
    PACKER_WITH_COPY,
    SPARSE_CALL,
    schedule_fields,
    shape_fields,
)
from atom_backend.ops.sparse.hopper.schedule import TokenSchedule, schedule_tokens
from atom_backend.ops.sparse.hopper.sliding.teams import MOST_TEAM_TOKENS, TEAM_ROWS, team_tokens
from atom_backend.ops.sparse.hopper.unpacking import UnpackedCopy, copy_for
from atom_backend.ops.sparse.workspace import widest_tile, workspace_bytes
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import only_building, processor_of

_STAGE_META_BYTES, _SOFTMAX_SCRATCH_BYTES = 2816, 2304  # bound what lies beside keys and queries
_ALL_SHARED_BYTES = 227 * 1024
_EVICT_NORMAL, _EVICT_FIRST = 0x10 << 56, 0x12F << 52  # Hopper's codes for these L2 policies
_MOST_DECODE_ROUNDS = 4  # more tokens than this for each SM are a prefill's, which pick the same keys again
_CLEAR_THREADS, _MARK_THREADS = 256, 1024
_MARK_SHARED_BYTES = 75 * 1024
_MOST_NARROW_TILES = 4  # for each SM, up to which fp8 tiles of 16 heads finish sooner than wider ones


class _Variant(NamedTuple):
    dtype: torch.dtype
    kv_format: KvFormat
    fp8: bool
    latent: int
    rope: int
    tile_heads: int  # 8 only for fp8, in a tile of 16 rows
    fills_copy: bool = False
    reads_copy: bool = False
    sliding: bool = False
    third_back: bool = False  # see kernels/mla/shared_storage.cuh
    paired: bool = False  # a token's two tiles of heads run in one cluster, and share the gather of its keys

    @property
    def tile_rows(self) -> int:
        return max(self.tile_heads, 16)

    @property
    def two_queries(self) -> bool:
        """Only the narrowest tile has room for them."""
        return self.third_back and self.tile_rows == 16

    def for_length(self, call: SparseCall, sm_count: int) -> "_Variant":
        """Takes the main loop that suits a call over 16-bit keys. V4's short lists gain nothing by pairs."""
        third_back, has_two_tiles = is_long(call, sm_count), 64 < call.out.shape[1] <= 128
        return self._replace(third_back=third_back, paired=third_back and has_two_tiles and self.rope > 0)

    @property
    def main_loop_macros(self) -> dict[str, int]:
        wide = self.tile_rows == 64 and not self.fp8
        return {
            "THIRD_BACK": self.third_back,
            "TWO_QUERIES": self.two_queries,
            "LAZY_MAX": wide and self.third_back,
            "HOLDS_BACK": wide and (self.third_back or self.rope > 0),  # V4's short lists gain nothing by it
            "PAIRED": self.paired,
        }

    @property
    def main_loop_bytes(self) -> int:
        """Bounds `SparseSharedStorage`."""
        front, back, rows = self.latent, self.latent + 128, self.tile_rows  # bytes of a row
        keys = 64 * (2 * front + (2 + self.third_back) * back)
        if self.third_back and rows == 64:
            return keys + rows * back + _STAGE_META_BYTES
        return keys + (1 + self.two_queries) * rows * (front + back) + _STAGE_META_BYTES + _SOFTMAX_SCRATCH_BYTES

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


def _variant_for(call: SparseCall, sm_count: int, may_narrow: bool = True) -> _Variant:
    (tokens, heads, latent), fp8 = call.out.shape, call.cache_dtype.itemsize == 1
    tiles = max(call.most_splits, _MOST_NARROW_TILES)  # a second token on an SM costs more than a short list saves
    is_small = not call.batch_invariant and tokens * heads * tiles <= 16 * _MOST_NARROW_TILES * sm_count
    tile_heads = widest_tile(heads)
    if fp8 and (heads <= 16 or (is_small and may_narrow)):
        tile_heads = 8 if heads <= 8 else 16
    variant = _Variant(call.out.dtype, call.kv_format, fp8, latent, call.q_rope.shape[2], tile_heads)
    variant = variant if fp8 else variant.for_length(call, sm_count)
    return variant._replace(tile_heads=TEAM_ROWS, sliding=True) if team_tokens(call, sm_count) > 1 else variant


@functools.cache
def _kernels(device: torch.device, variant: _Variant, building: bool) -> tuple[CudaKernel, CudaKernel]:
    """Attention, and its combine or else the kernel that aligns its teams.

    `building` keeps kernels that were only compiled apart from loaded ones.
    """
    rows = variant.tile_rows
    roles: dict[str, int] = {"WIDE": rows == 64, "BFLOAT16_WEIGHTS": variant.dtype == torch.bfloat16}
    if variant.fp8 and rows == 16:
        path, name, shared_bytes = "ops/sparse/hopper/fp8/attend.cu", "atom_sparse_hopper_fp8", _ALL_SHARED_BYTES
        roles["MMA_HEADS"] = variant.tile_heads
    else:
        path, name = "ops/sparse/hopper/attend.cu", "atom_sparse_hopper"
        roles |= {"READS_COPY": variant.reads_copy, "SLIDING": variant.sliding, **variant.main_loop_macros}
        shared_bytes = variant.main_loop_bytes
    build = functools.partial(CudaKernel, parameter=SPARSE_CALL, device=device)
    macros = {**variant.macros, **roles, "FILLS_COPY": variant.fills_copy, "SHARED_BYTES": shared_bytes}
    attend = build(path, name, macros, threads=512, shared_bytes=shared_bytes, cluster_height=1 + variant.paired)
    if variant.sliding:
        path, threads = "ops/sparse/hopper/sliding/align.cu", 32 * MOST_TEAM_TOKENS
        return attend, build(path, "atom_sparse_hopper_align", {"THREADS": threads}, threads=threads, shared_bytes=0)
    threads = 512 if rows == 64 else 256
    macros = {name: variant.macros[name] for name in ("BFLOAT16", "LATENT", "TILE_ROWS")} | {"THREADS": threads}
    return attend, build(
        "ops/sparse/hopper/combine.cu", "atom_sparse_hopper_combine", macros, threads=threads, shared_bytes=0
    )


@functools.cache
def _unpacking_kernels(device: torch.device, variant: _Variant, building: bool) -> list[CudaKernel]:
    """In the order of their launches."""

    def build(name: str, threads: int, shared_bytes: int = 0, starts_early: bool = True) -> CudaKernel:
        return CudaKernel(
            f"ops/sparse/hopper/unpack/{name}.cu",
            f"atom_sparse_hopper_{name}",
            {**variant.macros, "WIDE": False, "THREADS": threads, "SHARED_BYTES": shared_bytes},
            parameter=SPARSE_CALL,
            threads=threads,
            shared_bytes=shared_bytes,
            device=device,
            starts_early=starts_early,
        )

    return [build("clear", _CLEAR_THREADS, starts_early=False), build("mark", _MARK_THREADS, _MARK_SHARED_BYTES)]


class _Attention:
    """An attention kernel and its helper, for calls of one shape."""

    def __init__(self, call: SparseCall, variant: _Variant, sm_count: int, copy: UnpackedCopy | None = None) -> None:
        tokens, heads, latent = call.out.shape
        self._attend, self._helper = _kernels(call.out.device, variant, only_building())
        self._row_tiles = row_tiles = -(-heads // variant.tile_rows)
        self._sliding, team = variant.sliding, team_tokens(call, sm_count) if variant.sliding else 1
        if variant.sliding:
            schedule = TokenSchedule(min(-(-tokens // team), sm_count), -(-tokens // team))
        else:
            schedule = schedule_tokens(tokens, call.most_splits, max(sm_count // row_tiles, 1))
        self._schedule, self.needs_scratch = schedule, variant.sliding or schedule.split_tokens > 0
        partial_rows = row_tiles * 2 * schedule.workers * variant.tile_rows
        self._stats_offset = 2 * latent * partial_rows  # the statistics follow the outputs
        reads_keys_once = row_tiles == 1 and not variant.sliding and tokens <= _MOST_DECODE_ROUNDS * sm_count
        fields = {
            **shape_fields(call),
            **schedule_fields(schedule),
            "key_policy": _EVICT_FIRST if reads_keys_once and not call.prefill else _EVICT_NORMAL,
            "team_tokens": team,
        }
        if copy:
            fields |= {"copy.claim_words": copy.claim_words, "copy.capacity": copy.capacity}
        self._pack = PACKER_WITH_COPY.bind(fields) if copy else PACKER.bind({**fields, **NO_COPY})

    def parameter(self, addresses: list[int], copy_addresses: Sequence[int] = ()) -> bytes:
        """Takes those of `SparseCall.inputs`, which end with the workspace, and the outputs."""
        return self._pack((*addresses, addresses[-3] + self._stats_offset, *copy_addresses))

    def launch(self, parameter: bytes, combines: bool = True) -> None:
        if self._sliding:
            self._helper.launch((self._schedule.whole_tokens, 2), parameter)
        self._attend.launch((self._schedule.workers, self._row_tiles), parameter)
        if self._schedule.split_tokens and combines:
            self._helper.launch((self._schedule.split_workers, self._row_tiles), parameter)


class _Unpacking:
    """Unpacks the picked keys, and attends to them or, if they do not fit, to the cache."""

    def __init__(self, call: SparseCall, copy: UnpackedCopy, sm_count: int) -> None:
        packed = _variant_for(call, sm_count, may_narrow=False)  # so that both split alike, for one combine
        unpacked = packed._replace(kv_format=KvFormat.PLAIN, fp8=False, tile_heads=packed.tile_rows, reads_copy=True)
        unpacked = unpacked.for_length(call, sm_count)
        self._over_copy = _Attention(call, unpacked, sm_count, copy)
        self._over_cache = _Attention(call, packed._replace(fills_copy=True), sm_count, copy)
        kernels = _unpacking_kernels(call.out.device, packed._replace(tile_heads=16), only_building())
        blocks = -(-copy.claim_words // _CLEAR_THREADS), sm_count
        self._passes = list(zip(kernels, blocks, strict=True))
        self._offsets = operator.itemgetter(*COPY_ARRAYS)(copy.offsets)

    def launch(self, addresses: list[int]) -> None:
        copy_addresses = [addresses[-3] + offset for offset in self._offsets]
        parameter = self._over_copy.parameter(addresses, copy_addresses)
        for kernel, blocks in self._passes:
            kernel.launch((blocks, 1), parameter)
        self._over_cache.launch(self._over_cache.parameter(addresses, copy_addresses), combines=False)
        self._over_copy.launch(parameter)


class Launch:
    """Serves every call that differs from this one only in its tensors' addresses."""

    def __init__(self, call: SparseCall) -> None:
        (_, heads, latent), self._device = call.out.shape, call.out.device
        sm_count = processor_of(self._device).sm_count
        self._rope_offset = latent * call.q_latent.element_size()
        variant = _variant_for(call, sm_count)
        if not variant.sliding and (copy := copy_for(call)):
            self._launch, scratch_bytes = _Unpacking(call, copy, sm_count).launch, copy.end
        else:
            attention = _Attention(call, variant, sm_count)
            self._launch = lambda addresses: attention.launch(attention.parameter(addresses))
            scratch_bytes = workspace_bytes(self._device, heads, latent) if attention.needs_scratch else 0
        self._scratch_bytes = scratch_bytes if call.workspace is None else 0

    def __call__(self, addresses: list[int]) -> None:
        """The rope's address is 0 if q is one tensor, and the second cache's without `extra`."""
        addresses[1] = addresses[1] or addresses[0] + self._rope_offset
        addresses[5] = addresses[5] or addresses[2]
        if self._scratch_bytes:
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
            addresses[-3] = scratch.data_ptr()
        self._launch(addresses)
