"""Importing this lets the real SGLang serve on CPU tensors.

Only the hardware is stood in for: compiled operators and graphs. The command line, the plugin loader, the scheduler,
the graph runners, the speculative workers and the model are SGLang's own.
"""

import functools
import importlib
import multiprocessing
import os
from unittest import mock

import torch

from tests.helpers import interpreter
from tests.plugins.sglang import without_gpu


def _as_on_cuda_with_key_shares(module, name):
    """Only the GPU's ways into the cache know of decode context parallelism. They are slow in Triton's interpreter."""
    stock = getattr(module.DeepseekMHAForwardMixin, name)

    @functools.wraps(stock)
    def access(*args):
        with mock.patch.object(module, "_is_cuda", module.get_parallel().dcp_enabled):
            return stock(*args)

    setattr(module.DeepseekMHAForwardMixin, name, access)


def _stand_in_for_the_gpu():
    without_gpu.install()
    without_gpu.allow_block_drafts()
    interpreter.speed_up()
    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt import batch_invariant_ops
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.layers.rotary_embedding import base, factory
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

    from tests.plugins.sglang import cpu_graphs

    for slow in ("entrypoints.http_server", "models.registry"):
        importlib.import_module(f"sglang.srt.{slow}")
    for name in "_set_mla_kv_buffer", "_get_mla_kv_buffer":
        _as_on_cuda_with_key_shares(forward_mha, name)
    base._is_cpu = True  # the rope in plain PyTorch
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])
    cache_locs._is_xpu = spec_tree._is_xpu = True  # the drafts' bookkeeping in Triton
    batch_invariant_ops.enable_batch_invariant_mode = lambda: None  # replaces GPU matrix products
    bootstrap._bind_threads_if_cpu = lambda device: None
    parallel_state._is_cpu = True  # collectives over Gloo
    parallel_state.is_cuda = lambda: True  # asked only for decode context parallelism
    tensor = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs)
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.current_stream = lambda device=None: None
    torch.set_num_threads(1)
    # After a fork torch rebuilds its thread pool on first use, without a lock; SGLang's loading threads would race.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    cpu_graphs.install()
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda method, force: set_start_method("fork", force=True)


_stand_in_for_the_gpu()
