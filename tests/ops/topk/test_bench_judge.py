"""`bench topk` lets peers order picks and break ties as they like, and nothing more."""

import pytest
import torch

from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.topk import ANY_TIES, parse_topk


@pytest.mark.parametrize(
    ("picks", "ours_passes", "peer_passes"),
    [
        ([0, 1, 3], True, True),
        ([3, 1, 0], False, True),
        ([0, 2, 3], False, True),
        ([0, 0, 3], False, False),
        ([0, 3, 4], False, False),
        ([0, 3, -1], False, False),
        ([0, 3, 5], False, False),
    ],
)
def test_verdicts(device, picks, ours_passes, peer_passes):
    inputs = parse_topk("1x5 k3").build(RandomPool(device), 1)
    inputs.scores = [torch.tensor([[1.0, 1, 1, 2, 0]], device=device)]
    outputs = [torch.tensor([picks], dtype=torch.int32, device=device)]
    assert (inputs.judge(outputs, 1.0).passed, inputs.judge(outputs, ANY_TIES).passed) == (ours_passes, peer_passes)


@pytest.mark.parametrize("name", ["3x1 k1", "3x4127 k512", "3x10 k4 width64"])
def test_rows_of_any_length_are_aligned_for_the_peers(device, name):
    case = parse_topk(name)
    copies = case.build(RandomPool(device), 3).scores
    assert {row.data_ptr() % 16 for scores in copies for row in scores} == {0}
    assert not copies[0][:, : case.length].equal(copies[1][:, : case.length])
