"""A server that is already up passes only if it is shown to be the right one."""

from contextlib import ExitStack

import pytest

from atom_backend.tools.accuracy.cases import Case
from atom_backend.tools.accuracy.clients import VllmClient
from atom_backend.tools.accuracy.identity import latest_start
from atom_backend.tools.accuracy.servers import start_server
from tests.tools.accuracy.fault_injection import run
from tests.tools.accuracy.test_command import CASE, STAND_INS

SCORED = Case(**CASE, env={"SCORE": "0.95", "PYTHONPATH": STAND_INS})
SPARSE = Case(**CASE | {"task": "parity", "model": "random:v32", "threshold": 2}, parity={"prompt_lengths": [9]})
ATOM = "atom's kernels: portable decode\nbuilt kernel atom_decode\n"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(STAND_INS.split(":")[0])
    monkeypatch.setattr("atom_backend.tools.accuracy.identity._LOG_PATIENCE_S", 0.3)

    def start(habits="", model="/weights/Model", flags=()):
        environment = {"HABITS": habits, "PYTHONPATH": STAND_INS}
        server = start_server("sglang", model, flags, environment, tmp_path / f"its {habits}.log")
        stack.callback(server.stop)
        server.wait_until_ready(60)
        return server

    with ExitStack() as stack:
        yield start


def verdict(server, folder, case=SCORED, **options):
    record = run(case, folder / "out", **{"url": f"{server.client.url}/v1/", "server_log": server.log_path} | options)
    assert server.client.is_healthy()
    return record["exit"], " ".join([record["reason"], *(check["detail"] for check in record["checks"])])


@pytest.mark.parametrize(
    ("habits", "model", "status", "said"),
    [
        ("", "/weights/Model/", 0, "the log names portable decode"),
        ("", "/hub/models--some--model/snapshots/0a1b", 0, "0.9500"),
        ("", "some/other", 2, "serves some/other, and the case is for some/model"),
        ("compiles-late", "model", 1, "built late"),
        ("no-access-log", "model", 1, "the log did not grow"),
    ],
)
def test_a_running_server_is_tested_and_left_up(serve, tmp_path, habits, model, status, said):
    got, text = verdict(serve(habits, model), tmp_path)
    assert got == status and said in text


def test_a_check_that_could_not_be_made_is_no_pass(serve, tmp_path):
    status, text = verdict(serve("stock"), tmp_path, server_log=None)
    assert status == 1 and "needs --server-log" in text
    assert 'failures="2"' in (tmp_path / "out" / "junit.xml").read_text()


@pytest.mark.parametrize(
    ("habits", "earlier", "status"),
    [
        ("stock", f"{ATOM}The server is fired up\n", 1),
        ("stock", f"server_args={{}}\n{ATOM}out of memory\nserver_args={{}}\n", 1),
        ("", f"{ATOM}The server is fired up\nbuilt kernel atom_merge_states\n", 0),
    ],
    ids=["atom ran before", "atom died before", "a late compile before"],
)
def test_only_the_latest_start_in_a_log_counts(serve, tmp_path, habits, earlier, status):
    server = serve(habits)
    with server.log_path.open("rb+") as log:
        text = earlier.encode() + log.read()
        while log.seek(0, 2) < len(text):  # the server writes on from where it was
            server.client.is_healthy()
        log.seek(0)
        log.write(text)
    assert verdict(server, tmp_path)[0] == status


def test_vllms_api_servers_belong_to_one_start():
    ready = "".join(f"(ApiServer_{number} pid=7) INFO:     Application startup complete.\n" for number in range(3))
    with_atom, stock = f"non-default args: {{}}\n{ATOM}{ready}", f"non-default args: {{}}\n{ready}"
    assert latest_start(stock + with_atom, "vllm") == with_atom and latest_start(with_atom + stock, "vllm") == stock


def test_another_servers_log_shows_nothing(serve, tmp_path):
    (tmp_path / "other.log").write_text(f"server_args={{'port': 1}}\n{ATOM}")
    status, text = verdict(serve("stock"), tmp_path, server_log=tmp_path / "other.log")
    assert status == 1 and "is that of a server on port 1," in text


def test_the_key_comes_from_the_environment(serve, tmp_path, monkeypatch):
    server = serve(flags=["--api-key", "open-sesame"])
    status, text = verdict(server, tmp_path)
    assert status == 4 and "the key is missing" in text and "ATOM_API_KEY" in text
    monkeypatch.setenv("ATOM_API_KEY", "open-sesame\n")
    assert verdict(server, tmp_path)[0] == 0
    assert (tmp_path / "out" / "one" / "lm-eval.log").read_text() == "sending ***\n"


@pytest.mark.parametrize(("habits", "said"), [("", "had cached a prompt"), ("no-cache", "to the last bit")])
def test_two_addresses_of_one_server_are_refused(serve, tmp_path, habits, said):
    server = serve(habits, "v32")
    status, text = verdict(server, tmp_path, SPARSE, stock_url=server.client.url.replace("127.0.0.1", "localhost"))
    assert status == 2 and said in text


@pytest.mark.parametrize(("habits", "model", "status"), [("stock", "v32", 0), ("stock", "v4", 2), ("too", "v32", 2)])
def test_the_second_server_must_be_stock_and_serve_the_model(serve, tmp_path, habits, model, status):
    assert verdict(serve("", "v32"), tmp_path, SPARSE, stock_url=serve(habits, model).client.url)[0] == status


def test_vllms_counters_are_summed_whatever_the_models_name():
    client = VllmClient("")
    client.request = lambda _: (
        "# TYPE vllm:prefix_cache_hits_total counter\n"
        'vllm:prefix_cache_hits_total{engine="0",model_name="my models/v3"} 64.0\n'
        'vllm:prefix_cache_hits_total{engine="1",model_name="my models/v3"} 1.28e+02\n'
        "# TYPE vllm:prefix_cache_hits_created gauge\nvllm:prefix_cache_hits_created 1.8e+09\n"
    )
    assert client.totals() == {"cached": 192}
