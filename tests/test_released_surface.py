"""What the docs of 0.1.0 show. A later release may add to it; a change here needs an upgrade step in the changelog."""

import inspect
import json
import runpy
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
import typer

import atom_backend
from atom_backend import envs
from atom_backend.ops.decode.tuning.table import read_table
from atom_backend.tools.accuracy.catalog import read_cases
from atom_backend.tools.accuracy.reports import write_reports
from atom_backend.tools.accuracy.results import Check, Result
from atom_backend.tools.bench.measure import Row
from atom_backend.tools.bench.report import JsonLines
from atom_backend.tools.cli import app

ROOT = Path(__file__).parents[1]


# fmt: off
class Released:
    def mla_decode(q, kv_cache, block_table, seq_lens, *, scale, kv_lora_rank=512, cu_seqlens_q=None, max_seqlen_q=None,
                   table_rows=None, causal=True, sink=None, q_scale=None, kv_scale=None, num_splits=None,
                   batch_invariant=False, fp8_arithmetic=False, plan=None, out=None, out_lse=None, return_lse=True): ...
    def mla_prefill(q, k, v, cu_seqlens_q, cu_seqlens_k, *, scale, causal=True, max_seqlen_q=None, sink=None,
                    state=None, state_tokens=None, batch_invariant=False, out=None, out_lse=None, return_lse=True): ...
    def merge_states(out_a, lse_a, out_b, lse_b, *, tokens_with_context=None, out_scale=None, out=None, out_lse=None,
                     return_lse=True): ...
    def topk_transform(scores, lengths, k, *, row_starts=None, page_table=None, page_size=None, table_rows=None,
                       offsets=None, lengths_are_ends=False, draft_rows=1, compress_ratio=1, out=None,
                       raw_out=None): ...
    def sparse_mla(q, kv_cache, indices, *, scale, kv_format="plain", kv_lora_rank=512, lengths=None, extra=None,
                   sink=None, kv_scale=None, batch_invariant=False, workspace=None, out=None, out_lse=None,
                   return_lse=True): ...
    def sink_attention(q, k, v, sink=None, *, scale=None, causal=True, cu_seqlens_q=None, cu_seqlens_k=None): ...

    class DecodePlan:
        def __init__(self, *, max_requests, heads, device, max_seqlen_q=1, max_tokens=None, kv_lora_rank=512,
                     kv_dtype=torch.bfloat16, num_splits=None, batch_invariant=False, allocate_workspace=None): ...
        def update(self, seq_lens, *, cu_seqlens_q=None, seqlen_q=None): ...
# fmt: on


def assert_takes_the_same_calls(now, then):
    found, released = (inspect.signature(function).parameters for function in (now, then))
    kept = [each.replace(annotation=each.empty) for each in found.values() if each.name in released]
    assert inspect.Signature(kept) == inspect.signature(then)
    for added in (each for each in found.values() if each.name not in released):
        assert added.kind is added.KEYWORD_ONLY and added.default is not added.empty, added


@pytest.mark.parametrize("name", [name for name in vars(Released) if name[0] != "_"])
def test_functions(name):
    assert name in atom_backend.__all__
    assert_takes_the_same_calls(getattr(atom_backend, name), getattr(Released, name))


def test_a_plans_members():
    assert_takes_the_same_calls(atom_backend.DecodePlan.update, Released.DecodePlan.update)
    assert atom_backend.DecodePlan(max_requests=1, heads=1, device="cpu").workspace_bytes > 0


@pytest.mark.parametrize(
    ("command", "arguments", "flags"),
    [
        ("check", [], "--engine"),
        ("accuracy", [-1], "--level --engine --list --output --models --url --server-log --stock-url"),
        ("warmup", [-1], "--tp --dtype --kv-cache-dtype --batch-invariant --gpu"),
        ("bench", [-1], "--case --filter --json --host-time"),
        ("tune", [], "--heads --cache --plot --fresh --show"),
    ],
)
def test_commands(command, arguments, flags):
    """`arguments` has how many values each positional one takes, where -1 is any number."""
    parameters = typer.main.get_command(app).commands[command].params
    assert set(flags.split()) <= {flag for parameter in parameters for flag in parameter.opts}
    assert [parameter.nargs for parameter in parameters if parameter.param_type_name == "argument"] == arguments
    assert not [parameter for parameter in parameters if parameter.required and parameter.param_type_name == "option"]


@pytest.mark.parametrize(
    ("setting", "name", "default", "typed", "value"),
    [
        (envs.KERNELS, "ATOM_KERNELS", "auto", "portable", "portable"),
        (envs.FP8_QUERIES, "ATOM_FP8_QUERIES", None, "1", True),
        (envs.FP8_QUERIES, "ATOM_FP8_QUERIES", None, "0", False),
        (envs.TUNING_DIR, "ATOM_TUNING_DIR", "", "~/Tables", "~/Tables"),
    ],
)
def test_settings(monkeypatch, setting, name, default, typed, value):
    monkeypatch.delenv(name, raising=False)
    assert setting.get() == default
    monkeypatch.setenv(name, typed)
    assert setting.get() == value


@pytest.mark.parametrize(
    ("group", "name"),
    [
        ("vllm.general_plugins", "atom_backend"),
        ("sglang.srt.plugins", "atom_backend"),
        ("console_scripts", "atom-backend"),
    ],
)
def test_entry_points(group, name):
    assert callable(distribution("atom-backend").entry_points.select(group=group)[name].load())


CASES = """
format: atom-accuracy/1
cases:
  - name: our-r1
    level: nightly
    engine: vllm
    model: /models/DeepSeek-R1
    args: --tensor-parallel-size 8 --kv-cache-dtype fp8
    task: lm-eval
    threshold: 0.94
    baseline: {value: 0.955, source: the same server on FlashMLA}
    lm_eval: {name: gsm8k, fewshot: 3}
  - name: small
    level: pr
    engine: sglang
    model: random:v4-h64
    task: parity
    threshold: 2
    env: {SGLANG_DSV4_FP4_EXPERTS: 0}
    parity: {prompt_lengths: [40, 700], random_requests: 40, stock_args: --page-size 256, min_draft_acceptance: 0}
"""


def test_accuracy_cases_and_their_results(tmp_path):
    (tmp_path / "cases.yaml").write_text(CASES)
    large, small = read_cases(tmp_path / "cases.yaml")
    assert (large.lm_eval.fewshot, list(small.parity.prompt_lengths)) == (3, [40, 700])
    assert (list(small.parity.stock_args), small.env) == (["--page-size", "256"], {"SGLANG_DSV4_FP4_EXPERTS": "0"})

    write_reports([Result(large, [Check("score", True, "0.95 of 0.94", 0.95)], seconds=2)], tmp_path)
    report = json.loads((tmp_path / "results.json").read_text())
    assert report["format"] == "atom-accuracy-results/1" and "torch" in report["versions"]
    (record,) = report["cases"]
    released = {
        **{"name": "our-r1", "level": "nightly", "engine": "vllm", "model": "/models/DeepSeek-R1", "task": "lm-eval"},
        "args": ["--tensor-parallel-size", "8", "--kv-cache-dtype", "fp8"],
        "baseline": {"value": 0.955, "source": "the same server on FlashMLA"},
        **{"threshold": 0.94, "status": "passed", "value": 0.95, "seconds": 2, "reason": "", "log_tail": ""},
    }
    assert record.items() >= released.items()
    check = {"name": "score", "status": "passed", "value": 0.95, "detail": "0.95 of 0.94"}
    assert record["checks"][0].items() >= check.items()


def test_a_bench_line_is_read_and_written(tmp_path):
    machine = {"gpu": "NVIDIA H200", "versions": {"torch": "2.11.0"}}
    line = {"op": "decode", "case": "fp8 h32 q2 100k+31x2k", "atom": 40.0, "flashmla": 50.0, "format": "atom-bench/1"}
    (tmp_path / "old").write_text(json.dumps(line | machine | {"bytes": 1, "flops": 1, "plan_us": 3.0}))
    gpu, (row,) = runpy.run_path(str(ROOT / "scripts/plot_scoreboard.py"))["read_rows"]([tmp_path / "old"])
    assert (gpu, row.ratio) == ("NVIDIA H200", 1.25)

    JsonLines(tmp_path / "new", machine).append(Row(row.op, row.name, row.case, row.times_us, plan_us=3.0))
    written = json.loads((tmp_path / "new").read_text())
    assert written.items() >= (line | machine | {"plan_us": 3.0}).items() and written["bytes"] and written["flops"]


POLICIES = {rows: {"least_tiles": 2, "slack": 0.15, "start_cost": 2, "margin": 1} for rows in ("16", "32", "64")}
TILES = {"16": 16, "32": 32, "64": 64, "128": 64}
TABLE_2 = {
    **{"format_version": 2, "gpu": "NVIDIA H100 80GB HBM3", "sm_count": 132, "triton": "3.8.0"},
    **{"decode": POLICIES, "decode_fp8": POLICIES, "tile_rows": TILES, "tile_rows_fp8": TILES},
    "versions": {"atom-backend": "0.1.0", "torch": "2.11.0"},
    "held_out": {"shapes": 144, "mean_loss": 0.0105, "worst_loss": 0.1166},
}


@pytest.mark.parametrize("version", [1, 2])
def test_a_tuning_table_opens_whole(tmp_path, version):
    stored = TABLE_2 if version == 2 else json.loads((ROOT / "tests/tools/tune/version_1.json").read_text())
    (tmp_path / "table.json").write_text(json.dumps(stored))
    assert stored["format_version"] == version
    assert read_table(tmp_path / "table.json").model_dump(mode="json", exclude_unset=True) == stored
