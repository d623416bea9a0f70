"""What all commands share, and the spellings of their options."""

import json
import re
from importlib import metadata

import pytest
import torch

from atom_backend.tools.bench.runner import OPS

COMMANDS = ["check", "accuracy", "warmup", "bench", "tune"]
SIZES = {
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}


def test_the_version_is_the_packages(command):
    result = command("--version")
    assert (result.exit_code, result.output) == (0, f"atom-backend {metadata.version('atom-backend')}\n")


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_h_is_help(command, name):
    result = command(*name.split(), "-h")
    assert result.exit_code == 0 and "Usage:" in result.output


@pytest.mark.parametrize("name", COMMANDS)
def test_a_bad_setting_gets_one_line(command, monkeypatch, name):
    monkeypatch.setenv("ATOM_KERNELS", "fast")
    result = command(name, *["model"] * (name == "warmup"))
    assert result.exit_code == 2 and re.fullmatch(r"Error: ATOM_KERNELS is 'fast'; .*\n", result.output)


def test_benchs_help_names_every_operation(command):
    assert set(OPS) <= set(re.findall(r"\w+", command("bench", "--help").output))


def test_bench_lists_the_cases_that_it_would_time(command):
    result = command("bench", "merge", "topk", "--list")
    listed = [tuple(line.split(maxsplit=1)) for line in result.output.splitlines()]
    assert listed == [(op, name) for op in ("merge", "topk") for name in OPS[op].standard_cases]
    assert (result.exit_code, command("bench", "nothing", "--list").exit_code) == (0, 2)


@pytest.mark.parametrize("option", ["--tensor-parallel-size", "--tp-size", "--tp", "-tp"])
def test_warmup_takes_the_engines_spellings(command, monkeypatch, option):
    asked = {}
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # which the command removes
    monkeypatch.setattr("atom_backend.tools.warmup.run_warmup", lambda *_, **options: asked.update(options))
    assert command("warmup", "model", option, 8).exit_code == 0 and asked["tp"] == 8


@pytest.fixture
def warm_up(command, monkeypatch, tmp_path):
    """Returns the result, and the dtype of each build that was asked for."""
    dtypes = []
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # which the command removes
    monkeypatch.setattr("atom_backend.tools.warmup.build_kernels", lambda serving, *_: dtypes.append(serving.dtype))

    def run(config, *options):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(SIZES | config))
        return command("warmup", tmp_path, "--gpu", "h200", *options), dtypes

    return run


def test_half_is_float16_as_in_the_engines(warm_up):
    result, dtypes = warm_up({"architectures": 5}, "--dtype", "half")
    assert (result.exit_code, dtypes) == (0, [torch.float16])


@pytest.mark.parametrize("config", ["[" * 100_000, {"dtype": ["bfloat16"]}], ids=["nested", "list"])
def test_a_malformed_config_gets_one_line(warm_up, config):
    result, _ = warm_up(config)
    assert result.exit_code == 2 and re.fullmatch(r"Error: .*\n", result.output)


def test_a_folder_that_cannot_be_looked_at_gets_one_line(command, warm_up, monkeypatch, tmp_path):
    folder = tmp_path / ("x" * 300)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    for result in warm_up({})[0], command("tune", "--plot", folder / "plot.png"):
        assert result.exit_code == 2 and re.fullmatch(r"Error: cannot write to .*\n", result.output)
