"""Wrong arguments get an error that names them, before anything is written."""

import math

import pytest
import torch

from atom_backend import mla_prefill
from tests.ops.prefill.cases import random_call


def lse(call):
    return torch.zeros(4, 4, device=call["q"].device)


def cut(whole, nope_dim=128, heads=4):
    return whole[..., :nope_dim], whole[:, :heads, nope_dim:]


WRONG = [
    (lambda c: {"q": 1.0}, TypeError, "q must be a tensor"),
    (lambda c: {"q": [c["q"]]}, ValueError, r"q has 1 parts; expected one tensor or the pair \(nope, rope\)"),
    (lambda c: {"k": (c["k"], None)}, TypeError, r"k\[1\] must be a tensor"),
    (lambda c: {"k": cut(c["k"], heads=2)}, ValueError, r"k\[1\] has shape \[6, 2, 64\]; expected \[6, 4, rope"),
    (lambda c: {"q": cut(c["q"], heads=1)}, ValueError, r"q\[1\] has shape \[4, 1, 64\]; expected \[4, 4, rope"),
    (lambda c: {"k": (c["k"], c["k"].float())}, TypeError, r"k\[1\] has dtype torch.float32"),
    (lambda c: {"k": cut(c["k"][..., :160])}, ValueError, "k's parts have 128 and 32 columns; expected q's 192"),
    (lambda c: {"q": cut(c["q"]), "k": cut(c["k"], 160)}, ValueError, r"k\[1\] has 32 columns; expected 64"),
    (lambda c: {"q": c["q"][None]}, ValueError, r"q has shape \[1, 4, 4, 192\]"),
    (lambda c: {"q": c["q"].to(torch.float8_e4m3fn)}, TypeError, "q has dtype torch.float8_e4m3fn"),
    (lambda c: {"k": c["k"].bfloat16()}, TypeError, "k has dtype torch.bfloat16"),
    (lambda c: {"k": c["k"][..., :128]}, ValueError, r"k has shape \[6, 4, 128\]; expected \[keys, kv_heads, 192\]"),
    (lambda c: {"k": c["k"].to("meta")}, ValueError, "k is on meta"),
    (lambda c: {"v": c["v"][:5]}, ValueError, r"v has shape \[5, 4, 128\]"),
    (lambda c: {name: c[name][:, :3] for name in "kv"}, ValueError, "k has 3 heads; supported: the divisors of q's 4"),
    (lambda c: {name: c[name][:, :0] for name in "kv"}, ValueError, "k has 0 heads"),
    (lambda c: {name: c[name].repeat(1, 1, 3) for name in "qk"}, ValueError, "q's head size is 576"),
    (lambda c: {"v": c["v"].repeat(1, 1, 4)}, ValueError, "v's head size is 512; supported: 1 to 256"),
    (lambda c: {"cu_seqlens_q": c["cu_seqlens_q"].long()}, TypeError, "cu_seqlens_q has dtype torch.int64"),
    (lambda c: {"cu_seqlens_q": c["cu_seqlens_q"][:0]}, ValueError, "length of cu_seqlens_q is 0"),
    (lambda c: {"cu_seqlens_q": c["cu_seqlens_q"][::2]}, ValueError, "cu_seqlens_q has stride 2"),
    (lambda c: {"cu_seqlens_k": c["cu_seqlens_k"][:2]}, ValueError, r"cu_seqlens_k has shape \[2\]; expected \[3\]"),
    (lambda c: {"scale": None}, TypeError, "scale must be a number"),
    (lambda c: {"scale": math.nan}, ValueError, "scale is nan"),
    (lambda c: {"scale": -1}, ValueError, "scale is -1.0; it must be positive"),
    (lambda c: {"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
    (lambda c: {"sink": lse(c)[:2]}, ValueError, r"sink has shape \[2, 4\]; expected \[4\]"),
    (lambda c: {"state": c["out"]}, TypeError, r"state must be the pair \(out, lse\)"),
    (lambda c: {"state": (c["out"], None)}, TypeError, r"state\[1\] must be a tensor"),
    (lambda c: {"state": (c["out"][:2], lse(c))}, ValueError, r"state\[0\] has shape \[2, 4, 128\]"),
    (lambda c: {"state": (c["out"].transpose(0, 1), lse(c))}, ValueError, "out .* starts where state"),
    (lambda c: {"state": (c["out"], own := lse(c)), "out_lse": own.T}, ValueError, "out_lse .* starts where state"),
    (lambda c: {"state": (c["out"], lse(c)), "state_tokens": 5}, ValueError, "state_tokens is 5; supported: 0 to 4"),
    (lambda c: {"state_tokens": 2}, ValueError, "there is no state"),
    (lambda c: {"out": c["q"]}, ValueError, r"out has shape \[4, 4, 192\]"),
    (lambda c: {"out_lse": lse(c).half()}, TypeError, "out_lse has dtype torch.float16"),
    (lambda c: {"out_lse": lse(c), "return_lse": False}, ValueError, "return_lse=False"),
]


@pytest.mark.parametrize(("change", "error", "message"), WRONG, ids=[case[2] for case in WRONG])
def test_wrong_argument(device, change, error, message):
    call = random_call([1, 3], [2, 4], device, heads=4)
    call["out"] = torch.zeros_like(call["v"][:4])
    with pytest.raises(error, match=message):
        mla_prefill(**call | change(call))
    assert not call["out"].any()
