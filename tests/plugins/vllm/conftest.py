"""These tests need the real vLLM wheel, which scripts/test installs. Without it they fail; they are never skipped."""

import logging

import pytest
import torch

from tests.plugins.vllm import without_gpu

without_gpu.install()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.plugins.vllm.worker import write_model

    return write_model(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory, model):
    from tests.plugins.vllm.worker import engine_config, join_ranks

    join_ranks(engine_config(model), tmp_path_factory.mktemp("ranks"))
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def without_gpu_libraries():
    with without_gpu.libraries():
        yield


@pytest.fixture
def with_flashinfer(request, monkeypatch):
    """Stock vLLM then has a Hopper backend for a per-tensor fp8 cache. Only its selector asks."""
    from vllm.v1.attention.backends.mla import flashinfer_mla_sparse_sm90
    from vllm.v1.attention.selector import _cached_get_attn_backend

    monkeypatch.setattr(
        flashinfer_mla_sparse_sm90, "has_flashinfer_sm90_nope_mla", lambda: getattr(request, "param", True)
    )
    _cached_get_attn_backend.cache_clear()
    yield
    _cached_get_attn_backend.cache_clear()


@pytest.fixture
def server_log():
    """The messages that reach the handlers of vLLM's logger."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    yield messages
    logging.getLogger("vllm").removeHandler(handler)
