"""The scripts that measure end to end and draw the scoreboard."""

import json
import runpy
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def script(name):
    return runpy.run_path(str(SCRIPTS / name))


def results(tmp_path, *changes):
    line = {"op": "decode", "case": "bf16 h16 q1 1x4k", "atom": 10, "flashmla": 30, "fa3_splits0": 20, "gpu": "A"}
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line | change) + "\r\n" for change in changes))
    return tmp_path / "rows.jsonl"


def test_the_scoreboard_takes_the_latest_gpu_time_and_the_fastest_peer(tmp_path, monkeypatch):
    path = results(tmp_path, {"atom": 99}, {}, {"clock": "host", "atom": 1}, {"case": "fp8 h16 q4 1x4k", "atom": 25})
    plot = script("plot_scoreboard.py")
    _, rows = plot["read_rows"]([path])
    assert plot["ratios_by_group"](rows) == {"decode bf16 h16 q1": [2.0], "decode fp8 h16 q4": [0.8]}
    monkeypatch.setattr("sys.argv", ["plot", str(path), str(tmp_path / "scoreboard.svg")])
    plot["main"]()
    assert "decode fp8 h16 q4" in (tmp_path / "scoreboard.svg").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [(({}, {"gpu": "B"}), "from A and B"), (({}, {"op": "nothing"}), "rows.jsonl, line 2"), ((), "no row has a ratio")],
)
def test_the_scoreboard_refuses_rows_that_it_cannot_draw(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        script("plot_scoreboard.py")["read_rows"]([results(tmp_path, *changes)])


def test_the_backends_take_turns_at_going_first(monkeypatch):
    serving, asked = script("bench_serving.py"), []

    def apply_load(url, model, load):
        asked.append(url)
        return dict.fromkeys(serving["FIGURES"], {"a": 1.5, "d": 2.0}[url])

    monkeypatch.setitem(serving["compare"].__globals__, "apply_load", apply_load)
    rows = list(serving["compare"]({"default": "d", "atom": "a"}, Path(), serving["LOADS"]))
    assert "".join(asked) == "addaadda"
    assert "70000 tokens in, concurrency 2: median ITL 1.50 against 2.00 ms (-25.0%)" in serving["describe"](rows[0])
