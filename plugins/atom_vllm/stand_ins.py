"""Lets vLLM configure itself for a GPU that this process does not have. No server imports this."""

import contextlib
import os
import sys
import types
from typing import Any

import torch

from atom_backend.runtime.devices import Processor

_COMMUNICATORS = "vllm.distributed.device_communicators.base_device_communicator"
_processor: Processor


def install(processor: Processor) -> None:
    """Call before anything imports vLLM."""
    global _processor
    _processor = processor
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM disables Triton for want of a driver
    for library in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa3_C"):  # these link to libcuda
        sys.modules[library] = types.ModuleType(library)
    # Its passes name compiled operators as they are imported. The selector reads only which model is being built.
    compiler = sys.modules["vllm.compilation.backends"] = types.ModuleType("vllm.compilation.backends")
    vars(compiler).update(model_tag="backbone", set_model_tag=contextlib.nullcontext)
    operators: Any = torch.ops
    operators._C.cutlass_scaled_mm_supports_fp8 = lambda capability: False
    operators._C.cutlass_scaled_mm_supports_block_fp8 = lambda capability: False
    operators._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = lambda device: processor.shared_bytes

    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = lambda: f"{__name__}.GpuOnCpu"

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # a subprocess would lack all of the above


def __getattr__(name: str) -> Any:
    """vLLM asks for the platform while it is being imported, so the class cannot be made sooner."""
    if name != "GpuOnCpu":
        raise AttributeError(name)
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class GpuOnCpu(CudaPlatformBase):
        device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        device_name = "cpu"

    answers = {
        "get_device_capability": DeviceCapability(*_processor.capability),
        "get_device_name": "none",
        "get_device_total_memory": 80 << 30,
        "device_count": 1024,  # enough for any command
        "num_compute_units": _processor.sm_count,
        "is_pin_memory_available": False,
        "get_device_communicator_cls": f"{_COMMUNICATORS}.DeviceCommunicatorBase",
        "import_kernels": None,
    }
    for query, answer in answers.items():
        setattr(GpuOnCpu, query, staticmethod(lambda device_id=0, answer=answer: answer))
    return GpuOnCpu
