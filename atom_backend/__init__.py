"""MLA attention kernels. The names in `__all__` are the public interface; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from atom_backend.ops.decode.api import mla_decode
    from atom_backend.ops.decode.plan import DecodePlan
    from atom_backend.ops.indexer.api import index_topk
    from atom_backend.ops.merge.api import merge_states
    from atom_backend.ops.prefill.api import mla_prefill
    from atom_backend.ops.sparse.api import sparse_mla
    from atom_backend.ops.topk.api import topk_transform
    from atom_backend.ops.training.api import sink_attention

__all__ = [
    "DecodePlan",
    "index_topk",
    "merge_states",
    "mla_decode",
    "mla_prefill",
    "sink_attention",
    "sparse_mla",
    "topk_transform",
]

# Imported on first use, so that an engine can load the plugin without loading torch or Triton.
_HOMES = {
    "DecodePlan": "ops.decode.plan",
    "index_topk": "ops.indexer.api",
    "merge_states": "ops.merge.api",
    "mla_decode": "ops.decode.api",
    "mla_prefill": "ops.prefill.api",
    "sink_attention": "ops.training.api",
    "sparse_mla": "ops.sparse.api",
    "topk_transform": "ops.topk.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value
