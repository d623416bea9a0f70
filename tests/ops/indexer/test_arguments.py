"""Wrong arguments are refused by name, before anything is written."""

import pytest
import torch

from atom_backend import index_topk
from tests.ops.indexer.batches import FP8
from tests.ops.topk.cases import POISON


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape).to(dtype)


NO_QUERIES = {"q": zeros(0, 16, 128, dtype=FP8), "weights": zeros(0, 16, dtype=torch.float32)}


def arguments(device, **change):
    inputs = {"q": zeros(4, 16, 128, dtype=FP8), "weights": zeros(4, 16, dtype=torch.float32), "lengths": zeros(4)}
    inputs |= {"k_cache": zeros(3, 64, 132, dtype=torch.uint8), "block_table": zeros(2, 3), "k": 2}
    inputs |= {"out": zeros(4, 2) + POISON} | change
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(4, 16, 128, dtype=torch.bfloat16)}, TypeError, "q has dtype torch.bfloat16; supported"),
        ({"q": zeros(4, 16, 64, dtype=FP8)}, ValueError, r"expected \[tokens, heads, 128\]"),
        ({"q": zeros(4, 129, 128, dtype=FP8)}, ValueError, "q's head count is 129; supported: 1 to 128"),
        ({"weights": zeros(4, 16, 1, dtype=torch.float32)}, ValueError, r"weights has shape \[4, 16, 1\]"),
        ({"k_cache": zeros(3, 64, 68, dtype=torch.uint8)}, ValueError, r"k_cache has shape \[3, 64, 68\]"),
        ({"k_cache": zeros(64, 3, 132, dtype=torch.uint8).transpose(0, 1)}, ValueError, "each page must be contiguous"),
        ({"block_table": zeros(2, 3, dtype=torch.int64)}, TypeError, "block_table has dtype"),
        ({"block_table": zeros(3, 3)}, ValueError, "4 tokens, which 3 requests cannot share equally"),
        ({"block_table": zeros(2, 2**19 + 1)}, ValueError, "is 33554496; supported: 0 to 33554432"),
        ({"lengths": zeros(2)}, ValueError, r"lengths has shape \[2\]; expected \[4\]"),
        ({"q_rows": zeros(4, dtype=torch.int64)}, TypeError, "q_rows has dtype torch.int64"),
        ({"q_rows": zeros(6)}, ValueError, r"lengths has shape \[4\]; expected \[6\]"),
        ({"q_rows": zeros(4)} | NO_QUERIES, ValueError, "q's row count is 0"),
        ({"k": 4097}, ValueError, "k is 4097; supported: 1 to 4096"),
        ({"cu_seqlens_q": zeros(4)}, ValueError, "block_table has 2 rows; without table_rows it needs one for each"),
        ({"cu_seqlens_q": zeros(4), "table_rows": zeros(2)}, ValueError, r"cu_seqlens_q has shape \[4\]"),
        ({"max_seqlen_q": 1}, ValueError, "max_seqlen_q is 1; supported: 2 to"),
        ({"max_length": -1}, ValueError, "max_length is -1"),
        ({"page_size": 4}, ValueError, "page_size was given without page_table"),
        ({"page_table": zeros(2, 2)}, ValueError, "page_table was given without page_size"),
        ({"page_table": zeros(1, 2), "page_size": 4}, ValueError, r"page_table has shape \[1, 2\]"),
        ({"raw_out": zeros(4, 3)}, ValueError, r"raw_out has shape \[4, 3\]"),
        ({"scores_out": zeros(4, 2)}, TypeError, "scores_out has dtype"),
        ({"workspace": zeros(100, dtype=torch.uint8)}, ValueError, "workspace has 100 bytes .* may see 192 keys needs"),
    ],
)
def test_refused(device, change, error, message):
    call = arguments(device, **change)
    with pytest.raises(error, match=message):
        index_topk(**call)
    assert (call["out"] == POISON).all()


def test_one_buffer_cannot_be_two_outputs(device):
    call = arguments(device)
    with pytest.raises(ValueError, match="are the same memory"):
        index_topk(**call, scores_out=call["out"].view(torch.float32))
