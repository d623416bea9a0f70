"""The launch cache: spares a call its checks and set-up when it differs from an earlier one only in addresses.

That is the case for every layer of a step but the first.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atom_backend.runtime.devices import tier_setting
from atom_backend.runtime.placeholders import address as address_of

# Takes the address of each argument, or 0 for one that is no tensor, in a list that it may change.
Launch = Callable[[list[int]], None]
# All that the checks and the choice of kernel depend on (a key, and the layouts of some tensors), and those addresses.
Signature = tuple[tuple[Any, ...], list[Tensor], list[int]]
_Allocate = Callable[[], Tensor]

_MOST_KEYS, _MOST_OF_A_KEY = 256, 8
_PLAIN_TYPES = (type(None), numbers.Real, str)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether other tensors lie as these do. torch's own test takes a quarter of the time, but is private."""
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        layouts = list(map(_layout, tensors))
        return lambda *others: list(map(_layout, others)) == layouts


def describe(arguments: Sequence[object], settings: Sequence[object]) -> Signature:
    """`arguments` are those that may be tensors, in the order in which the launch takes them. Two outputs come last."""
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
    return tuple(key), tensors, addresses


def _allocator(like: Tensor) -> _Allocate:
    return functools.partial(torch.empty, *like.shape, dtype=like.dtype, device=like.device)


class LaunchCache:
    """An operation tries `repeat` first. If that finds nothing, it checks its arguments and calls `launch`."""

    def __init__(self) -> None:
        self._launches: dict[
            tuple[Any, ...], list[tuple[Callable[..., bool], Launch, _Allocate, _Allocate | None]]
        ] = {}

    def repeat(
        self, signature: Signature, out: Tensor | None, second_out: Tensor | None
    ) -> tuple[Tensor, Tensor | None] | None:
        """Launches as an earlier call of this signature did, if there was one, and returns the outputs."""
        key, tensors, addresses = signature
        try:
            candidates = self._launches.get(key, ())
        except TypeError:  # an argument that cannot be hashed, which the checks will name
            return None
        for fits, launch, new_out, new_second_out in candidates:
            if fits(*tensors):
                if out is None:
                    out = new_out()
                    addresses[-2] = out.data_ptr()
                if second_out is None and new_second_out:
                    second_out = new_second_out()
                    addresses[-1] = second_out.data_ptr()
                launch(addresses)
                return out, second_out
        return None

    def launch(
        self,
        signature: Signature,
        launch: Launch,
        inputs: Sequence[Tensor | None],
        out: Tensor,
        second_out: Tensor | None,
    ) -> None:
        """Launches with the checked tensors, and keeps `launch`, which must hold no tensor, if it can be repeated."""
        key, tensors, addresses = signature
        checked = [*map(address_of, inputs), out.data_ptr(), address_of(second_out)]
        was_converted = any(given and given != used for given, used in zip(addresses, checked, strict=True))
        launch(checked)
        # A value of any but the plainest types might change unseen, or hide a tensor.
        if was_converted or any(not issubclass(each, _PLAIN_TYPES) for each in key if isinstance(each, type)):
            return
        if len(self._launches) >= _MOST_KEYS:
            self._launches.clear()
        kept = _layout_test(tensors), launch, _allocator(out), None if second_out is None else _allocator(second_out)
        self._launches[key] = [kept, *self._launches.get(key, ())][:_MOST_OF_A_KEY]
