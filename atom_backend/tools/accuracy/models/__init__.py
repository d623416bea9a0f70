"""Small models with real attention sizes and random weights, large enough that attention is peaked."""

from pathlib import Path


def write_model(name: str, folder: Path) -> Path:
    """Needs transformers and safetensors, which come with either engine."""
    import torch

    from atom_backend.tools.accuracy.models import dense, kimi, sparse, sparse_configs

    if name == "v3":
        dense.write_v3(folder)
    elif name == "v3-tiny":  # for Triton's interpreter
        dense.write_v3(folder, torch.float16, heads=2, width=128)
    elif name == "kimi":
        kimi.write_kimi(folder)
    else:
        sparse.write_sparse(folder, sparse_configs.CONFIGS[name])
    return folder
