"""The launch cache: spares a call its checks and set-up when it differs from an earlier one only in addresses.

That is the case for every layer of a step but the first.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from atom_backend.runtime.devices import tier_setting

_Launch = TypeVar("_Launch")
# All that the checks and the choice of kernel depend on: a key, and the layouts of some tensors.
Signature = tuple[tuple[Any, ...], list[Tensor]]

_MOST_KEYS, _MOST_OF_A_KEY = 256, 8
_PLAIN_TYPES = (type(None), bool, int, float)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors lie as these do. torch's own test takes a quarter of the time, but is private."""
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        layouts = list(map(_layout, tensors))
        return lambda *others: list(map(_layout, others)) == layouts


def describe(arguments: Sequence[object], settings: Sequence[object]) -> tuple[Signature, list[int]]:
    """A call's signature; and each argument's address, or 0 if it is no tensor."""
    key: list[Any] = [tier_setting(), getattr(arguments[0], "shape", None), *settings, *map(type, settings)]
    tensors: list[Tensor] = []
    addresses: list[int] = []
    for each in arguments:
        if each is None or not isinstance(each, Tensor):
            address = 0
            key += (type(each), each)
        elif (address := each.data_ptr()) in addresses:  # as in place; torch's test fails a tensor that it sees twice
            key.append((addresses.index(address), _layout(each)))
        else:
            key.append(address & 15)
            tensors.append(each)
        addresses.append(address)
    return (tuple(key), tensors), addresses


class LaunchCache(Generic[_Launch]):
    """Launches by signature. They must hold no tensor."""

    def __init__(self) -> None:
        self._launches: dict[tuple[Any, ...], list[tuple[Callable[..., bool], _Launch]]] = {}

    def find(self, signature: Signature) -> _Launch | None:
        key, tensors = signature
        try:
            candidates = self._launches.get(key, ())
        except TypeError:  # an argument that cannot be hashed, which the checks will name
            return None
        for fits, launch in candidates:
            if fits(*tensors):
                return launch
        return None

    def keep(self, signature: Signature, settings: Sequence[object], launch: _Launch) -> None:
        """A setting of any but the plainest types might change unseen."""
        key, tensors = signature
        if len(self._launches) >= _MOST_KEYS:
            self._launches.clear()
        if all(type(setting) in _PLAIN_TYPES for setting in settings):
            self._launches[key] = [(_layout_test(tensors), launch), *self._launches.get(key, ())][:_MOST_OF_A_KEY]


class Blank:
    """Allocates outputs like one that a checked call had."""

    def __init__(self, like: Tensor) -> None:
        self._shape, self._dtype, self._device = tuple(like.shape), like.dtype, like.device

    def __call__(self) -> Tensor:
        return torch.empty(*self._shape, dtype=self._dtype, device=self._device)
