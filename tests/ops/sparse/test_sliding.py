"""With `sliding`, neighbouring tokens read the keys that they have in common once, and any indices stay right."""

import pytest
import torch

from tests.ops.sparse.batches import assert_matches_reference, cache_of, ints, random_batch, run

pytestmark = pytest.mark.hopper

WINDOW, RATIO = 128, 16
# The positions of a batch's tokens: prompts from their start and after a prefix, and decodes.
POSITIONS = [*range(301), 7, 900, 901, 40, *range(1000, 1296)]


def sliding_batch(name, device, heads, backwards=False):
    """A window, and every compressed key so far, through shuffled slots. Slot 0 holds NaN, and no token picks it."""
    batch = random_batch(name, device, tokens=len(POSITIONS), heads=heads, k=1, ragged=False)
    positions, width = ints(POSITIONS, device)[:, None], batch["q"].shape[2]
    keys = torch.randn(2, 1400, width, device=device)
    keys[:, 0] = torch.nan
    slots, places = torch.randperm(1399, device=device).int() + 1, torch.arange(WINDOW + 5, device=device)
    lengths, counts = (positions + 1).clamp(max=WINDOW), (positions + 1) // RATIO
    window = positions - places if backwards else positions + 1 - lengths + places
    batch["kv_cache"] = cache_of(keys[0].view(-1, 8, width), name)
    batch["indices"], batch["lengths"] = slots[window % 1399].where(places < lengths, 0), lengths[:, 0].contiguous()
    compressed = slots[places].where(places < counts, 0)
    return batch | {"extra": (cache_of(keys[1].view(-1, 2, width), name), compressed, counts[:, 0].contiguous())}


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(("name", "heads"), [("v4", 8), ("v4", 16), ("v4", 32), ("bf16", 12), ("v4", 3), ("v4", 64)])
def test_windows_match_the_reference(device, name, heads, backwards):
    batch = sliding_batch(name, device, heads, backwards)
    assert_matches_reference(batch, sliding=True)
    assert_matches_reference(batch | {"extra": None, "sink": None}, sliding=True, workspace=None)
    assert all(map(torch.equal, run(batch, sliding=True), run(batch, sliding=True)))


@pytest.mark.parametrize("tokens", [260, 290])
def test_a_prefill_matches_the_reference_on_both_sides_of_a_full_round_of_teams(device, tokens):
    """On 132 SMs the first works in teams, and the second token by token over a copy."""
    batch = random_batch("v4", device, tokens=tokens, heads=32, k=128, extra_k=256)
    assert_matches_reference(batch, prefill=True, sliding=True, workspace=None)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_team_lays_its_common_keys_down_once(device, backwards):
    batch = sliding_batch("v4", device, 16, backwards)
    workspace = torch.zeros(8 << 20, dtype=torch.uint8, device=device)
    run(batch, sliding=True, workspace=workspace)
    line_ends = workspace.view(torch.int32).view(-1, 2, 8, 2)[:, :, -1, 1]  # [team, cache]
    assert line_ends[0].tolist() == [4, 0]
    assert line_ends[50].tolist() == [WINDOW + 3, 204 // RATIO]


def test_windows_that_differ_in_one_pick_or_have_holes(device):
    batch = sliding_batch("v4", device, 16)
    batch["indices"][200::3, 77] = 5
    batch["indices"][batch["indices"] % 11 == 3] = -1
    batch["extra"][1][400::5, 1] = 2**31 - 1
    assert_matches_reference(batch, sliding=True)


@pytest.mark.parametrize("name", ["v4", "v32", "fp16"])
def test_picks_that_do_not_slide_are_still_right(device, name):
    assert_matches_reference(random_batch(name, device, tokens=1001, k=70, extra_k=100), sliding=True)
