"""The scripts that draw the scoreboard and the gain of shared prefixes."""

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


@pytest.mark.parametrize("length", [3, 40])
def test_the_scoreboard_leaves_out_lines_that_were_cut_off(tmp_path, capsys, length):
    line = results(tmp_path, {}).read_text()
    (tmp_path / "rows.jsonl").write_text(f"{line[:length]}\n{line}{line[:length]}", encoding="utf-8-sig")
    _, rows = script("plot_scoreboard.py")["read_rows"]([tmp_path / "rows.jsonl"])
    assert [row.ratio for row in rows] == [2] and "line 3, is cut off" in capsys.readouterr().err


def test_the_scoreboard_draws_no_older_ratio_for_a_case_that_now_fails(tmp_path, capsys):
    path = results(tmp_path, {}, {"case": "fp8 h16 q4 1x4k"})
    failed = {"op": "decode", "case": "bf16 h16 q1 1x4k", "flashmla": 30, "errors": {"atom": "wrong"}, "gpu": "A"}
    path.write_text(path.read_text() + json.dumps(failed))
    _, rows = script("plot_scoreboard.py")["read_rows"]([path])
    assert [row.name for row in rows] == ["fp8 h16 q4 1x4k"] and "q1 1x4k is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [(({}, {"gpu": "B"}), "from A and B"), (({}, {"op": "nothing"}), "rows.jsonl, line 2"), ((), "no row has a ratio")],
)
def test_the_scoreboard_refuses_rows_that_it_cannot_draw(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        script("plot_scoreboard.py")["read_rows"]([results(tmp_path, *changes)])


def test_the_gain_of_sharing_is_drawn_for_the_largest_grid_and_needs_no_peer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    times = {"4x2 prefix1024": 8, "1x8 prefix1024": 5, "1x8 prefix4096": 4, "1x4 prefix4096": 1}
    lines = [
        {"op": "shared_prefix", "case": f"bf16 h16 q1 {batch} own64", "atom": time, "plain": 10, "gpu": "A"}
        for batch, time in times.items()
    ]
    path = results(tmp_path, {})
    path.write_text(path.read_text() + "\n".join(map(json.dumps, lines)))
    plot = script("plot_shared_prefixes.py")
    _, rows = plot["latest_rows"]([path])
    assert plot["largest_grid"](rows).gains == {(2, 1024): 1.25, (8, 1024): 2, (8, 4096): 2.5}
    monkeypatch.setattr("sys.argv", ["plot", str(path), str(tmp_path / "gain.svg")])
    plot["main"]()
    assert "8 requests with 64 tokens" in (tmp_path / "gain.svg").read_text()
    with pytest.raises(ValueError, match="no row is a case of `bench shared_prefix`"):
        plot["largest_grid"](rows[:1])
