"""Random inputs, on any device."""

import math

import torch

_ALIGNMENT = 512  # elements, so that a view is as well aligned as a fresh allocation


class RandomPool:
    """Hands out standard normal tensors as views of one buffer for each dtype, which the next case uses again.

    The views are read-only by agreement: outputs are allocated apart.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._buffers: dict[torch.dtype, torch.Tensor] = {}
        self._used: dict[torch.dtype, int] = {}

    def rewind(self) -> None:
        """Start a new case. Between two calls of this, no views overlap."""
        self._used.clear()

    def normal(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        start = self._used.get(dtype, 0)
        stop = start + math.prod(shape)
        if dtype not in self._buffers or stop > len(self._buffers[dtype]):
            self._buffers.pop(dtype, None)  # freed first, unless an earlier view holds it
            drawn_as = torch.bfloat16 if dtype.itemsize == 1 else dtype
            values = torch.randn(stop, dtype=drawn_as, device=self.device, generator=self._generator)
            self._buffers[dtype] = values.to(dtype)
        self._used[dtype] = stop + -stop % _ALIGNMENT
        return self._buffers[dtype][start:stop].view(shape)

    def integers(self, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(end, shape, dtype=torch.int32, device=self.device, generator=self._generator)

    def permutation(self, count: int) -> torch.Tensor:
        return torch.randperm(count, dtype=torch.int32, device=self.device, generator=self._generator)


def offsets(requests: int, length: int, device: torch.device) -> torch.Tensor:
    """`cu_seqlens` for requests of one length."""
    return torch.arange(requests + 1, dtype=torch.int32, device=device) * length
