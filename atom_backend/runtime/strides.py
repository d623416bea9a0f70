"""Questions about strides that several operations ask."""

import torch


def lse_strides(lse: torch.Tensor | None) -> tuple[int, ...]:
    return (0, 0) if lse is None else lse.stride()


def are_aligned(*tensors: torch.Tensor) -> bool:
    """Whether every row of these three-dimensional tensors is contiguous and starts on 16 bytes."""
    for tensor in tensors:
        outer, inner, step = tensor.stride()
        if step != 1 or (tensor.data_ptr() | (outer | inner) * tensor.element_size()) % 16:
            return False
    return True


def rows_in_both_layouts(dim: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Two `[0, 1, dim]` tensors, for warm-up: one that is aligned, and one that needs a general kernel."""
    return [torch.empty_strided((0, 1, dim), (16 * dim, 16 * dim, step), dtype=dtype, device=device) for step in (1, 2)]
