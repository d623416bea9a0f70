"""What is concluded from the measurements."""

import math
import random

import pytest

from atom_backend.tools.accuracy.clients import Answer
from atom_backend.tools.compare.results import METRICS, UNCLEAR, agreement, difference

LATENCY, THROUGHPUT = METRICS[1], METRICS[3]


@pytest.mark.parametrize(
    ("metric", "stock", "atom", "gain", "verdict"),
    [
        (LATENCY, [15, 15.1], [10, 10.1], 1.4975, "better"),
        (THROUGHPUT, [15, 15.1], [10, 10.1], 0.6678, "worse"),
        (LATENCY, [10, 12, 14], [7, 8, 9.9], 1.5, UNCLEAR),
        (LATENCY, [10.1] * 3, [10] * 3, 1.01, UNCLEAR),
        (LATENCY, [20] * 19 + [9], [10] * 20, 2, UNCLEAR),
        (LATENCY, [20, 30, 99], [10], 3, "one repeat shows no spread"),
    ],
)
def test_a_difference_counts_only_beyond_the_spread(metric, stock, atom, gain, verdict):
    assert difference(metric, stock, atom) == (pytest.approx(gain, abs=1e-4), verdict)


@pytest.mark.parametrize("repeats", [2, 3, 5])
def test_noise_alone_is_seldom_called_a_difference(repeats):
    draw = random.Random(0)
    pairs = ([[draw.lognormvariate(0, 0.1) for _ in range(repeats)] for _ in range(2)] for _ in range(1000))
    assert sum(difference(LATENCY, *pair).verdict != UNCLEAR for pair in pairs) < 20


def test_answers_are_compared_only_while_their_contexts_are_the_same():
    stock = [Answer([1, 2, 3], [-1, -1, -1]), Answer([4], [-2])]
    assert agreement(stock, [Answer([1, 9, 3], [-1.25, -1.5, -9]), stock[1]]) == (2, 1, 3, 0.25, 0.5)
    for broken in math.nan, None:
        assert agreement(stock, [stock[0], Answer([4], [broken])]).mean_difference is None
