"""The GPU architectures that the kernels are built for, each with a typical card."""

import torch

from atom_backend.runtime.devices import H100, Processor

PLATFORMS = {
    "sm_80": Processor("A100", "cuda", 80, sm_count=108, shared_bytes=166_912),
    "sm_89": Processor("L40S", "cuda", 89, sm_count=142, shared_bytes=101_376),
    "sm_90": H100,
    "sm_100": Processor("B200", "cuda", 100, sm_count=148, shared_bytes=232_448),
    "sm_120": Processor("RTX PRO 6000", "cuda", 120, sm_count=188, shared_bytes=101_376),
    "gfx942": Processor("MI300X", "hip", "gfx942", sm_count=304, shared_bytes=65_536, warp_size=64),
    "gfx950": Processor("MI355X", "hip", "gfx950", sm_count=256, shared_bytes=163_840, warp_size=64),
}


def platform_name(processor: Processor) -> str:
    return f"sm_{processor.arch}" if processor.backend == "cuda" else str(processor.arch)


def fp8_dtype(processor: Processor) -> torch.dtype:
    """The dialect of e4m3 in which the engines write a cache there."""
    return torch.float8_e4m3fnuz if processor.arch == "gfx942" else torch.float8_e4m3fn
