"""`merge_states` against values worked out on paper, and against the reference."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from atom_backend import merge_states
from atom_backend.ops.merge.reference import merge_reference
from tests.helpers.common import assert_attention_close, nans
from tests.ops.merge.layouts import LAYOUTS, laid_out

INF, NAN = math.inf, math.nan
pytestmark = pytest.mark.usefixtures("tier")


def side(value, lse, device):
    return torch.full((3, 2, 128), value, dtype=torch.float16, device=device), torch.full((3, 2), lse, device=device)


def random_sides(tokens, heads, head_dim, dtype, device):
    """About a fifth of the rows of each side are empty, by either mark, and hold NaN."""
    sides = []
    for _ in range(2):
        out, lse = torch.randn(tokens, heads, head_dim, device=device), 3 * torch.randn(tokens, heads, device=device)
        mark = torch.randint(10, lse.shape, device=device)
        lse[mark == 0], lse[mark == 1], out[mark < 2] = -INF, INF, NAN
        sides += [out.to(dtype), lse]
    return sides


def merge_into_nans(out_a, lse_a, out_b, lse_b, **options):
    out = nans(*out_a.shape, dtype=out_a.dtype, device=out_a.device)
    out_lse = nans(*lse_a.shape, dtype=torch.float32, device=out_a.device)
    return merge_states(out_a, lse_a, out_b, lse_b, out=out, out_lse=out_lse, **options)


@pytest.mark.parametrize("merge", [merge_into_nans, merge_reference])
@pytest.mark.parametrize(
    ("a", "b", "want"),
    [
        pytest.param((1.0, 0.0), (5.0, math.log(3)), (4, math.log(4)), id="natural log"),
        pytest.param((NAN, -INF), (NAN, -INF), (0, -INF), id="both empty"),
        pytest.param((0.0, -INF), (5.0, 0.0), (5, 0), id="the merge of two empty sides is empty"),
        pytest.param((NAN, INF), (5.0, 0.0), (5, 0), id="+inf is empty too"),
        pytest.param((NAN, INF), (NAN, -INF), (0, -INF), id="both marks"),
        pytest.param((1.0, 500.0), (5.0, 500.0), (3, 500 + math.log(2)), id="no overflow"),
        pytest.param((1.0, -500.0), (5.0, -500.0), (3, -500 + math.log(2)), id="no underflow"),
    ],
)
def test_known_values_in_either_order(device, merge, a, b, want):
    for first, second in ((a, b), (b, a)):
        out, lse = merge(*side(*first, device), *side(*second, device))
        torch.testing.assert_close(out, torch.full_like(out, want[0]))
        torch.testing.assert_close(lse, torch.full_like(lse, want[1]))


@pytest.mark.parametrize("heads", [1, 5, 12, 16])
@pytest.mark.parametrize("tokens", [1, 2, 17, 130, 1027, pytest.param(4099, marks=pytest.mark.gpu)])
def test_sizes_and_tokens_with_context(device, tokens, heads):
    sides = random_sides(tokens, heads, 128, torch.float16, device)
    for count in (None, 0, 1, tokens // 2, tokens):
        want = merge_reference(*sides, tokens_with_context=count)
        assert_attention_close(*merge_into_nans(*sides, tokens_with_context=count), *want)


def test_rows_without_context_are_copies_of_side_b(device):
    out_a, lse_a = nans(9, 5, 128, dtype=torch.float16, device=device), nans(9, 5, dtype=torch.float32, device=device)
    out_a[:4], lse_a[:4] = 1, 0
    out_b, lse_b = torch.randn_like(out_a), torch.randn_like(lse_a)
    out, lse = merge_into_nans(out_a, lse_a, out_b, lse_b, tokens_with_context=4)
    assert torch.equal(out[4:], out_b[4:])
    assert torch.equal(lse[4:], lse_b[4:])
    assert not torch.equal(out[3], out_b[3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("head_dim", [128, 192, 256, 512, 20])
def test_head_sizes_and_dtypes(device, head_dim, dtype):
    sides = random_sides(37, 5, head_dim, dtype, device)
    assert_attention_close(*merge_states(*sides), *merge_reference(*sides))


def test_unequal_strides_give_the_bits_of_contiguous_copies(device):
    out_a, lse_a, wide, lse_b = random_sides(33, 12, 192, torch.float16, device)
    out_a, out_b = out_a[..., :128].contiguous(), wide[..., :128]
    got = merge_states(out_a, lse_a, out_b, laid_out(lse_b, "transposed"))
    want = merge_states(out_a, lse_a, out_b.contiguous(), lse_b)
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("layout", ["contiguous", "unaligned"])
@pytest.mark.parametrize(("out_side", "lse_side"), [(0, 1), (2, 3), (0, 3)])
@pytest.mark.parametrize("head_dim", [128, 512])
def test_outputs_may_alias_inputs(device, head_dim, out_side, lse_side, layout):
    tokens = 4099 if device.type == "cuda" else 70  # a race needs many blocks to show
    sides = [laid_out(tensor, layout) for tensor in random_sides(tokens, 12, head_dim, torch.float16, device)]
    want = merge_states(*sides)
    out, lse = merge_states(*sides, out=sides[out_side], out_lse=sides[lse_side])
    assert out is sides[out_side]
    assert lse is sides[lse_side]
    assert all(map(torch.equal, (out, lse), want))


def test_without_lse(device):
    sides = random_sides(9, 5, 128, torch.float16, device)
    out, lse = merge_states(*sides, return_lse=False)
    assert lse is None
    assert torch.equal(out, merge_states(*sides)[0])


def test_no_tokens(device):
    out, lse = merge_states(*random_sides(0, 5, 128, torch.float16, device))
    assert (out.shape, lse.shape) == ((0, 5, 128), (0, 5))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("head_dim", [128, 192, 512])
def test_fp8_output_holds_the_result_over_the_scale(device, head_dim, on_device):
    sides = random_sides(19, 5, head_dim, torch.bfloat16, device)
    out, lse = merge_states(*sides, out_scale=torch.tensor([0.03], device=device) if on_device else 0.03)
    want_out, want_lse = merge_reference(*sides)
    assert out.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(out.double(), want_out / 0.03, rtol=1.001 * 2**-4, atol=2**-10)  # half a step
    torch.testing.assert_close(lse.double(), want_lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_output_rounds_every_float16_as_torch_does_and_saturates(device, fp8):
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.float16).view(-1, 1, 128)
    lse = torch.zeros(len(values), 1, device=device)
    out = torch.empty_like(values, dtype=fp8)
    merge_states(values, lse, values, lse, tokens_with_context=0, out_scale=1.0, out=out)
    largest = torch.finfo(fp8).max
    want = values.cpu().float().clamp(-largest, largest).to(fp8)
    torch.testing.assert_close(out.cpu().float(), want.float(), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    tokens=st.integers(1, 90),
    heads=st.integers(1, 20),
    head_dim=st.sampled_from([128, 192, 512]),
    layouts=st.lists(st.sampled_from(LAYOUTS), min_size=6, max_size=6),
    context_share=st.floats(0, 1),
    seed=st.integers(0, 2**16),
)
def test_any_shape_and_strides(device, tokens, heads, head_dim, layouts, context_share, seed):
    torch.manual_seed(seed)
    sides = random_sides(tokens, heads, head_dim, torch.float16, device)
    tensors = [*sides, torch.full_like(sides[0], NAN), torch.full_like(sides[1], NAN)]
    *sides, out, out_lse = map(laid_out, tensors, layouts)
    count = round(context_share * tokens)
    merge_states(*sides, tokens_with_context=count, out=out, out_lse=out_lse)
    assert_attention_close(out, out_lse, *merge_reference(*sides, tokens_with_context=count))
    for view in (out, out_lse):
        storage = torch.empty(0, dtype=view.dtype, device=device).set_(view.untyped_storage())
        assert int((~storage.isnan()).sum()) == view.numel(), "something outside the view was written"


@pytest.mark.gpu
def test_offsets_past_32_bits(device):
    memory = torch.empty(2**31 + 2**12, dtype=torch.float16, device=device)
    out_a, out_b, out = (memory.as_strided((3, 1, 128), (2**30, 128, 1), 128 * place) for place in range(3))
    out_a[:], out_b[:], out[:] = 1, 5, NAN
    lse = torch.zeros(3, 1, device=device)
    merge_states(out_a, lse, out_b, lse, out=out)
    assert (out == 3).all()


@pytest.mark.gpu
def test_a_chain_in_a_graph_sees_each_earlier_result(device):
    """Each launch may start before the one before it ends, and must still read what that one wrote."""
    parts = [random_sides(2048, 12, 128, torch.bfloat16, device)[:2] for _ in range(8)]
    want = parts[0]
    for part in parts[1:]:
        want = merge_states(*want, *part)
        torch.cuda.synchronize()
    out, lse = (torch.empty_like(tensor) for tensor in parts[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out.copy_(parts[0][0]), lse.copy_(parts[0][1])
        for part in parts[1:]:
            merge_states(out, lse, *part, out=out, out_lse=lse)
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, (out, lse), want))
