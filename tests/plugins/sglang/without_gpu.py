"""Lets the real SGLang be imported, and start its processes, on a machine with no GPU."""

import functools
import multiprocessing

import torch

from atom_sglang import stand_ins

# Forks of one process that has imported SGLang and done nothing else with it. An import takes longer than most tests.
fresh = multiprocessing.get_context("forkserver")
fresh.set_forkserver_preload(["tests.plugins.sglang.cpu_engine"])


@functools.cache
def install():
    """Call before anything imports SGLang or transformers. Changes nothing on a machine with a GPU."""
    if not torch.cuda.is_available():
        stand_ins.allow_imports()
