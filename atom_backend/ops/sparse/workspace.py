"""The scratch memory that holds the partial results of split tokens. Its size does not depend on the batch."""

import torch

from atom_backend.ops.sparse.args import SparseCall
from atom_backend.runtime.devices import processor_of


def workspace_bytes(device: torch.device, heads: int, kv_lora_rank: int = 512) -> int:
    """Each SM's tile of query rows, as one partial result in float32 or two in float16, with 16 bytes of statistics a
    row."""
    return processor_of(device).sm_count * widest_tile(heads) * (4 * kv_lora_rank + 16)


def widest_tile(heads: int) -> int:
    """The most heads that one block computes."""
    return 16 if heads <= 16 else 32 if heads <= 32 else 64


def work_items(tokens: int, heads: int) -> int:
    """One for each token and widest tile of its heads."""
    return tokens * -(-heads // widest_tile(heads))


def workspace_for(call: SparseCall) -> torch.Tensor:
    """The caller's bytes, or new ones."""
    if call.workspace is not None:
        return call.workspace
    _, heads, latent = call.out.shape
    return torch.empty(workspace_bytes(call.out.device, heads, latent), dtype=torch.uint8, device=call.out.device)
