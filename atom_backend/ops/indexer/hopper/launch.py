"""Chooses a variant of the Hopper scoring kernel (`kernel.cu`), and launches it for each slab."""

import functools
from dataclasses import dataclass

import torch

from atom_backend.ops.indexer.args import HEAD_DIM, KEY_BYTES, IndexerCall
from atom_backend.ops.indexer.slabs import Slab, select_in_slabs
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import only_building, processor_of
from atom_backend.runtime.placeholders import address
from atom_backend.runtime.structs import I64, INT, POINTER, TENSOR_MAP, Packer, Struct
from atom_backend.runtime.tensor_map import swizzled_tensor_map

HEAD_COUNTS = (16, 32, 64)
PAGE_KEYS = 64
_CONSUMERS = 3  # warpgroups
_MOST_COLUMNS = 256  # (token, head) pairs of a consumer
_LEAST_SHARED_BYTES = 116 << 10  # over half an SM's, so that no SM takes two blocks while another has none
_MOST_REQUESTS = 2**20  # slots are counted in 32 bits
_ADDRESSES = ("k_cache", "q", "weights", "block_table", "lengths", "cu_seqlens_q", "table_rows", "q_rows")
_OUTPUTS = ("scores", "slab_lengths", "slab_table_rows")
_STRIDES = ("page_stride", "q_token_stride", "q_head_stride", "weight_stride", "table_stride", "table_step")
_COUNTS = ("first_token", "rows", "requests", "seqlen_q", "table_height", "pages", "width", "most_unscored", "q_height")
PARAMS = Struct(  # in layout.cuh
    "Params",
    codes=TENSOR_MAP,
    **dict.fromkeys((*_ADDRESSES, *_OUTPUTS), POINTER),
    **dict.fromkeys((*_STRIDES, "score_stride"), I64),
    **dict.fromkeys(_COUNTS, INT),
)
_PACKER = Packer(PARAMS, "codes", *_ADDRESSES, *_OUTPUTS)


@dataclass(frozen=True)
class Variant:
    heads: int
    tokens: int  # of each consumer warpgroup
    shares_pages: bool  # each consumer has other tokens, and reads every page

    @property
    def stages(self) -> int:
        """Pages in shared memory. With one token, 9 were 0.4 microseconds faster than 6 or 12 on an H200."""
        return 9 if self.tokens == 1 else 12

    @property
    def pages_ahead(self) -> int:
        """Those that each block prefetches before the schedule is known."""
        return 6 if self.tokens == 1 else 0


def query_lengths_of_variants(heads: int) -> list[int]:
    """A `max_seqlen_q` that selects each variant."""
    return [1 << power for power in range((_MOST_COLUMNS // heads).bit_length() + 1)]


def choose_variant(heads: int, max_seqlen_q: int) -> Variant:
    most = _MOST_COLUMNS // heads
    if max_seqlen_q > most:
        return Variant(heads, most, shares_pages=True)
    return Variant(heads, 1 << max(max_seqlen_q - 1, 0).bit_length(), shares_pages=False)


@functools.cache
def kernel_for(variant: Variant, device: torch.device, building: bool) -> CudaKernel:
    """`building` keeps a kernel that was only compiled apart from one that was loaded."""
    query_bytes = _CONSUMERS * variant.tokens * variant.heads * HEAD_DIM
    shared_bytes = max(query_bytes + variant.stages * (PAGE_KEYS * KEY_BYTES + 20) + 128, _LEAST_SHARED_BYTES)
    defines = {
        "HEADS": variant.heads,
        "TOKENS": variant.tokens,
        "SHARES_PAGES": variant.shares_pages,
        "CONSUMERS": _CONSUMERS,
        "STAGES": variant.stages,
        "PAGES_AHEAD": variant.pages_ahead,
        "SHARED_BYTES": shared_bytes,
    }
    return CudaKernel(
        "ops/indexer/hopper/kernel.cu",
        "atom_indexer_hopper",
        defines,
        parameter=PARAMS,
        threads=128 * (1 + _CONSUMERS),
        shared_bytes=shared_bytes,
        device=device,
        starts_early=True,
    )


def follows_layout(call: IndexerCall) -> bool:
    """Queries and pages are copied in vectors of 16 bytes."""
    q, cache = call.q, call.k_cache
    is_aligned = (q.data_ptr() | q.stride(0) | q.stride(1) | cache.data_ptr() | cache.stride(0)) % 16 == 0
    is_dense = q.stride(2) == 1 and call.weights.stride(1) == 1 and cache.stride(0) >= PAGE_KEYS * KEY_BYTES
    has_work = cache.shape[0] > 0 and 0 < call.requests <= _MOST_REQUESTS
    return is_aligned and is_dense and has_work and call.keys_per_page == PAGE_KEYS and q.dtype == torch.float8_e4m3fn


class Scorer:
    """Scores this slab of every call that differs from this one only in its tensors' addresses."""

    def __init__(self, call: IndexerCall, slab: Slab) -> None:
        q, cache, device = call.q, call.k_cache, call.q.device
        self._kernel = kernel_for(choose_variant(call.heads, call.max_seqlen_q), device, only_building())
        self._grid, self._device = (processor_of(device).sm_count, 1), device.index
        page = (HEAD_DIM // 2, PAGE_KEYS)  # in the map's 16-bit elements
        self._geometry = (*page, len(cache)), (HEAD_DIM, cache.stride(0)), (*page, 1)
        self._lengths_offset = slab.first * call.lengths.itemsize
        self._output_offsets = [each.data_ptr() - slab.scratch.data_ptr() for each in (slab.lengths, slab.table_rows)]
        fields = {
            "page_stride": cache.stride(0),
            "q_token_stride": q.stride(0),
            "q_head_stride": q.stride(1),
            "weight_stride": call.weights.stride(0),
            "table_stride": call.block_table.stride(0),
            "table_step": call.block_table.stride(1),
            "score_stride": slab.scores.stride(0),
            "first_token": slab.first,
            "rows": slab.rows,
            "requests": call.requests,
            "seqlen_q": call.max_seqlen_q,
            "table_height": call.table_height,
            "pages": len(cache),
            "width": call.width,
            "q_height": len(q),
            "most_unscored": call.k if call.scores_out is None else 0,
        }
        self._pack = _PACKER.bind(fields)

    def __call__(self, addresses: list[int]) -> None:
        """Takes first those of `index_topk`'s arguments that are named here, and last the scratch's."""
        q, weights, cache, block_table, lengths, cu_seqlens_q, table_rows, q_rows, *_, scratch = addresses
        codes = swizzled_tensor_map(self._device, cache, *self._geometry)
        inputs = cache, q, weights, block_table, lengths + self._lengths_offset, cu_seqlens_q, table_rows, q_rows
        outputs = scratch, scratch + self._output_offsets[0], scratch + self._output_offsets[1]
        self._kernel.launch(self._grid, self._pack((codes, *inputs, *outputs)))


def launch(call: IndexerCall) -> None:
    variant = choose_variant(call.heads, call.max_seqlen_q)
    vectors = call.lengths, call.cu_seqlens_q, call.table_rows, call.q_rows
    inputs = call.q, call.weights, call.k_cache, call.block_table, *vectors

    def score(slab: Slab) -> None:
        Scorer(call, slab)([*map(address, inputs), slab.scratch.data_ptr()])

    select_in_slabs(call, score, variant.tokens * (_CONSUMERS if variant.shares_pages else 1))
