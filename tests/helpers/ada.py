"""A vLLM plugin that only the tests install. In a server that chose atom, the GPU reports itself as sm_8x.

The Hopper libraries then raise. Give the server `ATOM_KERNELS=portable` too: our kernels are built for the real GPU.
"""

import os
import sys
from pathlib import Path

_CHOSEN = "POSES_AS_ADA"  # which the server's other processes inherit
_MINOR = "POSED_MINOR_VERSION"


def environment(folder, minor=9):
    metadata = folder / "atom_ada-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: atom-ada\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.general_plugins]\nada = {__name__}:install\n")
    path = [str(folder), str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), "ATOM_KERNELS": "portable", _MINOR: str(minor)}


def _needs_hopper(*args, **kwargs):
    raise AssertionError("DeepGEMM and FlashMLA do not run on sm_89")


def pose(assign=setattr, minor=9):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.utils import deep_gemm
    from vllm.v1.attention.ops import flashmla

    assign(
        type(current_platform),
        "get_device_capability",
        classmethod(lambda cls, device_id=0: DeviceCapability(8, minor)),
    )
    assign(deep_gemm, "_lazy_init", _needs_hopper)  # which each of its functions calls first
    for name in "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata":
        assign(flashmla, name, _needs_hopper)


def install():
    if "atom" in sys.argv or _CHOSEN in os.environ:
        os.environ[_CHOSEN] = "1"
        pose(minor=int(os.environ[_MINOR]))
        print(f"the GPU poses as sm_8{os.environ[_MINOR]}", flush=True)
