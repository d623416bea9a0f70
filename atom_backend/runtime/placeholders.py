"""Stand-ins for absent optional tensors, so that leaving one out is a run-time flag and not another kernel."""

import torch


def or_placeholder(tensor: torch.Tensor | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`tensor`, or an empty one that the kernel must not read. It owns no memory, so it is safe in any graph."""
    if tensor is not None:
        return tensor
    if (dtype, device) not in _placeholders:
        _placeholders[dtype, device] = torch.empty(0, dtype=dtype, device=device)
    return _placeholders[dtype, device]


def address(tensor: torch.Tensor | None) -> int:
    """A pointer for a CUDA kernel; null for an absent tensor."""
    return 0 if tensor is None else tensor.data_ptr()


_placeholders: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
