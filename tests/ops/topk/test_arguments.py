"""Wrong arguments are refused by name, before anything is written."""

import pytest
import torch

from atom_backend.ops.topk.api import topk_transform
from tests.ops.topk.cases import POISON


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": zeros(4, 8, dtype=torch.float16)}, TypeError, "scores has dtype torch.float16; supported"),
        ({"scores": zeros(8, dtype=torch.float32)}, ValueError, r"scores has shape \[8\]"),
        ({"lengths": [8] * 4}, TypeError, "lengths must be a tensor"),
        ({"lengths": zeros(4, dtype=torch.int64)}, TypeError, "lengths has dtype torch.int64"),
        ({"lengths": zeros(2)}, ValueError, r"lengths has shape \[2\]; expected \[4\]"),
        ({"k": 0}, ValueError, "k is 0; supported: 1 to 4096"),
        ({"k": 4097}, ValueError, "k is 4097; supported: 1 to 4096"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"row_starts": zeros(3)}, ValueError, "row_starts has shape"),
        ({"offsets": zeros(4, 1)}, ValueError, "offsets has shape"),
        ({"page_size": 4}, ValueError, "page_size was given without page_table"),
        ({"table_rows": zeros(4)}, ValueError, "table_rows was given without page_table"),
        ({"page_table": zeros(4, 2)}, ValueError, "page_table was given without page_size"),
        ({"page_table": zeros(4, 2), "page_size": 0}, ValueError, "page_size is 0"),
        ({"page_table": zeros(3, 2), "page_size": 4}, ValueError, "page_table has 3 rows"),
        ({"draft_rows": 3}, ValueError, "draft_rows is 3; it must divide the 4 rows"),
        ({"draft_rows": 2}, ValueError, r"lengths has shape \[4\]; expected \[2\]"),
        ({"compress_ratio": 0}, ValueError, "compress_ratio is 0"),
        ({"lengths_are_ends": zeros(4)}, TypeError, "lengths_are_ends must be True or False"),
        ({"starts_early": 1}, TypeError, "starts_early must be True or False"),
        ({"out": zeros(4, 3)}, ValueError, r"out has shape \[4, 3\]; expected \[4, 2\]"),
        ({"raw_out": zeros(4, 2, dtype=torch.int64)}, TypeError, "raw_out has dtype"),
    ],
)
def test_refused(device, change, error, message):
    out = torch.full((4, 2), POISON, dtype=torch.int32, device=device)
    arguments = {"scores": zeros(4, 8, dtype=torch.float32), "lengths": zeros(4), "k": 2, "out": out} | change
    arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    with pytest.raises(error, match=message):
        topk_transform(**arguments)
    assert (out == POISON).all()


def test_one_buffer_cannot_be_both_outputs(device):
    out = zeros(4, 2).to(device)
    with pytest.raises(ValueError, match="raw_out is the same memory as out"):
        topk_transform(torch.ones(4, 8, device=device), zeros(4).to(device), 2, out=out, raw_out=out)
