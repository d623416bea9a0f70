"""The schedule covers every tile once, and shares the work evenly."""

import dataclasses
import itertools
import math
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from atom_backend import DecodePlan
from atom_backend.runtime import devices
from tests.ops.decode.batches import ints


def splits_of(lengths, new_tokens, device, **settings):
    """For each work item, its splits as (worker, tiles), after checking that the boundaries agree with one another."""
    plan = DecodePlan(max_requests=len(lengths), heads=16, device=device, max_seqlen_q=max(1, *new_tokens), **settings)
    plan.update(ints(lengths, device), cu_seqlens_q=ints([0, *new_tokens], device).cumsum(0).int())
    boundaries = plan.state.boundaries[:, :5].tolist()
    places = [tuple(boundary[:3]) for boundary in boundaries]
    assert places == sorted(places)
    for (start, end), entry in zip(itertools.pairwise(places), plan.state.boundaries[:, 6].tolist(), strict=False):
        assert start <= (start[0], start[1] + (entry < start[2]), entry) <= end
        assert entry in (0, start[2]) or (start[:2] == end[:2] and entry < end[2])

    splits, worker = {}, 0
    for request, (length, tokens) in enumerate(zip(lengths, new_tokens, strict=True)):
        for group in range(math.ceil(16 * tokens / plan.state.layout.group_rows)):
            assert places[0] <= (request, group, 0)
            while places[worker + 1] <= (request, group, 0):
                worker += 1
            inside = [boundary for boundary in boundaries if boundary[:2] == [request, group] and boundary[2] > 0]
            assert [boundary[3:] for boundary in inside] == [[rank, len(inside)] for rank in range(len(inside))]
            edges = torch.tensor([0, *(boundary[2] for boundary in inside), max(math.ceil(length / 64), 1)])
            assert edges.diff().min() >= 1
            splits[request, group] = list(enumerate(edges.diff().tolist(), start=worker))
    return splits


def loads_of(splits):
    loads = defaultdict(int)
    for worker, tiles in (split for of_item in splits.values() for split in of_item):
        loads[worker] += tiles
    return list(loads.values())


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    requests=st.lists(st.tuples(st.integers(-5, 300) | st.integers(0, 10**6), st.integers(0, 30)), min_size=1),
    num_splits=st.sampled_from([None, None, None, 1]),
)
def test_boundaries_agree_for_any_batch(device, requests, num_splits):
    splits = splits_of(*zip(*requests, strict=True), device, num_splits=num_splits)
    assert num_splits is None or all(len(of_item) == 1 for of_item in splits.values())


@pytest.mark.parametrize("num_splits", [2, 3])
@pytest.mark.parametrize("new_tokens", [[28], [20, 20], [1, 30, 9]])
def test_forced_splits_agree_beyond_max_tokens(device, new_tokens, num_splits):
    """Such a step has more work items than the plan has workers."""
    splits = splits_of([300] * len(new_tokens), new_tokens, device, num_splits=num_splits, max_tokens=1)
    assert len(splits[0, 0]) == num_splits


@pytest.mark.parametrize(
    "lengths",
    [[80_000], [131_072] + [1024] * 63, [1024] * 63 + [131_072], [4096] * 32, [3000] * 700, [2**30] * 3],
    ids=["one", "long first", "long last", "even", "many", "huge"],
)
def test_work_is_shared_evenly(device, lengths):
    loads = loads_of(splits_of(lengths, [1] * len(lengths), device))
    assert max(loads) <= 1.25 * sum(loads) / devices.processor_of(device).sm_count + 2


def test_items_stay_whole_if_that_is_nearly_even(device):
    workers = devices.processor_of(device).sm_count
    nearly_even, uneven = (splits_of([448] * count, [1] * count, device) for count in (2 * workers - 1, workers + 1))
    assert all(len(of_item) == 1 for of_item in nearly_even.values()) and max(loads_of(nearly_even)) == 14
    assert max(loads_of(uneven)) <= 10


@pytest.fixture
def on_132_sms(monkeypatch, device):
    processor = dataclasses.replace(devices.processor_of(device), sm_count=132)
    monkeypatch.setattr("atom_backend.ops.decode.plan.processor_of", lambda _: processor)


@pytest.mark.parametrize(("requests", "new_tokens"), [(8, 20), (14, 24), (14, 108)])
def test_streamed_workers_meet_on_a_requests_keys(device, on_132_sms, requests, new_tokens):
    """Memory serves a tile anew for each visit that does not closely follow another."""
    groups, tiles = new_tokens // 4, 200
    plan = DecodePlan(max_requests=requests, heads=16, device=device, max_seqlen_q=new_tokens)
    plan.update(ints([64 * tiles] * requests, device))
    boundaries = plan.state.boundaries.tolist()
    places = [(min(request, requests) * groups + group) * tiles + tile for request, group, tile, *_ in boundaries]
    visits = defaultdict(list)
    for boundary, (start, end) in zip(boundaries, itertools.pairwise(places), strict=False):
        entry = start + (boundary[6] - boundary[2]) % tiles
        for time, place in enumerate([*range(entry, end), *range(start, entry)]):
            visits[place // (groups * tiles), place % tiles].append(time)
    assert {len(times) for times in visits.values()} == {groups}
    gaps = sum(later - earlier > 4 for times in visits.values() for earlier, later in itertools.pairwise(sorted(times)))
    assert len(visits) + gaps <= 0.4 * groups * len(visits)


def test_a_causal_triangle_keeps_pairs_of_items_whole(device, on_132_sms):
    assert all(len(of_item) == 1 for of_item in splits_of([1590], [931], device).values())
    assert any(len(of_item) > 1 for of_item in splits_of([1590] * 233, [4] * 233, device).values())


def test_forced_splits_go_as_far_as_the_tiles(device):
    splits = splits_of([640, 130, 3], [1, 1, 1], device, num_splits=4)
    assert [[tiles for _, tiles in of_item] for of_item in splits.values()] == [[2, 3, 2, 3], [1, 1, 1], [1]]


def test_scratch_does_not_grow_with_the_queries(device):
    sizes = [
        DecodePlan(max_requests=requests, heads=64, max_seqlen_q=tokens, device=device).workspace_bytes
        for requests, tokens in ((1, 1), (1024, 32_768))
    ]
    assert sizes[0] == sizes[1] <= 2 * devices.processor_of(device).sm_count * 64 * 513 * 4
    assert DecodePlan(max_requests=8, heads=64, device=device, num_splits=1).workspace_bytes == 0


def test_scratch_for_forced_splits_follows_the_tokens(device):
    plan = DecodePlan(max_requests=64, heads=16, max_seqlen_q=64, max_tokens=64, num_splits=2, device=device)
    items = 64 + 64 * 16 // 64  # one for each request, and one for each full tile of rows
    assert plan.workspace_bytes == 2 * (2 * items) * 64 * 513 * 4
