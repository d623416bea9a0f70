"""Installing beside an engine moves nothing that it pinned."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
OURS = {canonicalize_name(each.name): each.specifier for each in map(Requirement, PROJECT["dependencies"])}

# What CUDA builds of torch and `cuda-python` hold in the engines' environments. CI's CPU build has none of it.
CUDA_PINS = {
    "CUDA 12": {"torch": "2.11.0+cu128", "triton": "3.6.0", "cuda-python": "12.9.4", "cuda-bindings": "12.9.4"},
    "CUDA 13": {"torch": "2.13.0", "cuda-python": "13.3.1", "cuda-bindings": "13.3.1", "cuda-core": "1.0.1"},
}


def moved(pins):
    return {name: version for name, version in pins.items() if name in OURS and version not in OURS[name]}


@pytest.mark.parametrize("cuda", CUDA_PINS)
def test_the_cuda_pins_stay(cuda):
    assert not moved(CUDA_PINS[cuda])


def test_the_installed_engines_pins_stay():
    engines = [each for name in ("vllm", "sglang") for each in metadata.distributions(name=name)]
    if not engines:
        pytest.skip("needs an engine")
    for engine in engines:
        required = [each for each in map(Requirement, engine.requires) if not each.marker or each.marker.evaluate()]
        pins = {
            canonicalize_name(each.name): bound.version
            for each in required
            for bound in each.specifier
            if bound.operator == "==" and not bound.version.endswith("*")
        }
        assert "torch" in pins and not moved(pins)


def test_we_set_only_lower_bounds():
    assert {bound.operator for bounds in OURS.values() for bound in bounds} == {">="}


def test_kernels_build_without_cuda_core(tmp_path, monkeypatch):
    """Its releases each need a recent `cuda-bindings`, and say so only when they are imported."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
import sys
sys.modules["cuda.core"] = None
from atom_backend.runtime.cuda_kernel import compile_cubin
assert compile_cubin("__global__ void nothing() {}", "nothing")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
