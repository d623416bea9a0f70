"""Questions about strides that several launchers ask."""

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
