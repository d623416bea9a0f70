"""These tests need the real vLLM wheel, which scripts/test installs. Without it they fail; they are never skipped."""

import pytest
import torch

from tests.vllm_plugin import without_gpu

without_gpu.install()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.vllm_plugin.worker import write_model

    return write_model(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory, model):
    from tests.vllm_plugin.worker import engine_config, join_ranks

    join_ranks(engine_config(model), tmp_path_factory.mktemp("ranks"))
    yield
    torch.distributed.destroy_process_group()
