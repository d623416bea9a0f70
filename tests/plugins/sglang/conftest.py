"""These tests need a real SGLang wheel. scripts/test runs them on each supported release; they never use a mock."""

import os
from unittest import mock

import pytest
import torch

from tests.helpers.servers import Model
from tests.plugins.sglang import without_gpu

os.environ |= {"HF_HUB_OFFLINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
without_gpu.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("sglang_on_cpu") and torch.cuda.is_available():
        pytest.skip("runs SGLang on the CPU; scripts/test hides the GPU for it")


@pytest.fixture(autouse=True)
def _keep_environment():
    """SGLang writes to it as it resolves its arguments."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("small-model"), "v3-tiny")
    model.load_reference("cpu")
    return model
