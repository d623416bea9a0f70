"""The tests of the warm-ups prove something only if every operation forgets its kernels between them."""

import pytest
import torch

from atom_backend import merge_states, mla_decode, mla_prefill, sparse_mla, topk_transform
from tests.helpers import cold_start
from tests.helpers.common import new_builds, run_without_interpreter
from tests.ops.decode.batches import random_batch as decode_batch
from tests.ops.prefill.cases import random_call
from tests.ops.sparse.batches import random_batch as sparse_batch


def call_each_operation(device):
    """Gives the kernels that this built."""
    side = torch.ones(1, 1, 128, dtype=torch.float16, device=device), torch.ones(1, 1, device=device)
    with new_builds() as built:
        mla_decode(**decode_batch([3], device))
        mla_prefill(**random_call([1], [1], device))
        merge_states(*side, *side)
        topk_transform(torch.ones(1, 64, device=device), torch.full((1,), 64, dtype=torch.int32, device=device), 16)
        sparse_mla(**sparse_batch("fp16", device, tokens=1))
    return [(build.kernel, build.variant) for build in built]


def assert_builds_again(device):
    first = call_each_operation(device)
    assert {kernel.split("_")[1] for kernel, _ in first} == {"decode", "prefill", "merge", "topk", "sparse"}
    assert call_each_operation(device) == []
    cold_start.forget_kernels()
    assert call_each_operation(device) == first


def test_every_kernel_is_built_again(device, tier):
    assert_builds_again(device)


def test_the_hopper_launchers_forget_too():
    run_without_interpreter("""
from unittest import mock
from atom_backend.runtime.devices import H100, building_for
from atom_backend.runtime.triton_kernel import TritonKernel
from tests.ops.test_cold_start import assert_builds_again

with building_for(H100), mock.patch("atom_backend.runtime.cuda_kernel.compile_cubin", return_value=b""):
    with mock.patch.object(TritonKernel, "__call__"):
        assert_builds_again("cpu")
""")


def test_a_test_that_did_not_start_cold_cannot_count_builds(monkeypatch):
    monkeypatch.setattr(cold_start, "inherits_kernels", True)
    with pytest.raises(AssertionError, match="starts cold"), new_builds():
        pass
