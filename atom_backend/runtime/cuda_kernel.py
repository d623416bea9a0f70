"""Loads CUDA C++ kernels, and launches them on torch's current stream."""

import ctypes
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from atom_backend.runtime import builds
from atom_backend.runtime.devices import only_building
from atom_backend.runtime.nvrtc import compile_cubin, define, read_source
from atom_backend.runtime.structs import Struct

_SUCCESS = driver.CUresult.CUDA_SUCCESS


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


@functools.cache
def primary_context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(device))


@contextmanager
def current(context: Any) -> Iterator[None]:
    """The calling thread may be on another device, or on none yet."""
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _overlap_attribute(starts_early: bool) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = int(starts_early)
    return attribute


def _cluster_attribute(width: int, height: int = 1) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = attribute.value.clusterDim
    size.x, size.y, size.z = width, height, 1
    return attribute


class CudaKernel:
    """One variant, on one device, of an sm_90a kernel whose only parameter is a struct.

    The build fails unless the C++ struct is as `parameter` declares it, and `defines` become macros. A kernel that
    `starts_early` (programmatic dependent launch) must call `wait_for_previous_kernel()` before it writes global
    memory or trusts what it reads there. After a kernel that gives no early signal, that costs up to 0.6 microseconds
    more than a plain launch. `cluster_height` blocks of the grid's second dimension run in one cluster.
    """

    def __init__(
        self,
        path: str,
        name: str,
        defines: Mapping[str, int],
        *,
        parameter: Struct,
        threads: int,
        shared_bytes: int,
        device: torch.device,
        starts_early: bool = True,
        namespaces: Mapping[str, Mapping[str, int]] | None = None,
        cluster_height: int = 1,
    ) -> None:
        cubin = compile_cubin(define(defines) + read_source(path, set(), namespaces) + parameter.assertions(name), name)
        variant = " ".join(f"{macro}={int(value)}" for macro, value in defines.items())
        builds.record(builds.Build(name, variant, cubin, shared_bytes))
        self._threads, self._shared_bytes, self._device = threads, shared_bytes, device.index
        self._starts_early, self._cluster_height = starts_early, cluster_height
        self._launch_config = functools.lru_cache(maxsize=256)(self._new_launch_config)
        self._function = None if only_building() else self._load(cubin, name)

    def _load(self, cubin: bytes, name: str) -> Any:
        self._context = primary_context(self._device)
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        wide_clusters = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        with current(self._context):
            function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
            checked(driver.cuFuncSetAttribute(function, limit, self._shared_bytes))
            checked(driver.cuFuncSetAttribute(function, wide_clusters, 1))
        return function

    def _config(self, grid: tuple[int, int], attributes: list[Any]) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def resident_clusters(self, cluster: int) -> int:
        """How many clusters of that many blocks the device can run at once: none, if the driver refuses the size."""
        if self._function is None:
            return 0
        config = self._config((cluster, 1), [_cluster_attribute(cluster)])
        with current(self._context):
            status, clusters = driver.cuOccupancyMaxActiveClusters(self._function, config)
        return int(clusters) if status == _SUCCESS else 0

    def _new_launch_config(self, grid: tuple[int, int], cluster: int, starts_early: bool, stream: int) -> Any:
        overlap = _overlap_attribute(self._starts_early and starts_early)
        shape = cluster, self._cluster_height
        config = self._config(grid, [overlap] if shape == (1, 1) else [overlap, _cluster_attribute(*shape)])
        config.hStream = stream
        return config

    def clear(self, words: torch.Tensor, count: int) -> None:
        """Zeroes the first int32 `words` on the kernel's stream. The driver does it in half of torch's host time."""
        if self._function is None or torch.cuda.is_current_stream_capturing() or not self._is_current():
            words[:count].zero_()
        else:
            checked(
                driver.cuMemsetD32Async(words.data_ptr(), 0, count, torch._C._cuda_getCurrentRawStream(self._device))
            )

    def _is_current(self) -> bool:
        return bool(driver.cuCtxGetCurrent()[1] == self._context)

    def launch(self, grid: tuple[int, int], parameter: bytes, cluster: int = 1, starts_early: bool = True) -> None:
        """`cluster` groups up to 16 neighbouring blocks of the grid's first dimension.

        Without `starts_early`, this launch is a plain one, whatever the kernel allows.
        """
        if self._function is None or 0 in grid:
            return
        # The public `current_stream` builds a Stream object, which is too slow for every launch.
        config = self._launch_config(grid, cluster, starts_early, torch._C._cuda_getCurrentRawStream(self._device))
        pointer = ctypes.c_char_p(parameter)
        if self._is_current():  # as a rule; switching costs microseconds
            checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0))
            return
        with current(self._context):
            checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0))
