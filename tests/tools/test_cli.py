"""What all commands share, and the spellings of their options."""

import re
from importlib import metadata

import pytest

from atom_backend.tools.bench.runner import OPS

COMMANDS = ["check", "accuracy", "warmup", "bench", "tune"]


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
