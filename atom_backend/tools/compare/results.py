"""What a comparison has measured so far, and what may be concluded from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, variance
from typing import NamedTuple

from atom_backend.tools.accuracy.clients import Answer

SIDES = STOCK, ATOM = "stock", "atom"
UNCLEAR = "no clear difference"
LEAST_DIFFERENCE = 0.02  # repeats on one start of a server cannot show how two starts differ
# Student's t for 99%, two-sided, by the number of repeats n on each side: 2n - 2 degrees of freedom.
_T_99 = {2: 9.925, 3: 4.604, 4: 3.707, 5: 3.355, 6: 3.169, 7: 3.055, 8: 2.977}

Figures = dict[str, float]  # by a metric's key


class Metric(NamedTuple):
    key: str  # in the results of both engines' clients
    title: str
    unit: str
    higher_is_better: bool = False


METRICS = (
    Metric("median_ttft_ms", "time to first token", "ms"),
    Metric("median_itl_ms", "time between tokens", "ms"),
    Metric("mean_tpot_ms", "mean time per token", "ms"),
    Metric("output_throughput", "output throughput", "tokens/s", higher_is_better=True),
)


class Difference(NamedTuple):
    gain: float  # of the medians; above 1 where atom is better
    verdict: str


def difference(metric: Metric, stock: Sequence[float], atom: Sequence[float]) -> Difference | None:
    """After an interruption one side may have more repeats."""
    if not (repeats := min(len(stock), len(atom))):
        return None
    gain = median(atom) / median(stock) if metric.higher_is_better else median(stock) / median(atom)
    if repeats == 1:
        return Difference(gain, "one repeat shows no spread")
    logs = [[math.log(value) for value in side] for side in (stock, atom)]
    margin = _T_99[min(repeats, max(_T_99))] * math.sqrt(sum(variance(side) / len(side) for side in logs))
    overlap = min(stock) <= max(atom) and min(atom) <= max(stock)
    if overlap or abs(fmean(logs[0]) - fmean(logs[1])) <= max(margin, LEAST_DIFFERENCE):
        return Difference(gain, UNCLEAR)
    return Difference(gain, "better" if gain > 1 else "worse")


class Agreement(NamedTuple):
    answers: int
    same_answers: int
    tokens: int
    mean_difference: float | None  # in nats; None if a log-probability is not finite
    largest_difference: float | None


def agreement(stock: Sequence[Answer], atom: Sequence[Answer]) -> Agreement:
    """Of each step's best token, up to the step at which two answers part: after it their contexts differ."""
    gaps = []
    for theirs, ours in zip(stock, atom, strict=True):
        for their_token, their_value, our_token, our_value in zip(*theirs, *ours, strict=True):
            gaps.append(math.nan if None in (their_value, our_value) else abs(their_value - our_value))
            if their_token != our_token:
                break
    same = sum(theirs.tokens == ours.tokens for theirs, ours in zip(stock, atom, strict=True))
    if not all(map(math.isfinite, gaps)):
        return Agreement(len(stock), same, len(gaps), None, None)
    return Agreement(len(stock), same, len(gaps), fmean(gaps), max(gaps))


@dataclass
class LoadResult:
    name: str
    shape: dict[str, int]
    was_cut: bool
    repeats: dict[str, list[Figures]] = field(default_factory=lambda: {side: [] for side in SIDES})
    answers: dict[str, list[Answer]] = field(default_factory=dict)
    no_answers: str = ""  # why a side is missing from `answers`

    def values(self, side: str, metric: Metric) -> list[float]:
        return [figures[metric.key] for figures in self.repeats[side]]

    def difference(self, metric: Metric) -> Difference | None:
        return difference(metric, self.values(STOCK, metric), self.values(ATOM, metric))

    def agreement(self) -> Agreement | None:
        return agreement(self.answers[STOCK], self.answers[ATOM]) if len(self.answers) == len(SIDES) else None


@dataclass
class Comparison:
    engine: str
    servers: dict[str, str]  # each side's command or address
    alternated: bool
    control: bool = False  # the side `atom` runs stock too
    gpu: str | None = None
    kernels: str | None = None  # as atom's log names them
    notes: list[str] = field(default_factory=list)
    loads: list[LoadResult] = field(default_factory=list)
    status: str = "unfinished"
    reason: str = ""
    log_tail: str = ""

    def label(self, side: str) -> str:
        return "stock again" if self.control and side == ATOM else side
