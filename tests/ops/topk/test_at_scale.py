"""Sizes, graphs and streams that need a GPU."""

import pytest
import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.reference import topk_reference
from tests.ops.topk.cases import assert_matches_reference, hard_rows, ints

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("tier")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("k", [1, 2048, 4096])
def test_rows_of_a_million(device, dtype, k):
    scores = hard_rows(2**20, k, device).to(dtype)
    for batch in (scores, *scores.split(4)):
        assert_matches_reference(batch, ints([2**20] * len(batch), device), k)


@pytest.mark.parametrize("rows", [1, 7, 8, 16, 33, 66, 67, 132, 133, 264, 265, 1000])
@pytest.mark.parametrize("k", [512, 2048])
def test_ragged_batches(device, rows, k):
    for width in (2048, 4096, 50_000):
        kinds = hard_rows(width, k, device)
        scores = kinds[torch.randint(len(kinds), (rows,))]
        lengths = torch.randint(-9, width + 9, (rows,), dtype=torch.int32, device=device)
        lengths[0] = width
        assert_matches_reference(scores, lengths, k)
        assert_matches_reference(scores, lengths, k, row_starts=torch.randint_like(lengths, 20))


def test_more_rows_than_a_grid_has_in_its_second_dimension(device):
    assert_matches_reference(torch.randn(70_000, 100, device=device), ints([100] * 70_000, device), 9)


def test_rows_beyond_32_bit_offsets(device):
    scores = torch.empty(2049, 2**20, device=device)
    scores[:, :5000].normal_()
    lengths = ints([5000] * 2049, device)
    assert torch.equal(topk_transform(scores, lengths, 512), topk_reference(scores[:, :5000], lengths, 512))


@pytest.mark.parametrize("rows", [3, 300])
def test_a_graph_follows_the_lengths(device, rows):
    scores, lengths = torch.randn(rows, 70_000, device=device).relu(), ints([1] * rows, device)
    out, graph = topk_transform(scores, lengths, 512), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        topk_transform(scores, lengths, 512, out=out)
    for length in (70_000, 600, 0, 20_000, 69_999):
        lengths.fill_(length)
        graph.replay()
        assert torch.equal(out, topk_reference(scores, lengths, 512))


@pytest.mark.parametrize("rows", [7, 600])
def test_repeats_are_identical_beside_a_busy_stream(device, rows):
    scores, lengths = (torch.randn(rows, 70_000, device=device) * 8).round(), ints([70_000] * rows, device)
    want, matrix = topk_reference(scores, lengths, 2048), torch.randn(4096, 4096, device=device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            matrix @ matrix
    results = [topk_transform(scores, lengths, 2048) for _ in range(20)]
    torch.cuda.synchronize()
    assert all(torch.equal(result, want) for result in results)
