"""V3.2 and GLM-5 on a GPU that has neither DeepGEMM nor FlashMLA."""

import pytest
import torch

from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.accuracy.results import Status
from tests.helpers import ada
from tests.plugins.vllm.indexer_steps import IndexerSteps
from tests.plugins.vllm.sparse_worker import V32Worker, sparse_config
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


@pytest.mark.usefixtures("on_ada")
@pytest.mark.parametrize(("name", "flags"), [("v4", {}), ("v32", {"sparse_indexer_topk_backend": "persistent"})])
def test_what_needs_deep_gemm_is_refused(tmp_path, name, flags):
    with pytest.raises(ValueError, match="only on Hopper GPUs"):
        sparse_config(tmp_path, name, **flags)


@pytest.mark.hopper
def test_a_server_passes_parity(tmp_path):
    """The stock server beside it sees the real GPU."""
    (case,) = select(["vllm-v32"])
    record = run(case.model_copy(update={"env": case.env | ada.environment(tmp_path / "plugin")}), tmp_path / "run")
    assert record["exit"] == Status.PASSED
    assert "atom_indexer_portable" in record["by name"]["our kernels ran"]["detail"]
    assert "poses as sm_89" in (tmp_path / "run" / case.name / "atom.log").read_text()
