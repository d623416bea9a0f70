"""V3.2 and GLM-5 on a GPU that has neither DeepGEMM nor FlashMLA, and on one that has no fp8 either."""

from functools import partial
from unittest import mock

import pytest
import torch
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.model_executor.warmup.jit_warmup_triton_helper import VllmTritonJitKernel
from vllm.models.deepseek_v32.common import kernels

from atom_backend.serving import self_check
from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.accuracy.results import Status
from atom_vllm import ampere
from tests.helpers import ada
from tests.plugins.vllm.indexer_steps import IndexerSteps
from tests.plugins.vllm.sparse_worker import V32Worker, sparse_config
from tests.plugins.vllm.test_self_check import passed
from tests.plugins.vllm.worker import DEVICE
from tests.tools.accuracy.fault_injection import run


@pytest.fixture
def on_ada(monkeypatch, one_rank, without_gpu_libraries):
    monkeypatch.setenv("ATOM_KERNELS", "portable")
    monkeypatch.setattr("vllm.v1.attention.backends.mla.indexer.has_deep_gemm", lambda: True)  # as in vLLM's wheel
    ada.pose(monkeypatch.setattr)


@pytest.mark.usefixtures("on_ada")
def test_a_layer_picks_and_attends(tmp_path):
    worker = V32Worker(sparse_config(tmp_path, "glm", kv_cache_dtype="fp8"), cached={0: 200, 1: 150})
    assert worker.step({0: 1}) < 0.09
    assert torch.equal(*IndexerSteps(worker).step({0: 1, 1: 2}))


def without_fp8_type(kernel):
    """As Triton is on sm_80."""

    def launch(grid, *args, **kwargs):
        assert torch.float8_e4m3fn not in [getattr(value, "dtype", None) for value in (*args, *kwargs.values())]
        kernel[grid](*args, **kwargs)

    return mock.MagicMock(__getitem__=lambda _, grid: partial(launch, grid))


@pytest.fixture
def on_ampere(on_ada, monkeypatch):
    ada.pose(monkeypatch.setattr, minor=0)
    monkeypatch.setenv("ATOM_SELF_CHECK", "1")  # which reads the indexer's keys as they were written
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "check_prefill", mock.Mock())
    for name in "_fused_norm_rope_kernel", "_fused_q_kernel":
        monkeypatch.setattr(kernels, name, without_fp8_type(getattr(kernels, name)))


@pytest.mark.usefixtures("on_ampere")
def test_a_layer_runs_without_tritons_fp8_type(tmp_path, server_log):
    config = sparse_config(tmp_path, "glm", kv_cache_dtype="bfloat16")
    config.kernel_config.enable_jit_warmup = True  # vLLM's default
    with (registry := JitWarmupRegistry(config)).activate():
        worker = V32Worker(config, cached={0: 200})
    assert worker.step({0: 2}) < 0.02 and "indexer" in passed(server_log)
    with mock.patch.object(VllmTritonJitKernel, "compile_many") as warm_up:
        registry.warmup()
    assert warm_up.called and "float8" not in str(warm_up.call_args_list)


@pytest.mark.usefixtures("without_gpu_libraries")
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_queries_are_those_of_vllms_fused_kernel(interleaved):
    with DEVICE:
        angles, positions = 6 * torch.rand(2, 9, 32), torch.tensor([8, 0, 3])
        rope, index_rope = torch.cat([angles.cos(), angles.sin()], 2)
        q, index_q, weights = (torch.randn(3, 2, *size).bfloat16() for size in ([576], [128], []))
        call = positions, q[..., 512:], rope, index_q, index_rope, q[..., :512], torch.ones(1), weights, 0.3, 0.7
    ours, theirs = (each(*call, True, interleaved, False) for each in (ampere.prepare_queries, kernels.fused_q))
    sound = ours[0].view(torch.uint8) % 8 > 0  # Triton's interpreter loses the carry when it rounds up to a power of 2
    torch.testing.assert_close(ours[0].float()[sound], theirs[0].float()[sound], rtol=2**-3, atol=2**-9)  # one step
    torch.testing.assert_close(ours[1:], theirs[1:])


@pytest.mark.hopper
@pytest.mark.parametrize("minor", [9, 0])
def test_a_server_passes_parity(tmp_path, minor):
    """The stock server beside it sees the real GPU."""
    (case,) = select(["vllm-v32"])
    posing = ada.environment(tmp_path / "plugin", minor)
    record = run(case.model_copy(update={"env": case.env | posing}), tmp_path / "run")
    assert record["exit"] == Status.PASSED
    assert "atom_indexer_portable" in record["by name"]["our kernels ran"]["detail"]
    assert f"poses as sm_8{minor}" in (tmp_path / "run" / case.name / "atom.log").read_text()
