"""Which tests a run takes. Without a GPU kernels are interpreted, and every combination of parameters takes too long.

A short run leaves out what is marked `full`. Of a test that crosses several lists of parameters on the `device`, it
takes enough combinations to use every row of every list.
"""

from collections import Counter
from itertools import groupby

import pytest


def in_full(*values, **options):
    """A row of a `parametrize` list that a short run leaves out."""
    return pytest.param(*values, marks=pytest.mark.full, **options)


def _rows(item):
    """The row that a test takes from each `parametrize` list, and from each fixture that has parameters."""
    values, rows = dict(item.callspec.params), []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
        rows.append(tuple((name, id(values.pop(name))) for name in names))  # by identity: a value may be a tensor
    return rows + [(name, id(value)) for name, value in values.items()]


def _covering(items):
    """Takes the combination with the most unused rows until none is left; of equals, that with the least used rows."""
    rows, uses, taken = {item: _rows(item) for item in items}, Counter(), []

    def staleness(item):
        counts = [uses[row] for row in rows[item]]
        return -counts.count(0), sum(counts)

    while len(uses) < len(set().union(*rows.values())):
        best = min(items, key=staleness)
        taken.append(best)
        uses.update(rows[best])
    return taken


def short_run(items):
    """The part of `items`, all of which can run here, that a short run takes."""
    items, taken = [item for item in items if not item.get_closest_marker("full")], []
    for _, group in groupby(sorted(items, key=_function), _function):
        group = list(group)
        taken += _covering(group) if len(group) > 1 and "device" in group[0].fixturenames else group
    return taken


def _function(item):
    return item.nodeid.partition("[")[0]
