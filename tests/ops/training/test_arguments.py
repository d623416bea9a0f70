"""Wrong arguments get an error that names them."""

import pytest
import torch

from atom_backend.ops.training.operators import attend, attend_backward
from tests.ops.training.cases import batched_call, differentiate, packed_call

SINK_BY_REQUEST = r"sink has shape \[2, 4\]; expected \[4\]"
WRONG_ANYWHERE = [
    (lambda c: {"sink": c["sink"].expand(2, 4)}, ValueError, SINK_BY_REQUEST),
    (lambda c: {"sink": c["sink"][:2]}, ValueError, r"sink has shape \[2\]; expected \[4\]"),
    (lambda c: {"sink": c["sink"].double()}, TypeError, "sink has dtype torch.float64"),
    (lambda c: {"sink": c["sink"].to("meta")}, ValueError, "sink is on meta"),
    (lambda c: {"q": c["q"].double()}, TypeError, "q has dtype torch.float64"),
    (lambda c: {"k": c["k"].float()}, TypeError, "k has dtype torch.float32; supported: torch.float16"),
    (lambda c: {"q": c["q"][..., :3, :]}, ValueError, "k has 2 heads; supported: the divisors of q's 3"),
    (lambda c: {name: c[name][..., :0] for name in "qk"}, ValueError, "q's head size is 0; supported: 1 to 256"),
    (lambda c: {"v": c["v"][..., :20]}, ValueError, "v's head size is 20; supported: multiples of 8"),
    (lambda c: {"scale": 0}, ValueError, "scale is 0.0; it must be positive"),
]
WRONG_IN_A_BATCH = [
    (lambda c: {"q": c["q"][0]}, ValueError, r"q has shape \[3, 4, 64\]; add a batch dimension, or pass cu_seqlens_q"),
    (lambda c: {"k": c["k"][:1]}, ValueError, r"k has shape \[1, 5, 2, 64\]; expected \[2, keys, kv_heads, 64\]"),
    (lambda c: {"v": c["v"][:, :4]}, ValueError, r"v has shape \[2, 4, 2, 64\]; expected \[2, 5, 2, v_dim\]"),
]
WRONG_WHEN_PACKED = [
    (lambda c: {"q": c["q"][None]}, ValueError, r"q has shape \[1, 6, 4, 64\]; expected \[tokens, heads, qk_dim\]"),
    (lambda c: {"cu_seqlens_k": None}, ValueError, "cu_seqlens_k is None; pass both"),
    (lambda c: {"cu_seqlens_q": [0, 3, 6]}, TypeError, "cu_seqlens_q must be a tensor"),
    (lambda c: {"cu_seqlens_q": c["cu_seqlens_q"].long()}, TypeError, "cu_seqlens_q has dtype torch.int64"),
    (lambda c: {"cu_seqlens_k": c["cu_seqlens_k"][:2]}, ValueError, r"cu_seqlens_k has shape \[2\]; expected \[3\]"),
]


@pytest.mark.parametrize(("change", "error", "message"), WRONG_ANYWHERE + WRONG_IN_A_BATCH)
def test_wrong_argument_in_a_batch(device, change, error, message):
    call = batched_call(2, 3, 5, device)
    with pytest.raises(error, match=message):
        differentiate(call | change(call))


@pytest.mark.parametrize(("change", "error", "message"), WRONG_ANYWHERE + WRONG_WHEN_PACKED)
def test_wrong_argument_when_packed(device, change, error, message):
    call = packed_call([3, 3], [5, 5], device)
    with pytest.raises(error, match=message):
        differentiate(call | change(call))


def test_both_operators_refuse_a_sink_for_each_request(device):
    call = packed_call([3, 3], [5, 5], device) | {"causal": True}
    call["sink"], grad_out = call["sink"].expand(2, 4), call.pop("grad_out")
    with pytest.raises(ValueError, match=SINK_BY_REQUEST):
        attend(**call)
    with pytest.raises(ValueError, match=SINK_BY_REQUEST):
        attend_backward(grad_out, grad_out, torch.zeros(4, 6, device=device), **call)
