"""Lets the real SGLang be imported, and start its processes, on a machine with no GPU."""

import functools
import multiprocessing
from unittest import mock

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


@functools.cache
def allow_block_drafts():
    """SGLang resolves their arguments only for a GPU."""
    from sglang.srt.arg_groups import speculative_hook

    class OnCuda:
        device = "cuda"

        def __init__(self, arguments, view=speculative_hook.resolving_view):
            self._view = view(arguments)

        def __getattr__(self, name):
            return getattr(self._view, name)

    for handler in "_handle_dflash", "_handle_dspark":
        as_on_cuda = mock.patch.object(speculative_hook, "resolving_view", OnCuda)
        setattr(speculative_hook, handler, as_on_cuda(getattr(speculative_hook, handler)))
