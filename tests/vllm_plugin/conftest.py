"""These tests need the real vLLM wheel, which scripts/test installs. Without it they fail; they are never skipped."""

import logging
import sys
from contextlib import ExitStack
from unittest import mock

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


@pytest.fixture
def without_gpu_libraries():
    """The layers look for DeepGEMM, FlashMLA and CuTe as they are built. Nothing that these tests run calls them."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            for module in "v4.nvidia.ops.sparse_attn_compress", "v32.nvidia.ops.fused_q":
                unsupported = mock.Mock(is_fused_q_cutedsl_supported=lambda *_, **__: False)
                sys.modules.setdefault(f"vllm.models.deepseek_{module}_cutedsl", unsupported)
            for name, stand_in in {
                "vllm.model_executor.layers.sparse_attn_indexer.has_deep_gemm": lambda: True,
                "vllm.v1.attention.backends.mla.sparse_swa.get_mla_metadata": lambda: (None, None),
                "vllm.platforms.current_platform.is_arch_support_pdl": lambda: False,
                "vllm.v1.attention.backends.mla.index_group.SparseMLAIndexGroup.set_logical_topk_ready": mock.Mock(),
                "torch.cuda.Event": object,
                "torch.cuda.is_current_stream_capturing": lambda: False,
            }.items():
                stack.enter_context(mock.patch(name, stand_in))
        yield


@pytest.fixture
def server_log():
    """The messages that reach the handlers of vLLM's logger."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    yield messages
    logging.getLogger("vllm").removeHandler(handler)
