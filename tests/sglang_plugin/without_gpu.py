"""Lets the real SGLang serve on CPU tensors.

Only the hardware is stood in for: compiled operators, streams and graphs. The command line, the plugin loader, the
scheduler, the graph runners, the speculative workers and the model are SGLang's own.
"""

import functools
import importlib
import multiprocessing
import os
import runpy
import sys

import psutil
import torch


@functools.cache
def install():
    """Call before anything imports SGLang or transformers. Changes nothing on a machine with a GPU."""
    if torch.cuda.is_available():
        return
    sys.modules["vllm"] = None  # SGLang borrows operators from vLLM if it finds it
    if not torch.version.cuda:  # torchvision's wheel then cannot load the operators that it registers
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda method, force: set_start_method("fork", force=True)


@functools.cache
def prepare_to_serve():
    from sglang.kernels.ops.speculative import cache_locs, spec_tree
    from sglang.srt.layers.rotary_embedding import base, factory

    from tests.sglang_plugin import cpu_graphs

    for slow in ("entrypoints.http_server", "models.registry"):  # once, for all forks
        importlib.import_module(f"sglang.srt.{slow}")
    base._is_cpu = True  # the rope in plain PyTorch
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])
    cache_locs._is_xpu = spec_tree._is_xpu = True  # the drafts' bookkeeping in Triton
    torch.cuda.synchronize = lambda device=None: None
    cpu_graphs.install()


def fork(command, env, stdout, stderr):
    """`subprocess.Popen` for `python -m`, in a copy of this process, which spares importing SGLang again."""
    prepare_to_serve()
    if pid := os.fork():
        return _Forked(pid)
    try:
        os.environ |= env
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        sys.stdout = sys.stderr = stdout
        sys.argv = command[2:]
        runpy.run_module(command[2], run_name="__main__")
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        stdout.flush()
        os._exit(1)


class _Forked(psutil.Process):
    def poll(self):
        return None if self.is_running() and self.status() != psutil.STATUS_ZOMBIE else 1
