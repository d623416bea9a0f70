"""Tests run on the GPU where there is one, and otherwise on CPU tensors in Triton's interpreter."""

import os
from pathlib import Path

import pytest
import torch

from tests.helpers import interpreter

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

# SGLang cannot share a process with vLLM, so its tests run only when they are named.
collect_ignore = ["plugins/sglang"]

os.environ["ATOM_TUNING_DIR"] = str(Path(__file__).parent)  # it holds no table, whatever the user has tuned

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
    torch.set_num_threads(1)
    interpreter.speed_up()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        pytest.skip("needs an H100 or H200")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(params=["portable", pytest.param("auto", marks=pytest.mark.hopper, id="hopper")])
def tier(request, monkeypatch):
    """Runs a test once on each tier of kernels that this machine has."""
    monkeypatch.setenv("ATOM_KERNELS", request.param)
    return "portable" if request.param == "portable" else "hopper"
