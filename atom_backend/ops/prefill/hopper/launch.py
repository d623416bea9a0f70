"""Launches the Hopper prefill kernel, `kernel.cu`."""

import functools
import math
from collections.abc import Callable

import torch

from atom_backend.kernels.structs import STRIDED_LSE, STRIDED_ROWS, strided_fields
from atom_backend.ops.prefill.args import PrefillCall
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import Processor, only_building
from atom_backend.runtime.structs import FLOAT, INT, POINTER, TENSOR_MAP, Packer, Struct
from atom_backend.runtime.tensor_map import NO_TENSOR_MAP, swizzled_tensor_map

_TILE_ROWS = 128
_CONSUMER_WARPS = 8
_PANEL_COLUMNS = 64
ROPE_DIM = _PANEL_COLUMNS  # of a q or k in two parts
# Keys a step for each (qk_dim, v_dim): two stages must fit in shared memory.
_TILE_KEYS = {(192, 128): 128, (128, 128): 128, (256, 256): 64}
# Scratch holds this many partial results an SM: 26 MiB at v_dim 128 on 132 SMs.
_SPLIT_WAVES = 3
# Being ready to split costs a call a memset, which fewer keys repay only if half of the SMs would be idle.
_FEWEST_KEYS_TO_SPLIT, _FEWEST_KEYS_FOR_IDLE_SMS = 1024, 769
# Weights may grow by this many powers of two before a row's max rises. Those in float16 are lifted by 14 already.
_HEADROOM_BITS = {torch.bfloat16: 8, torch.float16: 1}
ARGUMENTS = Struct(  # in layout.cuh
    "Arguments",
    **dict.fromkeys(("q", "q_rope", "k", "k_rope", "v"), TENSOR_MAP),
    **dict.fromkeys(("out", "state"), STRIDED_ROWS),
    **dict.fromkeys(("out_lse", "state_lse"), STRIDED_LSE),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "sink", "counters", "partials"), POINTER),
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
    *("cu_seqlens_q", "cu_seqlens_k", "sink", "counters", "partials"),
)


def has_variant(dtype: torch.dtype, qk_dim: int, v_dim: int) -> bool:
    return dtype.itemsize == 2 and (qk_dim, v_dim) in _TILE_KEYS


@functools.cache
def _kernel(qk_dim: int, v_dim: int, dtype: torch.dtype, device: torch.device, _only_building: bool) -> CudaKernel:
    tile_keys = _TILE_KEYS[qk_dim, v_dim]
    elements = _TILE_ROWS * (qk_dim + _PANEL_COLUMNS) + 2 * tile_keys * (qk_dim + v_dim)
    shared_bytes = 2 * elements + 1024  # and the barriers
    defines = {
        "QK_DIM": qk_dim,
        "V_DIM": v_dim,
        "BFLOAT16": dtype == torch.bfloat16,
        "TILE_ROWS": _TILE_ROWS,
        "TILE_KEYS": tile_keys,
        "Q_IN_REGISTERS": v_dim == 128,
        "SPLIT_WAVES": _SPLIT_WAVES,
        "SHARED_BYTES": shared_bytes,
    }
    return CudaKernel(
        "ops/prefill/hopper/kernel.cu",
        "atom_prefill_hopper",
        defines,
        parameter=ARGUMENTS,
        threads=384,
        shared_bytes=shared_bytes,
        device=device,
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


def _tile_rows(call: PrefillCall, processor: Processor) -> int:
    """Half tiles take three quarters of the time, and half as long to join, but twice the SMs."""
    (tokens, heads, _), k_tokens = call.q.shape, call.v.shape[0]
    half_tiles = max(-(-2 * tokens // _TILE_ROWS), call.requests) * heads
    steps = -(-k_tokens // (max(call.requests, 1) * _TILE_KEYS[call.qk_dim, call.v.shape[2]]))
    useful_splits = max(steps // 4, 1)
    return _TILE_ROWS // 2 if half_tiles * useful_splits <= processor.sm_count else _TILE_ROWS


def _splitting_may_pay(call: PrefillCall, processor: Processor, tile_rows: int) -> bool:
    (tokens, heads, _), k_tokens = call.q.shape, call.v.shape[0]
    keys_a_tile = (k_tokens - call.causal * tokens // 2) // max(call.requests, 1)
    leaves_sms_idle = 2 * -(-tokens // tile_rows) * heads <= processor.sm_count
    return k_tokens >= _FEWEST_KEYS_TO_SPLIT or (leaves_sms_idle and keys_a_tile >= _FEWEST_KEYS_FOR_IDLE_SMS)


class Launch:
    """Serves every call that differs from this one only in its tensors' addresses."""

    def __init__(self, call: PrefillCall, processor: Processor, *, batch_invariant: bool) -> None:
        (tokens, heads, _), (k_tokens, kv_heads, v_dim), qk_dim = call.q.shape, call.v.shape, call.qk_dim
        self._device, self._blocks = call.q.device, processor.sm_count if tokens else 0
        self._kernel = _kernel(qk_dim, v_dim, call.q.dtype, self._device, only_building())
        self._counters = self._partial_floats = 0
        # Under a causal mask the tile sets a row's last step, before which float16's carried sums are added.
        tile_rows = _TILE_ROWS if batch_invariant else _tile_rows(call, processor)
        if not batch_invariant and _splitting_may_pay(call, processor, tile_rows):
            count = _SPLIT_WAVES * processor.sm_count
            # A row of a partial result has its accumulator, and a max and a sum from each of its four threads.
            self._counters, self._partial_floats = 1 + count * _CONSUMER_WARPS, count * _TILE_ROWS * (v_dim + 8)
        elif (tokens // tile_rows + call.requests + 2) * heads > processor.sm_count:  # the most tiles there can be
            self._counters = 1
        tile_keys = _TILE_KEYS[qk_dim, v_dim]
        self._maps = _tensor_map(call.q, _TILE_ROWS), _tensor_map(call.k, tile_keys), _tensor_map(call.v, tile_keys)
        self._q_rope_map = None if call.q_rope is None else _tensor_map(call.q_rope, _TILE_ROWS)
        self._k_rope_map = None if call.k_rope is None else _tensor_map(call.k_rope, tile_keys)
        self._pack = _PACKER.bind(
            {
                **strided_fields(out=call.out, state=call.state_out, out_lse=call.out_lse, state_lse=call.state_lse),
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
                "log2_tile_rows": tile_rows.bit_length() - 1,
            }
        )

    def __call__(self, addresses: list[int]) -> None:
        """Takes those of `PrefillCall.inputs` and the outputs. Without a state, its two may be 0."""
        if not self._blocks:
            return
        q, q_rope, k, k_rope, v, cu_seqlens_q, cu_seqlens_k, sink, state_out, state_lse, out, lse = addresses
        counters = partials = 0
        if self._counters:
            counter_words = -(-self._counters // 128) * 128  # so that the partial results start on 512 bytes
            scratch = torch.empty(counter_words + self._partial_floats, dtype=torch.int32, device=self._device)
            self._kernel.clear(scratch, self._counters)
            counters = scratch.data_ptr()
            partials = counters + 4 * counter_words if self._partial_floats else 0
        q_map, k_map, v_map = self._maps[0](q), self._maps[1](k), self._maps[2](v)
        q_rope_map = self._q_rope_map(q_rope) if self._q_rope_map else q_map
        k_rope_map = self._k_rope_map(k_rope) if self._k_rope_map else k_map
        tensors = q_map, q_rope_map, k_map, k_rope_map, v_map, out, state_out or out, lse, state_lse
        self._kernel.launch(
            (self._blocks, 1), self._pack((*tensors, cu_seqlens_q, cu_seqlens_k, sink, counters, partials))
        )
