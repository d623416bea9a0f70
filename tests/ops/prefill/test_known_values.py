"""Results worked out on paper. The reference must give them too, since the other tests trust it."""

import math

import pytest
import torch

from atom_backend import merge_states
from atom_backend.ops.prefill.reference import prefill_reference
from tests.ops.prefill.cases import prefill_into_nans, uniform_call

INF, NAN = math.inf, math.nan


def rounded_reference(**call):
    out, lse = prefill_reference(**call)
    return out.half(), lse.float()


@pytest.fixture(params=[prefill_into_nans, rounded_reference], ids=["kernel", "reference"])
def prefill(request, tier):
    return request.param


def assert_rows(result, values, masses):
    """Each token's value, and the denominator of its softmax."""
    out, lse = result
    want_out = torch.tensor(values, device=out.device).float()[:, None, None].expand(out.shape)
    want_lse = torch.tensor(masses, device=out.device, dtype=torch.float64).log()[:, None].expand(lse.shape)
    torch.testing.assert_close(out.float(), want_out, rtol=2e-3, atol=1e-6)
    torch.testing.assert_close(lse.double(), want_lse, rtol=1e-5, atol=1e-5)


def sink_of(logit, device):
    return torch.full((2,), float(logit), device=device)


def test_the_causal_mask_is_aligned_at_the_end(device, prefill):
    assert_rows(prefill(**uniform_call([2], [[1, 2, 3, 4]], device)), [2, 2.5], [3, 4])


@pytest.mark.parametrize("chunks", [[[1, 2]], [[1], [2]], [[], [1, 2], []]], ids=str)
def test_context_may_be_chunked_in_any_way(device, prefill, chunks):
    new_tokens = uniform_call([2], [[3, 4]], device)
    state, merged = None, prefill(**new_tokens)
    for chunk in chunks:
        context = uniform_call([2], [chunk], device)
        state = prefill(**context, causal=False, state=state)
        merged = merge_states(*merged, *prefill(**context, causal=False))
    assert_rows(prefill(**new_tokens, state=state), [2, 2.5], [3, 4])
    assert_rows(merged, [2, 2.5], [3, 4])


def test_a_request_absent_from_a_chunk_is_empty(device, prefill):
    assert_rows(prefill(**uniform_call([1, 2], [[1, 2, 3, 6], []], device), causal=False), [3, 0, 0], [4, 0, 0])


def test_queries_before_the_first_key_are_empty(device, prefill):
    assert_rows(prefill(**uniform_call([200], [[1, 3]], device)), [0] * 198 + [1, 2], [0] * 198 + [1, 2])


def test_rows_outside_every_request_are_empty(device, prefill):
    call = uniform_call([300], [[7]], device)
    call["cu_seqlens_q"] = torch.tensor([130, 132], dtype=torch.int32, device=device)
    assert_rows(prefill(**call, causal=False), [0] * 130 + [7, 7] + [0] * 168, [0] * 130 + [1, 1] + [0] * 168)


@pytest.mark.parametrize(
    ("q_offsets", "k_offsets", "values", "masses"),
    [
        pytest.param([0, 8, 3], [0, 2, 4], [2] * 8, [2] * 8, id="negative query length"),
        pytest.param([0, 4, 8], [0, 2, 1], [2] * 4 + [0] * 4, [2] * 4 + [0] * 4, id="negative key length"),
        pytest.param([-5, 4, 900], [-5, 2, 900], [2] * 4 + [6] * 4, [2] * 8, id="past the tensors"),
    ],
)
def test_wrong_offsets_stay_inside_the_tensors(device, prefill, q_offsets, k_offsets, values, masses):
    call = uniform_call([8], [[1, 3, 5, 7]], device)
    for name, vector in (("cu_seqlens_q", q_offsets), ("cu_seqlens_k", k_offsets)):
        call[name] = torch.tensor(vector, dtype=torch.int32, device=device)
    assert_rows(prefill(**call, causal=False), values, masses)


@pytest.mark.parametrize("causal", [True, False])
def test_nan_in_neighbouring_keys_does_not_leak(device, prefill, causal):
    call = uniform_call([1, 1, 1], [[NAN] * 3, [1] * 141, [NAN] * 200], device)
    call["k"][:3] = call["k"][144:] = NAN
    out, lse = prefill(**call, causal=causal)
    assert_rows((out[1:2], lse[1:2]), [1], [141])
    assert out[0].isnan().all()


def test_state_rows_past_state_tokens_are_not_read(device, prefill):
    call = uniform_call([3], [[5, 5, 5]], device)
    state = torch.ones_like(call["v"]), torch.zeros(3, 2, device=device)
    state[0][2], state[1][2] = NAN, NAN
    assert_rows(prefill(**call, causal=False, state=state, state_tokens=2), [4, 4, 5], [4, 4, 3])


@pytest.mark.parametrize("chunks", [[300], [129, 171]], ids=str)
def test_a_sink_counts_once_and_is_in_the_lse(device, prefill, chunks):
    calls = [uniform_call([1], [[4] * keys], device) for keys in chunks]
    for taker in range(len(calls)):
        state = merged = None
        for place, call in enumerate(calls):
            sink = sink_of(math.log(100), device) if place == taker else None
            state, part = prefill(**call, sink=sink, state=state), prefill(**call, sink=sink)
            merged = part if merged is None else merge_states(*merged, *part)
        assert_rows(state, [3], [400])
        assert_rows(merged, [3], [400])


def test_a_sink_counts_once_when_the_keys_are_split(device, prefill):
    assert_rows(prefill(**uniform_call([1], [[4] * 1200], device), sink=sink_of(math.log(400), device)), [3], [1600])


@pytest.mark.parametrize(
    ("keys", "logit", "value", "mass"), [(3, -INF, 4, 3), (3, 100, 0, math.exp(100)), (0, 0.5, 0, math.exp(0.5))]
)
def test_extreme_sinks(device, prefill, keys, logit, value, mass):
    assert_rows(prefill(**uniform_call([1], [[4] * keys], device), sink=sink_of(logit, device)), [value], [mass])


@pytest.mark.parametrize("keys", [0, 3])
def test_an_infinite_sink_gives_zero_and_survives_a_merge(device, prefill, keys):
    sunk = prefill(**uniform_call([1], [[4] * keys], device), sink=sink_of(INF, device))
    others = uniform_call([1], [[4] * 300], device)
    for out, lse in (sunk, merge_states(*sunk, *prefill(**others)), prefill(**others, state=sunk)):
        assert (out == 0).all()
        assert lse.isfinite().all()


def test_each_local_head_takes_its_own_sink(device, prefill):
    masses = torch.arange(16.0, device=device)
    out, lse = prefill(**uniform_call([1], [[4] * 8], device, heads=8), sink=masses.log()[8:])  # rank 1 of 2
    torch.testing.assert_close(out[0, :, 0].float(), 32 / (8 + masses[8:]), rtol=2e-3, atol=0)
    torch.testing.assert_close(lse[0], (8 + masses[8:]).log())


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1, 65_536])
def test_65536_queries_of_one_key_each(device, tier, requests):
    call = uniform_call([65_536 // requests] * requests, [[3]] * requests, device)
    assert_rows(prefill_into_nans(**call, causal=False), [3] * 65_536, [1] * 65_536)


@pytest.mark.gpu
def test_offsets_past_32_bits(device, tier):
    call = uniform_call([1, 2], [[9], [1, 3]], device)
    call["out"] = torch.ones_like(call["v"])
    memory = torch.empty(2**31 + 2**12, dtype=torch.float16, device=device)
    for place, name in enumerate(["q", "k", "v", "out"]):
        call[name] = memory.as_strided(call[name].shape, (2**30, 192, 1), 512 * place).copy_(call[name])
    state = call["out"], torch.zeros(3, 2, device=device)
    assert_rows(prefill_into_nans(**call, state=state), [5, 1, 5 / 3], [2, 2, 3])
