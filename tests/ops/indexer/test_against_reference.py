"""Every shape and layout gives the reference's picks and scores. Unused slots hold NaN throughout."""

import pytest
import torch

from atom_backend import index_topk
from atom_backend.ops.indexer.reference import indexer_reference, pack_keys, unpack_keys
from atom_backend.ops.indexer.workspace import row_bytes
from tests.helpers.selection import in_full
from tests.ops.indexer.batches import FP8, assert_matches_reference, picks_and_scores, random_batch
from tests.ops.topk.cases import ints


@pytest.mark.parametrize("heads", [16, 32, 64, 3, in_full(100), in_full(128)])
@pytest.mark.parametrize("keys_per_page", [64, 1, 24, 256])
def test_a_mixed_batch(device, tier, heads, keys_per_page):
    assert_matches_reference(random_batch([700, 9, 0, 65], [1, 0, 1, 2], device, heads, keys_per_page=keys_per_page))


@pytest.mark.parametrize("seqlen_q", [1, 3, in_full(2), in_full(4), in_full(6)])
def test_requests_share_the_tokens_equally_without_offsets(device, tier, seqlen_q):
    batch = random_batch([130, 64], [seqlen_q] * 2, device, heads=64)
    assert_matches_reference(batch | {"cu_seqlens_q": None})


@pytest.mark.parametrize("hint", [None, in_full(1)])
def test_a_prefill_longer_than_a_group_of_tokens(device, tier, hint):
    batch = random_batch([5, 80], [1, 35], device, heads=32, k=80)
    assert torch.equal(index_topk(**batch, max_seqlen_q=hint), indexer_reference(**batch))


def test_table_rows_page_table_and_raw_out(device, tier):
    batch = random_batch([100, 100, 100], [1, 2, 1], device)
    table = torch.randint(1000, (3, 40), dtype=torch.int32, device=device)
    batch |= {"table_rows": ints([2, 0, 3], device)}  # the last does not exist
    mapped, raw_out = batch | {"page_table": table, "page_size": 3}, torch.empty(32, 4, device=device).int().T
    assert_matches_reference(mapped)
    picks_and_scores(mapped, raw_out=raw_out)
    assert torch.equal(raw_out, indexer_reference(**batch)) and (raw_out[3] == -1).all()


def test_tokens_outside_every_request_pick_nothing(device, tier):
    batch = random_batch([50, 50], [2, 3], device) | {"cu_seqlens_q": ints([1, 2, 3], device)}
    assert (indexer_reference(**batch)[:, 0] >= 0).tolist() == [False, True, True, False, False]
    assert_matches_reference(batch)


def test_offsets_may_reach_beyond_a_slice_of_the_tokens(device, tier):
    """As when ranks divide a step's tokens among them."""
    batch = random_batch([50, 60, 70], [3, 1, 3], device)
    part = batch | {name: batch[name][2:5] for name in ("q", "weights", "lengths")}
    assert torch.equal(
        index_topk(**part | {"cu_seqlens_q": batch["cu_seqlens_q"] - 2}), indexer_reference(**batch)[2:5]
    )


def test_windows_stop_at_max_length(device, tier):
    assert_matches_reference(random_batch([200, 40], [1, 1], device) | {"max_length": 77})


@pytest.mark.parametrize("rows", [2, in_full(1), in_full(5)])
@pytest.mark.parametrize("ragged", [True, False])
def test_a_small_workspace_only_makes_more_slabs(device, tier, rows, ragged):
    batch = random_batch([100, 70], [3, 3], device) | ({} if ragged else {"cu_seqlens_q": None})
    workspace = torch.full((rows * row_bytes(192, 32),), 255, dtype=torch.uint8, device=device)
    assert_matches_reference(batch, workspace=workspace)


def test_strided_views(device, tier):
    batch = random_batch([150, 20], [1, 1], device, heads=32)
    pages = batch["k_cache"].new_zeros(len(batch["k_cache"]), 64 * 132 + 20)[:, 4:-16].unflatten(1, (64, 132))
    spaced = {name: batch[name].repeat_interleave(2, -1)[..., ::2] for name in ("weights", "block_table")}
    spaced["q"] = batch["q"].view(torch.uint8).repeat_interleave(2, -1)[..., ::2].view(FP8)
    assert_matches_reference(batch | spaced | {"k_cache": pages.copy_(batch["k_cache"])})


def test_a_page_stride_that_spans_other_layers(device, tier):
    batch = random_batch([150, 20], [1, 1], device, heads=64)
    assert_matches_reference(batch | {"k_cache": batch["k_cache"].repeat(1, 3, 1)[:, 64:128]})


def test_the_dialect_of_mi300(device, tier):
    batch, fnuz = random_batch([90], [2], device), torch.float8_e4m3fnuz
    codes, scales = unpack_keys(batch["k_cache"], FP8)
    assert_matches_reference(
        batch | {"q": batch["q"].float().to(fnuz), "k_cache": pack_keys(codes.float().to(fnuz), scales)}
    )


def test_nothing_to_score(device, tier):
    assert index_topk(**random_batch([], [], device)).shape == (0, 32)
    assert (index_topk(**random_batch([0], [2], device, spare_pages=0)) == -1).all()
    assert (index_topk(**random_batch([9], [2], device), max_length=0) == -1).all()
