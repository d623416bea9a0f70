"""What a benchmarked operation consists of. To add one, write an `Op` in a new module and list it in `runner.OPS`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from atom_backend.tools.bench.compare import Verdict
from atom_backend.tools.bench.inputs import RandomPool

OURS = "atom"
LEAST_CALLS = 16
# For case names: a whole number from 1 up.
COUNT = r"[1-9][0-9]*"

Outputs = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Contender:
    """One kernel, set up for the inputs of one case."""

    # Runs on the copy of the inputs with this index, and returns every tensor that it writes, or views of them.
    call: Callable[[int], Outputs]
    # Puts those tensors in the reference's layout, outside the timing.
    arrange: Callable[..., Outputs] = lambda *outputs: outputs
    # Runs between the graph's capture and its first replay.
    after_capture: Callable[[], object] = lambda: None
    # Our work that is done once a step for all layers, and timed apart.
    plan: Callable[[], object] | None = None
    # Widens the tolerances, for a peer that computes in lower precision.
    slack: float = 1.0
    # Added to its time, for collectives that one GPU cannot run.
    modelled_us: float = 0.0


class Inputs(Protocol):
    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        """Compare the result for the last copy of the inputs, on which every timed graph ends, with the reference."""


class Case(Protocol):
    """A shape. It holds no tensors."""

    @property
    def nbytes(self) -> float:
        """The least that a call reads and writes."""

    @property
    def flops(self) -> float: ...

    @property
    def groups(self) -> tuple[str, ...]:
        """The labels under which the summary averages this case, the widest first."""

    def build(self, pool: RandomPool, copies: int) -> Inputs: ...


@dataclass(frozen=True)
class Op:
    name: str
    standard_cases: tuple[str, ...]
    # Turns a name, standard or the user's, into a case. Raises ValueError for a bad one.
    parse: Callable[[str], Case]
    # By name, `OURS` first. Each takes the case's inputs, and returns None if its kernel is not meant for them.
    # A peer imports its engine inside the function, so that an ImportError marks it as missing.
    contenders: Mapping[str, Callable[[Any], Contender | None]]
    # Contenders that do an easier job. They are timed, but stay out of the ratio.
    yardsticks: tuple[str, ...] = ()
    # In a timed graph, for all cases or as a function of the case. Calls that take milliseconds need fewer.
    least_calls: int | Callable[[Any], int] = LEAST_CALLS

    def least_calls_for(self, case: Case) -> int:
        return self.least_calls(case) if callable(self.least_calls) else self.least_calls


def match_case(pattern: str, name: str, form: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, name):
        return match
    raise ValueError(f"expected {form}")
