"""A worker's scratch for attention: allocated with the weights, so that the engine counts it when it sizes the cache.

The calls of one thread run one after another, on one stream, so one buffer serves all its layers and operations. An
engine that runs micro-batches on several threads gives each a lane of its own.
"""

import torch

from atom_backend.ops.indexer import workspace as indexer
from atom_backend.ops.sparse.formats import FORMATS, PACKED_LATENT, PACKINGS
from atom_backend.ops.sparse.hopper.unpacking import GROUP_KEYS, UnpackedCopy, reserved_capacity
from atom_backend.ops.sparse.workspace import workspace_bytes
from atom_backend.runtime.devices import hopper_tier_allowed, processor_of

_PLAIN_ROPE = 64

_buffers: dict[tuple[torch.device, int], torch.Tensor] = {}
_captured: dict[int, torch.Tensor] = {}  # by address: a graph goes on using a buffer that has been outgrown


def reserve(device: torch.device, size_bytes: int, lane: int = 0) -> torch.Tensor:
    """The start of the lane's buffer, which grows if need be."""
    if (device, lane) not in _buffers or _buffers[device, lane].numel() < size_bytes:
        _buffers[device, lane] = torch.empty(size_bytes, dtype=torch.uint8, device=device)
    return _buffers[device, lane][:size_bytes]


def workspace(device: torch.device, lane: int = 0) -> torch.Tensor:
    """All that has been reserved."""
    buffer = _buffers[device, lane]
    if buffer.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured[buffer.data_ptr()] = buffer
    return buffer


def reserve_indexer(device: torch.device, *, max_tokens: int, keys: int, k: int, lanes: int = 1) -> None:
    """For `index_topk` calls of up to `max_tokens`, none of which sees more than `keys`."""
    for lane in range(lanes):
        reserve(device, indexer.workspace_bytes(max_tokens, keys, k), lane)


def reserve_sparse(
    device: torch.device,
    *,
    heads: int,
    max_tokens: int,
    picks: int,
    kv_format: str,
    kv_dtype: torch.dtype | None = None,
    lanes: int = 1,
) -> int:
    """For `sparse_mla` calls of up to `max_tokens`, each with up to `picks` in all caches. Returns a lane's bytes."""
    size_bytes, packing = workspace_bytes(device, heads), PACKINGS.get(FORMATS[kv_format])
    is_fp8 = packing is not None or (kv_dtype is not None and kv_dtype.itemsize == 1)
    capacity = reserved_capacity(max_tokens, heads, picks)
    if is_fp8 and capacity and hopper_tier_allowed(processor_of(device)):
        width = PACKED_LATENT + (packing.rope if packing else _PLAIN_ROPE)
        most_slots = torch.cuda.get_device_properties(device).total_memory // width  # the cache has no size yet
        size_bytes += UnpackedCopy(capacity, width, most_slots // GROUP_KEYS).end
    for lane in range(lanes):
        reserve(device, size_bytes, lane)
    return size_bytes
