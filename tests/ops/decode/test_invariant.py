"""Batch-invariant decode: a token's bits depend on its query and the keys that it sees, and on nothing else."""

import dataclasses

import numpy as np
import pytest
import torch

from atom_backend import DecodePlan, mla_decode
from atom_backend.ops.decode import invariant
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.runtime import devices
from tests.helpers.common import assert_attention_close
from tests.ops.decode.batches import decode, ints, plan_for, random_batch
from tests.ops.decode.test_serving import assert_same_bits

pytestmark = pytest.mark.usefixtures("tier")


@pytest.fixture(autouse=True)
def _products_ignore_a_rows_place(monkeypatch):
    """As a GPU's do. The interpreter's come from BLAS, which sums a matrix's last rows in another order."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(np.float64) @ b).astype(dtype))


def batch_of(lengths, device, *, fp8=False, **shape):
    """Narrow rows keep the interpreter quick."""
    widths = {"dtype": torch.bfloat16} if device.type == "cuda" else {"latent": 32, "rope": 16}
    batch = random_batch(lengths, device, **widths | shape)
    if fp8:
        batch["kv_cache"] = batch["kv_cache"].to(torch.float8_e4m3fn)
    return batch


def last_request(batch, tokens):
    own = {name: batch[name][-1:] for name in ("block_table", "seq_lens")}
    return batch | own | {"q": batch["q"][-tokens:], "cu_seqlens_q": None}


def tail(result, tokens):
    return [part[-tokens:] for part in result]


def replanned(batch, plan):
    offsets = batch.get("cu_seqlens_q")
    tokens = len(batch["q"]) // len(batch["seq_lens"]) if offsets is None else None
    plan.update(batch["seq_lens"], cu_seqlens_q=offsets, seqlen_q=tokens)
    return decode(batch, plan=plan)


def boundaries_inside(plan):
    return int((plan.state.boundaries[:, 2] > 0).sum())


@pytest.mark.parametrize(
    ("heads", "new_tokens", "fp8"),
    [
        (16, 1, False),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [(12, 4, False), (16, 2, False), (128, 1, False), (20, 9, False), (16, 1, True), (16, 4, True)]
        ),
    ],
)
def test_a_request_is_the_same_alone_among_others_and_beside_a_long_one(device, heads, new_tokens, fp8):
    on_gpu = device.type == "cuda"
    lengths = [131_072, *[1000] * 64, 9000] if on_gpu else [700, 70, 400]
    batch = batch_of(lengths, device, heads=heads, new_tokens=new_tokens, fp8=fp8)
    batch["sink"] = torch.randn(heads, device=device) + 6
    plan = plan_for(batch, batch_invariant=True)
    beside_long = decode(batch, plan=plan)
    assert_attention_close(*beside_long, *decode_reference(**batch))

    batch["seq_lens"][0] = 100
    among_short = replanned(batch, plan)
    assert_same_bits(tail(among_short, len(batch["q"]) - new_tokens), tail(beside_long, len(batch["q"]) - new_tokens))
    assert_same_bits(replanned(last_request(batch, new_tokens), plan), tail(beside_long, new_tokens))
    assert boundaries_inside(plan) >= plan.state.layout.workers // 2, "a lone request must be shared"


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("max_seqlen_q", [1, pytest.param(4, marks=pytest.mark.gpu)])
def test_a_work_item_is_the_same_combined_by_one_worker_or_shared(device, monkeypatch, max_seqlen_q, fp8):
    batch = batch_of([70_000, 1100, 5] if device.type == "cuda" else [1300, 5], device, fp8=fp8)
    plan = plan_for(batch, batch_invariant=True, max_seqlen_q=max_seqlen_q)
    shared = decode(batch, plan=plan)
    assert boundaries_inside(plan) > 0
    monkeypatch.setattr(invariant, "POOL_ROWS_PER_SM", 1)
    plan = plan_for(batch, batch_invariant=True, max_seqlen_q=max_seqlen_q)
    assert_same_bits(decode(batch, plan=plan), shared)
    assert boundaries_inside(plan) == 0


@pytest.mark.parametrize("length", [133, *(pytest.param(keys, marks=pytest.mark.gpu) for keys in (1029, 4101, 13_317))])
@pytest.mark.parametrize("heads", [16, pytest.param(20, marks=pytest.mark.gpu)])
def test_a_token_is_the_same_however_its_request_is_cut_into_steps(device, heads, length):
    """The new tokens straddle the edge of a split, or of a split group, and one has values far above the others'."""
    batch = batch_of([length], device, heads=heads, new_tokens=10)
    if device.type == "cuda":
        batch["kv_cache"][batch["block_table"][0, (length - 1) // 64], (length - 1) % 64] *= 2.0**30
    plan = plan_for(batch, batch_invariant=True)
    whole = decode(batch, plan=plan)
    for start, end in ((0, 1), (1, 4), (4, 5), (5, 9)) if device.type == "cuda" else ((4, 5),):
        step = batch | {"q": batch["q"][start:end], "seq_lens": ints([length - 10 + end], device)}
        assert_same_bits(replanned(step, plan), [part[start:end] for part in whole])


@pytest.mark.parametrize(
    ("heads", "shape"),
    [(16, {}), (5, {"dtype": torch.float16}), (20, {"latent": 256, "rope": 0}), (16, {"fp8": True}), (64, {})],
)
def test_the_hopper_tiles_give_equal_bits(device, tier, heads, shape):
    """The plugins rely on it. Large queries make the rows' maxima move often."""
    if tier != "hopper":
        pytest.skip("the portable tier's tiles differ")
    batch = batch_of([70_000, 9000, 1000, 130, 1], device, heads=heads, **shape)
    batch["q"] *= torch.logspace(-1, 1, heads, device=device)[:, None].to(batch["q"].dtype)
    batch["sink"] = torch.randn(heads, device=device) + 6
    narrowest, *wider = (decode(batch, batch_invariant=True, max_seqlen_q=tokens) for tokens in (1, 2, 4, 8192))
    assert_attention_close(*narrowest, *decode_reference(**batch))
    for result in wider:
        assert_same_bits(result, narrowest)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_with_one_split_a_prompt_is_the_same_whole_and_in_chunks(device, fp8):
    """Large queries make the rows' maxima move in different tiles."""
    batch = batch_of([3000], device, new_tokens=40, fp8=fp8)
    batch["q"] *= 6
    plan = plan_for(batch, num_splits=1)
    whole = decode(batch, plan=plan)
    for start, end in ((0, 1), (1, 6), (6, 39), (39, 40)):
        step = batch | {"q": batch["q"][start:end], "seq_lens": ints([2960 + end], device)}
        assert_same_bits(replanned(step, plan), [part[start:end] for part in whole])


def test_the_hopper_tiles_give_equal_bits_in_fp8_arithmetic(device, tier):
    if tier != "hopper":
        pytest.skip("the portable tier's tiles differ")
    batch = batch_of([70_000, 9000, 1000, 130, 1], device, fp8=True) | {"fp8_arithmetic": True}
    batch["q"] = (batch["q"] * torch.logspace(-1, 1, 16, device=device)[:, None]).to(torch.float8_e4m3fn)
    narrowest, *wider = (decode(batch, batch_invariant=True, max_seqlen_q=tokens) for tokens in (1, 2, 4, 8192))
    for result in wider:
        assert_same_bits(result, narrowest)


def test_without_a_plan_the_tile_ignores_the_neighbours_queries(device):
    batch = batch_of([100, 0, 300], device, new_tokens=[5, 1, 1])
    among_others = mla_decode(**batch, batch_invariant=True)
    assert_attention_close(*among_others, *decode_reference(**batch))
    assert_same_bits(mla_decode(**last_request(batch, 1), batch_invariant=True), tail(among_others, 1))


@pytest.mark.parametrize(
    ("lengths", "tokens"),
    [
        ([3000, 1], 2),
        ([900, 500], 1),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in [([300, 300], 2), ([0, 0], 0)]),
    ],
)
def test_a_schedule_for_other_lengths_gives_the_same_bits(device, lengths, tokens):
    batch = batch_of([900, 500], device, new_tokens=2)
    plan = plan_for(batch, batch_invariant=True)
    fresh = decode(batch, plan=plan)
    plan.update(ints(lengths, device), seqlen_q=tokens)
    assert_same_bits(decode(batch, plan=plan), fresh)


def test_padding_empty_requests_and_table_rows_give_the_known_answers(device):
    batch = batch_of([700, 0, 260], device, new_tokens=[2, 3, 1], page_size=16)
    batch |= {"q": torch.cat([batch["q"], batch["q"][:2]]), "table_rows": ints([2, 1, 0], device), "causal": False}
    batch["block_table"] = batch["block_table"].flip(0)
    assert_attention_close(*decode(batch, batch_invariant=True), *decode_reference(**batch))


@pytest.mark.gpu
def test_a_full_pool_gives_the_same_bits(device):
    """On a Hopper GPU, fifty long requests fit the Hopper tier's pool and overflow the portable tier's."""
    alone = batch_of([70_000], device)
    many = alone | {"q": alone["q"].expand(50, -1, -1), "seq_lens": alone["seq_lens"].repeat(50)}
    many["table_rows"] = ints([0] * 50, device)
    for among, own in zip(decode(many, batch_invariant=True), decode(alone, batch_invariant=True), strict=True):
        assert torch.equal(among, own.expand_as(among))


@pytest.mark.gpu
def test_a_prompt_is_the_same_whole_and_in_chunks(device):
    batch = batch_of([3000], device, new_tokens=3000)
    plan = plan_for(batch, batch_invariant=True)
    whole = decode(batch, plan=plan)
    assert_attention_close(*tail(whole, 64), *decode_reference(**batch | {"q": batch["q"][-64:]}))
    for start, end in ((0, 1023), (1023, 1030), (1030, 2999), (2999, 3000)):
        step = batch | {"q": batch["q"][start:end], "seq_lens": ints([end], device)}
        assert_same_bits(replanned(step, plan), [part[start:end] for part in whole])


@pytest.mark.hopper
def test_no_worker_of_a_lone_request_gets_more_than_its_largest_split(device):
    plan = DecodePlan(max_requests=1, heads=16, device=device, batch_invariant=True)
    plan.update(ints([70_000], device))
    assert plan.state.boundaries[:, 2].diff().max() == 12 or plan.state.layout.workers < 132


@pytest.mark.parametrize(
    ("max_seqlen_q", "short_requests", "most_tiles"),
    [(1, 63, 32), *(pytest.param(*case, marks=pytest.mark.hopper) for case in [(1, 100, 40), (8192, 63, 40)])],
)
def test_no_worker_gets_two_splits_that_nearly_fill_a_share(
    device, monkeypatch, max_seqlen_q, short_requests, most_tiles
):
    """The long request ends in splits of 24 tiles, and an even share of 132 workers is 23 to 28."""
    monkeypatch.setattr(devices, "INTERPRETER", dataclasses.replace(devices.INTERPRETER, sm_count=132))
    lengths = ints([131_072, *[1024] * short_requests], device)
    plan = DecodePlan(max_requests=128, heads=16, max_seqlen_q=max_seqlen_q, device=device, batch_invariant=True)
    plan.update(lengths, seqlen_q=1)
    starts = torch.nn.functional.pad(lengths.cumsum(0) // 64, (1, 0))
    places = starts[plan.state.boundaries[:, 0].clamp(max=len(lengths))] + plan.state.boundaries[:, 2]
    assert places.diff().max() <= most_tiles or plan.state.layout.workers < 132


def test_scratch_does_not_grow_with_the_capacity(device):
    sizes = [
        DecodePlan(
            max_requests=count, heads=64, max_seqlen_q=count, device=device, batch_invariant=True
        ).workspace_bytes
        for count in (1, 32_768)
    ]
    assert sizes[0] == sizes[1] <= 258 * 2**20


def test_conflicting_settings_are_refused(device):
    batch = batch_of([10], device)
    with pytest.raises(ValueError, match="num_splits=1 was given with batch_invariant=True"):
        mla_decode(**batch, num_splits=1, batch_invariant=True)
    with pytest.raises(ValueError, match="plan was built with batch_invariant=False, but this call needs True"):
        mla_decode(**batch, plan=plan_for(batch), batch_invariant=True)
