"""MLA attention kernels. The names in `__all__` are the public interface; every submodule is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from atom_backend.decode.launcher import mla_decode
    from atom_backend.decode.plan import DecodePlan
    from atom_backend.merge.launcher import merge_states
    from atom_backend.prefill.launcher import mla_prefill
    from atom_backend.sparse.launcher import sparse_mla
    from atom_backend.topk.launcher import topk_transform
    from atom_backend.training.launcher import sink_attention

__all__ = ["DecodePlan", "merge_states", "mla_decode", "mla_prefill", "sink_attention", "sparse_mla", "topk_transform"]

# Imported on first use, so that an engine can load the plugin without loading torch or Triton.
_HOMES = {
    "DecodePlan": "decode.plan",
    "merge_states": "merge.launcher",
    "mla_decode": "decode.launcher",
    "mla_prefill": "prefill.launcher",
    "sink_attention": "training.launcher",
    "sparse_mla": "sparse.launcher",
    "topk_transform": "topk.launcher",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value
