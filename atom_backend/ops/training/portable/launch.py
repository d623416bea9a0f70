"""Chooses the backward's tiles, and launches its kernels."""

import contextvars
import functools

import torch
import triton
from torch import Tensor

from atom_backend.kernels.triton_tiles import Tiles, padded, qk_blocks
from atom_backend.ops.training.portable.kernels import atom_backward_keys, atom_backward_queries
from atom_backend.runtime.devices import Processor, processor_of
from atom_backend.runtime.placeholders import or_placeholder
from atom_backend.runtime.strides import are_aligned

# For the queries' kernel and the keys', by the most that the two padded head sizes add up to.
_HOPPER_TILES = {
    128: (Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    256: (Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 2)),
    320: (Tiles(128, 64, 8, 3), Tiles(32, 64, 4, 3)),
}
# Unmeasured: these fit in 64 KiB of shared memory.
_SMALL_TILES = {
    256: (Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2)),
    512: (Tiles(32, 16, 4, 1), Tiles(16, 32, 4, 1)),
}
_FLOAT32_TILES = Tiles(16, 16, 4, 1)  # no matrix unit takes float32 at full precision
_WAVES_PER_PASS = 8


@functools.cache
def choose_tiles(processor: Processor, width: int, dtype: torch.dtype) -> tuple[Tiles, Tiles]:
    is_interpreted = processor.backend == "interpreter"  # it takes Hopper's tiles, so that they are tested without one
    if dtype == torch.float32 and not is_interpreted:
        return _FLOAT32_TILES, _FLOAT32_TILES
    tables = (_HOPPER_TILES, _SMALL_TILES) if processor.is_hopper or is_interpreted else (_SMALL_TILES,)
    return next(tiles for table in tables for most, tiles in table.items() if width <= most)


def _slots_and_pass(tokens: int, tile: int, requests: int, heads: int, processor: Processor) -> tuple[int, int]:
    """The grid's slots, and how many heads go through them together, so that what they read stays in L2."""
    slots = tokens // tile + requests + 2 if tokens else 0
    passes = max(1, heads * slots // (_WAVES_PER_PASS * processor.sm_count))
    return slots, -(-heads // passes)


def _constants(tiles: Tiles) -> dict[str, int]:
    return {"TILE_ROWS": tiles.rows, "TILE_KEYS": tiles.keys, "num_warps": tiles.warps, "num_stages": tiles.stages}


def _readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if a tensor descriptor could not follow its strides."""
    if are_aligned(tensor) and 0 not in tensor.stride():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _context_with_scratch(device: torch.device) -> contextvars.Context:
    """Triton keeps descriptors in memory from its allocator. Ours is set in a copy, so that the caller's stays."""
    context = contextvars.copy_context()
    context.run(
        triton.set_allocator, lambda size, _alignment, _stream: torch.empty(size, dtype=torch.uint8, device=device)
    )
    return context


def run_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (q_tokens, heads, qk_dim), (k_tokens, kv_heads, v_dim) = q.shape, v.shape
    requests, processor = len(cu_seqlens_q) - 1, processor_of(q.device)
    q, k, v, grad_out, out = map(_readable, (q, k, v, grad_out.contiguous(), out.contiguous()))
    grad_q, grad_k, grad_v = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
    means, sink_terms = lse.new_empty(2, heads, q_tokens)

    (qk_main, qk_tail), v_block = qk_blocks(qk_dim), padded(v_dim)
    sizes = {"QK_DIM": qk_dim, "V_DIM": v_dim, "QK_MAIN": qk_main, "QK_TAIL": qk_tail, "V_BLOCK": v_block}
    query_tiles, key_tiles = choose_tiles(processor, qk_main + qk_tail + v_block, q.dtype)
    common = (
        *(q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2]),
        *(grad_out, lse.contiguous(), means, cu_seqlens_q, cu_seqlens_k),
        *(scale, int(causal), requests, q_tokens, k_tokens, heads, kv_heads),
    )
    launch = _context_with_scratch(q.device).run
    slots, heads_per_pass = _slots_and_pass(q_tokens, query_tiles.rows, requests, heads, processor)
    launch(
        atom_backward_queries,
        (slots * heads,),
        *(*common, slots, heads_per_pass, out),
        *(or_placeholder(sink, torch.float32, q.device), int(sink is not None), grad_q, sink_terms),
        **sizes,
        **_constants(query_tiles),
    )
    slots, heads_per_pass = _slots_and_pass(k_tokens, key_tiles.keys, requests, kv_heads, processor)
    launch(
        atom_backward_keys,
        (slots * kv_heads,),
        *(*common, slots, heads_per_pass, grad_k, grad_v),
        **sizes,
        **_constants(key_tiles),
    )
    return grad_q, grad_k, grad_v, sink_terms.sum(dim=1)
