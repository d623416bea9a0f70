"""Tests run on the GPU where there is one, and otherwise on CPU tensors in Triton's interpreter."""

import os
from pathlib import Path

import pytest
import torch

from tests.helpers import interpreter, selection

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

# SGLang cannot share a process with vLLM, so its tests run only when they are named.
collect_ignore = ["plugins/sglang"]

os.environ["ATOM_TUNING_DIR"] = str(Path(__file__).parent)  # it holds no table, whatever the user has tuned

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
    torch.set_num_threads(1)
    interpreter.speed_up()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every test and combination, as on a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a slow variant of another test; a short run leaves it out")


def _lack(item):
    """What this machine lacks to run a test."""
    if item.get_closest_marker("gpu") and not HAS_GPU:
        return "needs a GPU"
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        return "needs an H100 or H200"
    return None


@pytest.hookimpl(trylast=True)  # after -m has chosen
def pytest_collection_modifyitems(config, items):
    """A run is short unless it has a GPU or `--full`, or picks its tests by name or with -k."""
    if HAS_GPU or config.option.full or config.option.keyword or any("::" in each for each in config.args):
        return
    runnable = [item for item in items if not _lack(item)]
    left_out = set(runnable) - set(selection.short_run(runnable))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if lack := _lack(item):
        pytest.skip(lack)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _start_cold(request):
    from tests.helpers import cold_start, common  # these import Triton, which must come after TRITON_INTERPRET is set

    cold_start.inherits_kernels = not any(each is common.new_builds for each in vars(request.module).values())
    if not cold_start.inherits_kernels:
        cold_start.forget_kernels()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(params=["portable", pytest.param("auto", marks=pytest.mark.hopper, id="hopper")])
def tier(request, monkeypatch):
    """Runs a test once on each tier of kernels that this machine has."""
    monkeypatch.setenv("ATOM_KERNELS", request.param)
    return "portable" if request.param == "portable" else "hopper"
