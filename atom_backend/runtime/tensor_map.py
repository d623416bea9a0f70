"""Descriptions of tensors for Hopper's copy engine (TMA)."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver

from atom_backend.runtime.cuda_kernel import checked, current, primary_context
from atom_backend.runtime.devices import only_building

NO_TENSOR_MAP = bytes(128)


@functools.lru_cache(maxsize=1024)
def swizzled_tensor_map(
    device: int, address: int, sizes: tuple[int, ...], byte_strides: tuple[int, ...], box: tuple[int, ...]
) -> bytes:
    """A map of 16-bit elements that copies boxes into blocks swizzled by 128 bytes, with zeros outside the tensor.

    Dimensions run from the innermost, which is contiguous and has no entry in `byte_strides`.
    """
    if only_building():
        return NO_TENSOR_MAP
    data_type = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
    geometry = _geometry(sizes, byte_strides, box)
    with current(primary_context(device)):
        tensor_map = checked(driver.cuTensorMapEncodeTiled(data_type, len(sizes), address, *geometry))
    return ctypes.string_at(tensor_map.getPtr(), len(NO_TENSOR_MAP))


@functools.lru_cache(maxsize=256)
def _geometry(sizes: tuple[int, ...], byte_strides: tuple[int, ...], box: tuple[int, ...]) -> tuple[Any, ...]:
    """The driver's arguments after the address. Activations move from step to step, but keep these."""
    return (
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride) for stride in byte_strides],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1) for _ in sizes],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
