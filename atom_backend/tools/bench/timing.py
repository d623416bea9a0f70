"""The timing method.

A time is the median replay of a CUDA graph, divided by its calls, which rotate over enough copies of the inputs to
overflow L2. A tiny kernel stands between the calls, as the rest of a layer would, so that no two overlap; a graph of
those kernels alone is subtracted. The graphs take turns, so that a drifting clock affects all alike.
"""

import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from atom_backend.tools.bench.op import LEAST_CALLS, Outputs

ROTATED_BYTES, MOST_COPIES = 150e6, 1024
WARM_UP_ROUNDS, TIMED_ROUNDS = 2, 5


@dataclass(frozen=True)
class Captured:
    replay: Callable[[], None]
    outputs: Outputs  # where a replay's last call writes


def copies_for(nbytes: float) -> int:
    return min(MOST_COPIES, math.ceil(ROTATED_BYTES / nbytes))


def calls_for(copies: int, least_calls: int = LEAST_CALLS) -> int:
    """Whole rotations, so that a graph ends on the last copy."""
    return copies * math.ceil(least_calls / copies)


@functools.cache
def _capture_tools() -> tuple[torch.cuda.Stream, torch.Tensor]:
    return torch.cuda.Stream(), torch.zeros(1, device="cuda")


@contextmanager
def _recording(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Like `torch.cuda.graph`, without its slow emptying of the allocator's cache."""
    with ExitStack() as stack:
        gc.disable()  # collecting an earlier graph would spoil this capture
        stack.callback(gc.enable)
        stack.enter_context(torch.cuda.stream(stream))
        graph.capture_begin()
        stack.callback(graph.capture_end)
        yield


def capture(call: Callable[[int], Outputs], copies: int, least_calls: int = LEAST_CALLS) -> Captured:
    stream, spacer = _capture_tools()
    call(0)  # compiles, and lets a peer make its plan, outside the graph
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with _recording(graph, stream):
        for index in range(calls_for(copies, least_calls)):
            outputs: Outputs = ()  # freed, so that each call writes where the one before did
            spacer.add_(1)
            outputs = call(index % copies)
    return Captured(graph.replay, outputs)


def replay_us(graph: Captured) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def microseconds(graphs: Mapping[str, Captured], copies: int, least_calls: int = LEAST_CALLS) -> dict[str, float]:
    """The time of one call in each graph."""
    turns = [capture(lambda _: (), copies, least_calls), *graphs.values()]
    rounds = [[replay_us(graph) for graph in turns] for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS)]
    spacers, *totals = map(statistics.median, zip(*rounds[WARM_UP_ROUNDS:], strict=True))
    calls = calls_for(copies, least_calls)
    return {name: round((total - spacers) / calls, 2) for name, total in zip(graphs, totals, strict=True)}


def queued_microseconds(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Rough times without a graph, for calls so long that the host stays ahead. The first round compiles."""
    rounds = []
    for _ in range(1 + WARM_UP_ROUNDS):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
        events[0].record()
        for call, end in zip(calls, events[1:], strict=True):
            call()
            end.record()
        rounds.append(events)
    torch.cuda.synchronize()
    times = [[start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)] for events in rounds]
    return list(map(min, zip(*times, strict=True)))


def _issue_us(call: Callable[[int], Outputs], copies: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for index in range(LEAST_CALLS):  # too few to fill the launch queue, so the host never waits for the GPU
        call(index % copies)
    return (time.perf_counter() - start) * 1e6 / LEAST_CALLS


def host_microseconds(calls: Mapping[str, Callable[[int], Outputs]], copies: int) -> dict[str, float]:
    """The time that the host takes to issue each call, outside a graph."""
    rounds = [[_issue_us(call, copies) for call in calls.values()] for _ in range(WARM_UP_ROUNDS + TIMED_ROUNDS)]
    torch.cuda.synchronize()
    medians = map(statistics.median, zip(*rounds[WARM_UP_ROUNDS:], strict=True))
    return {name: round(median, 2) for name, median in zip(calls, medians, strict=True)}
