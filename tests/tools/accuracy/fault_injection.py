"""Runs a parity case through the command, and again on the same two servers with each fault planted."""

import json
from unittest import mock

from rich.console import Console

from atom_backend.tools.accuracy import parity
from atom_backend.tools.accuracy.command import run_cases


def changed(case, **parity_settings):
    return case.model_copy(update={"parity": case.parity.model_copy(update=parity_settings)})


def run(case, folder, **options):
    """Gives the case's record in results.json, with the exit status."""
    status = run_cases([case], folder, Console(markup=False, highlight=False, width=200), **options)
    (record,) = json.loads((folder / "results.json").read_text())["cases"]
    return record | {"exit": status, "by name": {check["name"]: check for check in record["checks"]}}


def run_then(case, folder, further):
    """Calls `further(url=, stock_url=, models=, server_log=)` while the case's own servers are still up."""
    evaluate, models = parity.evaluate, folder / "models"

    def evaluate_then(settings, threshold, ours, stock, judge, progress):
        yield from evaluate(settings, threshold, ours, stock, judge, progress)
        with mock.patch.object(parity, "evaluate", evaluate):
            further(
                url=ours.url, stock_url=stock.url, models=models, server_log=folder / "sound" / case.name / "atom.log"
            )

    with mock.patch.object(parity, "evaluate", evaluate_then):
        return run(case, folder / "sound", models=models)


def run_with_faults(case, folder, faults, names):
    """The records, by fault; None is the sound run."""
    records, case = {}, case.model_copy(update={"env": case.env | faults.environment})

    def plant_each(**servers):
        for name in names:
            with faults.planted(name):
                records[name] = run(changed(case, random_requests=0), folder / name, **servers)

    records[None] = run_then(case, folder, plant_each)
    return records
