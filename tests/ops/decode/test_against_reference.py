"""Random inputs, against the float64 reference."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from atom_backend import mla_decode
from atom_backend.ops.decode.reference import decode_reference
from tests.helpers.common import assert_attention_close, nans
from tests.ops.decode.batches import assert_matches_reference, assert_near_in_fp8, decode, ints, plan_for, random_batch

pytestmark = pytest.mark.usefixtures("tier")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("new_tokens", [1, 2, 4, [3, 0, 9]])
def test_dtypes_and_row_tiles(device, dtype, new_tokens):
    assert_matches_reference(random_batch([700, 64, 130], device, new_tokens=new_tokens, dtype=dtype))


@pytest.mark.parametrize("heads", [1, 4, 8, 12, 20, 96, 128, 320])
def test_head_counts(device, heads):
    assert_matches_reference(random_batch([200, 65], device, heads=heads, new_tokens=2))


@pytest.mark.parametrize("page_size", [1, 16, 24, 64, 480])
@pytest.mark.parametrize(("latent", "rope"), [(512, 64), (512, 0), (256, 64)])
def test_pages_and_widths(device, page_size, latent, rope):
    assert_matches_reference(random_batch([600, 63], device, latent=latent, rope=rope, page_size=page_size))


@pytest.mark.parametrize("q_is_fp8", [False, True])
@pytest.mark.parametrize("new_tokens", [1, 4])
def test_fp8_cache(device, q_is_fp8, new_tokens):
    batch = random_batch([500, 70], device, new_tokens=new_tokens)
    batch |= {"kv_cache": (batch["kv_cache"] * 20).to(torch.float8_e4m3fn), "kv_scale": 0.05}
    if q_is_fp8:
        batch |= {"q": (batch["q"] * 8).to(torch.float8_e4m3fn), "q_scale": torch.tensor([0.125], device=device)}
    assert_matches_reference(batch)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("latent", "rope", "page_size", "new_tokens"),
    [(512, 64, 64, 1), (512, 64, 1, 2), (512, 64, 16, 4), (512, 0, 64, 8), (256, 64, 48, 1)],
)
def test_fp8_cache_round_the_stages(device, dtype, latent, rope, page_size, new_tokens):
    """A block gets long runs and runs of one tile. The queries are beyond float16's range if they can be."""
    shape = {"latent": latent, "rope": rope, "page_size": page_size, "new_tokens": new_tokens}
    batch = random_batch([70_000, *range(0, 130), *[64] * 700], device, dtype=dtype, **shape)
    size = 2.0**20 if dtype == torch.bfloat16 else 1.0
    batch |= {"q": batch["q"] * size, "q_scale": 1 / size, "sink": torch.randn(16, device=device)}
    assert_matches_reference(batch | {"kv_cache": (batch["kv_cache"] * 64).to(torch.float8_e4m3fn), "kv_scale": 2**-6})


@pytest.mark.gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("latent", "rope", "new_tokens"), [(512, 64, 1), (512, 64, 2), (512, 64, 8), (256, 0, 4)])
def test_fp8_arithmetic(device, latent, rope, new_tokens, batch_invariant):
    batch = random_batch([70_000, *range(0, 130)], device, latent=latent, rope=rope, new_tokens=new_tokens)
    assert_near_in_fp8(batch, batch_invariant=batch_invariant)


@pytest.mark.gpu
@pytest.mark.parametrize(("new_tokens", "causal"), [(3, True), (4, False), (70, True)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_wide_fp8_tiles_in_which_one_row_moves_its_max(device, dtype, new_tokens, causal):
    """Runs of usual tiles lie between those in which a key stands out for one head, by more or less than the headroom.

    The lengths put the diagonal on either side of a tile's end. Only bfloat16 takes long chunks.
    """
    batch = random_batch([1024, 1025, 1026, 1027, 1087], device, new_tokens=new_tokens, page_size=1088, dtype=dtype)
    batch["q"][..., 512:528] = 8 * torch.eye(16, device=device)
    for head in range(16):
        batch["kv_cache"][1:, 100 + 59 * head, 512 + head] = 4 * (head + 1)
    batch |= {"kv_cache": batch["kv_cache"].to(torch.float8_e4m3fn), "causal": causal}
    assert_matches_reference(batch, num_splits=2)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize("large_token", [None, 0, 2, 3])
def test_wide_fp8_blocks_that_take_several_splits(device, page_size, large_token):
    """In a block's first split, each of three warpgroups converts some tokens' queries, and may find one too large."""
    lengths = [4 + 61 * request % 331 for request in range(300)]
    batch = random_batch(lengths, device, new_tokens=4, page_size=page_size, dtype=torch.bfloat16)
    batch["kv_cache"][..., 77] = 0
    if large_token is not None:
        batch["q"][large_token::8, 5, 77] = 1e6
    assert_matches_reference(batch | {"kv_cache": batch["kv_cache"].to(torch.float8_e4m3fn)})


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128, 320])
def test_extends_of_many_row_groups(device, heads):
    assert_matches_reference(random_batch([3000, 41, 900], device, heads=heads, new_tokens=[203, 41, 6]))


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize(("requests", "new_tokens"), [(8, 20), (14, 21), (7, 108)])
def test_stretches_that_are_entered_past_their_start(device, requests, new_tokens, page_size):
    """A worker's stretch is a third, two thirds or one and a half work items. Then the plan serves other batches."""
    batch = random_batch([12_000] * requests, device, new_tokens=new_tokens, page_size=page_size)
    batch["sink"] = 9 + torch.randn(16, device=device)
    plan = plan_for(batch, max_seqlen_q=200)
    assert (plan.state.boundaries[:, 6] != plan.state.boundaries[:, 2]).any()
    assert_matches_reference(batch, plan=plan)
    assert_matches_reference(batch | {"seq_lens": torch.randint_like(batch["seq_lens"], 12_000)}, plan=plan)
    for tokens in (1, new_tokens + 9):
        q = torch.randn(requests * tokens, 16, 576, device=device).half()
        assert_matches_reference(batch | {"q": q}, plan=plan)


@pytest.mark.parametrize("slope", [-0.05, 0.002, 0.05])
def test_logits_that_keep_rising_or_falling(device, slope):
    batch = random_batch([1000], device, new_tokens=3, page_size=1000)
    batch["kv_cache"][1, :, 512] = torch.arange(1000) * slope / batch["scale"] / 8
    batch["q"][..., 512] = 8
    assert_matches_reference(batch, num_splits=2)


def test_narrowed_views(device):
    batch = random_batch([150, 100], device, heads=64, new_tokens=2)
    wide_table = torch.cat([batch["block_table"]] * 2, dim=1)
    layers = torch.stack([torch.full_like(batch["kv_cache"], torch.nan), batch["kv_cache"]], dim=1)
    views = {"q": batch["q"][:, 8:16], "block_table": wide_table[:, :3], "kv_cache": layers[:, 1]}
    copies = {name: view.contiguous() for name, view in views.items()}
    for from_views, from_copies in zip(decode(batch | views), decode(batch | copies), strict=True):
        assert torch.equal(from_views, from_copies)


def test_query_as_a_pair_and_transposed_outputs(device):
    batch = random_batch([300, 20], device, new_tokens=3)
    latent = batch["q"][..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    rope = torch.cat([torch.full_like(batch["q"][..., :128], torch.nan), batch["q"][..., 512:]], dim=2)[..., 128:]
    out = nans(16, 6, 512, dtype=torch.float16, device=device).transpose(0, 1)
    lse = nans(16, 6, dtype=torch.float32, device=device).T
    returned = mla_decode(**batch | {"q": (latent, rope)}, out=out, out_lse=lse)
    assert returned[0] is out and returned[1] is lse
    assert_attention_close(out, lse, *decode_reference(**batch))


@pytest.mark.parametrize("name", ["q", "kv_cache", "block_table", "out"])
@pytest.mark.parametrize("columns", [slice(1, None), slice(None, None, 2)], ids=["unaligned", "strided"])
def test_general_layouts(device, name, columns):
    batch = random_batch([300, 20], device)
    want = decode_reference(**batch)
    batch["out"] = nans(2, 16, 512, dtype=torch.float16, device=device)
    *outer, width = batch[name].shape
    batch[name] = batch[name].new_zeros(*outer, 2 * width)[..., columns][..., :width].copy_(batch[name])
    assert_attention_close(*mla_decode(**batch), *want)


def test_without_lse(device):
    batch = random_batch([300, 20], device)
    out, lse = mla_decode(**batch, return_lse=False)
    assert lse is None
    assert torch.equal(out, mla_decode(**batch)[0])


def test_no_requests(device):
    batch = random_batch([5], device) | {"seq_lens": ints([], device)}
    assert mla_decode(**batch | {"q": batch["q"][:0]})[0].shape == (0, 16, 512)
    out, lse = mla_decode(**batch, cu_seqlens_q=ints([0], device))
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("num_splits", [None, 3])
def test_plan_made_for_another_batch(device, num_splits):
    planned = random_batch([900, 3, 400], device, new_tokens=[9, 1, 20])
    plan = plan_for(planned, max_requests=4, num_splits=num_splits)
    for lengths, new_tokens in (([70, 500, 0, 200], [1, 20, 2, 5]), ([1200], [11])):
        assert_matches_reference(random_batch(lengths, device, new_tokens=new_tokens), plan=plan)


def test_forced_splits_planned_for_more_than_max_tokens(device):
    batch = random_batch([300, 300], device)
    plan = plan_for(batch, max_seqlen_q=20, max_tokens=2, num_splits=2)
    plan.update(batch["seq_lens"])
    assert_matches_reference(batch, plan=plan)


@pytest.mark.parametrize("planned_tokens", [[0, 1], [0, 0]])
def test_plan_in_which_the_first_request_was_idle(device, planned_tokens):
    plan = plan_for(random_batch([70, 5], device, new_tokens=planned_tokens))
    assert_matches_reference(random_batch([70, 5], device, new_tokens=[1, 1]), plan=plan)


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    requests=st.lists(st.tuples(st.integers(0, 700), st.integers(0, 6)), min_size=1, max_size=9),
    heads=st.sampled_from([1, 5, 16, 40]),
    page_size=st.sampled_from([1, 3, 16, 64, 128]),
    causal=st.booleans(),
    has_sink=st.booleans(),
    num_splits=st.sampled_from([None, None, 1, 3]),
)
def test_any_batch(device, requests, heads, page_size, causal, has_sink, num_splits):
    lengths, new_tokens = map(list, zip(*requests, strict=True))
    batch = random_batch(lengths, device, heads=heads, new_tokens=new_tokens, page_size=page_size) | {"causal": causal}
    if has_sink:
        batch["sink"] = 7 + torch.randn(heads, device=device)  # near the LSE, where it matters most
    assert_matches_reference(batch, num_splits=num_splits)


@pytest.mark.gpu
@pytest.mark.parametrize("new_tokens", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "lengths",
    [[20_000], [1024] * 40, [16_000] + [300] * 63, list(range(0, 400, 1)), [448] * 263],
    ids=["one", "even", "skew", "many", "two whole requests an SM"],
)
def test_batches_that_fill_a_gpu(device, lengths, new_tokens):
    assert_matches_reference(random_batch(lengths, device, new_tokens=new_tokens, dtype=torch.bfloat16))
