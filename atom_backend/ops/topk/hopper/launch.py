"""Chooses a variant of the Hopper top-k kernel (`kernel.cu`) and launches it."""

import functools
from dataclasses import dataclass

import torch

from atom_backend.ops.topk.args import MAX_K, TopkCall, strides_of
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import Processor, only_building
from atom_backend.runtime.structs import I64, INT, POINTER, Packer, Struct

_ADDRESSES = ("vectors_end", "scores", "lengths", "row_starts", "page_table", "table_rows", "offsets", "out", "raw_out")
PARAMS = Struct(  # in row.cuh
    "Params",
    **dict.fromkeys(_ADDRESSES, POINTER),
    **dict.fromkeys(("score_stride", "table_stride", "out_stride", "raw_stride"), I64),
    **dict.fromkeys(("table_step", "out_step", "raw_step", "width", "k", "page_size", "table_height", "longest"), INT),
    **dict.fromkeys(("draft_rows", "compress_ratio", "lengths_are_ends"), INT),
)
_PACKER = Packer(PARAMS, *_ADDRESSES)
SOLO_COLUMNS = 32_768  # the filter leaves a row of up to this many to one block of its cluster
SPREAD_COLUMNS = 12_288  # and the binned method one of up to this many
MOST_PARTS = 16


@dataclass(frozen=True)
class Variant:
    threads: int
    quads: int  # a thread holds four times this many entries
    stages: int  # tiles in flight; with none, every row must fit `capacity`
    blocks_per_sm: int
    solo: int = 0  # if set, a cluster shares each long row; the filter's are those longer than this

    @property
    def capacity(self) -> int:
        return 4 * self.quads * self.threads

    def is_binned(self, score_bytes: int) -> bool:
        """Whether it tries the binned method first. That needs many bins and registers, and scores that seldom tie."""
        return score_bytes == 4 and self.threads >= 256 and (not self.stages or self.blocks_per_sm <= 2)

    def shared_bytes(self, score_bytes: int) -> int:
        """At least the size of `SharedStorage` in `layout.cuh`, which checks it."""
        chunks = self.stages * self.threads * 32 * score_bytes
        candidates = self.capacity * (8 if self.stages else 4)
        binned = 18 * self.threads + 1056 if self.is_binned(score_bytes) else 0
        return chunks + candidates + binned + 18 * self.threads + 448


# These hold a whole row in registers.
HOLDING = (Variant(128, 4, 0, 12), Variant(256, 4, 0, 5), Variant(256, 8, 0, 3))
# These filter rows of any length, for a k up to the key. Small blocks overlap best; large ones finish a row soonest.
FILTERING = {
    512: Variant(128, 3, 1, 7),
    1024: Variant(256, 2, 1, 4),
    2048: Variant(256, 4, 2, 2),
    MAX_K: Variant(512, 4, 2, 1, solo=SOLO_COLUMNS),
}


def _filtering(k: int) -> list[Variant]:
    """The variants that serve k, smallest first."""
    return [variant for most_k, variant in FILTERING.items() if k <= most_k]


def variants_for(k: int) -> list[Variant]:
    return [*HOLDING, *_filtering(k)]


def choose_variant(rows: int, columns: int, k: int, sm_count: int) -> Variant:
    """`columns` bounds a window together with the scores between it and the 16-byte boundary before it."""
    # While each row has an SM to itself, the smallest block is the slowest.
    first = 1 if rows <= sm_count else 0
    # In a large batch, filtering 8,192 scores is faster than holding them, unless most would pass.
    end = None if k > 1024 or rows <= HOLDING[-1].blocks_per_sm * sm_count else -1
    for variant in HOLDING[first:end]:
        if columns <= variant.capacity:
            return variant
    filtering = _filtering(k)
    return next((each for each in reversed(filtering) if rows <= each.blocks_per_sm * sm_count), filtering[0])


@functools.cache
def kernel_for(variant: Variant, dtype: torch.dtype, device: torch.device, building: bool) -> CudaKernel:
    """`building` keeps a kernel that was only compiled apart from one that was loaded."""
    shared_bytes = variant.shared_bytes(dtype.itemsize)
    defines = {
        "THREADS": variant.threads,
        "QUADS": variant.quads,
        "STAGES": variant.stages,
        "BLOCKS_PER_SM": variant.blocks_per_sm,
        "SCORE_BYTES": dtype.itemsize,
        "SHARED_BYTES": shared_bytes,
        "SOLO_COLUMNS": variant.solo,
        "BINNED": variant.is_binned(dtype.itemsize),
        "SPREAD_COLUMNS": SPREAD_COLUMNS,
    }
    return CudaKernel(
        "ops/topk/hopper/kernel.cu",
        "atom_topk",
        defines,
        parameter=PARAMS,
        threads=variant.threads,
        shared_bytes=shared_bytes,
        device=device,
    )


@functools.cache
def _parts_for(kernel: CudaKernel, rows: int) -> int:
    """The largest cluster of which the device can run one for every row at once."""
    return next((parts for parts in range(MOST_PARTS, 1, -1) if kernel.resident_clusters(parts) >= rows), 1)


def follows_strides(call: TopkCall) -> bool:
    """Scores must be contiguous within a row, and offsets within a row of the other matrices must fit 32 bits."""
    matrices = (matrix for matrix in (call.page_table, call.out, call.raw_out) if matrix is not None)
    return call.scores.stride(1) == 1 and all(max(each.shape[1], 1) * each.stride(1) < 2**31 for each in matrices)


def readable_bytes(scores: torch.Tensor) -> int:
    """From the first score to the end of its storage. The kernel reads whole vectors as far as that allows."""
    return scores.untyped_storage().nbytes() - int(scores.storage_offset()) * scores.element_size()


class Launch:
    """Serves every call that differs from this one only in its tensors' addresses."""

    def __init__(self, call: TopkCall, processor: Processor) -> None:
        scores, (rows, width), size = call.scores, call.scores.shape, call.scores.element_size()
        aligned = call.row_starts is None and (scores.data_ptr() | scores.stride(0) * size) % 16 == 0
        columns = call.longest + (0 if aligned else 16 // size - 1)
        variant = choose_variant(rows, columns, call.k, processor.sm_count)
        self._kernel = kernel_for(variant, scores.dtype, scores.device, only_building())
        most_unshared = SPREAD_COLUMNS if variant.is_binned(size) else SOLO_COLUMNS
        splits = variant.solo and columns > most_unshared and rows < processor.sm_count
        self._parts = _parts_for(self._kernel, rows) if splits else 1
        self._grid, self._readable_bytes = (rows * self._parts, 1), readable_bytes(scores)
        self._starts_early = call.starts_early
        fields = {
            "score_stride": scores.stride(0),
            "width": width,
            "k": call.k,
            "page_size": call.page_size,
            "table_height": call.table_height,
            "longest": call.longest,
            "draft_rows": call.draft_rows,
            "compress_ratio": call.compress_ratio,
            "lengths_are_ends": call.lengths_are_ends,
        }
        fields["table_stride"], fields["table_step"] = strides_of(call.page_table)
        fields["out_stride"], fields["out_step"] = strides_of(call.out)
        fields["raw_stride"], fields["raw_step"] = strides_of(call.raw_out)
        self._pack = _PACKER.bind(fields)

    def __call__(self, addresses: list[int]) -> None:
        """Takes those that `_ADDRESSES` names after its first."""
        vectors_end = (addresses[0] + self._readable_bytes) // 16 * 16
        self._kernel.launch(self._grid, self._pack((vectors_end, *addresses)), self._parts, self._starts_early)
