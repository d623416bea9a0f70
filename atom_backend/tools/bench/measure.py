"""Measures one case: captures each contender, checks what its graph writes, and times those that are right."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from atom_backend.tools.bench import timing
from atom_backend.tools.bench.compare import describe_error
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import OURS, Case, Contender, Inputs, Op

_FAR_BEHIND = 1.25


@dataclass
class Row:
    op: Op
    name: str
    case: Case
    times_us: dict[str, float] = field(default_factory=dict)
    on_host: bool = False  # whether the times are the host's, for issuing a call, and not the GPU's
    plan_us: float | None = None
    modelled_us: dict[str, float] = field(default_factory=dict)  # the part of each time that was not measured
    errors: dict[str, str] = field(default_factory=dict)  # by contender
    missing: dict[str, str] = field(default_factory=dict)  # peers that could not be imported

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        peers = [time for name, time in self.times_us.items() if name not in (OURS, *self.op.yardsticks)]
        if not peers or OURS not in self.times_us or min(self.times_us.values()) <= 0:
            return None
        return min(peers) / self.times_us[OURS]

    @property
    def stragglers(self) -> set[str]:
        """The contenders far behind both ours and the fastest peer."""
        if (ratio := self.ratio) is None:
            return set()
        limit = _FAR_BEHIND * max(ratio, 1) * self.times_us[OURS]
        return {name for name, time in self.times_us.items() if time > limit}


class DeviceLost(Exception):
    """A kernel faulted, after which CUDA refuses all work in this process."""


def _require_working_device(device: torch.device, culprit: str) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise DeviceLost(f"{culprit} left the GPU unusable ({describe_error(error)})") from error


def _checked_graph(contender: Contender, inputs: Inputs, copies: int, least_calls: int) -> timing.Captured | str:
    """The graph to time, or what is wrong with its result."""
    graph = timing.capture(contender.call, copies, least_calls)
    contender.after_capture()
    for output in graph.outputs:  # so that nothing passes on what an earlier call left there
        output.fill_(torch.nan if output.is_floating_point() else torch.iinfo(output.dtype).min)
    graph.replay()
    verdict = inputs.judge(contender.arrange(*graph.outputs), contender.slack)
    return graph if verdict.passed else f"wrong result: {verdict.detail}"


def _planning_us(plan: Callable[[], object]) -> float:
    def call(_: int) -> tuple[()]:
        plan()
        return ()

    return timing.microseconds({"plan": timing.capture(call, 1)}, 1)["plan"]


def _fill(row: Row, pool: RandomPool) -> None:
    copies, least_calls = timing.copies_for(row.case.nbytes), row.op.least_calls_for(row.case)
    pool.rewind()
    inputs = row.case.build(pool, copies)
    contenders: dict[str, Contender] = {}  # they own tensors that the graphs use
    graphs: dict[str, timing.Captured] = {}
    for name, set_up in row.op.contenders.items():
        try:
            if (contender := set_up(inputs)) is None:
                continue
            outcome = _checked_graph(contender, inputs, copies, least_calls)
        except Exception as error:
            _require_working_device(pool.device, name)
            is_missing = isinstance(error, ImportError) and name != OURS
            (row.missing if is_missing else row.errors)[name] = describe_error(error)
            continue
        if isinstance(outcome, str):
            row.errors[name] = outcome
        else:
            contenders[name], graphs[name] = contender, outcome
    if row.on_host:
        row.times_us = timing.host_microseconds({name: each.call for name, each in contenders.items()}, copies)
        return
    row.modelled_us = {name: round(each.modelled_us, 2) for name, each in contenders.items() if each.modelled_us}

    def take_turns(absent: set[str]) -> None:
        present = {name: graph for name, graph in graphs.items() if name not in absent}
        for name, time in timing.microseconds(present, copies, least_calls).items():
            row.times_us[name] = round(time + row.modelled_us.get(name, 0), 2)

    take_turns(set())
    # A slow kernel draws little power, which raises the clock for whichever comes next: by a tenth on an H200.
    if stragglers := row.stragglers:
        take_turns(stragglers)
    if OURS in contenders and (plan := contenders[OURS].plan):
        row.plan_us = _planning_us(plan)


def measure(op: Op, name: str, pool: RandomPool, on_host: bool = False) -> Row:
    """Raises only `DeviceLost`; any other failure is recorded in the row."""
    row = Row(op, name, op.parse(name), on_host=on_host)
    try:
        _fill(row, pool)
    except DeviceLost:
        raise
    except Exception as error:  # such as inputs that do not fit in memory
        _require_working_device(pool.device, "a kernel")
        row.errors.setdefault(OURS, describe_error(error))
    torch.cuda.empty_cache()  # a dead graph's memory is not reused until this
    return row
