"""`atom-backend tune`: sweeps, fits, checks the fit on other shapes, and installs it if it wins."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from atom_backend.ops.decode.layout import tile_choices
from atom_backend.ops.decode.tuning import lookup
from atom_backend.ops.decode.tuning.table import (
    DamagedTable,
    HeldOut,
    TuningTable,
    UnknownFormat,
    read_table,
    write_table,
)
from atom_backend.runtime.devices import Processor, hopper_tier_allowed, processor_of
from atom_backend.tools.bench import runner
from atom_backend.tools.bench.compare import describe_error
from atom_backend.tools.bench.decode_cases import KV_DTYPES
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.runner import CannotRun
from atom_backend.tools.bench.versions import LIBRARIES, installed_versions
from atom_backend.tools.tune import fit, shapes
from atom_backend.tools.tune.measure import measure_point
from atom_backend.tools.tune.points import Journal, Model, Point, Trial

HEADS, CACHES = (16, 32, 64, 128), ("bf16", "fp8")
_ENGINE_SPELLINGS = {"auto": "bf16", "bfloat16": "bf16", "float16": "bf16", "fp16": "bf16", "fp8_e4m3": "fp8"}
_MOST_HEADS = 256


class _Sweep:
    """Measures the points that the journal lacks."""

    def __init__(self, journal: Journal, device: torch.device, console: Console) -> None:
        self._journal, self._pool, self._console = journal, RandomPool(device), console

    def run(self, title: str, batches: Sequence[str], trials: Mapping[Model, list[Trial]]) -> dict[Model, list[Point]]:
        points, sm_count = self._journal.points, processor_of(self._pool.device).sm_count
        wanted = {model.case(batch): own for model, own in trials.items() for batch in batches}
        missing = [case for case, own in wanted.items() if not (case in points and points[case].covers(own))]
        self._console.print(f"{title}: {len(missing)} shapes to measure, {len(wanted) - len(missing)} kept from before")
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=self._console) as progress:
            task = progress.add_task(title, total=len(wanted), completed=len(wanted) - len(missing))
            for case in missing:
                progress.update(task, description=case)
                try:
                    self._journal.add(measure_point(case, wanted[case], self._pool, sm_count))
                except RuntimeError as error:  # a wrong result, a fault, or too little memory
                    raise CannotRun(f"stopped at {case!r}: {describe_error(error)}") from error
                progress.update(task, advance=1, description=title)
        return {model: [points[model.case(batch)] for batch in batches] for model in trials}


def _models(heads: Sequence[int], caches: Sequence[str]) -> list[Model]:
    for count in heads:
        if not 1 <= count <= _MOST_HEADS:
            raise CannotRun(f"--heads is {count}; supported: 1 to {_MOST_HEADS}")
    kinds = [_ENGINE_SPELLINGS.get(cache.lower(), cache.lower()) for cache in caches]
    for cache, kind in zip(caches, kinds, strict=True):
        if kind not in CACHES:
            raise CannotRun(f"--cache is {cache!r}; supported: {', '.join((*CACHES, *_ENGINE_SPELLINGS))}")
    return sorted({Model(kind, count) for kind in kinds or CACHES for count in heads or HEADS})


def _check_plot(path: Path) -> None:
    try:
        from atom_backend.tools.tune.plot import check_plot_path

        check_plot_path(path)
    except ImportError as error:
        raise CannotRun("--plot needs matplotlib: pip install 'atom-backend[plot]'") from error
    except ValueError as error:
        raise CannotRun(str(error)) from error
    except OSError as error:
        raise CannotRun(f"cannot write to {path}: {error.strerror}") from error


def _destination(folder: Path, processor: Processor, console: Console) -> tuple[Path, TuningTable | None]:
    """Where this GPU's table goes, and what is there now. A damaged one is set aside only under our own name."""
    name = re.sub(r"[^a-z0-9]+", "-", f"{processor.name} {processor.sm_count}sm".lower()).strip("-")
    usual, own = folder / f"{name}.json", {}
    for path in lookup.table_paths(folder):
        try:
            table = read_table(path)
        except DamagedTable as error:
            if isinstance(error, UnknownFormat) == (path == usual):
                raise CannotRun(str(error)) from error
            console.print(f"{error} It will be {'set aside' if path == usual else 'left alone'}.", soft_wrap=True)
            continue
        if table.is_for(processor.name, processor.sm_count):
            own[path] = table
        elif path == usual:
            raise CannotRun(f"tuning table {path}: field gpu is {table.gpu!r}; give that GPU's table another name")
    if len(own) > 1:
        raise CannotRun(str(lookup.given_twice(own)))
    return next(iter(own.items()), (usual, None))


def _set_aside(damaged: Path) -> Path:
    """Under a name that no server reads, and that no earlier copy has."""
    names = (damaged.with_suffix(f".damaged-{number}") for number in itertools.count(1))
    return damaged.rename(next(name for name in names if not name.exists()))


def _in_use(processor: Processor, own: TuningTable | None, tiles: Mapping[Model, Sequence[int]]) -> dict[Model, Trial]:
    tables = [*([own] if own else []), *lookup.shipped_tables(processor).values()]
    trials = {}
    for model, choices in tiles.items():
        tuning = lookup.merge(tables, processor, model.cache == "fp8")
        rows = tuning.tile_for(model.heads, choices)
        trials[model] = Trial(rows, tuning.policies[rows])
    return trials


def _table(
    processor: Processor, old: TuningTable | None, chosen: Mapping[Model, Trial], held_out: HeldOut
) -> TuningTable:
    """What this sweep did not cover stays as it was."""
    names = ("decode", "decode_fp8", "tile_rows", "tile_rows_fp8", "sharing", "sharing_fp8")
    fields: dict[str, Any] = {name: dict(getattr(old, name, {})) for name in names}
    if old and old.format_version == 1:  # whose constants served every cache
        fields["decode_fp8"] = dict(old.decode)
    for model, trial in chosen.items():
        suffix = "_fp8" if model.cache == "fp8" else ""
        fields[f"decode{suffix}"][trial.tile_rows] = trial.policy
        fields[f"tile_rows{suffix}"][model.heads] = trial.tile_rows
    versions = installed_versions(LIBRARIES)
    return TuningTable(
        format_version=3 if fields["sharing"] or fields["sharing_fp8"] else 2,  # which earlier releases read too
        gpu=processor.name,
        sm_count=processor.sm_count,
        triton=versions.pop("triton", "unknown"),
        versions=versions,
        held_out=held_out,
        **fields,
    )


def _losses(trials: Mapping[Model, Trial], points: Mapping[Model, Sequence[Point]]) -> dict[str, float]:
    return {point.case: point.loss(trials[model]) for model, own in points.items() for point in own}


def _report(console: Console, chosen: Mapping[Model, Trial], points: Mapping[Model, Sequence[Point]]) -> HeldOut:
    losses = _losses(chosen, points)
    for model, trial in chosen.items():
        own = fit.summarise([losses[point.case] for point in points[model]])
        console.print(
            f"{model}: tiles of {trial.tile_rows} rows, {trial.policy}; "
            f"loses {own.mean_loss:.1%} on average, {own.worst_loss:.1%} at worst",
            soft_wrap=True,
        )
    held_out = fit.summarise(list(losses.values()))
    console.print(
        f"On {held_out.shapes} shapes outside the fit, the policy loses {held_out.mean_loss:.1%} to the best forced "
        f"split count on average, and {held_out.worst_loss:.1%} at worst ({max(losses, key=losses.__getitem__)}). "
        f"That {'is within' if fit.is_close_enough(held_out) else 'MISSES'} the limits of "
        f"{fit.MEAN_LOSS_LIMIT:.0%} and {fit.WORST_LOSS_LIMIT:.0%}.",
        soft_wrap=True,
    )
    return held_out


def _should_install(
    console: Console,
    chosen: Mapping[Model, Trial],
    in_use: Mapping[Model, Trial],
    points: Mapping[Model, Sequence[Point]],
) -> bool:
    if chosen == in_use:
        console.print("These are the tiles and constants in use.")
        return True
    losses, rival_losses = (list(_losses(trials, points).values()) for trials in (chosen, in_use))
    rival = fit.summarise(rival_losses)
    console.print(
        f"On the same shapes, the tuning in use loses {rival.mean_loss:.1%} on average, "
        f"and {rival.worst_loss:.1%} at worst.",
        soft_wrap=True,
    )
    return fit.beats(losses, rival_losses)


def run_tune(heads: Sequence[int], caches: Sequence[str], plot: Path | None, fresh: bool, console: Console) -> bool:
    """Returns whether the fitted policy is close enough to the best forced counts, installed or not."""
    models = _models(heads, caches)
    if plot:
        _check_plot(plot)
    device = runner.timing_device("tune")
    processor, folder = processor_of(device), lookup.user_folder()
    stamp = {"gpu": processor.name, "hopper": hopper_tier_allowed(processor), **installed_versions(LIBRARIES)}
    tiles = {model: tile_choices(processor, model.heads, KV_DTYPES[model.cache]) for model in models}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path, old = _destination(folder, processor, console)
        is_damaged = old is None and path.exists()
        in_use = _in_use(processor, old, tiles)
        journal = Journal(path.with_suffix(".points"), stamp, fresh)
        console.print(f"Tuning {processor.name}. Finished points are kept in {journal.path}.", soft_wrap=True)
        sweep = _Sweep(journal, device, console)
        chosen = fit.fit(
            sweep.run("Sweep", shapes.FITTED, {each: fit.trials_for(tiles[each]) for each in models}), tiles
        )
        checked = sweep.run("Check", shapes.HELD_OUT, {model: [chosen[model], in_use[model]] for model in models})
        held_out = _report(console, chosen, checked)
        table = _table(processor, old, chosen, held_out)
        if is_damaged:
            console.print(f"The damaged table is now {_set_aside(path)}.", soft_wrap=True)
        if _should_install(console, chosen, in_use, checked):
            write_table(table, path)
            console.print(f"Wrote {path}. Servers read it when they start.", soft_wrap=True)
        else:
            write_table(table, rejected := path.with_suffix(".rejected"))
            console.print(
                f"The fit is no better, so the tuning in use stays. The fit is in {rejected}.", soft_wrap=True
            )
        if plot:
            from atom_backend.tools.tune.plot import heat_maps

            heat_maps(processor.name, journal.points, chosen).savefig(plot)
    except OSError as error:
        raise CannotRun(f"cannot write to {error.filename or folder}: {error.strerror}") from error
    return fit.is_close_enough(held_out)


def show_tuning(console: Console) -> None:
    """Prints what a server on this machine would use."""
    processor = processor_of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        tables = lookup.tables_for(processor, lookup.user_folder())
    except DamagedTable as error:
        raise CannotRun(str(error)) from error
    console.print(f"{processor.name}, {processor.sm_count} SMs. Your folder is {lookup.user_folder()}.", soft_wrap=True)
    for path, table in tables.items():
        console.print(f"{path}: measured on {table.gpu}, Triton {table.triton}", soft_wrap=True)
    for cache in CACHES:
        tuning = lookup.tuning_for(processor, cache == "fp8")
        for rows, policy in sorted(tuning.policies.items()):
            console.print(f"{cache}, tiles of {rows} rows: {policy}")
        for query_rows, rows in sorted(tuning.tile_rows.items()):
            console.print(f"{cache}, {query_rows} query rows: tiles of {rows}")
