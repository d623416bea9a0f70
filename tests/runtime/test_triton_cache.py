"""Damaged files in Triton's disk cache. Compiling needs a process that is not in the interpreter's mode."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.runtime.cache import FileCacheManager, get_cache_manager

from atom_backend.runtime.triton_cache import build_in_cache
from tests.runtime.damage import DAMAGES

REBUILD = """
import os, pathlib, torch, triton.language as tl
from atom_backend.runtime import builds, devices
from atom_backend.runtime.triton_kernel import TritonKernel
from tests.runtime.damage import DAMAGES

def fill(out: "pointer"):
    tl.store(out, 1)

def build():
    with devices.building_for(devices.H100):
        TritonKernel(fill)((1,), torch.empty(1))
    return builds.history[-1].binary

whole, cache = build(), pathlib.Path(os.environ["TRITON_CACHE_DIR"])
(cubin,) = cache.rglob("fill.cubin")
for name in ("fill.cubin", "fill.json", "__grp__fill.json"):
    path = cubin.with_name(name)
    for how, damage in DAMAGES.items():
        path.write_bytes(damage(path.read_bytes()))
        assert build() == whole == cubin.read_bytes(), (name, how)
inode = cubin.stat().st_ino
assert build() == whole and cubin.stat().st_ino == inode, "a whole entry was built again"
"""


def test_a_damaged_kernel_is_built_again(tmp_path):
    (script := tmp_path / "rebuild.py").write_text(REBUILD)
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": path}
    result = subprocess.run([sys.executable, script], env=os.environ | settings, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_launcher_is_not_loaded(tmp_path, monkeypatch, damage):
    """Loading a library that was cut short ends the process with a bus error."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    whole = bytes(range(256))
    path = Path(build_in_cache(lambda: get_cache_manager("00").put(whole, "launcher.so")))
    assert build_in_cache(lambda: get_cache_manager("00").get_file("launcher.so")) == str(path)
    path.write_bytes(DAMAGES[damage](whole))
    assert build_in_cache(lambda: get_cache_manager("00").get_file("launcher.so")) is None


def test_a_launcher_that_the_engine_built_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    path = get_cache_manager("00").put(b"theirs", "launcher.so")
    assert build_in_cache(lambda: get_cache_manager("00").get_file("launcher.so")) == path


def test_other_kernels_and_a_chosen_manager_are_left_alone():
    class Chosen(FileCacheManager):
        pass

    build_in_cache(lambda: None)
    assert triton.knobs.cache.manager_class is None
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = Chosen
        assert build_in_cache(lambda: triton.knobs.cache.manager_class) is Chosen
