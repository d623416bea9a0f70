"""Inputs for the prefill tests, and the check against the reference."""

from itertools import accumulate

import torch

from atom_backend import mla_prefill
from atom_backend.ops.prefill.args import joined
from atom_backend.ops.prefill.reference import prefill_reference
from tests.helpers.common import assert_attention_close, nans


def offsets(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def random_call(q_lengths, k_lengths, device, *, heads=2, kv_heads=None, dims=(192, 128), dtype=torch.float16):
    """Keyword arguments whose logits have a spread of 2, so that a few keys stand out."""
    like, keys, kv_heads = {"dtype": dtype, "device": device}, sum(k_lengths), kv_heads or heads
    return {
        "q": torch.randn(sum(q_lengths), heads, dims[0], **like),
        "k": torch.randn(keys, kv_heads, dims[0], **like),
        "v": torch.randn(keys, kv_heads, dims[1], **like),
        "cu_seqlens_q": offsets(q_lengths, device),
        "cu_seqlens_k": offsets(k_lengths, device),
        "scale": 2 * dims[0] ** -0.5,
    }


def in_parts(call, rope_dim, names="qk", *, shared=True):
    """As a layer has them: k's first part and v lie side by side, and k's rope part in wider rows of its own."""
    nope_dim, (keys, kv_heads, v_dim) = call["q"].shape[2] - rope_dim, call["v"].shape
    k_nope, v = torch.cat((call["k"][..., :nope_dim], call["v"]), dim=2).split([nope_dim, v_dim], dim=2)
    k_rope = torch.randn(keys, 1 if shared else kv_heads, 32 + rope_dim).to(v)[..., 32:]
    parts = {"q": tuple(each.clone() for each in call["q"].split([nope_dim, rope_dim], dim=2)), "k": (k_nope, k_rope)}
    return call | {"v": v} | {name: parts[name] for name in names}


def uniform_call(q_lengths, values, device, *, heads=2):
    """With q = 0 a row is the mean of the values that it sees. `values` has a list for each request."""
    call = random_call(q_lengths, [len(each) for each in values], device, heads=heads)
    call["q"].zero_()
    call["v"][:] = torch.tensor([value for each in values for value in each], device=device)[:, None, None]
    return call


def random_state(call, lse_near=5.0):
    """Some of its rows are empty, by either mark, and hold NaN."""
    q = call["q"]
    out = torch.randn(*q.shape[:2], call["v"].shape[2], dtype=q.dtype, device=q.device)
    lse = lse_near + torch.randn(q.shape[:2], device=q.device)
    mark = torch.randint(10, lse.shape, device=q.device)
    lse[mark == 0], lse[mark == 1], out[mark < 2] = -torch.inf, torch.inf, torch.nan
    return out, lse


def prefill_into_nans(**call):
    q = joined(call["q"])
    call.setdefault("out", nans(*q.shape[:2], call["v"].shape[2], dtype=q.dtype, device=q.device))
    call.setdefault("out_lse", nans(*q.shape[:2], dtype=torch.float32, device=q.device))
    return mla_prefill(**call)


def check_against_reference(call, **kernel_options):
    want = prefill_reference(**call)  # first, because the kernel may write over the state
    got = prefill_into_nans(**call, **kernel_options)
    assert_attention_close(*got, *want)
    return got
