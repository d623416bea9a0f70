import dataclasses
import importlib
import json
import time

import pytest
import torch
from rich.console import Console

from atom_backend.tools.bench import measure, merge, runner, timing
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import OURS, Contender
from atom_backend.tools.bench.report import OpTable, print_summary

SMALL_MERGE = ("bench", "merge", "--case", "t5 h2 d128", "--case", "t6 h2 d128")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def merge_contenders(monkeypatch):
    def replace(**contenders):
        monkeypatch.setitem(runner.OPS, "merge", dataclasses.replace(merge.MERGE, contenders=contenders))

    return replace


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("decode", "bf16 h16 q1 200+2x30"),
        ("decode", "fp8 h16 q4 130+9"),
        ("decode_page1", "bf16 h16 q1 70+3"),
        ("decode_geometry", "bf16 h20 q1 300 page256"),
        ("invariant", "bf16 h16 q1 200"),
        ("extend", "bf16 h16 q8 2x40"),
        ("prefill", "h2 2x q20 kv50 causal=True"),
        ("prefill_parts", "h2 2x q20 kv50 causal=True"),
        ("prefill", "h2 1x q50 kv20 causal=False"),
        ("v4_layers", "h8 q3 kv1k ratio128"),
        ("merge", "t9 h4 d128"),
        ("training", "h2 d64 1x20"),
        ("topk", "3x700 k512 zeros"),
        ("topk", "2x90 k100 bf16 clustered width200"),
    ],
)
def test_small_cases_are_checked_timed_and_stored(command, graphs, tmp_path, op, case):
    result = command("bench", op, "--case", case, "--json", tmp_path / "rows.jsonl")
    assert result.exit_code == 0, result.output
    assert case in result.output and "TB/s" in result.output
    (line,) = read_lines(tmp_path / "rows.jsonl")
    assert (line["op"], line["case"], line["format"]) == (op, case, "atom-bench/1")
    assert line[OURS] == 10 and line["gpu"] and line["versions"]["torch"]
    assert ("plan_us" in line) == (op not in ("prefill", "prefill_parts", "v4_layers", "merge", "topk", "training"))


def test_host_time_is_the_time_that_a_call_keeps_the_host(command, graphs, merge_contenders, monkeypatch, tmp_path):
    def dawdles(inputs):
        result = merge.ours(inputs).call(1)
        kept = [tensor.clone() for tensor in result]
        return Contender(lambda _: time.sleep(0.002) or [tensor.clone() for tensor in kept])

    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    merge_contenders(atom=dawdles)
    result = command(*SMALL_MERGE[:4], "--host-time", "--json", tmp_path / "rows.jsonl")
    assert result.exit_code == 0 and "on the host" in result.output and "TB/s" not in result.output
    (line,) = read_lines(tmp_path / "rows.jsonl")
    assert line["clock"] == "host" and 2000 <= line[OURS] < 20_000


def writes_nothing(inputs):
    """Returns the buffers in which the contender before it left the right answer."""
    return Contender(lambda copy: (inputs.merged[copy], inputs.merged_lse[copy]))


def ignores_the_rotation(inputs):
    call = merge.ours(inputs).call
    return Contender(lambda _: call(0))


def raises(inputs):
    raise RuntimeError("no such kernel")


def not_installed(inputs):
    importlib.import_module("an_engine_that_is_not_installed")


def test_bad_peers_are_reported_and_the_rest_go_on(command, graphs, merge_contenders, tmp_path):
    bad = {"lazy": writes_nothing, "stuck": ignores_the_rotation, "broken": raises, "absent": not_installed}
    merge_contenders(atom=merge.ours, **bad, unsuited=lambda inputs: None, good=merge.ours)
    result = command(*SMALL_MERGE, "--json", tmp_path / "rows.jsonl")
    assert result.exit_code == 0
    lines = read_lines(tmp_path / "rows.jsonl")
    assert len(lines) == 2
    for line in lines:
        assert line.keys() & {OURS, *bad, "unsuited", "good"} == {OURS, "good"}
        assert line["errors"].keys() == bad.keys()
        assert all(line["errors"][name].startswith("wrong result") for name in ("lazy", "stuck"))
    assert "broken: RuntimeError: no such kernel" in result.output
    assert result.output.count("absent is missing") == 1
    assert "not against every peer" in result.output


@pytest.mark.parametrize("ours", [writes_nothing, raises, not_installed])
def test_our_failure_is_not_timed_and_exits_non_zero(command, graphs, merge_contenders, tmp_path, ours):
    merge_contenders(atom=ours, peer=merge.ours)
    assert command(*SMALL_MERGE, "--json", tmp_path / "rows.jsonl").exit_code == 1
    assert [(OURS in line, "peer" in line) for line in read_lines(tmp_path / "rows.jsonl")] == [(False, True)] * 2


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), measure.DeviceLost("a kernel left the GPU unusable")])
def test_earlier_lines_and_finished_rows_survive_a_stop(command, graphs, monkeypatch, tmp_path, stop):
    def stop_at_the_second(op, name, *rest):
        if name.startswith("t6"):
            raise stop
        return measure.measure(op, name, *rest)

    monkeypatch.setattr(runner, "measure", stop_at_the_second)
    path = tmp_path / "rows.jsonl"
    path.write_text('{"case": "from before, with no newline"}')
    result = command(*SMALL_MERGE, "--json", path)
    assert result.exit_code != 0 and "t5 h2 d128" in result.output
    assert [line["case"] for line in read_lines(path)] == ["from before, with no newline", "t5 h2 d128"]


def test_a_case_too_large_for_memory_fails_alone(command, graphs, tmp_path):
    cases = ("--case", "t2000000000 h65536 d128", "--case", "t5 h2 d128")
    assert command("bench", "merge", *cases, "--json", tmp_path / "rows.jsonl").exit_code == 1
    assert [OURS in line for line in read_lines(tmp_path / "rows.jsonl")] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decoed"], "no operation 'decoed'; choose from decode,"),
        (["merge", "--filter", "fp8"], "no case of merge has 'fp8'"),
        (["--case", "t5 h2 d128"], "exactly one operation"),
        (["merge", "--case", "t0 h2 d128"], "expected 'tTOKENS hHEADS dHEAD_SIZE'"),
        (["decode", "--case", "int4 h16 q1 1x4k"], "expected 'bf16|fp16|fp8 "),
        (["decode", "--case", "bf16 h16 q4 4k+3"], "a length of 3 cannot include 4 query tokens"),
        (["decode", "--case", "bf16 h16 q1 99999999999x1"], "supported: up to 65536"),
        (["prefill", "--case", "h2 1x q9 kv8 causal=True"], "8 keys must include the 9 query tokens"),
        (["merge", "--json", "no/such/folder/rows.jsonl"], "cannot write to no/such/folder/rows.jsonl"),
    ],
)
def test_bad_arguments_are_refused_by_name(command, graphs, arguments, message):
    result = command("bench", *arguments)
    assert result.exit_code == 2 and message in result.output


def test_without_a_gpu_it_says_so_and_writes_nothing(command, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = command("bench", "--json", tmp_path / "rows.jsonl")
    assert result.exit_code == 2 and "bench needs a GPU" in result.output
    assert not list(tmp_path.iterdir())


def row(op, name, **times_us):
    return measure.Row(runner.OPS[op], name, runner.OPS[op].parse(name), times_us)


def printed_words(capsys):
    return [line.split() for line in capsys.readouterr().out.splitlines() if line]


def test_the_summary_gives_mean_and_minimum_against_the_fastest_peer(capsys):
    rows = [
        row("decode", "bf16 h16 q1 1x4k", atom=10, flashmla=90, fa3_splits0=40),
        row("decode", "bf16 h16 q1 1x8k", atom=10, flashmla=40),
        row("decode", "bf16 h16 q4 1x4k", atom=10, flashmla=5),
        row("decode", "fp8 h16 q1 1x4k", atom=10, flashmla=15),
        row("decode", "fp8 h16 q1 1x8k", flashmla=15),
    ]
    print_summary(Console(width=200), rows)
    assert [" ".join(words) for words in printed_words(capsys)[1:]] == [
        "decode bf16 h16 3 2.000 0.500",
        "decode bf16 h16 q1 2 4.000 4.000",
        "decode fp8 h16 1 of 2 1.500 1.500",
    ]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("h16 1x q8192 kv8192 causal=True", "500.00 600.00 - 687 TFLOP/s 1.20"),
        ("h16 4x q128 kv32768 causal=False", "500.00 600.00 - 2.69 TB/s 1.20"),
    ],
)
def test_a_row_shows_the_rate_that_bounds_it(capsys, name, ending):
    OpTable(Console(), runner.OPS["prefill"], [name]).add(row("prefill", name, atom=500, fa3=600))
    assert " ".join(printed_words(capsys)[-1]) == f"{name} {ending}"


@pytest.mark.parametrize(("slowest", "retimed"), [(24, []), (26, [{OURS, "near"}])])
def test_the_leaders_are_timed_again_without_a_straggler(device, graphs, monkeypatch, slowest, retimed):
    passes = []

    def microseconds(graphs, *_):
        passes.append(set(graphs))
        return {OURS: 10, "far": slowest, "near": 20} if len(passes) == 1 else {OURS: 11, "near": 22}

    monkeypatch.setattr(timing, "microseconds", microseconds)
    op = dataclasses.replace(merge.MERGE, contenders=dict.fromkeys((OURS, "far", "near"), merge.ours))
    times = measure.measure(op, "t5 h2 d128", RandomPool(device)).times_us
    assert passes[1:] == retimed
    assert times == ({OURS: 11, "far": 26, "near": 22} if retimed else {OURS: 10, "far": 24, "near": 20})


def test_graphs_take_turns_and_the_spacers_time_is_taken_off(monkeypatch):
    order = []
    replays = {"spacers": [999, 999] + [32] * 5, "a": [999, 999, 192, 192, 999, 0, 192], "b": [352] * 7}
    monkeypatch.setattr(timing, "capture", lambda call, copies, calls: "spacers")
    monkeypatch.setattr(timing, "replay_us", lambda graph: order.append(graph) or replays[graph].pop(0))
    assert timing.microseconds({"a": "a", "b": "b"}, copies=1) == {"a": 10, "b": 20}
    assert order == ["spacers", "a", "b"] * 7


@pytest.mark.gpu
def test_a_real_graph_is_timed_in_microseconds(device):
    values = torch.ones(2**27, device=device)
    graph = timing.capture(lambda _: (values * 2,), copies=1)
    assert 50 < timing.microseconds({"a GiB": graph}, copies=1)["a GiB"] < 50_000  # 20 TB/s to 20 GB/s
    assert bool((graph.outputs[0] == 2).all())
