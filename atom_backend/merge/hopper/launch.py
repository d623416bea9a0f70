"""Launches the Hopper merge kernel, `kernel.cu`."""

import functools

import torch

from atom_backend._runtime.cuda_kernel import CudaKernel, divisor_fields
from atom_backend._runtime.devices import only_building
from atom_backend._runtime.strides import are_aligned, lse_strides

_THREADS = 128
# How many lanes share a row, for each head size.
_ROW_LANES = {128: 16, 192: 8, 256: 8, 512: 16}
_FIELDS = "Pqq" * 6 + "iII2i"  # `Arguments` in kernel.cu


def hopper_serves(out: torch.Tensor, out_a: torch.Tensor, out_b: torch.Tensor) -> bool:
    return out.element_size() == 2 and out.shape[2] in _ROW_LANES and are_aligned(out, out_a, out_b)


@functools.cache
def _kernel(head_dim: int, dtype: torch.dtype, device: torch.device, _only_building: bool) -> CudaKernel:
    return CudaKernel(
        "merge/hopper/kernel.cu",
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
        self._strides = tuple(each.stride()[:2] for each in (out, a[0], b[0]))
        self._lse_strides = lse_strides(out_lse), a[1].stride(), b[1].stride()
        self._tail = (*divisor_fields(heads), tokens, tokens_with_context)

    def __call__(self, out_a: int, lse_a: int, out_b: int, lse_b: int, out: int, out_lse: int) -> None:
        rows, lses = self._strides, self._lse_strides
        self._kernel(
            self._grid,
            *(out, *rows[0], out_a, *rows[1], out_b, *rows[2]),
            *(out_lse, *lses[0], lse_a, *lses[1], lse_b, *lses[2]),
            *self._tail,
        )
