"""The wheel holds everything that the checkout's package reads at run time."""

import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_kernel_source_config_and_entry_point(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        entry_points = wheel.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    sources = {
        str(path.relative_to(ROOT)) for path in (ROOT / "atom_backend").rglob("*") if path.suffix in (".cu", ".cuh")
    }
    configs = {f"atom_backend/{path.relative_to(ROOT)}" for path in (ROOT / "configs").glob("*/*")}
    assert sources and configs and sources | configs <= names
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"atom_backend", "atom_sglang", "atom_vllm"}
    assert "[vllm.general_plugins]" in entry_points and "[sglang.srt.plugins]" in entry_points
