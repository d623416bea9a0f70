"""Outputs and gradients against float64 autograd."""

import pytest
import torch

from atom_backend.ops.training import operators
from tests.ops.merge.layouts import LAYOUTS, laid_out
from tests.ops.training.cases import assert_accurate, assert_same_bits, batched_call, differentiate, packed_call

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Requests over several tiles, without queries, without keys, without either, and with rows that the mask hides.
Q_LENGTHS, K_LENGTHS = [131, 0, 5, 0, 70, 1], [150, 9, 0, 0, 30, 3]


def on_gpu(value):
    """The interpreter is slow, and other tests give it this value."""
    return pytest.param(value, marks=pytest.mark.gpu)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dims", [on_gpu((64, 64)), on_gpu((128, 128)), (192, 128)], ids=str)
def test_packed(device, tier, dims, dtype):
    assert_accurate(packed_call(Q_LENGTHS, K_LENGTHS, device, heads=2, kv_heads=1, dims=dims, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_batched(device, tier, causal, dtype):
    call = batched_call(2, 37, 37 if causal else 70, device, dims=(128, 128), dtype=dtype)
    assert_accurate(call | {"causal": causal, "scale": None})


@pytest.mark.parametrize("causal", [True, False])
def test_without_a_sink(device, causal):
    assert_accurate(packed_call(Q_LENGTHS, K_LENGTHS, device, heads=1, kv_heads=1) | {"sink": None, "causal": causal})


@pytest.mark.parametrize("dims", [(40, 24), (256, 256)], ids=str)
def test_other_head_sizes(device, dims):
    assert_accurate(packed_call([40, 3], [35, 20], device, heads=1, kv_heads=1, dims=dims))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_sinks_gradient_does_not_inherit_the_outputs_rounding(device, tier, dtype):
    call = packed_call([60, 9], [60, 20], device, heads=2, dims=(128, 128), dtype=dtype)
    in_float32 = differentiate(call, dtype=torch.float32)["sink"]
    torch.testing.assert_close(differentiate(call)["sink"], in_float32, rtol=1e-4, atol=1e-4)


def test_any_strides(device):
    call = packed_call([19], [23], device, heads=2)
    want = differentiate(call)
    for layout in LAYOUTS[1:]:
        got = differentiate(call | {name: laid_out(call[name], layout) for name in ("q", "k", "v", "grad_out")})
        torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)


def test_expanded_views(device):
    call = packed_call([19], [23], device, heads=2)
    assert_accurate(call | {name: call[name][:, :1].expand(-1, 2, -1) for name in ("q", "k", "grad_out")})


def test_offsets_that_fall_or_leave_the_tensors(device):
    offsets = {"cu_seqlens_q": [-3, 8, 3, 20, 99], "cu_seqlens_k": [0, 12, 5, 25, 99]}
    call = packed_call([24], [30], device, heads=1, kv_heads=1)
    assert_accurate(call | {name: torch.tensor(each, device=device).int() for name, each in offsets.items()})


def dropped(run, arguments):
    return 0 * run(*arguments)[3]


def negated(run, arguments):
    return -run(*arguments)[3]


def from_the_first_request(run, arguments):
    *tensors, starts_q, starts_k, scale, causal = arguments
    return run(*tensors, starts_q[:2], starts_k[:2], scale, causal)[3]


def from_an_lse_without_the_sink(run, arguments):
    grad_out, out, _, q, k, v, sink, *rest = arguments
    return run(grad_out, out, operators.attend(q, k, v, None, *rest)[1], q, k, v, sink, *rest)[3]


@pytest.mark.parametrize("dtype", [torch.float32, on_gpu(torch.bfloat16)], ids=str)
@pytest.mark.parametrize("fault", [dropped, negated, from_the_first_request, from_an_lse_without_the_sink])
def test_a_planted_fault_in_the_sinks_gradient_is_caught(device, monkeypatch, fault, dtype):
    run = operators.run_backward
    monkeypatch.setattr(operators, "run_backward", lambda *arguments: (*run(*arguments)[:3], fault(run, arguments)))
    with pytest.raises(AssertionError, match=r"^sink is wrong"):
        assert_accurate(batched_call(2, 20, 20, device, heads=1, kv_heads=1, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128)], ids=str)
def test_long_requests_are_accurate_and_repeatable(device, tier, dims, causal):
    q_lengths, k_lengths = [2500, 0, 129, 700, *range(300)], [2500, 77, 3000, 128, *range(300)]
    call = packed_call(q_lengths, k_lengths, device, heads=6, kv_heads=3, dims=dims, dtype=torch.bfloat16)
    call["causal"] = causal
    first = differentiate(call)
    assert_accurate(call, first)
    for _ in range(10):
        assert_same_bits(differentiate(call), first)


@pytest.mark.gpu
def test_memory_is_linear_in_the_length(device):
    call = batched_call(1, 65_536, 65_536, device, dims=(128, 128), dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = differentiate(call)
    assert torch.cuda.max_memory_allocated() - before < 1.25 * sum(each.nbytes for each in results.values())


@pytest.mark.gpu
def test_rows_beyond_two_to_the_31_elements(device):
    call = packed_call([70], [70], device, dims=(128, 128), dtype=torch.bfloat16)
    spread = torch.empty(70, 2**25, dtype=torch.bfloat16, device=device)[:, :1024].unflatten(1, (8, 128))
    views = {name: view.copy_(call[name]) for name, view in zip("qkv", spread.split([4, 2, 2], dim=1), strict=True)}
    assert_same_bits(differentiate(call | views), differentiate(call))
