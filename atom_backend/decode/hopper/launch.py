"""Builds and launches the Hopper decode kernels."""

import functools

import torch

from atom_backend._runtime.cuda_kernel import CudaKernel, divisor_fields
from atom_backend._runtime.devices import only_building
from atom_backend._runtime.placeholders import address
from atom_backend._runtime.tensor_map import NO_TENSOR_MAP, swizzled_tensor_map
from atom_backend.decode.call import DecodeCall
from atom_backend.decode.plan import DecodePlan

_CALL_FIELDS = "128s16P12qiIIiII9i2f"  # `Call` in call.cuh
_NOTES_BYTES = 5 * 1024  # what `Shared` in stages.cuh holds beside keys and queries
KNOBS = {"TMA": 1, "EVICT": 1, "PREFETCH": 0, "HEADROOM_LOG2": 3, "PARTS": 1, "THREADS": 0, "PAD": 0, "COMBINE": 1}


def can_serve(call: DecodeCall) -> bool:
    if call.kv_cache.dtype not in (torch.bfloat16, torch.float16):
        return False
    if call.q_latent.shape[2] not in (256, 512) or call.q_rope.shape[2] not in (0, 64):
        return False
    for tensor in (call.q_latent, call.q_rope, call.kv_cache, call.out):
        outer, inner, step = tensor.stride()
        if step != 1 or (tensor.data_ptr() | 2 * outer | 2 * inner) % 16:
            return False
    return True


@functools.cache
def _kernels(
    device: torch.device, dtype: torch.dtype, latent: int, rope: int, tile_rows: int, building: bool, knobs
) -> tuple[CudaKernel, CudaKernel]:
    knobs = dict(knobs)
    variant = {"BFLOAT16": dtype == torch.bfloat16, "LATENT": latent, "ROPE": rope, "TILE_ROWS": tile_rows}
    shared_bytes = (2 * 64 + tile_rows) * (latent + 64) * 2 + _NOTES_BYTES
    combine_threads = knobs["THREADS"] or 16 * tile_rows
    kernel = functools.partial(CudaKernel, fields=_CALL_FIELDS, device=device)
    return (
        kernel(
            "decode/hopper/attend.cu",
            "atom_decode_hopper",
            variant | {"SHARED_BYTES": shared_bytes} | {k: knobs[k] for k in ("EVICT", "PREFETCH", "HEADROOM_LOG2")},
            threads=512,
            shared_bytes=shared_bytes,
        ),
        kernel(
            "decode/hopper/combine.cu",
            "atom_decode_hopper_combine",
            variant | {"THREADS": combine_threads, "PARTS": knobs["PARTS"]},
            threads=combine_threads,
            shared_bytes=knobs["PAD"] * 1024,
        ),
    )


def _cache_map(cache: torch.Tensor, latent: int) -> bytes:
    """Lets the copy engine move 16 keys at a time, as [group of 8 keys][chunk][key][64 columns], if pages allow it."""
    (pages, page_size, width), (page_stride, slot_stride, _) = cache.shape, cache.stride()
    if page_size % 16 or 0 in (pages, page_stride, slot_stride) or not KNOBS["TMA"]:
        return NO_TENSOR_MAP
    sizes = (64, 8, width // 64, page_size // 8, pages)
    byte_strides = (2 * slot_stride, 128, 16 * slot_stride, 2 * page_stride)
    box = (64, 8, latent // 64 + 1, 2, 1)  # without a rope, the last chunk is filled with zeros
    return swizzled_tensor_map(cache.device.index, cache.data_ptr(), sizes, byte_strides, box)


def launch(call: DecodeCall, plan: DecodePlan) -> None:
    layout, cache = plan._layout, call.kv_cache
    tokens, heads, latent = call.q_latent.shape
    attend, combine = _kernels(cache.device, cache.dtype, latent, call.q_rope.shape[2], layout.tile_rows, only_building(), tuple(KNOBS.items()))
    cache_map = _cache_map(cache, latent)
    tensors = (
        *(call.q_latent, call.q_rope, cache),
        *(call.block_table, call.table_rows, call.seq_lens, call.cu_seqlens_q),
        *(call.sink, call.q_scale, call.kv_scale),
        *(plan._cuts, call.out, call.lse, plan._piece_out, plan._piece_lse),
    )
    fields = (
        cache_map,
        *map(address, tensors),
        plan._piece_out.data_ptr() + plan._piece_out.nbytes // 2,  # float16 pieces leave this half free for their scales
        *call.q_latent.stride()[:2],
        *call.q_rope.stride()[:2],
        *cache.stride()[:2],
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
        combine((grid[0] * KNOBS["PARTS"], grid[1]), *fields)
