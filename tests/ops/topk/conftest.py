"""Lets a test choose the Hopper kernel's variant and the size of its clusters."""

import pytest

from atom_backend.ops.topk import api
from atom_backend.ops.topk.hopper import launch as hopper
from atom_backend.runtime.launch_cache import LaunchCache


@pytest.fixture
def force(monkeypatch):
    def choose(variant, parts=1):
        monkeypatch.setenv("ATOM_KERNELS", "auto")
        monkeypatch.setattr(api, "_launch_cache", LaunchCache())  # which remembers the variant
        monkeypatch.setattr(hopper, "choose_variant", lambda *_: variant)
        monkeypatch.setattr(hopper, "_parts_for", lambda *_: parts)

    return choose
