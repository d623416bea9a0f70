"""Compiling with NVRTC: its messages, and its disk cache."""

import os
import pwd
import stat

import pytest
from cuda.bindings import nvrtc as bindings

from atom_backend.ops.decode.tuning.lookup import user_folder
from atom_backend.runtime import nvrtc
from atom_backend.runtime.caches import nvrtc_cache_folder
from atom_backend.runtime.nvrtc import compile_cubin, read_source
from tests.runtime.damage import DAMAGES

SOURCE = 'extern "C" __global__ void fill(int* out) { *out = 1; }'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    calls, compile_program = [], bindings.nvrtcCompileProgram
    monkeypatch.setattr(bindings, "nvrtcCompileProgram", lambda *args: calls.append(args) or compile_program(*args))
    return calls


def entries(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


@pytest.mark.parametrize("taken", [0, 1])
def test_an_error_names_our_file_and_line(tmp_path, monkeypatch, taken):
    files = {
        "shared.cuh": "// one\n// two\nconstexpr int a = wrong_in_header;\n",
        "optional.cuh": '#include "shared.cuh"\n\n\n\n\n',
        "kernel.cu": """#include "shared.cuh"
constexpr int b = wrong_after_include;
#if TAKEN
#include "optional.cuh"
#else
constexpr int c = wrong_in_else;
#endif
constexpr int d = wrong_after_branch;
""",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(nvrtc, "_PACKAGE", tmp_path)
    with pytest.raises(RuntimeError) as error:
        compile_cubin(f"#define TAKEN {taken}\n" + read_source("kernel.cu", set()), "kernel")
    places = [line.split(": error")[0] for line in str(error.value).splitlines() if ": error" in line]
    expected = ["shared.cuh(3)", "kernel.cu(2)", *([] if taken else ["kernel.cu(6)"]), "kernel.cu(8)"]
    assert places == [f"{tmp_path.name}/{place}" for place in expected]


def test_a_kernel_is_built_once_for_its_source_options_and_compiler(compilations, monkeypatch):
    cubin = compile_cubin(SOURCE, "fill")
    assert cubin.startswith(b"\x7fELF") and compile_cubin(SOURCE, "fill") == cubin and len(compilations) == 1
    assert compile_cubin(SOURCE.replace("1", "2"), "fill") != cubin
    monkeypatch.setattr(nvrtc, "_OPTIONS", (b"-arch=sm_80",))
    assert compile_cubin(SOURCE, "fill") != cubin
    monkeypatch.setattr(bindings, "nvrtcVersion", lambda: (bindings.nvrtcResult.NVRTC_SUCCESS, 99, 0))
    compile_cubin(SOURCE, "fill")
    assert len(compilations) == 4


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_built_again(cache, caplog, damage):
    cubin = compile_cubin(SOURCE, "fill")
    (entry,) = entries(cache)
    whole = entry.read_bytes()
    entry.write_bytes(DAMAGES[damage](whole))
    assert compile_cubin(SOURCE, "fill") == cubin
    assert entry.read_bytes() == whole and f"{entry} is damaged" in caplog.text


def test_another_kernels_entry_is_not_taken(cache):
    sources = [SOURCE, SOURCE.replace("1", "2")]
    cubins = [compile_cubin(source, "fill") for source in sources]
    first, second = entries(cache)
    first.write_bytes(second.read_bytes())
    assert [compile_cubin(source, "fill") for source in sources] == cubins


def test_other_users_can_read_the_cache(cache):
    """An image often runs as another user than built it."""
    umask = os.umask(0o022)
    try:
        compile_cubin(SOURCE, "fill")
    finally:
        os.umask(umask)
    assert entries(cache)[0].parent == cache / "atom-backend" / "nvrtc"
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in cache.rglob("*")) == [0o644, 0o755, 0o755]


def test_a_full_disk_costs_only_the_cache(cache, monkeypatch, caplog):
    def disk_is_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_is_full)
    assert compile_cubin(SOURCE, "fill").startswith(b"\x7fELF")
    assert not entries(cache) and "cannot be written" in caplog.text


def test_a_user_without_a_home_has_folders(monkeypatch):

    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "ATOM_TUNING_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert (nvrtc_cache_folder().name, user_folder().name) == ("nvrtc", "tuning")
