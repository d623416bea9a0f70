"""`atom-backend tune`, with real kernels on tiny shapes, and with made-up times where the fit is the subject."""

import json
from pathlib import Path

import pytest
import torch

from atom_backend import DecodePlan
from atom_backend.ops.decode.tuning import lookup
from atom_backend.ops.decode.tuning.table import SplitPolicy, read_table, write_table
from atom_backend.runtime.devices import processor_of
from atom_backend.tools.bench import timing
from atom_backend.tools.tune import command as tuner
from atom_backend.tools.tune import fit, measure, shapes
from atom_backend.tools.tune.plot import heat_maps
from atom_backend.tools.tune.points import Model, Outcome, Point, Trial
from tests.tools.tune.test_tables import OWN, write_own

BEST = SplitPolicy(least_tiles=2, slack=0.4, start_cost=0, margin=2)
ONE_MODEL = ("tune", "--heads", 16, "--cache", "bf16")
SHAPES = len(shapes.FITTED) + len(shapes.HELD_OUT)


@pytest.fixture
def measured(monkeypatch, graphs):
    """The cases measured so far. BEST loses 1% and other policies 20%, and tiles of 32 rows are the quickest."""
    cases = []

    def measure_point(name, trials, pool, sm_count):
        cases.append(name)
        speeds = {16: 1.0, 32: 0.9, 64: 1.0}
        times = {trial: speeds[trial.tile_rows] * (101 if trial.policy == BEST else 120) for trial in trials}
        rows = trials[0].tile_rows
        outcomes = {str(trial): Outcome(time, 2.5) for trial, time in times.items()}
        return Point(case=name, tile_rows=rows, forced_us={1: 300, 4: 100 * speeds[rows]}, trials=outcomes)

    monkeypatch.setattr(tuner, "measure_point", measure_point)
    return cases


def table_in(folder):
    (path,) = folder.glob("*.json")
    return read_table(path)


def test_a_real_sweep_writes_a_table_that_plans_use(command, graphs, folder, device, monkeypatch):
    monkeypatch.setattr(shapes, "FITTED", ("130",))
    monkeypatch.setattr(shapes, "HELD_OUT", ("70+3",))
    monkeypatch.setattr(fit, "POLICIES", (BEST, BEST.model_copy(update={"least_tiles": 1})))
    monkeypatch.setattr(measure, "_REPLAYS", 1)
    monkeypatch.setattr(measure, "_spacer_us", lambda copies: 0.0)
    monkeypatch.setattr(timing, "replay_us", lambda graph: graph.replay() or 160.0)
    monkeypatch.setattr(fit, "beats", lambda *_: True)  # every time is the same
    result = command(*ONE_MODEL)
    assert result.exit_code == 0, result.output
    table = table_in(folder)
    assert torch.__version__.startswith(table.versions["torch"])
    assert DecodePlan(max_requests=1, heads=16, device=device).state.policy == table.decode[16] == BEST
    point = Point.model_validate_json(next(folder.glob("*.points")).read_text().splitlines()[1])
    assert list(point.forced_us) == [1, 2, 3] and point.outcome(Trial(16, fit.POLICIES[1])).splits == 3


def test_the_fit_finds_the_best_policy_and_tile(command, measured, folder, device):
    result = command("tune", "--heads", 32, "--heads", 64, "--cache", "FP8")
    assert result.exit_code == 0, result.output
    table = table_in(folder)
    assert (table.decode, table.decode_fp8, table.tile_rows_fp8) == ({}, {32: BEST}, {32: 32, 64: 32})
    assert (table.held_out.shapes, table.held_out.worst_loss) == (2 * len(shapes.HELD_OUT), 0.01)
    for settings, tile_rows in (({}, 32), ({"batch_invariant": True}, 64)):
        plan = DecodePlan(max_requests=1, heads=64, kv_dtype=torch.float8_e4m3fn, device=device, **settings)
        assert plan.state.layout.tile_rows == tile_rows


def test_no_checked_shape_is_fitted():
    assert not set(shapes.FITTED) & set(shapes.HELD_OUT)


def test_a_fit_that_loses_to_the_table_in_use_is_not_installed(command, measured, folder, device, monkeypatch):
    write_own(folder / "mine.json", processor_of(device), decode={"16": BEST.model_dump()})
    before = (folder / "mine.json").read_bytes()
    monkeypatch.setattr(fit, "POLICIES", fit.POLICIES[:2])
    result = command(*ONE_MODEL)
    assert result.exit_code == 1 and "loses 20.0%" in result.output and "MISSES" in result.output
    assert (folder / "mine.json").read_bytes() == before and "in use loses 1.0%" in result.output
    rejected = read_table(folder / "mine.rejected")
    assert (rejected.decode, rejected.held_out.mean_loss) == ({16: fit.POLICIES[0]}, 0.2)


def test_a_fit_that_only_ties_with_the_shipped_table_is_not_installed(command, measured, folder, monkeypatch):
    monkeypatch.setattr(fit, "POLICIES", (OWN,))
    assert command(*ONE_MODEL).exit_code == 1
    assert not lookup.table_paths(folder)


def test_a_fit_that_misses_the_limits_but_wins_is_installed(command, measured, folder, monkeypatch):
    monkeypatch.setattr(fit, "MEAN_LOSS_LIMIT", 0.005)
    assert command(*ONE_MODEL).exit_code == 1
    assert table_in(folder).decode == {16: BEST}


def test_tuning_bf16_keeps_a_version_1_tables_constants_for_fp8(command, measured, folder, device):
    write_own(folder / "mine.json", processor_of(device), format_version=1)
    command(*ONE_MODEL)
    assert (table_in(folder).decode, table_in(folder).decode_fp8) == ({16: BEST}, {16: OWN})


def test_caches_may_be_spelled_as_in_the_engines(command, measured, folder):
    assert command("tune", "--heads", 16, "--cache", "fp8_e4m3", "--cache", "bfloat16").exit_code == 0
    assert table_in(folder).decode == table_in(folder).decode_fp8 == {16: BEST}


@pytest.mark.parametrize(("stop", "status"), [(KeyboardInterrupt(), 130), (torch.OutOfMemoryError("no room"), 2)])
def test_a_stopped_sweep_keeps_its_points_and_goes_on(command, measured, folder, monkeypatch, stop, status):
    measure_point = tuner.measure_point

    def stop_at_the_sixth(*arguments):
        if len(measured) == 5:
            raise stop
        return measure_point(*arguments)

    monkeypatch.setattr(tuner, "measure_point", stop_at_the_sixth)
    assert command(*ONE_MODEL).exit_code == status
    assert not list(folder.glob("*.json"))
    with next(folder.glob("*.points")).open("a") as journal:
        journal.write('{"case": "bf16 h16 q1 cut sho')

    monkeypatch.setattr(tuner, "measure_point", measure_point)
    assert "5 kept from before" in command(*ONE_MODEL).output
    assert command(*ONE_MODEL).exit_code == 0
    assert len(measured) == len(set(measured)) == SHAPES
    command(*ONE_MODEL, "--fresh")
    assert len(measured) == 2 * SHAPES


def test_points_from_other_versions_are_measured_again(command, measured, folder, monkeypatch):
    command(*ONE_MODEL)
    monkeypatch.setattr(tuner, "installed_versions", lambda _: {"triton": "9.9"})
    command(*ONE_MODEL)
    assert len(measured) == 2 * SHAPES and table_in(folder).triton == "9.9"


def test_a_second_sweep_keeps_the_rest_of_a_renamed_table(command, measured, folder):
    command(*ONE_MODEL)
    next(folder.glob("*.json")).rename(folder / "mine.json")
    command("tune", "--heads", 32, "--cache", "bf16")
    assert table_in(folder).decode == {16: BEST, 32: BEST}


def test_a_damaged_table_is_set_aside_only_under_the_tuners_own_name(command, measured, folder):
    command(*ONE_MODEL)
    (path,) = folder.glob("*.json")
    damaged = [path.read_text() + "}", "{"]
    for text in damaged:
        path.write_text(text)
        assert "will be set aside" in command(*ONE_MODEL).output and table_in(folder).decode == {16: BEST}
    assert [copy.read_text() for copy in sorted(folder.glob("*.damaged-*"))] == damaged
    (folder / "notes.json").write_text("[]")
    result = command(*ONE_MODEL)
    assert result.exit_code == 2 and "notes.json" in result.output and (folder / "notes.json").read_text() == "[]"


def test_a_failed_write_leaves_the_old_table(folder, monkeypatch):
    old = Path(__file__).with_name("version_1.json")
    path = folder / "table.json"
    path.write_bytes(old.read_bytes())

    def disk_is_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_is_full)
    with pytest.raises(OSError):
        write_table(read_table(old).model_copy(update={"gpu": "another"}), path)
    assert list(folder.iterdir()) == [path] and path.read_bytes() == old.read_bytes()


def test_the_plot_has_three_heat_maps(command, measured, folder, tmp_path):
    assert command(*ONE_MODEL, "--plot", tmp_path / "maps.png").exit_code == 0
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")
    lines = next(folder.glob("*.points")).read_text().splitlines()[1:]
    points = {json.loads(line)["case"]: Point.model_validate_json(line) for line in lines}
    figure = heat_maps("a GPU", points, {Model("bf16", 16): Trial(16, BEST)})
    labels = [[text.get_text() for text in axes.texts] for axes in figure.axes]
    assert labels == [[label] * len(shapes.GRID) for label in ("4", "2.5", "+1%")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--heads", 0), "--heads is 0"),
        (("--cache", "int4"), "--cache is 'int4'"),
        (("--plot", "maps.doc"), "no image suffix"),
        (("--plot", "nowhere/maps.png"), "existing folder"),
        (("--show", "--fresh"), "--show measures nothing"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(command, measured, folder, options, message):
    result = command("tune", *options)
    assert result.exit_code == 2 and message in result.output and not measured


def test_a_folder_that_cannot_be_made_is_named(command, measured, folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("ATOM_TUNING_DIR", str(folder / "file" / "tuning"))
    result = command(*ONE_MODEL)
    assert result.exit_code == 2 and f"cannot write to {folder / 'file'}" in result.output and not measured


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(command, folder):
    result = command("tune")
    assert result.exit_code == 2 and "tune needs a GPU" in result.output
