"""On a GPU, shipped parity cases pass, and fail once a kernel is broken. `pytest -s` prints the figures."""

from importlib.util import find_spec

import pytest

from atom_backend.tools.accuracy.catalog import select
from atom_backend.tools.accuracy.results import Status
from tests.helpers.faults import Faults
from tests.tools.accuracy.fault_injection import run_with_faults

pytestmark = pytest.mark.hopper

FAULTS = {
    "v3-quick": ["split", "merge", "sharing"],
    "v32": ["top-k", "scale"],
    "v4": ["top-k", "second-cache", "sink", "scale"],
    "v32-tp2": ["exchange"],
    "v4-tp2": ["exchange"],
}


def with_pinned_splits(case):
    """One split count for the hyper-connections spares both servers many minutes of compiling vLLM's own kernels."""
    extension = "--worker-extension-cls", "tests.plugins.vllm.sparse_probes.Peaked"
    stock_args = case.parity.stock_args and (*case.parity.stock_args, *extension)  # None stands for the case's own
    parity = case.parity.model_copy(update={"stock_args": stock_args})
    return case.model_copy(update={"args": (*case.args, *extension), "parity": parity})


@pytest.mark.parametrize("model", FAULTS)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_case_passes_until_a_fault_is_planted(engine, model, tmp_path):
    if not find_spec(engine):
        pytest.skip(f"needs {engine}; the engines cannot share an environment")
    (case,) = select([f"{engine}-{model}"])
    if case.name.startswith("vllm-v4"):
        case = with_pinned_splits(case)
    records = run_with_faults(case, tmp_path, Faults(tmp_path / "plugin"), FAULTS[model])
    assert records[None]["exit"] == Status.PASSED
    assert "a profile shows atom_" in records[None]["by name"]["our kernels ran"]["detail"]
    for fault in FAULTS[model]:
        assert records[fault]["exit"] == Status.FAILED and records[fault]["value"] > case.threshold
