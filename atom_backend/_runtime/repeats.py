"""Spares a launcher its checks and set-up when a call differs from an earlier one only in its tensors' addresses.

That is the case for every layer of a step but the first.
"""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch

from atom_backend._runtime.devices import tier_setting

_Launch = TypeVar("_Launch")
Signature = tuple[Any, ...]

_MOST_KEPT = 256
_PLAIN_TYPES = (type(None), bool, int, float)


def describe(tensors: Sequence[object], settings: Sequence[object]) -> tuple[Signature, list[int]]:
    """All that the checks and the choice of kernel depend on; and each tensor's address, or 0 for anything else."""
    signature: list[Any] = [tier_setting(), *settings, *map(type, settings)]
    addresses = []
    for each in tensors:
        if isinstance(each, torch.Tensor):
            address = each.data_ptr()
            signature += (each.shape, each.stride(), each.dtype, each.device, address & 15)
        else:
            address = 0
            signature += (type(each), each)
        addresses.append(address)
    return tuple(signature), addresses


class Repeats(Generic[_Launch]):
    """Launches by signature. They must hold no tensor."""

    def __init__(self) -> None:
        self._launches: dict[Signature, _Launch] = {}

    def find(self, signature: Signature) -> _Launch | None:
        try:
            return self._launches.get(signature)
        except TypeError:  # an argument that cannot be hashed, which the checks will name
            return None

    def keep(self, signature: Signature, settings: Sequence[object], launch: _Launch) -> None:
        """A setting of any but the plainest types might change unseen."""
        if len(self._launches) >= _MOST_KEPT:
            self._launches.clear()
        if all(type(setting) in _PLAIN_TYPES for setting in settings):
            self._launches[signature] = launch


class Blank:
    """Allocates outputs like one that a checked call had."""

    def __init__(self, like: torch.Tensor) -> None:
        self._shape, self._dtype, self._device = tuple(like.shape), like.dtype, like.device

    def __call__(self) -> torch.Tensor:
        return torch.empty(*self._shape, dtype=self._dtype, device=self._device)
