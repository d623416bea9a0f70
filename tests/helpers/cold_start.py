"""Starts a test with no kernel built. One that an earlier test has built would hide a gap in a warm-up."""

import sys

from atom_backend.runtime.launch_cache import LaunchCache
from atom_backend.runtime.triton_kernel import TritonKernel

inherits_kernels = False  # conftest sets this for each test

_forgotten = []  # Triton unloads a kernel once it is collected, though a graph may still launch it


def forget_kernels():
    """Every operation builds its kernels again on their next use. The disk caches stay, so that takes little time."""
    for name, module in list(sys.modules.items()):
        for held in vars(module).values() if name.startswith(("atom_backend.ops.", "atom_backend.kernels.")) else ():
            if isinstance(held, TritonKernel):
                _forgotten.append(held._variants.copy())
                held._variants.clear()
            elif isinstance(held, LaunchCache):
                held._launches.clear()
            elif hasattr(held, "cache_clear") and held.__module__ == name:  # the Hopper launchers' kernels
                held.cache_clear()
