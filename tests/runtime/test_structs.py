"""A kernel builds only if its C++ parameter is what Python packs."""

import struct

import pytest
import torch

from atom_backend.runtime import builds, nvrtc
from atom_backend.runtime.cuda_kernel import CudaKernel
from atom_backend.runtime.devices import H100, building_for
from atom_backend.runtime.structs import FLOAT, I64, INT, POINTER, Packer, Struct

SOURCE = """
struct Base { const float* in; int rows, columns; };
struct Side { long long stride; int width; };
struct Arguments : Base { Side sides[2]; float* out; float scale; };
extern "C" __global__ void kernel(const __grid_constant__ Arguments args) {}
"""
ARGUMENTS = Struct(
    "Arguments",
    Struct("Base", **{"in": POINTER}, rows=INT, columns=INT),
    sides=[Struct("Side", stride=I64, width=INT)] * 2,
    out=POINTER,
    scale=FLOAT,
)


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "_PACKAGE", tmp_path)
    monkeypatch.setattr(builds, "history", [])

    def from_source(source):
        (tmp_path / "kernel.cu").write_text(source)
        with building_for(H100):
            cpu = torch.device("cpu")
            CudaKernel("kernel.cu", "kernel", {}, parameter=ARGUMENTS, threads=32, shared_bytes=0, device=cpu)

    return from_source


def test_the_declared_struct_builds(build):
    build(SOURCE)
    assert builds.history[0].binary.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows, columns", "columns, rows", "Arguments::rows must be int at byte 8"),
        ("float scale", "int scale", "Arguments::scale must be float at byte 56"),
        ("int width", "unsigned width", r"Arguments::sides\[1\].width must be int at byte 40"),
        ("float* out", "long long out", "Arguments::out must be a pointer at byte 48"),
        ("float scale", "float factor", 'has no member "scale"'),
        ("float scale;", "float scale, in_padding;", "Arguments must have only 4 members"),
        ("int width;", "int width, in_padding;", "Side must have only 2 members"),
        ("struct Arguments", "struct alignas(128) Arguments", "Arguments must have 64 bytes"),
        ("Arguments args", "Base args", "kernel must take one Arguments"),
        ("Arguments args", "Arguments args, int more", "kernel must take one Arguments"),
    ],
)
def test_any_other_struct_fails_the_build(build, old, new, message):
    with pytest.raises(RuntimeError, match=message):
        build(SOURCE.replace(old, new))


FIXED = {"scale": 0.5, "columns": 3, "rows": 2, "sides[0].stride": -4, "sides[0].width": 5, "sides[1].stride": 6}


def test_fields_land_by_name_in_any_order():
    pack = Packer(ARGUMENTS, "out", "in", "sides[1].width").bind(FIXED)
    assert pack((2**63, 1, 7)) == struct.pack("<Qii qi4x qi4x Qf4x", 1, 2, 3, -4, 5, 6, 7, 2**63, 0.5)


def test_a_missing_or_unknown_field_is_named():
    with pytest.raises(ValueError, match=r"sides\[1\].width"):
        Packer(ARGUMENTS, "out", "in").bind(FIXED)
    with pytest.raises(ValueError, match="typo"):
        Packer(ARGUMENTS, "out", "in", "sides[1].width").bind(FIXED | {"typo": 1})
    with pytest.raises(ValueError, match="typo"):
        Packer(ARGUMENTS, "out", "typo")
