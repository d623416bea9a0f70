"""Lets the real SGLang be imported, and start its processes, on a machine with no GPU."""

import functools
import multiprocessing
import sys

import torch

# Forks of one process that has imported SGLang and done nothing else with it. An import takes longer than most tests.
fresh = multiprocessing.get_context("forkserver")
fresh.set_forkserver_preload(["tests.plugins.sglang.cpu_engine"])


@functools.cache
def install():
    """Call before anything imports SGLang or transformers. Changes nothing on a machine with a GPU."""
    if torch.cuda.is_available():
        return
    sys.modules["vllm"] = None  # SGLang borrows operators from vLLM if it finds it
    if not torch.version.cuda:  # torchvision's wheel then cannot load the operators that it registers
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
