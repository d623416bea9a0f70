"""Our share of a worker's memory, which vLLM must see before it sizes the cache."""

from typing import Any

import torch
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from atom_backend.serving import scratch

# Covers the partial results of a prefill that splits its keys, at any head size.
PREFILL_SCRATCH_BYTES = 32 << 20


def lanes(vllm_config: Any) -> int:
    """Two-batch overlap runs each micro-batch on a thread of its own."""
    return max(int(vllm_config.parallel_config.num_ubatches), 1)


def workspace(device: torch.device) -> torch.Tensor:
    return scratch.workspace(device, dbo_current_ubatch_id())


def take_briefly(size_bytes: int, device: torch.device) -> None:
    """Raises the peak that vLLM's memory profile records."""
    torch.empty(size_bytes, dtype=torch.uint8, device=device)
