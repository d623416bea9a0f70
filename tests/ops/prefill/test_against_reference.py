"""`mla_prefill` on random inputs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from atom_backend import mla_prefill
from atom_backend.ops.prefill.args import joined
from atom_backend.ops.prefill.reference import prefill_reference
from tests.helpers.common import assert_attention_close
from tests.ops.merge.layouts import LAYOUTS, laid_out
from tests.ops.prefill.cases import (
    check_against_reference,
    in_parts,
    offsets,
    prefill_into_nans,
    random_call,
    random_state,
)

pytestmark = pytest.mark.usefixtures("tier")


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        ((192, 128), torch.bfloat16),
        ((192, 128), torch.float16),
        ((192, 128), torch.float32),
        ((128, 128), torch.bfloat16),
        ((256, 256), torch.bfloat16),
        ((72, 40), torch.float16),
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [True, False])
def test_head_sizes_and_dtypes(device, dims, dtype, causal):
    call = random_call([150, 1], [290, 1100 if device.type == "cuda" else 64], device, dims=dims, dtype=dtype)
    sink = 5 + torch.randn(2, device=device)
    check_against_reference(call | {"causal": causal, "sink": sink, "state": random_state(call)})


@pytest.mark.parametrize(
    ("dims", "rope_dim", "names", "shared"),
    [
        ((192, 128), 64, "k", True),
        ((192, 128), 64, "q", True),
        ((192, 128), 64, "qk", False),
        ((256, 256), 64, "qk", True),
        ((128, 128), 64, "k", True),
        ((128, 128), 32, "qk", True),
        ((128, 128), 0, "qk", True),
        ((72, 40), 20, "k", False),
    ],
    ids=str,
)
def test_q_and_k_in_parts(device, dims, rope_dim, names, shared):
    k_lengths = [140, 1100 if device.type == "cuda" else 3]
    call = random_call([20, 3], k_lengths, device, heads=4, kv_heads=2, dims=dims, dtype=torch.bfloat16)
    check_against_reference(in_parts(call, rope_dim, names, shared=shared))


def test_parts_give_the_bits_of_the_whole(device):
    call = in_parts(random_call([20], [150], device), 64)
    whole = call | {name: joined(call[name]) for name in "qk"}
    assert all(map(torch.equal, mla_prefill(**call), mla_prefill(**whole)))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (4, 1), (12, 3)])
def test_head_counts(device, heads, kv_heads):
    check_against_reference(random_call([5], [70], device, heads=heads, kv_heads=kv_heads))


def test_one_kv_head_expanded_to_all(device):
    call = random_call([5, 9], [70, 9], device, heads=4, kv_heads=1)
    check_against_reference(call | {name: call[name].expand(-1, 4, -1) for name in "kv"})


def test_more_requests_than_one_look_at_the_offsets_covers(device):
    q_lengths = [{0: 3, 31: 1, 254: 130, 255: 2, 256: 1, 269: 4}.get(request, 0) for request in range(270)]
    check_against_reference(random_call(q_lengths, [length + 2 for length in q_lengths], device, heads=1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_in_place(device, layout):
    call = random_call([140, 30], [200, 30], device)
    out, lse = (laid_out(tensor, layout) for tensor in random_state(call))
    got = check_against_reference(call | {"state": (out, lse), "state_tokens": 135}, out=out, out_lse=lse)
    assert got[0] is out
    assert got[1] is lse


def test_without_lse_and_with_any_max_seqlen_q(device):
    call = random_call([140], [140], device)
    want, _ = check_against_reference(call)
    for max_seqlen_q in (1, 140, 10**6):
        out, lse = mla_prefill(**call, max_seqlen_q=max_seqlen_q, return_lse=False)
        assert lse is None
        assert torch.equal(out, want)


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_no_tokens(device, lengths):
    out, lse = mla_prefill(**random_call(lengths, lengths, device))
    assert (out.shape, lse.shape) == ((0, 2, 128), (0, 2))


def test_logits_that_rise_or_fall_by_hundreds(device):
    call = random_call([4, 4], [600, 600], device)
    ramp = torch.linspace(-40, 40, 600, device=device)
    call["q"][..., 0], call["k"][..., 0] = 20, torch.cat([ramp, -ramp])[:, None]
    check_against_reference(call)


def test_batch_invariant_bits_do_not_depend_on_neighbours(device):
    long = 40_000 if device.type == "cuda" else 200
    batch = random_call([7, 130, 1], [long, 1300, 5], device, heads=1)
    alone = batch | {"q": batch["q"][7:137], "k": batch["k"][long:-5], "v": batch["v"][long:-5]}
    alone |= {"cu_seqlens_q": offsets([130], device), "cu_seqlens_k": offsets([1300], device)}
    for among, own in zip(*(mla_prefill(**call, batch_invariant=True) for call in (batch, alone)), strict=True):
        assert torch.equal(among[7:137], own)


LENGTHS = st.one_of(st.integers(0, 270), st.sampled_from([0, 1, 63, 64, 65, 127, 128, 129, 256]))


@settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 1), (3, 3)]),
    causal=st.booleans(),
    has_sink=st.booleans(),
    state_share=st.none() | st.floats(0, 1),
    layouts=st.one_of(*(st.lists(st.sampled_from(some), min_size=7, max_size=7) for some in (LAYOUTS[:3], LAYOUTS))),
    seed=st.integers(0, 2**16),
)
def test_any_lengths_options_and_strides(device, lengths, heads, causal, has_sink, state_share, layouts, seed):
    torch.manual_seed(seed)
    call = random_call(*zip(*lengths, strict=True), device, heads=heads[0], kv_heads=heads[1]) | {"causal": causal}
    state = random_state(call)
    tensors = [call["q"], call["k"], call["v"], *state, *(torch.full_like(each, torch.nan) for each in state)]
    call["q"], call["k"], call["v"], *state, out, out_lse = map(laid_out, tensors, layouts)
    if has_sink:
        call["sink"] = 5 + torch.randn(heads[0], device=device)
    if state_share is not None:
        call |= {"state": state, "state_tokens": round(state_share * len(out))}
    check_against_reference(call, out=out, out_lse=out_lse)


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_serving_sizes_are_right_and_repeatable(device, seed, dims):
    """From a few tiles with long contexts, whose keys are split, to many more tiles than the GPU has SMs."""
    draw = random.Random(seed)
    requests, longest_q, longest_context = [(1, 200, 30_000), (3, 400, 9000), (70, 40, 300), (5, 2000, 2000)][seed % 4]
    q_lengths = [draw.randint(1, longest_q) for _ in range(requests)]
    k_lengths = [length + draw.randint(0, longest_context) for length in q_lengths]
    if requests == 70:
        k_lengths[5] = k_lengths[40] = k_lengths[66] = 12_000
    heads = draw.choice([5, 12, 16])
    call = random_call(q_lengths, k_lengths, device, heads=heads, dims=dims, dtype=torch.bfloat16)
    call |= {"causal": seed % 3 > 0, "sink": 9 + torch.randn(heads, device=device), "state": random_state(call, 9)}
    first = check_against_reference(call)
    for _ in range(20):
        assert all(map(torch.equal, prefill_into_nans(**call), first))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dims", [(192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("keys", [201, 769, 961, 2100])
def test_few_tiles_over_a_short_context(device, keys, dims, causal):
    """Tiles of 64 rows, whole and split."""
    check_against_reference(random_call([201], [keys], device, heads=8, dims=dims) | {"causal": causal})


# Lengths and heads whose splits the combine joins, in one wave or several, and last some for the last warp.
SPLIT_CALLS = [
    ([1], [9000], 1),
    ([128], [5000], 8),
    ([380], [20_000], 16),
    ([70, 0, 3, 129], [2000, 50, 9000, 100], 4),
    ([1] * 40, [5] * 39 + [9000], 1),
    ([200] + [20] * 8, [12_000] + [30] * 8, 16),
]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("q_lengths", "k_lengths", "heads"), SPLIT_CALLS)
def test_splits_take_the_sink_and_a_state_in_place_once(device, q_lengths, k_lengths, heads, dtype):
    call = random_call(q_lengths, k_lengths, device, heads=heads, dtype=dtype)
    out, lse = random_state(call, 10)
    call |= {"sink": 10 + torch.randn(heads, device=device), "state_tokens": len(out) - len(out) // 3}
    first = check_against_reference(call | {"state": (out, lse)})
    assert torch.equal(mla_prefill(**call, state=(out, lse), return_lse=False)[0], first[0])
    assert all(map(torch.equal, mla_prefill(**call, state=(out, lse), out=out, out_lse=lse), first))


@pytest.mark.gpu
@pytest.mark.parametrize("power", [-80, 80])
def test_splits_keep_the_range_of_bfloat16(device, power):
    call = random_call([100], [3000], device, dtype=torch.bfloat16)
    out, lse = mla_prefill(**call | {"v": call["v"] * 2.0**power})
    assert_attention_close(out * 2.0**-power, lse, *prefill_reference(**call))


@pytest.mark.gpu
def test_a_graph_follows_the_offsets_of_one_request(device):
    """Its blocks take their places in turn, and some replays leave the combine little or nothing to join."""
    call = random_call([400], [8000], device, heads=16)
    mla_prefill(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mla_prefill(**call)
    for q_offsets, k_offsets in ([0, 400], [0, 8000]), ([0, 1], [0, 1]), ([130, 140], [9, 7000]), ([0, 400], [0, 300]):
        call["cu_seqlens_q"].copy_(torch.tensor(q_offsets))
        call["cu_seqlens_k"].copy_(torch.tensor(k_offsets))
        graph.replay()
        assert_attention_close(*result, *prefill_reference(**call))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [4, 24])
def test_a_graph_follows_the_lengths(device, heads):
    call = random_call([200, 200], [8000, 8000], device, heads=heads)
    mla_prefill(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mla_prefill(**call)
    for q_lengths, k_lengths in (([1, 1], [1, 1]), ([399, 1], [400, 15_000]), ([0, 130], [5, 16_000 - 5])):
        call["cu_seqlens_q"].copy_(offsets(q_lengths, device))
        call["cu_seqlens_k"].copy_(offsets(k_lengths, device))
        graph.replay()
        assert_attention_close(*result, *prefill_reference(**call))


@pytest.mark.gpu
def test_threads_with_streams_of_their_own(device):
    calls = [random_call([100], [9000 + 7 * thread], device, heads=4) for thread in range(3)]
    mla_prefill(**calls[0])
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [mla_prefill(**call) for _ in range(10)]

    with ThreadPoolExecutor(len(calls)) as threads:
        results = list(threads.map(work, calls))
    torch.cuda.synchronize()
    for call, repeats in zip(calls, results, strict=True):
        want = prefill_reference(**call)
        for result in repeats:
            assert_attention_close(*result, *want)
