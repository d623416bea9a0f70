"""`atom-backend accuracy` against real SGLang servers on the CPU."""

import json
import re
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

from atom_backend.tools.accuracy.catalog import read_cases
from atom_backend.tools.accuracy.clients import SglangClient
from atom_backend.tools.accuracy.processes import ProcessGroup
from atom_backend.tools.accuracy.results import Status
from tests.helpers.faults import Faults
from tests.plugins.sglang.servers import fork_server
from tests.tools.accuracy.fault_injection import run, run_then

pytestmark = pytest.mark.sglang_on_cpu

PARITY, GSM8K = read_cases(Path(__file__).with_name("cpu_cases.yaml"))


def _fork(group, command, environment, log, spawn=ProcessGroup._spawn):
    if "sglang.launch_server" in command:
        return fork_server(command, environment, log)
    return spawn(group, command, environment, log)


def _sockets(process):
    with suppress(psutil.NoSuchProcess):
        return process.net_connections()
    return []


def write_questions(path, url):
    """Four questions. The first three have the answer that the stock server gives, and the last has another."""
    questions = [" ".join(map(str, range(start, start + 6))) for start in (10, 200, 400, 600)]
    with path.open("w") as lines:
        for place, question in enumerate(questions):
            body = {"model": "any", "prompt": f"Question: {question}\nAnswer:", "max_tokens": 1, "temperature": 0}
            number = int(SglangClient(url).post("/v1/completions", body)["choices"][0]["text"]) + (place == 3)
            print(json.dumps({"question": question, "answer": f"#### {number}"}), file=lines)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder, records = tmp_path_factory.mktemp("accuracy"), {}
    faults = Faults(folder / "plugin")

    def further(url, stock_url, models, server_log):
        for fault in "split", "merge":
            with faults.planted(fault):
                options = {"url": url, "stock_url": stock_url, "models": models, "server_log": server_log}
                records[fault] = run(PARITY, folder / fault, **options)
        respelt = stock_url.replace("127.0.0.1", "localhost")
        records["one server"] = run(PARITY, folder / "one server", url=stock_url, stock_url=respelt, models=models)
        sockets = [each for child in psutil.Process().children(recursive=True) for each in _sockets(child)]
        records["listening"] = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        write_questions(folder / "questions.jsonl", stock_url)
        local = GSM8K.lm_eval.model_copy(update={"data_file": folder / "questions.jsonl"})
        case = GSM8K.model_copy(update={"lm_eval": local, "env": {"PYTHONPATH": "", "HF_HOME": str(folder / "hub")}})
        records["gsm8k"] = run(case, folder / "gsm8k", url=url, server_log=server_log)

    with mock.patch.object(ProcessGroup, "_spawn", _fork):
        case = PARITY.model_copy(update={"env": PARITY.env | faults.environment})
        records["sound"] = run_then(case, folder, further)
    records["log"] = (folder / "sound" / PARITY.name / "atom.log").read_text()
    return records


def test_a_sound_server_passes_every_check(records):
    sound = records["sound"]
    assert sound["exit"] == Status.PASSED and [check["status"] for check in sound["checks"]] == ["passed"] * 3
    assert "portable decode" in sound["by name"]["our kernels ran"]["detail"]


@pytest.mark.parametrize("fault", ["split", "merge"])
def test_a_planted_fault_misses_the_threshold(records, fault):
    assert records[fault]["exit"] == Status.FAILED and records[fault]["value"] > PARITY.threshold
    assert records[fault]["by name"]["our kernels ran"]["status"] == "passed"


def test_one_server_under_two_names_is_refused(records):
    assert records["one server"]["exit"] == Status.REFUSED and "had cached a prompt" in records["one server"]["reason"]


def test_the_servers_listen_only_on_loopback(records):
    assert records["listening"] == {"127.0.0.1"}


def test_the_log_holds_no_admin_key(records):
    assert re.search(r"admin_api_key'?[=:] ?.(\*\*\*|<redacted>)", records["log"])


def test_lm_eval_scores_local_data(records):
    gsm8k = records["gsm8k"]
    assert (gsm8k["exit"], gsm8k["value"]) == (Status.PASSED, 0.75)
    assert [check["status"] for check in gsm8k["checks"]] == ["passed"] * 3
