"""A score's bits depend only on its query and key."""

import torch

from atom_backend.ops.indexer.reference import unpack_keys
from atom_backend.ops.indexer.workspace import row_bytes
from tests.ops.indexer.batches import FP8, paged, picks_and_scores, random_batch
from tests.ops.topk.cases import ints


def noisy_batch(contexts, new_tokens, device, **options):
    return random_batch(contexts, new_tokens, device, heads=64, draw=torch.randn, **options)


def sizes(device):
    """The keys and the new tokens of the request that is watched."""
    return (3000, 300) if device.type == "cuda" else (200, 4)


def tokens_of(batch, tokens):
    return batch | {name: batch[name][tokens] for name in ("q", "weights", "lengths")}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_neighbours_chunks_and_slabs_change_no_bit(device, tier):
    keys, new = sizes(device)
    batch = noisy_batch([3 * keys, keys, 9], [1, new, 2], device)
    together = picks_and_scores(batch)
    for tokens in slice(1, 2), slice(new - 2, new + 1), slice(1, new + 1):
        alone = tokens_of(batch, tokens) | {"cu_seqlens_q": None, "table_rows": ints([1], device)}
        assert_same(picks_and_scores(alone, max_length=keys), tuple(each[tokens] for each in together))
    room = 3 * row_bytes(batch["block_table"].shape[1] * 64, batch["k"])
    assert_same(picks_and_scores(batch, workspace=torch.empty(room, dtype=torch.uint8, device=device)), together)


def test_a_key_scores_the_same_at_any_position(device, tier):
    """As when ranks each hold a share of the keys."""
    keys, _ = sizes(device)
    batch = noisy_batch([keys], [1], device, k=keys)
    codes, scales = (each.flatten(0, 1).cpu() for each in unpack_keys(batch["k_cache"][batch["block_table"][0]], FP8))
    share = torch.arange(1, keys, 3)
    own = paged([(codes.float()[share], scales[share])], device) | {"lengths": ints([len(share)], device)}
    assert_same(picks_and_scores(batch | own)[1][0, : len(share)], picks_and_scores(batch)[1][0, share])


def test_what_a_workspace_held_before_changes_nothing(device, tier):
    keys, _ = sizes(device)
    long, short = noisy_batch([3 * keys], [1], device), noisy_batch([20], [2], device)
    workspace = torch.full((1 << 20,), 127, dtype=torch.uint8, device=device)
    for batch in long, short, long:
        assert_same(picks_and_scores(batch, workspace=workspace), picks_and_scores(batch))
