"""Builds and launches the Hopper decode kernels."""

import functools
from typing import NamedTuple

import torch

from atom_backend.kernels.structs import CALL, call_shape_fields
from atom_backend.ops.decode import invariant
from atom_backend.ops.decode.args import DecodeCall
from atom_backend.ops.decode.plan import PlanState
from atom_backend.ops.decode.sharing.bundler import may_bundle
from atom_backend.ops.decode.sharing.kernels import BUNDLE_ROWS
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import H100, only_building
from atom_backend.runtime.structs import DIVISOR, I64, INT, POINTER, TENSOR_MAP, Packer, Struct, divisor_fields
from atom_backend.runtime.tensor_map import NO_TENSOR_MAP, swizzled_tensor_map

DECODE_CALL = Struct(  # in call.cuh
    "DecodeCall",
    CALL,
    **dict.fromkeys(("table", "table_rows", "seq_lens", "cu_seqlens_q"), POINTER),
    cache_maps=[TENSOR_MAP] * 2,
    cache=POINTER,
    boundaries=POINTER,
    **dict.fromkeys(("cache_page", "cache_slot", "table_row", "table_step"), I64),
    has_cache_maps=INT,
    page_size=DIVISOR,
    **dict.fromkeys(("tokens", "seqlen_q", "pages", "table_height", "most_keys", "causal", "requests"), INT),
    max_seqlen_q=INT,
    member_rows=INT,
    members=POINTER,
    member_tokens=POINTER,
)
_PACKER = Packer(
    DECODE_CALL,
    *("q_latent", "q_rope", "cache", "table", "table_rows", "seq_lens", "cu_seqlens_q", "sink", "q_scale", "kv_scale"),
    *("out", "lse", "cache_maps[0]", "cache_maps[1]"),
)
_STAGE_META_BYTES, _SOFTMAX_SCRATCH_BYTES = 1280, 2560  # bound the rest of `SharedStorage`
_MOST_FP8_STAGES = 5


def has_variant(out_dtype: torch.dtype, kv_dtype: torch.dtype, latent: int, rope: int) -> bool:
    return (
        out_dtype in (torch.bfloat16, torch.float16)
        and kv_dtype != torch.float8_e4m3fnuz
        and latent in (256, 512)
        and rope in (0, 64)
    )


class _Variant(NamedTuple):
    dtype: torch.dtype
    fp8: bool
    fp8_queries: bool
    latent: int
    rope: int
    tile_rows: int
    split_tiles: int
    shares_prefixes: bool
    one_split: bool  # which promises, as batch invariance does, that a row's bits do not depend on its neighbours

    def body(self, tile_rows: int) -> dict[str, int]:
        """The macros of block.cuh that depend on the tile."""
        latent, meta_bytes = self.latent, _STAGE_META_BYTES + 8 * tile_rows * bool(self.split_tiles)
        wide = tile_rows == 64
        is_lazy = wide and not self.split_tiles and not self.one_split
        if self.fp8:
            query_bytes = tile_rows * (latent + 128 if self.fp8_queries else 2 * (latent + 64))
            stage_bytes = 64 * (latent + self.rope) + tile_rows * 128 + meta_bytes
            stages = min((H100.shared_bytes - query_bytes - _SOFTMAX_SCRATCH_BYTES) // stage_bytes, _MOST_FP8_STAGES)
            roles = {"STAGES": stages, "FP8_QUERIES": self.fp8_queries, "WIDE": False, "BFLOAT16_WEIGHTS": False}
            roles |= {"PAIRED_KEYS": True, "LAZY_SOFTMAX": is_lazy}
        else:
            query_bytes = tile_rows * (latent + 64) * 2
            stages, stage_bytes = 2, 64 * (latent + 64) * 2 + meta_bytes
            roles = {"WIDE": wide, "HOLDS_BACK": wide and not self.split_tiles, "LAZY_MAX": is_lazy}
            roles["BFLOAT16_WEIGHTS"] = self.dtype == torch.bfloat16
        shared_bytes = query_bytes + stages * stage_bytes + _SOFTMAX_SCRATCH_BYTES
        return {"TILE_ROWS": tile_rows, **roles, "SHARED_BYTES": shared_bytes}


@functools.cache
def _kernels(device: torch.device, variant: _Variant, building: bool) -> tuple[CudaKernel, CudaKernel]:
    """`building` keeps kernels that were only compiled apart from loaded ones."""
    macros = {"BFLOAT16": variant.dtype == torch.bfloat16, "LATENT": variant.latent, "TILE_ROWS": variant.tile_rows}
    macros |= invariant.macros(variant.split_tiles) if variant.split_tiles else {}
    macros["SHARES_PREFIXES"] = variant.shares_prefixes
    plain = variant.body(variant.tile_rows)
    of_bundles = {"BUNDLED": True, "BAND_ROWS": variant.tile_rows}
    bundled = variant.body(BUNDLE_ROWS.value) | of_bundles if variant.shares_prefixes else {}
    build = functools.partial(CudaKernel, parameter=DECODE_CALL, device=device)
    attend = build(
        "ops/decode/hopper/fp8/attend.cu" if variant.fp8 else "ops/decode/hopper/attend.cu",
        "atom_decode_hopper_fp8" if variant.fp8 else "atom_decode_hopper",
        macros | plain | {"ROPE": variant.rope},
        namespaces={"bundled": bundled},
        threads=512,
        shared_bytes=max(plain["SHARED_BYTES"], bundled.get("SHARED_BYTES", 0)),
    )
    threads = 512 if variant.tile_rows == 64 or variant.split_tiles or variant.shares_prefixes else 256
    combine = build(
        "ops/decode/hopper/invariant/combine.cu" if variant.split_tiles else "ops/decode/hopper/combine.cu",
        "atom_decode_hopper_invariant_combine" if variant.split_tiles else "atom_decode_hopper_combine",
        macros | {"THREADS": threads},
        threads=threads,
        shared_bytes=0,
    )
    return attend, combine


@functools.lru_cache(maxsize=1024)
def _cache_maps(
    start: int, device: int, shape: tuple[int, ...], strides: tuple[int, ...], is_fp8: bool, latent: int, building: bool
) -> tuple[bytes, bytes] | None:
    """TMA descriptors for 16 keys: pairs of fp8 keys, or the front and the back of kernels/mla/shared_storage.cuh."""
    (pages, page_size, width), (page_stride, slot_stride, _) = shape, strides
    if page_size % 16 or 0 in (pages, page_stride, slot_stride):
        return None
    if is_fp8:
        if slot_stride != width:  # a line may hold parts of both keys; see fp8/shared_storage.cuh
            return None
        lines = 2 * width // 128
        pairs, steps = (64, page_size // 2, lines, pages), (2 * width, 128, page_stride)
        return swizzled_tensor_map(device, start, pairs, steps, (64, 8, lines, 1)), NO_TENSOR_MAP
    sizes = (64, 8, width // 64, page_size // 8, pages)
    byte_strides = (2 * slot_stride, 128, 16 * slot_stride, 2 * page_stride)
    map_for = functools.partial(swizzled_tensor_map, device, start, sizes, byte_strides)
    # Without a rope, the back's last chunk is filled with zeros.
    return map_for((64, 8, latent // 128, 2, 1)), map_for((64, 8, latent // 128 + 1, 2, 1))


class Launch:
    """Serves every call that differs from this one only in its tensors' addresses."""

    def __init__(self, call: DecodeCall, plan: PlanState) -> None:
        layout, cache, partials = plan.layout, call.kv_cache, plan.partial_out.data_ptr()
        tokens, _, latent = call.q_latent.shape
        (pages, page_size, width), element_bytes = cache.shape, cache.element_size()
        is_fp8, fp8_queries, building = element_bytes == 1, call.q_latent.element_size() == 1, only_building()
        # The body for bundles takes all of an SM's registers, so the combine cannot start beside it.
        bundler = plan.bundler if may_bundle(call.requests) else None
        one_split = plan.num_splits == 1 and layout.tile_rows == 64  # smaller tiles have no lazy softmax
        schedule = layout.tile_rows, layout.split_tiles, bundler is not None, one_split
        variant = _Variant(call.out.dtype, is_fp8, fp8_queries, latent, width - latent, *schedule)
        self._attend, self._combine = _kernels(cache.device, variant, building)
        self._combines = layout.partial_rows > 0 or call.cu_seqlens_q is not None  # else nothing to combine or pad
        self._grid = (layout.workers if tokens else 0, layout.group_tiles)
        self._rope_offset = latent * call.q_latent.element_size()
        self._cache = (cache.device.index, tuple(cache.shape), cache.stride(), is_fp8, latent, building)
        self._pack = _PACKER.bind(
            {
                **call_shape_fields(call.q_latent, call.q_rope, call.out, call.lse),
                "partial_out": partials,
                "partial_stats": partials + 2 * latent * layout.float16_rows,  # they follow the outputs
                "logit_scale": call.logit_scale,
                "value_scale": call.value_scale,
                "workers": layout.workers,
                "boundaries": plan.boundaries.data_ptr(),
                "cache_page": cache.stride(0) * element_bytes,
                "cache_slot": cache.stride(1) * element_bytes,
                "table_row": call.block_table.stride(0),
                "table_step": call.block_table.stride(1),
                "has_cache_maps": _cache_maps(cache.data_ptr(), *self._cache) is not None,
                **divisor_fields("page_size", page_size),
                "tokens": tokens,
                "seqlen_q": call.seqlen_q,
                "pages": pages,
                "table_height": call.block_table.shape[0],
                "most_keys": call.most_keys,
                "causal": call.causal,
                "requests": call.requests,
                "max_seqlen_q": plan.max_seqlen_q,
                "member_rows": bundler.member_rows if bundler else 0,
                "members": bundler.members.data_ptr() if bundler else 0,
                "member_tokens": bundler.member_tokens.data_ptr() if bundler else 0,
            }
        )

    def __call__(self, addresses: list[int]) -> None:
        """Takes those of `DecodeCall.inputs` and the outputs. The rope's is 0 if q is one tensor."""
        addresses[1] = addresses[1] or addresses[0] + self._rope_offset
        front, back = _cache_maps(addresses[2], *self._cache) or (NO_TENSOR_MAP, NO_TENSOR_MAP)
        parameter = self._pack((*addresses, front, back))
        self._attend.launch(self._grid, parameter)
        if self._combines:
            self._combine.launch(self._grid, parameter)
