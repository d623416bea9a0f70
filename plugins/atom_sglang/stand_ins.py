"""Lets SGLang configure itself for a GPU that this process does not have. No server imports this."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from atom_backend.runtime.devices import Processor


def allow_imports() -> None:
    """Call once, before anything imports SGLang or transformers."""
    sys.modules["vllm"] = None  # type: ignore[assignment]  # SGLang borrows operators from vLLM if it finds it
    if not (torch.version.cuda or torch.version.hip):  # torchvision's wheel then cannot load its operators
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


@contextmanager
def as_if_on(processor: Processor) -> Iterator[None]:
    from sglang.srt.runtime_context import override_platform

    major, minor = processor.capability
    nvidia = processor.backend == "cuda"
    facts = {
        "is_cuda": nvidia,
        "is_hip": not nvidia,
        "is_sm90": processor.is_hopper,
        "is_hopper_with_cuda_12_3": processor.is_hopper,
        "is_sm100": nvidia and major == 10,
        "is_sm100_or_sm110": nvidia and major in (10, 11),
        "is_sm120": nvidia and major == 12,
        "is_blackwell": nvidia and major >= 10,
        "has_amx": False,
        "has_flashinfer": nvidia,
        "device_sm": major * 10 + minor,
        "device_capability": (major, minor),
    }
    with (
        override_platform(**facts),
        mock.patch("torch.cuda.get_device_capability", return_value=(major, minor)),
        mock.patch("sglang.srt.arg_groups.serving_hook.get_device", return_value="cuda"),
        mock.patch("sglang.srt.arg_groups.memory_hook.get_device_memory_capacity", return_value=80 << 10),  # MiB
    ):
        yield
