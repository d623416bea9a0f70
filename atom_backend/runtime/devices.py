"""What a device can do, and which tier of kernels serves it."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch

from atom_backend import envs

logger = logging.getLogger("atom_backend")

Tier = Literal["Hopper", "portable"]


@dataclass(frozen=True)
class Processor:
    name: str
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90, or "gfx942"
    sm_count: int
    shared_bytes: int  # the most that one block may take
    warp_size: int = 32

    @property
    def older_sm(self) -> int | None:
        """The architecture of an NVIDIA GPU before Hopper."""
        return int(self.arch) if self.backend == "cuda" and int(self.arch) < 90 else None

    @property
    def is_hopper(self) -> bool:
        return self.backend == "cuda" and self.arch == 90

    @property
    def capability(self) -> tuple[int, int]:
        """As torch reports it: (9, 0) for sm_90, and (9, 4) for gfx942."""
        return divmod(self.arch if isinstance(self.arch, int) else int(self.arch[3:-1]), 10)

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start while the one before it drains (programmatic dependent launch)."""
        return self.backend == "cuda" and int(self.arch) >= 90


# A few SMs, so that small inputs are split in the interpreter as large ones are on a GPU.
INTERPRETER = Processor("Triton interpreter", "interpreter", 0, sm_count=6, shared_bytes=232_448)
H100 = Processor("NVIDIA H100 80GB HBM3", "cuda", 90, sm_count=132, shared_bytes=232_448)

_build_target: Processor | None = None


@contextmanager
def building_for(target: Processor) -> Iterator[None]:
    """Make operations on CPU tensors compile their kernels for `target` and launch nothing."""
    global _build_target
    outer, _build_target = _build_target, target
    try:
        yield
    finally:
        _build_target = outer


def only_building() -> bool:
    return _build_target is not None


def processor_of(device: torch.device) -> Processor:
    if _build_target is not None:
        return _build_target
    if device.type == "cpu":
        return INTERPRETER
    if device.type != "cuda":
        raise ValueError(f"tensors are on {device}; supported devices are cuda and cpu")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu(index: int) -> Processor:
    gpu: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        chip = gpu.gcnArchName.split(":")[0]
        return Processor(gpu.name, "hip", chip, gpu.multi_processor_count, gpu.shared_memory_per_block, gpu.warp_size)
    arch = gpu.major * 10 + gpu.minor
    return Processor(gpu.name, "cuda", arch, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def tier_setting() -> tuple[bytes | None, Processor | None]:
    """What, besides a call's arguments, decides on its kernels."""
    return envs.unparsed_kernels(), _build_target


def hopper_tier_allowed(processor: Processor) -> bool:
    return envs.KERNELS.get() == "auto" and processor.is_hopper


_announces_tiers = ContextVar("announces_tiers", default=True)


@contextmanager
def tiers_unannounced() -> Iterator[None]:
    """For a warm-up, whose calls reach every tier on purpose."""
    token = _announces_tiers.set(False)
    try:
        yield
    finally:
        _announces_tiers.reset(token)


def announce_tier(operation: str, tier: Tier, processor_name: str) -> None:
    """Log a launcher's choice, once."""
    if _announces_tiers.get():
        _log_tier(operation, tier, processor_name)


@functools.cache
def _log_tier(operation: str, tier: Tier, processor_name: str) -> None:
    logger.info("%s runs on the %s kernels (%s)", operation, tier, processor_name)
