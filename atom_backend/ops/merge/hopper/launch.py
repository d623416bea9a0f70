"""Launches the Hopper merge kernel, `kernel.cu`."""

import functools

import torch

from atom_backend.kernels.structs import STRIDED_LSE, STRIDED_ROWS, strided_fields
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import only_building
from atom_backend.runtime.structs import DIVISOR, INT, Packer, Struct, divisor_fields

_THREADS = 128
# How many lanes share a row, for each head size.
_ROW_LANES = {128: 16, 192: 8, 256: 8, 512: 16}
ARGUMENTS = Struct(  # in kernel.cu
    "Arguments",
    **dict.fromkeys(("out", "a", "b"), STRIDED_ROWS),
    **dict.fromkeys(("out_lse", "a_lse", "b_lse"), STRIDED_LSE),
    heads=DIVISOR,
    tokens=INT,
    tokens_with_context=INT,
)
_PACKER = Packer(ARGUMENTS, "a.first", "a_lse.first", "b.first", "b_lse.first", "out.first", "out_lse.first")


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
        parameter=ARGUMENTS,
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
        strides = strided_fields(out=out, a=a[0], b=b[0], out_lse=out_lse, a_lse=a[1], b_lse=b[1])
        counts = {**divisor_fields("heads", heads), "tokens": tokens, "tokens_with_context": tokens_with_context}
        self._pack = _PACKER.bind(strides | counts)

    def __call__(self, addresses: list[int]) -> None:
        """Takes those of the output and the LSE: side a's, side b's and the result's."""
        self._kernel.launch(self._grid, self._pack(tuple(addresses)))
