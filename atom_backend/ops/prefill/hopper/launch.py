"""Launches the Hopper prefill kernel, `kernel.cu`, and after some calls `combine.cu`."""

import functools
import math
from collections.abc import Callable
from itertools import accumulate

import torch

from atom_backend.kernels.structs import STRIDED_LSE, STRIDED_ROWS, strided_fields
from atom_backend.ops.prefill.args import PrefillCall
from atom_backend.ops.prefill.hopper.strategy import SPLIT_WAVES, TILE_ROWS, Join, choose_strategy
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import Processor, only_building
from atom_backend.runtime.structs import FLOAT, INT, POINTER, TENSOR_MAP, Packer, Struct
from atom_backend.runtime.tensor_map import NO_TENSOR_MAP, swizzled_tensor_map

_CONSUMER_WARPS = 8
_PANEL_COLUMNS = 64
ROPE_DIM = _PANEL_COLUMNS  # of a q or k in two parts
# Keys a step for each (qk_dim, v_dim): two stages must fit in shared memory.
_TILE_KEYS = {(192, 128): 128, (128, 128): 128, (256, 256): 64}
_COMBINE_THREADS = 512
_SHARE_BYTES, _STATS_BYTES = 16, 8
# Weights may grow by this many powers of two before a row's max rises. Those in float16 are lifted by 14 already.
_HEADROOM_BITS = {torch.bfloat16: 8, torch.float16: 1}
ARGUMENTS = Struct(  # in layout.cuh
    "Arguments",
    **dict.fromkeys(("q", "q_rope", "k", "k_rope", "v"), TENSOR_MAP),
    **dict.fromkeys(("out", "state"), STRIDED_ROWS),
    **dict.fromkeys(("out_lse", "state_lse"), STRIDED_LSE),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "sink"), POINTER),
    **dict.fromkeys(("counters", "shares", "partial_stats", "partial_out"), POINTER),
    join_steps=FLOAT,
    scale_log2=FLOAT,
    headroom=FLOAT,
    **dict.fromkeys(("causal", "requests", "q_tokens", "k_tokens", "state_tokens"), INT),
    **dict.fromkeys(("heads", "heads_per_kv_head", "sm_count"), INT),
    **dict.fromkeys(("q_rope_column", "k_rope_column", "last_k_rope_head"), INT),
    log2_tile_rows=INT,
)
_PACKER = Packer(
    ARGUMENTS,
    *("q", "q_rope", "k", "k_rope", "v", "out.first", "state.first", "out_lse.first", "state_lse.first"),
    *("cu_seqlens_q", "cu_seqlens_k", "sink", "counters", "shares", "partial_stats", "partial_out"),
)


def has_variant(dtype: torch.dtype, qk_dim: int, v_dim: int) -> bool:
    return dtype.itemsize == 2 and (qk_dim, v_dim) in _TILE_KEYS


@functools.cache
def _kernels(
    qk_dim: int, v_dim: int, dtype: torch.dtype, device: torch.device, _only_building: bool
) -> tuple[CudaKernel, CudaKernel]:
    tile_keys = _TILE_KEYS[qk_dim, v_dim]
    elements = TILE_ROWS * (qk_dim + _PANEL_COLUMNS) + 2 * tile_keys * (qk_dim + v_dim)
    shared_bytes = 2 * elements + 1024  # and the barriers
    defines = {
        "QK_DIM": qk_dim,
        "V_DIM": v_dim,
        "BFLOAT16": dtype == torch.bfloat16,
        "TILE_ROWS": TILE_ROWS,
        "TILE_KEYS": tile_keys,
        "Q_IN_REGISTERS": v_dim == 128,
        "SPLIT_WAVES": SPLIT_WAVES,
        "COMBINE_THREADS": _COMBINE_THREADS,
        "SHARED_BYTES": shared_bytes,
    }
    build = functools.partial(CudaKernel, defines=defines, parameter=ARGUMENTS, device=device)
    folder, name = "ops/prefill/hopper", "atom_prefill_hopper"
    return (
        build(f"{folder}/kernel.cu", name, threads=384, shared_bytes=shared_bytes),
        build(f"{folder}/combine.cu", f"{name}_combine", threads=_COMBINE_THREADS, shared_bytes=0),
    )


def _tensor_map(tensor: torch.Tensor, box_rows: int) -> Callable[[int], bytes]:
    """For an address, a TMA map through which a copy can stop at any token, and get zeros from there on.

    Its axes are (column, row, head, end), and both `row` and `end` step by one token from `box_rows` tokens before the
    tensor. The box at row `box_rows - n` and end `t + n` is tokens `t` to `t + n`; its other rows are out of bounds.
    """
    (tokens, heads, dim), (token_stride, head_stride, _) = tensor.shape, tensor.stride()
    if tokens == 0:
        return lambda _: NO_TENSOR_MAP
    device, before = tensor.device.index, box_rows * 2 * token_stride
    sizes, box = (dim, box_rows, heads, 2**31), (_PANEL_COLUMNS, box_rows, 1, 1)
    byte_strides = (2 * token_stride, 2 * head_stride, 2 * token_stride)
    return lambda start: swizzled_tensor_map(device, start - before, sizes, byte_strides, box)


class Launch:
    """Serves every call that differs from this one only in its tensors' addresses."""

    def __init__(self, call: PrefillCall, processor: Processor, *, batch_invariant: bool) -> None:
        (tokens, heads, _), (k_tokens, kv_heads, v_dim), qk_dim = call.q.shape, call.v.shape, call.qk_dim
        self._device, self._blocks = call.q.device, processor.sm_count if tokens else 0
        self._kernel, self._combine = _kernels(qk_dim, v_dim, call.q.dtype, self._device, only_building())
        tile_keys = _TILE_KEYS[qk_dim, v_dim]
        strategy = choose_strategy(call, tile_keys, processor.sm_count, batch_invariant=batch_invariant)
        partials = 0 if strategy.join is None else SPLIT_WAVES * processor.sm_count
        self._combines = strategy.join is Join.COMBINE
        self._counters = int(strategy.counts_places) + (0 if self._combines else partials * _CONSUMER_WARPS)
        # Where the counters, the shares, and the partial results' stats and outputs end in the scratch.
        sizes = 4 * self._counters, self._combines * partials * _SHARE_BYTES
        sizes_of_partials = partials * TILE_ROWS * _STATS_BYTES, partials * TILE_ROWS * 2 * v_dim
        self._ends = list(accumulate(-(-size // 512) * 512 for size in (*sizes, *sizes_of_partials)))
        self._maps = _tensor_map(call.q, TILE_ROWS), _tensor_map(call.k, tile_keys), _tensor_map(call.v, tile_keys)
        self._q_rope_map = None if call.q_rope is None else _tensor_map(call.q_rope, TILE_ROWS)
        self._k_rope_map = None if call.k_rope is None else _tensor_map(call.k_rope, tile_keys)
        self._pack = _PACKER.bind(
            {
                **strided_fields(out=call.out, state=call.state_out, out_lse=call.out_lse, state_lse=call.state_lse),
                "join_steps": (strategy.join or Join.LAST_WARP).value,
                "scale_log2": call.scale * math.log2(math.e),
                "headroom": min(_HEADROOM_BITS[call.q.dtype] * math.log(2) / call.scale, 1e30),
                "causal": call.causal,
                "requests": call.requests,
                "q_tokens": tokens,
                "k_tokens": k_tokens,
                "state_tokens": call.state_tokens,
                "heads": heads,
                "heads_per_kv_head": heads // kv_heads,
                "sm_count": processor.sm_count,
                "q_rope_column": qk_dim - ROPE_DIM if call.q_rope is None else 0,
                "k_rope_column": qk_dim - ROPE_DIM if call.k_rope is None else 0,
                "last_k_rope_head": (kv_heads if call.k_rope is None else call.k_rope.shape[1]) - 1,
                "log2_tile_rows": strategy.tile_rows.bit_length() - 1,
            }
        )

    def __call__(self, addresses: list[int]) -> None:
        """Takes those of `PrefillCall.inputs` and the outputs. Without a state, its two may be 0."""
        if not self._blocks:
            return
        q, q_rope, k, k_rope, v, cu_seqlens_q, cu_seqlens_k, sink, state_out, state_lse, out, lse = addresses
        parts = 0, 0, 0, 0
        shares, stats, partial_out, end = self._ends
        if end:
            scratch = torch.empty(end // 4, dtype=torch.int32, device=self._device)
            if self._counters:
                self._kernel.clear(scratch, self._counters)
            start = scratch.data_ptr()
            parts = (
                start if self._counters else 0,
                start + shares if self._combines else 0,
                start + stats,
                start + partial_out if end > partial_out else 0,
            )
        q_map, k_map, v_map = self._maps[0](q), self._maps[1](k), self._maps[2](v)
        q_rope_map = self._q_rope_map(q_rope) if self._q_rope_map else q_map
        k_rope_map = self._k_rope_map(k_rope) if self._k_rope_map else k_map
        tensors = q_map, q_rope_map, k_map, k_rope_map, v_map, out, state_out or out, lse, state_lse
        arguments = self._pack((*tensors, cu_seqlens_q, cu_seqlens_k, sink, *parts))
        self._kernel.launch((self._blocks, 1), arguments)
        if self._combines:
            self._combine.launch((self._blocks, 1), arguments)
