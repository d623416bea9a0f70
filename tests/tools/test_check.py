import pytest
import torch

import atom_backend
from tests.helpers.common import run_without_interpreter


def results(output):
    """The word in the result column, for each of the six steps."""
    return [word for line in output.splitlines() for word in line.split() if word in ("ok", "FAILED")]


def test_passes_in_a_fresh_process_that_was_told_nothing_of_the_interpreter(device):
    output = run_without_interpreter(
        "import runpy, sys; sys.argv[1:] = ['check']; runpy.run_module('atom_backend', run_name='__main__')"
    )
    assert results(output) == ["ok"] * 6
    assert (torch.cuda.get_device_name() if device.type == "cuda" else "Triton interpreter") in output
    assert f"torch {torch.__version__.split('+')[0]}" in output
    assert "engines" in output and "accuracy cases; tuning tables: h" in output


def scale_one_row(out, lse):
    out[-1, -1] *= 1.05


def shift_one_lse(out, lse):
    lse[0, 0] += 0.01


def put_one_nan(out, lse):
    out[0, 0, 0] = torch.nan


@pytest.mark.parametrize(
    ("function", "damage", "expected"),
    [
        ("mla_prefill", scale_one_row, ["FAILED", "FAILED", "ok", "ok", "ok", "ok"]),
        ("merge_states", shift_one_lse, ["ok", "ok", "FAILED", "ok", "ok", "ok"]),
        ("sparse_mla", scale_one_row, ["ok", "ok", "ok", "ok", "ok", "FAILED"]),
        ("mla_decode", put_one_nan, ["ok", "ok", "ok", "FAILED", "ok", "ok"]),
    ],
)
def test_a_planted_mismatch_is_named_and_exits_non_zero(command, monkeypatch, function, damage, expected):
    sound = getattr(atom_backend, function)

    def damaged(*args, **kwargs):
        out, lse = sound(*args, **kwargs)
        damage(out, lse)
        return out, lse

    monkeypatch.setattr(atom_backend, function, damaged)
    result = command("check")
    assert (result.exit_code, results(result.output)) == (1, expected)


def test_a_step_that_raises_is_reported_and_the_others_run(command, monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("no [compiler] here\nadvice")

    monkeypatch.setattr(atom_backend, "mla_prefill", broken)
    result = command("check")
    assert (result.exit_code, results(result.output)) == (1, ["FAILED", "FAILED", "FAILED", "ok", "ok", "ok"])
    assert "RuntimeError: no [compiler] here" in result.output


@pytest.mark.parametrize("engine", ["vllm", "SGLang"])
def test_with_an_engine_it_goes_on_to_the_quickest_case(command, monkeypatch, engine):
    ran = []
    monkeypatch.setattr("atom_backend.tools.check.run_check", lambda console: True)
    monkeypatch.setattr("atom_backend.tools.accuracy.command.run_cases", lambda cases, *_, **__: ran.extend(cases) or 3)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert command("check", "--engine", engine).exit_code == 2 and not ran
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert command("check", "--engine", engine).exit_code == 3
    assert [case.name for case in ran] == [f"{engine.lower()}-v3-quick"]
