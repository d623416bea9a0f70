import pytest
import torch

from atom_backend import sparse_mla
from tests.helpers.common import new_builds
from tests.ops.sparse.batches import random_batch


def of_extra(batch, place, change):
    return {"extra": tuple(change(part) if index == place else part for index, part in enumerate(batch["extra"]))}


def shifted(cache):
    return cache.new_zeros(cache.numel() + 1)[1:].view(cache.shape)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda b: {"kv_format": "v4"}, ValueError, "kv_format is 'v4'; supported: plain, deepseek_v32, deepseek_v4"),
        (lambda b: {"kv_format": "plain"}, TypeError, "kv_cache has dtype torch.uint8"),
        (lambda b: {"kv_format": "deepseek_v32"}, ValueError, r"kv_cache has shape .*expected \[pages, page_size, 656"),
        (lambda b: {"kv_cache": b["kv_cache"][:, :0]}, ValueError, "kv_cache's page size is 0"),
        (lambda b: {"kv_cache": b["kv_cache"][:, ::2]}, ValueError, "each page of a deepseek_v4 cache must be contig"),
        (lambda b: {"kv_cache": shifted(b["kv_cache"])}, ValueError, "offset 1; .* multiples of 4 bytes"),
        (lambda b: {"kv_lora_rank": 256}, ValueError, "kv_lora_rank of a packed cache is 256; supported: 512"),
        (lambda b: {"kv_scale": 1.0}, ValueError, "a deepseek_v4 cache holds its own scales"),
        (lambda b: {"q": b["q"].half()}, TypeError, "q has dtype torch.float16"),
        (lambda b: {"q": b["q"][..., :448]}, ValueError, r"q has shape \[2, 4, 448\]; expected \[tokens, heads, 512\]"),
        (lambda b: {"indices": b["indices"].long()}, TypeError, "indices has dtype torch.int64"),
        (lambda b: {"indices": b["indices"][:, None]}, ValueError, r"indices has shape \[2, 1, 8\]; expected \[2, k\]"),
        (lambda b: {"lengths": b["lengths"][:1]}, ValueError, r"lengths has shape \[1\]; expected \[2\]"),
        (lambda b: {"extra": b["kv_cache"]}, TypeError, "extra must be the tuple"),
        (lambda b: {"extra": b["extra"][:2]}, ValueError, "extra has 2 parts"),
        (lambda b: of_extra(b, 0, torch.Tensor.half), TypeError, r"extra\[0\] has dtype torch.float16"),
        (lambda b: of_extra(b, 1, lambda part: part[:1]), ValueError, r"extra\[1\] has shape \[1, 8\]"),
        (lambda b: of_extra(b, 2, torch.Tensor.tolist), TypeError, r"extra\[2\] must be a tensor, not list"),
        (lambda b: {"sink": b["sink"].expand(2, 4)}, ValueError, "one logit for each query head"),
        (lambda b: {"scale": float("nan")}, ValueError, "scale is nan"),
        (lambda b: {"out": b["q"].float()}, TypeError, "out has dtype torch.float32"),
        (lambda b: {"workspace": b["kv_cache"][0, 0]}, ValueError, r"workspace has 584 bytes .* 4 heads need \d+"),
    ],
)
def test_wrong_arguments_are_named_before_any_launch(device, change, error, message):
    batch = random_batch("v4", device, heads=4, k=8, extra_k=8)
    with new_builds() as built, pytest.raises(error, match=message):
        sparse_mla(**batch | change(batch))
    assert built == []
