"""Results that are derived on paper."""

import math

import pytest
import torch

from tests.ops.training.cases import assert_same_bits, batched_call, differentiate, packed_call

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")


def assert_all(tensor, value):
    torch.testing.assert_close(tensor, torch.full_like(tensor, value), rtol=2e-3, atol=1e-6)


def test_three_hundred_keys_of_value_four(device):
    """Each key weighs 1/400 and the sink 1/4, so the output is 3. Only one column of the output has a gradient."""
    call = batched_call(2, 5, 300, device, heads=2, kv_heads=1) | {"causal": False, "scale": 1.0}
    call["q"].zero_()[..., 0], call["k"].zero_()[..., 1], call["grad_out"].zero_()[..., 0] = 1, 2, 1
    call["v"].fill_(4)
    call["sink"].fill_(math.log(100))
    got = differentiate(call)
    assert_all(got["out"], 3)
    assert_all(got["sink"], 2 * 5 * -3 / 4)  # requests x rows x -weight x output
    assert_all(got["v"][..., 0], 2 * 5 / 400)  # heads x rows x weight
    assert_all(got["k"][..., 0], 2 * 5 * (4 - 3) / 400)
    assert_all(got["q"][..., 1], 300 * 2 * (4 - 3) / 400)


def test_the_mask_is_aligned_at_the_end(device):
    """Of four rows over two keys, two see nothing. The third weighs one key by 1/2, the last both by 1/3."""
    call = packed_call([4], [2], device, heads=1, kv_heads=1)
    for name, value in {"q": 0, "v": 1, "grad_out": 1, "sink": 0}.items():
        call[name].fill_(value)
    got = differentiate(call)
    assert got["out"][:, 0, 0].tolist() == pytest.approx([0, 0, 1 / 2, 2 / 3], rel=1e-3)
    assert got["v"][:, 0, 0].tolist() == pytest.approx([1 / 2 + 1 / 3, 1 / 3], rel=1e-3)
    assert_all(got["sink"], -64 * (1 / 2 * 1 / 2 + 1 / 3 * 2 / 3))


@pytest.mark.parametrize("sink", [-math.inf, 200.0, math.inf])
def test_extreme_sinks(device, sink):
    call = packed_call([9], [6], device, heads=1, kv_heads=1)
    got = differentiate(call | {"sink": torch.tensor([sink], device=device)})
    assert got.pop("sink").item() == 0
    if sink < 0:
        assert_same_bits(got, differentiate(call | {"sink": None}))
    else:
        assert not any(each.any() for each in got.values())


def test_rows_of_no_request_may_hold_nan(device):
    call = packed_call([3, 9, 2], [1, 12, 4], device, heads=1, kv_heads=1)
    call |= {name: call[name][1:3] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    want = differentiate(call)
    for name, (start, end) in {"q": (3, 12), "grad_out": (3, 12), "k": (1, 13), "v": (1, 13)}.items():
        call[name][:start] = call[name][end:] = torch.nan
        result = want["out" if name == "grad_out" else name]
        assert result[start:end].any() and not result[:start].any() and not result[end:].any()
    assert_same_bits(differentiate(call), want)


@pytest.mark.parametrize(("batch", "rows", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(device, tier, batch, rows, keys):
    call = batched_call(batch, rows, keys, device, heads=1, kv_heads=1, dims=(128, 128))
    got = differentiate(call)
    assert got["out"].shape == call["grad_out"].shape
    assert not any(each.any() for each in got.values())
