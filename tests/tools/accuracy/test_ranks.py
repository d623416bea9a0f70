"""Cases with several ranks: how they start and end, and what each rank's log and profile must show."""

import gzip
import json
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from atom_backend.tools.accuracy import parity, ranks
from atom_backend.tools.accuracy.cases import Case, Parity
from atom_backend.tools.accuracy.clients import Answer
from atom_backend.tools.accuracy.kernel_checks import KernelWatch
from atom_backend.tools.accuracy.profiles import read_traces
from atom_backend.tools.accuracy.servers import Server
from atom_backend.tools.accuracy.sharding import scoring_layers
from tests.tools.accuracy.fault_injection import run
from tests.tools.accuracy.test_command import CASE, STAND_INS

SPARSE = CASE | {"task": "parity", "model": "random:v32", "threshold": 2, "ranks": 2}


@pytest.fixture
def run_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(STAND_INS.split(":")[0])
    (tmp_path / "models" / "v32").mkdir(parents=True)

    def start(habits, gpus=1, fields=CASE):
        monkeypatch.setattr(ranks, "gpu_count", lambda _: gpus)
        environment = {"HABITS": habits, "SCORE": "0.95", "PYTHONPATH": STAND_INS, "TRITON_INTERPRET": "1"}
        record = run(Case(**fields | {"ranks": 2}, env=environment), tmp_path / "out", models=tmp_path / "models")
        started = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("server*.json")}
        pids = [pid for facts in started.values() for pid in facts["pids"]]
        assert not [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]
        return record, started

    return start


@pytest.mark.parametrize(("gpus", "servers"), [(1, {"server0", "server1"}), (2, {"server"})])
def test_ranks_are_nodes_of_their_own_only_where_gpus_are_too_few(run_ranks, tmp_path, gpus, servers):
    record, started = run_ranks("", gpus)
    assert record["exit"] == 0 and set(started) == servers
    assert (tmp_path / "out" / "one" / "atom-rank1.log").exists() is (gpus == 1)


def test_a_rank_that_dies_while_another_starts_ends_the_case(run_ranks):
    record, _ = run_ranks("0:hangs 1:dies")
    assert (record["exit"], record["reason"]) == (3, "rank 1 exited with status 1")
    assert "out of memory" in record["log_tail"]


def test_a_rank_that_dies_in_a_request_ends_the_case(run_ranks):
    fields = SPARSE | {"parity": {"stock_args": "--any", "prompt_lengths": [9]}}
    record, _ = run_ranks("0:waits-for-ranks 1:dies-when-asked :stock", fields=fields)
    assert (record["exit"], record["reason"]) == (4, "rank 1 exited with status 1")
    assert "NCCL error" in record["log_tail"] and record["seconds"] < 60


def test_vllms_ranks_meet_in_a_store_on_loopback(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "gpu_count", lambda _: 1)
    code = (
        "import sys, torch.distributed as d; rank, port = map(int, sys.argv[1:]);"
        "d.init_process_group('gloo', f'tcp://127.0.0.1:{port}', rank=rank, world_size=2); d.barrier()"
    )
    with ranks.nodes_for("vllm", 2, ranks.Node([], {"GLOO_SOCKET_IFNAME": "lo"}), tmp_path) as nodes:
        port = nodes[0].flags[nodes[0].flags.index("--master-port") + 1]
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        members = [
            subprocess.Popen([sys.executable, "-c", code, str(rank), port], env=os.environ | node.environment)
            for rank, node in enumerate(nodes)
        ]
        assert [member.wait(120) for member in members] == [0, 0]
    assert [address.ip for address in listening if address.port == int(port)] == ["127.0.0.1"]


def write_trace(path, launches):
    events = [{"cat": "kernel", "name": name, "ts": 0, "args": {"grid": [rows, 1, 1]}} for name, rows in launches]
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": [{"name": "no kernel"}, *events]}).encode()))


def watched(tmp_path, traces, late="", kernels="Hopper top-k"):
    """The checks of two ranks that write these traces, and cache whole prompts."""
    asked, folder, logs = [], tmp_path / "profile", [tmp_path / "0.log", tmp_path / "1.log"]

    def stop_profile():
        for rank, launches in enumerate(traces):
            write_trace(folder / f"dp0_tp{rank}_rank{rank}.{99 - rank}.pt.trace.json.gz", launches)

    client = SimpleNamespace(
        answer=lambda prompts, *_: asked.append(prompts),
        totals=lambda: Counter(cached=len(asked[0][0]) * (len(asked) - 1)),
        start_profile=lambda _: None,
        stop_profile=stop_profile,
    )
    for log in logs:
        log.write_text(f"atom's kernels: {kernels}\nbuilt kernel atom_topk\n")
    watch = KernelWatch(Server(client, logs[0], True, folder, ranks=2, followers=[Server(client, logs[1])]), tmp_path)
    logs[1].write_text(logs[1].read_text() + late)
    return watch.checks([[3], [3] * 12000], only_ours=True, sharded_model="v32")


def prefill(*chunks):
    return [("atom_sparse_hopper", 132), *[("atom_topk", rows) for rows in (*chunks, *[2] * 7)] * 3]


HALF, WHOLE = prefill(1024, 1024, 1026), prefill(2048, 2048, 2047, 5)


@pytest.mark.parametrize(
    ("traces", "late", "passed", "said"),
    [
        ((HALF, HALF), "", [True] * 3, "(6148 tokens in 3 layers), rank 0 scored 9264 (50%), rank 1 scored 9264"),
        ((WHOLE, WHOLE), "", [True, True, False], "rank 1 scored 18486 (100%)"),
        ((HALF, prefill(1024, 1024)), "", [True, True, False], "rank 1 scored 6186 (34%)"),
        ((HALF, HALF[1:]), "", [False, True, True], "on rank 1, none of the"),
        ((HALF, HALF), "built kernel atom_sparse (h16)", [True, False, True], "atom_sparse (h16) on rank 1"),
    ],
)
def test_every_rank_is_checked(tmp_path, traces, late, passed, said):
    checks = watched(tmp_path, traces, late)
    assert [check.passed for check in checks] == passed and said in " ".join(check.detail for check in checks)
    last = (tmp_path / "kernels-rank1.jsonl").read_text().splitlines()
    assert len(last) == len(traces[1]) and json.loads(last[-1]) == {"kernel": "atom_topk", "grid": [2, 1, 1]}


def scored_by(scorer, launches):
    """Another stream's kernel runs between the scorer and its top-k."""
    before = [(scorer, 132), ("compress", 7)]
    return [each for launch in launches for each in (*before * (launch[0] == "atom_topk"), launch)]


@pytest.mark.parametrize(
    ("trace", "passed"),
    [
        ([*scored_by("atom_indexer_hopper", HALF), ("atom_topk", 9000)], [True] * 3),
        (scored_by("atom_indexer_portable", HALF), [True] * 3),
        (scored_by("atom_indexer_hopper", WHOLE), [True, True, False]),
        (scored_by("void deep_gemm::sm90_fp8_mqa_logits<64u, 128u>", HALF), [False, True, False]),
    ],
)
def test_with_our_indexer_the_rows_are_those_of_the_top_k_after_its_scorer(tmp_path, trace, passed):
    checks = watched(tmp_path, (trace, trace), kernels="Hopper top-k, Hopper indexer")
    assert [check.passed for check in checks] == passed


def test_a_missing_trace_is_an_error(tmp_path):
    write_trace(tmp_path / "1.5-TP-0.trace.json.gz", HALF)
    with pytest.raises(RuntimeError, match="1 of 2 traces"):
        read_traces(tmp_path, 2, patience_s=0)


def test_only_layers_with_an_indexer_count():
    assert [scoring_layers(model) for model in ("v32", "glm", "v4")] == [3, 2, 1]


def test_a_case_that_cannot_show_sharding_is_refused():
    with pytest.raises(ValueError, match="needs ranks of 2 or more and a prompt of 8192 tokens"):
        Case(**SPARSE | {"ranks": 1}, parity={"sharded_prefill": True})


@pytest.mark.parametrize("cached", [0, 1])
def test_groups_of_requests_share_the_longest_prompts(cached):
    asked = []

    def answer(prompts, *_):
        asked.append(prompts)
        return [Answer([7], [-1.0])] * len(prompts)

    client = SimpleNamespace(answer=answer, totals=lambda: Counter(cached=cached * len(asked)))
    settings = Parity(prompt_lengths=(300, 5, 200), random_requests=0)
    *_, check = parity.evaluate(settings, 2, client, client, lambda prompts, _: [[-1.1]] * len(prompts), print)
    first, group = asked[0], asked[-2]
    assert (check.name, check.passed) == ("sharing cached prefixes", bool(cached))
    assert [sum(each[: len(prompt)] == prompt for each in group) for prompt in first] == [12, 0, 12]
    assert len(set(map(tuple, group))) == 24
