"""The command, with the engines' real benchmark clients and a tiny server whose pace is known."""

import json
import signal
import sys
import threading
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from atom_backend.tools.accuracy import servers
from atom_backend.tools.cli import app
from atom_backend.tools.compare import command
from tests.tools.compare import tiny_server

KEY = "sk-a-key-for-the-tiny-server"
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM's benchmark client")


def compare(*words):
    return CliRunner().invoke(app, ["compare", *words])


def report():
    return json.loads(Path("compare-out/results.json").read_text())


def everything_written(result):
    files = filter(Path.is_file, Path("compare-out").rglob("*"))
    return result.output + "".join(path.read_text(errors="replace") for path in files)


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [{"prompt": "ab"}, {"messages": [{"role": "user", "content": "c" * 500}]}, {"prompt": [5, 6]}]
    Path("own.jsonl").write_text("".join(json.dumps(line | {"output_tokens": 10}) + "\n" for line in lines))


@pytest.fixture
def tiny_vllm(monkeypatch):
    monkeypatch.setattr(servers, "_command", lambda _, model, *__: [sys.executable, tiny_server.__file__, model])
    before = set(psutil.Process().children(recursive=True))
    yield
    left = set(psutil.Process().children(recursive=True)) - before
    assert not [process for process in left if process.status() != psutil.STATUS_ZOMBIE]


def compare_running_servers(engine, monkeypatch):
    """SGLang's tests call this too. The last load meets a server that ends its answers early."""
    seen = []
    monkeypatch.setenv("ATOM_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-service")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    Path("long.jsonl").write_text('{"prompt": "a", "output_tokens": 120}')
    with ExitStack() as stack:
        stock = stack.enter_context(tiny_server.TinyServer(engine, 0.005, -1.0, None, seen.append))
        atom = stack.enter_context(tiny_server.TinyServer(engine, 0.001, -1.25, KEY, seen.append))
        for server in stock, atom:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
        stock.most_tokens = 100
        loads = "--load", "agent", "--load", "long.jsonl", "--requests", "3", "--repeats", "2"
        result = compare("--stock-url", stock.url, "--url", f"{atom.url}/v1", *loads)

    assert result.exit_code == 4 and "1 of 1 requests, 100 of 120 tokens" in report()["reason"], result.output
    assert KEY not in everything_written(result)
    agent = report()["loads"][0]
    assert [agent[name] for name in ("shared_tokens", "own_tokens", "output_tokens")] == [280, 8, 96]
    gaps = agent["figures"]["median_itl_ms"]
    assert len(gaps["stock"]) == len(gaps["atom"]) == 2 and min(gaps["stock"]) > 4 and gaps["gain"] > 1
    assert agent["log_probabilities"]["mean_difference"] == 0.25

    passes = [list(group) for _, group in groupby(seen[:18], lambda request: request["salt"])]
    assert len({request["salt"] for request in seen[:18]}) == len(passes) == 6
    assert [each[0]["gap_s"] for each in passes[2:]] == [0.005, 0.001, 0.001, 0.005]
    sent = [sorted(request["prompt"] for request in each) for each in passes]
    assert sent[::2] == sent[1::2]
    assert [len({tuple(prompt[:280]) for prompt in each}) for each in sent] == [1] * 6
    assert len({tuple(each[0][:16]) for each in sent}) == 3


@needs_vllm
def test_running_servers_take_turns_at_the_same_new_prompts(monkeypatch):
    compare_running_servers("vllm", monkeypatch)


@needs_vllm
def test_an_interrupted_run_keeps_its_repeats_and_stops_its_servers(tiny_vllm, monkeypatch):
    def interrupting(comparison, *rest, write=command.write_reports):
        write(comparison, *rest)
        if comparison.status == "unfinished" and any(len(load.repeats["atom"]) == 2 for load in comparison.loads):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(command, "write_reports", interrupting)
    pasted = f"HF_TOKEN=hf_0123456789 vllm serve tiny \\\n  --api-key {KEY} --port 1 --attention-backend atom"
    result = compare("--load", "own.jsonl", "--", pasted)

    assert (result.exit_code, report()["status"]) == (130, "interrupted"), result.output
    assert report()["format"] == "atom-compare/1" and report()["kernels"] == "portable decode"
    assert report()["servers"]["stock"] == "HF_TOKEN='***' vllm serve tiny --api-key '***'"
    (load,) = report()["loads"]
    gaps = load["figures"]["median_itl_ms"]
    assert (len(gaps["stock"]), len(gaps["atom"])) == (3, 2) and min(gaps["stock"]) > 25 > max(gaps["atom"])
    assert load["cut_to_context"] and load["own_tokens"] == (2 + 374 + 2) // 3
    assert "| time between tokens, ms | " in Path("compare-out/summary.md").read_text()
    assert Path("compare-out/plot.png").read_bytes().startswith(b"\x89PNG")
    assert "'--api-key', '***'" in Path("compare-out/logs/stock.log").read_text()
    assert KEY not in everything_written(result) and "hf_0123456789" not in everything_written(result)


@needs_vllm
def test_a_server_that_does_not_start_stops_the_other_and_the_last_run_is_kept(tiny_vllm):
    last_run = "results.json", "plot.png", "logs/client.log"
    Path("compare-out/logs").mkdir(parents=True)
    for name in last_run:
        Path("compare-out", name).write_text("last run")
    result = compare("--together", "--", "vllm", "serve", "m", "--refused", "--kv-cache-memory-bytes", "1G")
    assert result.exit_code == 3 and "atom cannot serve this" in result.output
    assert report()["reason"] == "atom: the server exited with status 1 before it was ready"
    (kept,) = Path("compare-out/_earlier").iterdir()
    assert [(kept / name).read_text() for name in last_run] == ["last run"] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give either a server's command"),
        ("--url 127.0.0.1:1", "both --stock-url and --url"),
        ("--url 127.0.0.1:1 --stock-url http://127.0.0.1:1/", "another server"),
        ("--load chatt -- vllm serve m", "none of chat, long, agent"),
        ("--together -- vllm serve m", "needs --kv-cache-memory-bytes"),
        ("--together -- sglang serve m", "needs --max-total-tokens"),
        ("--layers 4 -- vllm serve m", "--layers is for"),
        ("-- vllm serve rank:v4", "rank:v3 and rank:v32"),
        ("-- sglang serve m --nnodes 2", "one part of a fleet"),
        ("-- vllm serve m -dp 16 --data-parallel-size-local 8", "one part of a fleet"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message):
    result = compare(*words.split())
    assert result.exit_code == 2 and message in result.output and not Path("compare-out").exists()
