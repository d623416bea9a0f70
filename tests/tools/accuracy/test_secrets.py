"""No secret reaches the output folder or the terminal."""

import os
import signal
import time

import pytest

from atom_backend.tools.accuracy.cases import Case
from atom_backend.tools.accuracy.catalog import BadCases, read_cases
from atom_backend.tools.accuracy.processes import log_tail
from atom_backend.tools.accuracy.redaction import Secrets
from tests.tools.accuracy.test_command import CASE, Run, case, files_in


@pytest.mark.parametrize(("habits", "status"), [("", 0), ("dies", 3), ("hangs", -signal.SIGKILL)])
def test_no_file_holds_a_secret_however_the_run_ends(tmp_path, monkeypatch, habits, status):
    monkeypatch.setenv("HF_TOKEN", "hush-inherited")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    telling = case(f"tells-all {habits}", args="""--api-key hush-flag --extra '{"secret_key":"hush-json"}' --tp 8""")
    telling["env"]["ANYTHING"] = "hush-variable"
    run, log = Run(tmp_path, [telling]), tmp_path / "out" / "one" / "atom.log"
    server = run.server()
    if habits == "hangs":
        deadline = time.monotonic() + 30
        while not (log.exists() and "ANYTHING" in log.read_text()) and time.monotonic() < deadline:
            time.sleep(0.05)
        run.process.kill()
        os.killpg(server["pids"][0], signal.SIGKILL)
    everything = "".join([run.finish().printed, *map(run.report, files_in(tmp_path / "out"))])
    admin_key = server["arguments"][server["arguments"].index("--admin-api-key") + 1]
    assert "hush" not in everything and admin_key not in everything
    assert run.status == status and "('ANYTHING', '***')" in log.read_text()
    assert run.records()[0]["args"] == ["--api-key", "***", "--extra", '{"secret_key":"***"}', "--tp", "8"]


@pytest.mark.parametrize(
    "flags",
    [
        "--api_key=hush",
        "--api-k hush",
        "--api-key first hush",
        "--hf-token hush",
        "--ssl-keyfile-password hush",
        "--model-loader-extra-config.aws_secret_access_key hush",
        """--extra '{"store": {"token": "hush"}}'""",
        "--store redis://me:hush@store/0",
        "--store https://hush@store/0",
        "--adapter https://store/a?x=1&sig=hush",
        "--header 'Authorization: Bearer hush'",
        "--config server.yaml",
    ],
)
def test_a_secret_is_found_however_a_flag_gives_it(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # which holds the flags too
    (tmp_path / "server.yaml").write_text("api_key: hush")
    secrets = Secrets([Case(**CASE, args=f"{flags} --max-num-batched-tokens 2048 --tokenizer-mode hf")])
    assert secrets.hide("hush, 2048, hf, store") == "***, 2048, hf, store"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("ServerArgs(api_key='a', admin_api_key=None, tp=8)", 'ServerArgs(api_key="***", admin_api_key=None, tp=8)'),
        ("{'api_key': ['a', 'b'], 'eos_token': '1'}", """{'api_key': ["***", "***"], 'eos_token': '1'}"""),
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
        ("at http://127.0.0.1:8000/v1", "at http://127.0.0.1:8000/v1"),
    ],
)
def test_an_unknown_secret_shows_by_its_place(line, shown, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    assert Secrets().hide(line) == shown


def test_a_secret_is_hidden_when_escaped_or_cut(tmp_path):
    secrets, secret = Secrets(), 'hush"\\\N{EURO SIGN}-hush'
    secrets.add(secret)
    (tmp_path / "log").write_text(f"{'.' * 394}{secret}\n{secret!r}")
    assert log_tail(tmp_path / "log", hide=secrets.hide) == f"{'.' * 394}***\n'***'"


def test_a_mistake_in_the_flags_does_not_repeat_them(tmp_path):
    (tmp_path / "my.yaml").write_text("format: atom-accuracy/1\ncases:\n- args: --api-key hush --port 1")
    with pytest.raises(BadCases, match="holds --port") as error:
        read_cases(tmp_path / "my.yaml")
    assert "hush" not in str(error.value)
