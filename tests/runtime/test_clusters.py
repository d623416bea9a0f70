"""A card with few SMs, such as an H20 or a MIG slice, may refuse a question about large clusters."""

from contextlib import nullcontext

import pytest
import torch
from cuda.bindings import driver

from atom_backend.ops.topk.hopper import launch as hopper
from atom_backend.runtime import cuda_kernel
from atom_backend.runtime.devices import H100, building_for


@pytest.mark.parametrize("largest", [8, 1])
def test_top_k_takes_the_largest_cluster_that_the_driver_accepts(monkeypatch, largest):
    def occupancy(function, config):
        if config.gridDimX > largest:
            return driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE, None
        return driver.CUresult.CUDA_SUCCESS, 4

    monkeypatch.setattr(driver, "cuOccupancyMaxActiveClusters", occupancy)
    monkeypatch.setattr(cuda_kernel, "current", nullcontext)
    monkeypatch.setattr(cuda_kernel, "compile_cubin", lambda *_: b"")
    monkeypatch.setattr(cuda_kernel.builds, "history", [])
    with building_for(H100):
        kernel = hopper.kernel_for.__wrapped__(hopper.FILTERING[hopper.MAX_K], torch.float32, torch.device("cpu"), True)
    kernel._function = kernel._context = object()  # as if it were loaded
    assert hopper._parts_for(kernel, 4) == largest
