"""Exit statuses, reports and clean-up, with the command in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import ANY
from xml.etree import ElementTree

import psutil
import pytest
import yaml
from markdown_it import MarkdownIt

from atom_backend.tools.accuracy.servers import start_server

STAND_INS = os.pathsep.join([str(Path(__file__).with_name("stand_ins")), os.environ.get("PYTHONPATH", "")])
CASE = {"name": "one", "level": "pr", "engine": "sglang", "model": "some/model", "task": "lm-eval", "threshold": 0.94}


def case(habits="", score="0.95", **fields):
    return CASE | {"env": {"HABITS": habits, "SCORE": score}} | fields


def files_in(folder):
    return [str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file()]


class Run:
    def __init__(self, folder, cases, *options, **variables):
        self.folder = folder
        (folder / "cases.yaml").write_text(yaml.safe_dump({"format": "atom-accuracy/1", "cases": cases}))
        command = [sys.executable, "-m", "atom_backend", "accuracy", "cases.yaml", "--output", "out", *options]
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": STAND_INS, "TRITON_INTERPRET": "1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
        )

    def finish(self):
        self.printed = self.process.communicate(timeout=120)[0]
        self.status = self.process.returncode
        return self

    def server(self):
        deadline = time.monotonic() + 60
        while not (self.folder / "server.json").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return json.loads((self.folder / "server.json").read_text())

    def survivors(self):
        started = self.server()["pids"]
        return [p.pid for p in psutil.process_iter(["status"]) if p.pid in started and p.info["status"] != "zombie"]

    def records(self):
        return json.loads(self.report("results.json"))["cases"]

    def report(self, name):
        return (self.folder / "out" / name).read_text()


def test_a_passing_case_is_reported_and_its_server_stopped(tmp_path):
    run = Run(tmp_path, [case(score="0.94", args="--tp 8 --note '$(touch pwned); x' --ratio 0.10")]).finish()
    (record,) = run.records()
    assert (run.status, record["status"], record["value"]) == (0, "passed", 0.94)
    assert ElementTree.fromstring(run.report("junit.xml")).attrib.items() >= {"tests": "3", "failures": "0"}.items()
    assert "| one | some/model | passed | 0.94 | at least 0.94 |" in run.report("summary.md")
    flags = ["--attention-backend", "atom", "--tp", "8", "--note", "$(touch pwned); x", "--ratio", "0.10"]
    assert run.server()["arguments"][-14:-1] == [*flags, "--admin-api-key", ANY, "--host", "127.0.0.1", "--port"]
    assert not (tmp_path / "pwned").exists() and not run.survivors()


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({"score": "0.93"}, 1, "0.9300 over 1319 samples, at least 0.94"),
        ({"score": "nan"}, 1, "nan over"),
        ({"habits": "stock"}, 1, "does not name atom's kernels"),
        ({"habits": "compiles-late"}, 1, "1 built late: atom_merge_states (late)"),
        ({"habits": "dies"}, 3, "out of memory"),
        ({"habits": "hangs stubborn", "start_timeout_s": 2}, 3, "not ready after 2 s"),
        ({"habits": "crashes"}, 4, "an illegal memory access"),
        ({"score": ""}, 4, "cannot reach the data set"),
        ({"lm_eval": {"metric": "acc"}}, 4, "gsm8k gives: exact_match,flexible-extract"),
    ],
)
def test_the_exit_status_tells_what_went_wrong(tmp_path, changes, status, said):
    run = Run(tmp_path, [case(**changes)]).finish()
    junit = ElementTree.fromstring(run.report("junit.xml"))
    assert run.status == status and said in run.printed and said in run.report("results.json")
    assert (junit.get("failures"), junit.get("errors")) == (("1", "0") if status == 1 else ("0", "1"))
    assert not run.survivors()


def test_later_cases_still_run_and_the_gravest_status_wins(tmp_path):
    run = Run(tmp_path, [case("dies"), case(name="two", score="0.5"), case(name="three")]).finish()
    assert run.status == 3 and [record["status"] for record in run.records()] == ["never came up", "failed", "passed"]


@pytest.mark.parametrize(("number", "habits"), [(signal.SIGINT, "hangs stubborn"), (signal.SIGTERM, "hangs")])
def test_an_interrupt_stops_every_process_and_still_reports(tmp_path, number, habits):
    run = Run(tmp_path, [case(habits), case(name="two")])
    assert len(run.survivors()) == 3
    run.process.send_signal(number)
    if "stubborn" in habits:  # again, in the middle of the clean-up
        time.sleep(1)
        run.process.send_signal(number)
    assert run.finish().status == 130 and not run.survivors()
    assert [record["reason"] for record in run.records()] == ["interrupted", "did not run"]


def test_text_from_a_case_or_a_log_stays_text(tmp_path):
    text = '<img src=x> | [a](b) *c* `d` &amp; "e" ]]>'
    run = Run(tmp_path, [case("dies", model=text, baseline={"value": 1, "source": f"{text}\n# x"})]).finish()
    tokens = MarkdownIt("js-default", {"html": True}).parse(run.report("summary.md"))
    pieces = [piece for token in tokens for piece in token.children or ()]
    assert {piece.type for piece in pieces} == {"text"} and text in [piece.content for piece in pieces]
    assert [token.tag for token in tokens if token.type in ("heading_open", "code_block")] == ["h1", "h2", "code"]
    assert "out of memory <&>\ufffd" in ElementTree.fromstring(run.report("junit.xml")).find(".//error").text


def test_earlier_runs_are_kept_and_other_files_left_alone(tmp_path):
    Run(tmp_path, [case(score="0.5"), case(name="two")]).finish()
    (tmp_path / "out" / "one" / "notes.txt").write_text("mine")
    first = {name: (tmp_path / "out" / name).read_bytes() for name in files_in(tmp_path / "out")}
    run = Run(tmp_path, [case()]).finish()
    (earlier,) = (tmp_path / "out" / "_earlier").iterdir()
    assert run.records()[0]["value"] == 0.95 and run.report("one/notes.txt") == first.pop("one/notes.txt").decode()
    assert {name: (earlier / name).read_bytes() for name in files_in(earlier)} == first and len(first) == 9
    assert not (tmp_path / "out" / "two").exists()


def test_a_closed_standard_output_loses_no_result(tmp_path):
    run = Run(tmp_path, [case()])
    run.process.stdout.close()
    assert run.process.wait(120) == 0 and run.records()[0]["status"] == "passed"


def test_reports_that_cannot_be_written_are_kept_elsewhere(tmp_path):
    run = Run(tmp_path, [case()], TMPDIR=str(tmp_path))
    run.server()
    (tmp_path / "out" / ".results.json").mkdir()
    assert run.finish().status == 4 and "Cannot write the reports to out: Is a directory" in run.printed
    (kept,) = tmp_path.glob("atom-reports-*/results.json")
    assert str(kept.parent) in run.printed and json.loads(kept.read_text())["cases"][0]["status"] == "passed"


def test_a_case_may_be_named_as_a_report_is(tmp_path):
    run = Run(tmp_path, [case(name="summary.md")]).finish()
    assert run.status == 0 and "| summary.md |" in run.report("summary.md") and run.report("_summary.md/atom.log")


def test_without_a_gpu_a_case_that_needs_one_is_refused(tmp_path):
    run = Run(tmp_path, [case(env={"CUDA_VISIBLE_DEVICES": ""})], TRITON_INTERPRET="").finish()
    assert (run.status, run.printed) == (2, "Error: one starts a server that needs a GPU, and torch finds none\n")
    assert not (tmp_path / "out").exists()


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    first = Run(tmp_path, [case("hangs")])
    first.server()
    second = Run(tmp_path, [case()]).finish()
    first.process.terminate()
    assert (second.status, first.finish().status) == (2, 130) and "another run is writing" in second.printed


@pytest.mark.parametrize(
    ("flags", "in_a_file"),
    [
        ("--tp 8", True),
        ("--tp 8 --dp 8 --enable-dp-attention", True),
        ("--dp=2", False),
        ("--nnodes 2 --node-rank 0 --dist-init-addr 127.0.0.1:1", False),
    ],
)
def test_sglangs_ranks_meet_in_a_file_where_they_can(tmp_path, flags, in_a_file):
    server = start_server(
        "sglang", "model", flags.split(), {}, tmp_path / "log", lambda _, environment, __: environment
    )
    assert server.process.get("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", "").startswith("file:///") is in_a_file


@pytest.mark.parametrize(
    ("cases", "options", "said"),
    [
        ([case(threshold="high")], [], "cases.yaml, case one: threshold:"),
        ([case(), case(name="two")], ["--url", "127.0.0.1:8000"], "fits one case, and 2 are selected"),
        ([case()], ["--url", "file:///model"], "give an address such as"),
        ([case()], ["--url", "http://me:word@127.0.0.1:8000"], "a key goes in ATOM_API_KEY"),
        ([case()], ["--output", "cases.yaml"], "cannot write to cases.yaml"),
    ],
)
def test_bad_input_starts_nothing(tmp_path, cases, options, said):
    run = Run(tmp_path, cases, *options).finish()
    assert run.status == 2 and said in run.printed and not (tmp_path / "server.json").exists()
