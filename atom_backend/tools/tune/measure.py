"""Times one batch under each forced split count and each trial of the policy, by the method of `bench`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from atom_backend.ops.decode.api import mla_decode
from atom_backend.ops.decode.plan import DecodePlan
from atom_backend.ops.decode.tuning.lookup import Tuning
from atom_backend.runtime.devices import Processor
from atom_backend.tools.bench import timing
from atom_backend.tools.bench.compare import compare_attention
from atom_backend.tools.bench.decode_cases import SCALE, DecodeInputs, parse_decode
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import Outputs
from atom_backend.tools.tune.points import Outcome, Point, Trial
from atom_backend.tools.tune.shapes import forced_counts

_REPLAYS = 3


class WrongResult(RuntimeError):
    pass


class _TrialPlan(DecodePlan):
    """Consults no table."""

    def __init__(self, trial: Trial, **settings: Any) -> None:
        self._trial = trial
        super().__init__(**settings)

    def _tuning(self, processor: Processor, heads: int, kv_dtype: torch.dtype) -> Tuning:
        return Tuning({self._trial.tile_rows: self._trial.policy}, {heads: self._trial.tile_rows})


def _fastest_us(graph: timing.Captured, copies: int) -> float:
    return min(timing.replay_us(graph) for _ in range(_REPLAYS)) / timing.calls_for(copies)


@functools.cache
def _spacer_us(copies: int) -> float:
    return _fastest_us(timing.capture(lambda _: (), copies), copies)


class _Batch:
    def __init__(self, inputs: DecodeInputs) -> None:
        self._inputs, self._copies = inputs, len(inputs.tables)
        self._first_result: Outputs = ()

    def capture(self, trial: Trial, num_splits: int | None) -> tuple[DecodePlan, timing.Captured]:
        inputs = self._inputs
        plan = _TrialPlan(
            trial,
            max_requests=len(inputs.seq_lens),
            heads=inputs.case.heads,
            device=inputs.q.device,
            kv_dtype=inputs.cache.dtype,
            num_splits=num_splits,
        )
        plan.update(inputs.seq_lens)

        def call(copy: int) -> Outputs:
            out, lse = mla_decode(inputs.q, inputs.cache, inputs.tables[copy], inputs.seq_lens, scale=SCALE, plan=plan)
            assert lse is not None
            return out, lse

        return plan, timing.capture(call, self._copies)

    def time_us(self, graph: timing.Captured, what: str) -> float:
        """Every way of splitting must also agree with the first."""
        time_us = _fastest_us(graph, self._copies) - _spacer_us(self._copies)
        self._first_result = self._first_result or [output.to(torch.float32, copy=True) for output in graph.outputs]
        verdict = compare_attention(graph.outputs, self._first_result, slack=2)
        if not verdict.passed:
            raise WrongResult(f"{what} disagrees with the first split count: {verdict.detail}")
        return round(max(time_us, 0.01), 2)

    def try_policies(self, trials: Sequence[Trial]) -> dict[str, Outcome]:
        """The trials share a tile, and so a graph. Those that give the same schedule share a measurement too."""
        plan, graph = self.capture(trials[0], None)
        seq_lens, by_schedule, outcomes = self._inputs.seq_lens, dict[bytes, Outcome](), {}
        for trial in trials:
            plan.state.policy = trial.policy
            plan.update(seq_lens)
            places = plan.state.boundaries.cpu().numpy()[:, :3]
            if places.tobytes() not in by_schedule:
                splits = 1 + int((places[:, 2] > 0).sum()) / len(seq_lens)
                by_schedule[places.tobytes()] = Outcome(self.time_us(graph, f"policy {trial}"), round(splits, 2))
            outcomes[str(trial)] = by_schedule[places.tobytes()]
        return outcomes


def measure_point(name: str, trials: Sequence[Trial], pool: RandomPool, sm_count: int) -> Point:
    """The forced counts take the first trial's tile."""
    case, tile_rows = parse_decode(name), trials[0].tile_rows
    pool.rewind()
    batch = _Batch(case.build(pool, timing.copies_for(case.nbytes)))
    workers = max(sm_count // -(-case.heads // tile_rows), 1)
    forced_us, outcomes = {}, dict[str, Outcome]()
    for count in forced_counts(len(case.lengths), max(case.lengths), workers):
        _plan, graph = batch.capture(trials[0], count)  # the plan owns the graph's scratch
        forced_us[count] = batch.time_us(graph, f"num_splits={count}")
    for rows in dict.fromkeys(trial.tile_rows for trial in trials):
        outcomes |= batch.try_policies([trial for trial in trials if trial.tile_rows == rows])
    torch.cuda.empty_cache()  # a dead graph's memory is not reused until this
    return Point(case=name, tile_rows=tile_rows, forced_us=forced_us, trials=outcomes)
