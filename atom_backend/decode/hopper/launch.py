"""Builds and launches the Hopper decode kernels."""

import functools

import torch

from atom_backend._runtime.cuda_kernel import CudaKernel, divisor_fields
from atom_backend._runtime.devices import only_building
from atom_backend._runtime.placeholders import address
from atom_backend._runtime.tensor_map import NO_TENSOR_MAP, swizzled_tensor_map
from atom_backend.decode.call import DecodeCall
from atom_backend.decode.plan import DecodePlan

_CALL_FIELDS = "128s15P12qiIIiII9i2f"  # `Call` in call.cuh
_NOTES_BYTES = 5 * 1024  # what `Shared` in stages.cuh holds beside keys and queries
KNOBS = {"TMA": 1, "PREFETCH": 0, "HEADROOM_LOG2": 6, "HELD": 4, "TRICK": 0, "WARM": 0, "THREADS": 0, "MANY": 0, "FEW": 0, "MOST_TEAMS": 0, "COMBINE": 1}


def can_serve(call: DecodeCall) -> bool:
    return (
        call.q_latent.dtype in (torch.bfloat16, torch.float16)
        and call.kv_cache.dtype != torch.float8_e4m3fnuz
        and call.q_latent.shape[2] in (256, 512)
        and call.q_rope.shape[2] in (0, 64)
        and call.is_aligned()
    )


@functools.cache
def _kernels(
    device: torch.device, dtype: torch.dtype, fp8: bool, latent: int, rope: int, tile_rows: int, building: bool, knobs
) -> tuple[CudaKernel, CudaKernel]:
    knobs = dict(knobs)
    variant = {"BFLOAT16": dtype == torch.bfloat16, "FP8_CACHE": fp8, "LATENT": latent, "ROPE": rope, "TILE_ROWS": tile_rows}
    shared_bytes = (2 * 64 + tile_rows) * (latent + 64) * 2 + _NOTES_BYTES
    combine_threads = knobs["THREADS"] or (512 if tile_rows == 64 else 256)
    kernel = functools.partial(CudaKernel, fields=_CALL_FIELDS, device=device)
    return (
        kernel(
            "decode/hopper/attend.cu",
            "atom_decode_hopper",
            variant | {"SHARED_BYTES": shared_bytes} | {k: knobs[k] for k in ("PREFETCH", "HEADROOM_LOG2", "HELD", "TRICK", "WARM")},
            threads=512,
            shared_bytes=shared_bytes,
        ),
        kernel(
            "decode/hopper/combine.cu",
            "atom_decode_hopper_combine",
            variant | {"THREADS": combine_threads, "MANY": knobs["MANY"] or (9 if tile_rows == 16 else 17), "FEW": knobs["FEW"] or (2 if tile_rows == 16 else 4), "MOST_TEAMS": knobs["MOST_TEAMS"] or (16 if tile_rows == 16 else 8)},
            threads=combine_threads,
            shared_bytes=0,
        ),
    )


def _cache_map(cache: torch.Tensor, latent: int) -> bytes:
    """Lets the copy engine move 16 keys at a time, as [group of 8 keys][chunk][key][64 columns], if pages allow it."""
    (pages, page_size, width), (page_stride, slot_stride, _) = cache.shape, cache.stride()
    if cache.element_size() == 1 or page_size % 16 or 0 in (pages, page_stride, slot_stride) or not KNOBS["TMA"]:
        return NO_TENSOR_MAP
    sizes = (64, 8, width // 64, page_size // 8, pages)
    byte_strides = (2 * slot_stride, 128, 16 * slot_stride, 2 * page_stride)
    box = (64, 8, latent // 64 + 1, 2, 1)  # without a rope, the last chunk is filled with zeros
    return swizzled_tensor_map(cache.device.index, cache.data_ptr(), sizes, byte_strides, box)


def launch(call: DecodeCall, plan: DecodePlan) -> None:
    layout, cache = plan._layout, call.kv_cache
    tokens, heads, latent = call.q_latent.shape
    attend, combine = _kernels(cache.device, call.out.dtype, cache.element_size() == 1, latent, call.q_rope.shape[2], layout.tile_rows, only_building(), tuple(KNOBS.items()))
    cache_map = _cache_map(cache, latent)
    tensors = (
        *(call.q_latent, call.q_rope, cache),
        *(call.block_table, call.table_rows, call.seq_lens, call.cu_seqlens_q),
        *(call.sink, call.q_scale, call.kv_scale),
        *(plan._cuts, call.out, call.lse, plan._piece_out),
    )
    fields = (
        cache_map,
        *map(address, tensors),
        plan._piece_out.data_ptr() + plan._piece_out.nbytes // 2,  # float16 pieces leave this half free for their statistics
        *call.q_latent.stride()[:2],
        *call.q_rope.stride()[:2],
        *(stride * cache.element_size() for stride in cache.stride()[:2]),
        *call.block_table.stride(),
        *call.out.stride()[:2],
        *call.lse_strides,
        *divisor_fields(heads),
        *divisor_fields(cache.shape[1]),
        *(layout.workers, len(call.seq_lens), tokens, call.seqlen_q, len(cache)),
        *(len(call.block_table), call.most_keys, call.causal, cache_map is not NO_TENSOR_MAP),
        *(call.logit_scale, call.value_scale),
    )
    grid = (layout.workers if tokens else 0, layout.group_tiles)
    attend(grid, *fields)
    if (layout.slots or call.cu_seqlens_q is not None) and KNOBS["COMBINE"]:
        combine(grid, *fields)
