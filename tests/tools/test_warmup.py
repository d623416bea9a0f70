"""`atom-backend warmup`, and ranks that start together on a cold, a filled and a read-only cache."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from typer.testing import CliRunner

import atom_backend.tools.warmup  # noqa: F401 - now, since the command hides TRITON_INTERPRET from what it imports
from atom_backend.tools.accuracy.models.sparse_configs import CONFIGS, as_published
from atom_backend.tools.cli import app

# One kernel from NVRTC and one from Triton; loaded too, on a Hopper GPU.
RANK = """
import contextlib, torch
from atom_backend.runtime import builds, devices
from atom_backend.ops.merge.warmup import warm_up_merge
real = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
with contextlib.nullcontext() if real else devices.building_for(devices.H100):
    warm_up_merge(head_dim=128, dtype=torch.bfloat16, device=torch.device("cuda:0" if real else "cpu"))
print(*sorted(build.kernel for build in builds.history if build.binary))
"""
HEEDING_PERMISSIONS = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []


def environment(cache):
    kept = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "ATOM_KERNELS")}
    return kept | {"TRITON_CACHE_DIR": str(cache / "triton"), "XDG_CACHE_HOME": str(cache)}


def start_ranks(cache, count):
    """Gives what they logged."""
    command, pipes = [*HEEDING_PERMISSIONS, sys.executable, "-c", RANK], {"stdout": -1, "stderr": -1, "text": True}
    ranks = [subprocess.Popen(command, env=environment(cache), **pipes) for _ in range(count)]
    outputs = [rank.communicate(timeout=300) for rank in ranks]
    for printed, logged in outputs:
        assert printed.split() == ["atom_merge_hopper", "atom_merge_states"], logged
    return "".join(logged for _, logged in outputs)


def test_ranks_share_a_cold_cache_and_then_read_it_without_writing(tmp_path):
    assert "cache" not in start_ranks(tmp_path, 3)
    assert len(list(tmp_path.rglob("atom_merge_states.cubin"))) == len(list(tmp_path.rglob("nvrtc/*"))) == 1
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    assert "cache" not in start_ranks(tmp_path, 1)  # a miss would have warned


def test_ranks_come_up_on_an_empty_read_only_cache(tmp_path):
    tmp_path.chmod(0o555)
    assert start_ranks(tmp_path, 2).count("cannot be written") == 4  # each rank, of each cache
    assert not list(tmp_path.iterdir())


def write_config(folder, name, **changes):
    (folder / "config.json").write_text(json.dumps(as_published(CONFIGS[name] | changes)))
    return str(folder)


DENSE = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "index_topk": None}


def invoke(model, *options):
    with mock.patch.dict(os.environ):
        return CliRunner().invoke(app, ["warmup", model, *options])


@pytest.mark.parametrize(
    ("name", "changes", "options", "families"),
    [
        ("v32", DENSE, "--tp 2 --gpu GFX942 --kv-cache-dtype fp8", "decode merge prefill"),
        ("glm", {}, "--gpu sm_90 --kv-cache-dtype fp8", "indexer merge prefill sparse topk"),
        ("v4", {}, "--gpu H200", "indexer sparse topk"),
        ("v41", {}, "--gpu H200", "sparse topk"),
        ("glm53", {}, "--gpu H200 --kv-cache-dtype fp8", "merge prefill sparse topk"),
        ("hy4", {}, "--gpu H200", "sparse topk"),
    ],
)
def test_it_asks_for_the_models_kernels(tmp_path, name, changes, options, families):
    """Here nothing is compiled: the test above and scripts/compile do that."""
    asked = set()

    def note(kernel, *_, **__):
        asked.add(kernel._name)

    with (
        mock.patch.dict(os.environ, environment(tmp_path) | {"ATOM_KERNELS": "portable"}),
        mock.patch("atom_backend.runtime.triton_kernel.TritonKernel.__call__", note),
    ):
        result = invoke(write_config(tmp_path, name, **changes), *options.split())
    assert result.exit_code == 0, result.output
    assert sorted({kernel.split("_")[1] for kernel in asked}) == families.split()


def test_other_programs_files_keep_their_modes(tmp_path):
    private = tmp_path / "cuda-python" / "program-cache" / "entries" / "ab" / "theirs"
    private.parent.mkdir(parents=True)
    private.touch(0o600)
    with mock.patch.dict(os.environ, environment(tmp_path)), mock.patch("atom_backend.tools.warmup.build_kernels"):
        result = invoke(write_config(tmp_path, "v32", **DENSE), "--gpu", "sm_90")
    assert result.exit_code == 0 and private.stat().st_mode & 0o777 == 0o600


def test_the_home_of_an_unknown_user_is_refused():
    result = invoke("~nobody-here/model", "--gpu", "sm_90")
    assert result.exit_code == 2 and "~nobody-here/model is no folder or file" in result.output


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (DENSE, "--gpu v100", "supported values are sm_80, sm_89, sm_90"),
        (DENSE, "--gpu sm_90 --tp 3", "--tp 3 does not divide the model's 16 heads"),
        (DENSE, "--gpu sm_90 --kv-cache-dtype fp4", "does not serve --kv-cache-dtype fp4"),
        (DENSE | {"kv_lora_rank": None}, "--gpu sm_90", "the config's kv_lora_rank is None"),
        (DENSE | {"torch_dtype": "float32"}, "--gpu sm_90", "give --dtype bfloat16 or float16"),
        ({}, "--gpu sm_100", "GPUs after Hopper"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, changes, options, message):
    result = invoke(write_config(tmp_path, "v32", **changes), *options.split())
    assert result.exit_code == 2 and message in result.output
