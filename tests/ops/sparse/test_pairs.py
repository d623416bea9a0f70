"""A token's two tiles of heads, which run in one cluster and share their gather."""

import pytest
import torch

from tests.ops.sparse.batches import assert_matches_reference, random_batch, run

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize(
    ("cache", "heads", "width"), [("bf16", 65, 576), ("bf16", 128, 576), ("fp16", 96, 320), ("v32", 128, 576)]
)
def test_pairs_take_tokens_of_every_length(device, cache, heads, width):
    assert_matches_reference(random_batch(cache, device, tokens=530, heads=heads, width=width, k=512), prefill=True)


def test_a_pair_gives_the_bits_of_single_tiles(device):
    batch = random_batch("bf16", device, tokens=300, heads=128, k=1024) | {"sink": None}
    out, _ = run(batch, batch_invariant=True)
    for heads in slice(64), slice(64, None):
        assert torch.equal(out[:, heads], run(batch | {"q": batch["q"][:, heads]}, batch_invariant=True)[0])
