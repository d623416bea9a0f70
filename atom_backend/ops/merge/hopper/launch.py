"""Launches the Hopper merge kernel, `kernel.cu`."""

import functools
import struct
from collections.abc import Sequence

import torch

from atom_backend.runtime.cuda_kernel import CudaKernel, divisor_fields
from atom_backend.runtime.devices import only_building
from atom_backend.runtime.strides import lse_strides

_THREADS = 128
# How many lanes share a row, for each head size.
_ROW_LANES = {128: 16, 192: 8, 256: 8, 512: 16}
_STRIDES, _TAIL = struct.Struct("2q"), struct.Struct("iII2i")
_FIELDS = f"P{_STRIDES.size}s" * 6 + f"{_TAIL.size}s"  # `Arguments` in kernel.cu


def has_variant(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype.itemsize == 2 and head_dim in _ROW_LANES


@functools.cache
def _kernel(head_dim: int, dtype: torch.dtype, device: torch.device, _only_building: bool) -> CudaKernel:
    return CudaKernel(
        "ops/merge/hopper/kernel.cu",
        "atom_merge_hopper",
        {
            "HEAD_DIM": head_dim,
            "BFLOAT16": dtype == torch.bfloat16,
            "THREADS": _THREADS,
            "ROW_LANES": _ROW_LANES[head_dim],
        },
        fields=_FIELDS,
        threads=_THREADS,
        shared_bytes=0,
        device=device,
        starts_early=False,  # it has nothing to do before its inputs are ready
    )


class Launch:
    """Serves every call that differs from this one only in its tensors' addresses."""

    def __init__(
        self,
        out: torch.Tensor,
        out_lse: torch.Tensor | None,
        a: tuple[torch.Tensor, torch.Tensor],
        b: tuple[torch.Tensor, torch.Tensor],
        tokens_with_context: int,
    ) -> None:
        tokens, heads, head_dim = out.shape
        self._kernel = _kernel(head_dim, out.dtype, out.device, only_building())
        self._grid = (-(-tokens * heads * _ROW_LANES[head_dim] // _THREADS), 1)
        strides = (*(each.stride()[:2] for each in (out, a[0], b[0])), *map(lse_strides, (out_lse, a[1], b[1])))
        self._strides = [_STRIDES.pack(*each) for each in strides]
        self._tail = _TAIL.pack(*divisor_fields(heads), tokens, tokens_with_context)

    def __call__(self, inputs: Sequence[int], out: int, lse: int) -> None:
        """`inputs` are the addresses of side a's output and LSE, and of side b's."""
        a, a_lse, b, b_lse = inputs
        of_out, of_a, of_b, of_lse, of_a_lse, of_b_lse = self._strides
        fields = out, of_out, a, of_a, b, of_b, lse, of_lse, a_lse, of_a_lse, b_lse, of_b_lse, self._tail
        self._kernel.launch(self._grid, self._kernel.pack(*fields))
