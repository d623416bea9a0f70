"""Top-k is launched plainly, unless the indexer's scorer comes before it."""

import pytest
import torch

from atom_backend import index_topk, topk_transform
from atom_backend.ops.topk import api
from atom_backend.ops.topk.hopper import launch as hopper
from atom_backend.runtime import cuda_kernel
from atom_backend.runtime.devices import H100, building_for
from atom_backend.runtime.launch_cache import LaunchCache
from tests.ops.indexer.batches import random_batch

CPU = torch.device("cpu")


def test_only_the_indexer_asks_top_k_to_start_early(monkeypatch):
    asked = []
    monkeypatch.setenv("ATOM_KERNELS", "auto")
    monkeypatch.setattr(api, "_launch_cache", LaunchCache())
    monkeypatch.setattr(cuda_kernel.CudaKernel, "launch", lambda _, grid, parameter, *rest: asked.extend(rest[1:]))
    scores, lengths = torch.zeros(2, 100), torch.zeros(2, dtype=torch.int32)
    with building_for(H100):
        for starts_early in (False, True, False):
            topk_transform(scores, lengths, 32, starts_early=starts_early)
        topk_transform(scores, lengths, 32)
        index_topk(**random_batch([100], [1], CPU))
    assert asked == [False, True, False, False, True]


@pytest.mark.parametrize("cluster", [1, 4])
@pytest.mark.parametrize("starts_early", [False, True])
def test_the_driver_is_told(cluster, starts_early):
    with building_for(H100):
        kernel = hopper.kernel_for(hopper.HOLDING[0], torch.float32, CPU, True)
    config = kernel._launch_config((4, 1), cluster, starts_early, 0)
    assert config.attrs[0].value.programmaticStreamSerializationAllowed == starts_early
