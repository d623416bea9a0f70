"""Wrong arguments are named, before any launch."""

import pytest
import torch

from atom_backend import DecodePlan, mla_decode
from tests.helpers.common import nans
from tests.ops.decode.batches import ints, plan_for, random_batch

WRONG_CALLS = [
    (lambda b: {"q": b["q"].bfloat16()}, TypeError, "q has dtype torch.bfloat16; supported: torch.float16"),
    (lambda b: {"q": b["q"][..., :512]}, ValueError, r"q has shape \[4, 16, 512\]; expected \[tokens, heads, 576\]"),
    (lambda b: {"q": (b["q"],)}, ValueError, "q has 1 parts"),
    (lambda b: {"q": (b["q"][..., :512], b["q"][:2, :, 512:])}, ValueError, r"q\[1\] has shape \[2, 16, 64\]"),
    (lambda b: {"q": b["q"][:3]}, ValueError, "3 tokens, which 2 requests cannot share equally"),
    (lambda b: {"kv_cache": b["kv_cache"][0]}, ValueError, r"kv_cache has shape \[64, 576\]"),
    (lambda b: {"kv_cache": b["kv_cache"].to(torch.float8_e5m2)}, TypeError, "kv_cache has dtype torch.float8_e5m2"),
    (lambda b: {"kv_lora_rank": 500}, ValueError, "kv_lora_rank is 500; supported: 32, 64, 128, 256, 512"),
    (lambda b: {"kv_lora_rank": 512.0}, TypeError, "kv_lora_rank must be an integer, not float"),
    (lambda b: {"kv_lora_rank": 256}, ValueError, "width of 576 less kv_lora_rank is 320"),
    (lambda b: {"block_table": b["block_table"].long()}, TypeError, "block_table has dtype torch.int64"),
    (lambda b: {"block_table": b["block_table"][:1]}, ValueError, "block_table has 1 rows"),
    (lambda b: {"seq_lens": [70, 5]}, TypeError, "seq_lens must be a tensor, not list"),
    (lambda b: {"seq_lens": b["seq_lens"].to("meta")}, ValueError, "seq_lens is on meta"),
    (lambda b: {"table_rows": b["seq_lens"][:1]}, ValueError, r"table_rows has shape \[1\]; expected \[2\]"),
    (lambda b: {"cu_seqlens_q": b["seq_lens"]}, ValueError, r"cu_seqlens_q has shape \[2\]; expected \[3\]"),
    (lambda b: {"max_seqlen_q": 1}, ValueError, "max_seqlen_q is 1; supported: 2 to"),
    (lambda b: {"scale": float("nan")}, ValueError, "scale is nan"),
    (lambda b: {"kv_scale": b["q"][0, 0, :2].float()}, ValueError, r"kv_scale has shape \[2\]"),
    (lambda b: {"sink": b["q"][:2, :, 0].float()}, ValueError, r"sink has shape \[2, 16\]; expected \[16\]"),
    (lambda b: {"num_splits": 0}, ValueError, "num_splits is 0; supported: 1 to"),
    (lambda b: {"out_lse": b["q"][..., 0].float(), "return_lse": False}, ValueError, "out_lse was given"),
    (lambda b: {"plan": "auto"}, TypeError, "plan must be a DecodePlan, not str"),
    (lambda b: {"plan": plan_for(b), "num_splits": 2}, ValueError, "num_splits=None, but this call needs 2"),
    (lambda b: {"plan": plan_for(b | {"q": b["q"][:, :8]})}, ValueError, "heads=8, but this call needs 16"),
    (lambda b: {"plan": plan_for(b | {"q": b["q"][:2]})}, ValueError, "max_seqlen_q=1, but this call needs 2"),
    (lambda b: {"plan": plan_for(b | {"seq_lens": b["seq_lens"][:1]})}, ValueError, "max_requests=1, but this call"),
]


@pytest.mark.parametrize(("change", "error", "message"), WRONG_CALLS)
def test_wrong_call(device, change, error, message):
    batch = random_batch([70, 5], device, new_tokens=2)
    out = nans(4, 16, 512, dtype=torch.float16, device=device)
    with pytest.raises(error, match=message):
        mla_decode(**batch | change(batch), out=out)
    assert out.isnan().all()


def test_plan_that_was_never_updated(device):
    plan = DecodePlan(max_requests=1, heads=16, device=device, kv_dtype=torch.float16)
    with pytest.raises(ValueError, match=r"call plan\.update"):
        mla_decode(**random_batch([5], device), plan=plan)


def test_update_beyond_the_capacity(device):
    plan = DecodePlan(max_requests=2, heads=16, device=device, max_seqlen_q=4)
    with pytest.raises(ValueError, match=r"len\(seq_lens\) is 3; supported: 0 to 2"):
        plan.update(ints([1, 2, 3], device))
    with pytest.raises(ValueError, match="seqlen_q is 5; supported: 0 to 4"):
        plan.update(ints([9], device), seqlen_q=5)
    with pytest.raises(ValueError, match="seqlen_q=1 was given with cu_seqlens_q"):
        plan.update(ints([9], device), seqlen_q=1, cu_seqlens_q=ints([0, 1], device))


def test_workspace_too_small(device):
    def allocate(size):
        return torch.empty(size - 1, dtype=torch.uint8, device=device)

    with pytest.raises(ValueError, match=r"allocate_workspace's result has \d+ bytes; it needs \d+"):
        DecodePlan(max_requests=1, heads=16, device=device, allocate_workspace=allocate)


def test_unknown_tier(device, monkeypatch):
    monkeypatch.setenv("ATOM_KERNELS", "fast")
    with pytest.raises(ValueError, match="ATOM_KERNELS is 'fast'"):
        mla_decode(**random_batch([5], device))
