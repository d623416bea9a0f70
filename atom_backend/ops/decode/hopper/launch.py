"""Builds and launches the Hopper decode kernels."""

import functools
import struct
from collections.abc import Sequence

import torch

from atom_backend.ops.decode import invariant
from atom_backend.ops.decode.args import DecodeCall
from atom_backend.ops.decode.plan import DecodePlan
from atom_backend.runtime.cuda_kernel import CudaKernel, divisor_fields
from atom_backend.runtime.devices import H100, only_building
from atom_backend.runtime.strides import lse_strides
from atom_backend.runtime.tensor_map import NO_TENSOR_MAP, plain_tensor_map, swizzled_tensor_map

_HEAD_FIELDS, _TAIL_FIELDS = "128s128s13P", "2P12qiIIiII9i2f"  # only the head differs between a step's layers
CALL_FIELDS = _HEAD_FIELDS + _TAIL_FIELDS  # `Call` in kernels/mla/call.cuh
_HEAD, _TAIL = struct.Struct(_HEAD_FIELDS), struct.Struct(f"{_TAIL_FIELDS}64x")  # with room for the compiler's padding
_STAGE_META_BYTES, _SOFTMAX_SCRATCH_BYTES = 1280, 2560  # bound the rest of `SharedStorage`
_MOST_FP8_STAGES = 5
_FP8_ROW_PADDING = 16  # see fp8/shared_storage.cuh


def has_variant(out_dtype: torch.dtype, kv_dtype: torch.dtype, latent: int, rope: int) -> bool:
    return (
        out_dtype in (torch.bfloat16, torch.float16)
        and kv_dtype != torch.float8_e4m3fnuz
        and latent in (256, 512)
        and rope in (0, 64)
    )


@functools.cache
def _kernels(
    device: torch.device,
    dtype: torch.dtype,
    fp8: bool,
    fp8_queries: bool,
    latent: int,
    rope: int,
    tile_rows: int,
    split_tiles: int,
    building: bool,
) -> tuple[CudaKernel, CudaKernel]:
    """`building` keeps kernels that were only compiled apart from loaded ones."""
    variant = {"BFLOAT16": dtype == torch.bfloat16, "LATENT": latent, "TILE_ROWS": tile_rows}
    meta_bytes = _STAGE_META_BYTES
    if split_tiles:
        variant |= invariant.macros(split_tiles)
        meta_bytes += 8 * tile_rows
    if fp8:
        query_bytes = tile_rows * (latent + 128 if fp8_queries else 2 * (latent + 64))
        stage_bytes = 64 * (latent + rope + _FP8_ROW_PADDING) + tile_rows * 128 + meta_bytes
        stages = min((H100.shared_bytes - query_bytes - _SOFTMAX_SCRATCH_BYTES) // stage_bytes, _MOST_FP8_STAGES)
        roles = {"STAGES": stages, "FP8_QUERIES": fp8_queries, "WIDE": False, "BFLOAT16_WEIGHTS": False}
    else:
        query_bytes = tile_rows * (latent + 64) * 2
        stages, stage_bytes = 2, 64 * (latent + 64) * 2 + meta_bytes
        wide = tile_rows == 64
        roles = {"WIDE": wide, "HOLDS_BACK": wide and not split_tiles, "BFLOAT16_WEIGHTS": dtype == torch.bfloat16}
    shared_bytes = query_bytes + stages * stage_bytes + _SOFTMAX_SCRATCH_BYTES
    attend = CudaKernel(
        "ops/decode/hopper/fp8/attend.cu" if fp8 else "ops/decode/hopper/attend.cu",
        "atom_decode_hopper_fp8" if fp8 else "atom_decode_hopper",
        variant | roles | {"ROPE": rope, "SHARED_BYTES": shared_bytes},
        fields=CALL_FIELDS,
        threads=512,
        shared_bytes=shared_bytes,
        device=device,
    )
    threads = 512 if tile_rows == 64 or split_tiles else 256
    combine = CudaKernel(
        "ops/decode/hopper/invariant/combine.cu" if split_tiles else "ops/decode/hopper/combine.cu",
        "atom_decode_hopper_invariant_combine" if split_tiles else "atom_decode_hopper_combine",
        variant | {"THREADS": threads},
        fields=CALL_FIELDS,
        threads=threads,
        shared_bytes=0,
        device=device,
    )
    return attend, combine


@functools.lru_cache(maxsize=1024)
def _cache_maps(
    start: int, device: int, shape: tuple[int, ...], strides: tuple[int, ...], is_fp8: bool, latent: int, building: bool
) -> tuple[bytes, bytes] | None:
    """TMA descriptors for 16 keys: padded rows of fp8, or the front and the back of kernels/mla/shared_storage.cuh."""
    (pages, page_size, width), (page_stride, slot_stride, _) = shape, strides
    if page_size % 16 or 0 in (pages, page_stride, slot_stride):
        return None
    if is_fp8:
        words, box = (width // 4, page_size, pages), ((width + _FP8_ROW_PADDING) // 4, 16, 1)
        rows = plain_tensor_map(device, start, words, (slot_stride, page_stride), box)
        return rows, NO_TENSOR_MAP
    sizes = (64, 8, width // 64, page_size // 8, pages)
    byte_strides = (2 * slot_stride, 128, 16 * slot_stride, 2 * page_stride)
    map_for = functools.partial(swizzled_tensor_map, device, start, sizes, byte_strides)
    # Without a rope, the back's last chunk is filled with zeros.
    return map_for((64, 8, latent // 128, 2, 1)), map_for((64, 8, latent // 128 + 1, 2, 1))


class Launch:
    """Serves every call that differs from this one only in its tensors' addresses."""

    def __init__(self, call: DecodeCall, plan: DecodePlan) -> None:
        layout, cache, partials = plan._layout, call.kv_cache, plan._partial_out.data_ptr()
        tokens, heads, latent = call.q_latent.shape
        (pages, page_size, width), element_bytes = cache.shape, cache.element_size()
        is_fp8, fp8_queries, building = element_bytes == 1, call.q_latent.element_size() == 1, only_building()
        variant = (call.out.dtype, is_fp8, fp8_queries, latent, width - latent, layout.tile_rows, layout.split_tiles)
        self._attend, self._combine = _kernels(cache.device, *variant, building)
        self._combines = layout.partial_rows > 0 or call.cu_seqlens_q is not None  # else nothing to combine or pad
        self._grid, self._boundaries = (
            (layout.workers if tokens else 0, layout.group_tiles),
            plan._boundaries.data_ptr(),
        )
        self._cache = (cache.device.index, tuple(cache.shape), cache.stride(), is_fp8, latent, building)
        query_strides = (*call.q_latent.stride()[:2], *call.q_rope.stride()[:2])
        self._tail = _TAIL.pack(
            *(partials, partials + 2 * latent * layout.float16_rows),  # the statistics follow the outputs
            *([stride // 2 for stride in query_strides] if fp8_queries else query_strides),
            *(stride * element_bytes for stride in cache.stride()[:2]),
            *call.block_table.stride(),
            *call.out.stride()[:2],
            *lse_strides(call.lse),
            *divisor_fields(heads),
            *divisor_fields(page_size),
            *(layout.workers, call.requests, tokens, call.seqlen_q, pages),
            *(call.block_table.shape[0], call.most_keys, call.causal),
            _cache_maps(cache.data_ptr(), *self._cache) is not None,
            *(call.logit_scale, call.value_scale),
        )

    def __call__(self, inputs: Sequence[int], out: int, lse: int) -> None:
        """`inputs` are the addresses that `DecodeCall.inputs` lists."""
        front, back = _cache_maps(inputs[2], *self._cache) or (NO_TENSOR_MAP, NO_TENSOR_MAP)
        parameter = _HEAD.pack(front, back, *inputs, self._boundaries, out, lse) + self._tail
        self._attend.launch(self._grid, parameter)
        if self._combines:
            self._combine.launch(self._grid, parameter)
