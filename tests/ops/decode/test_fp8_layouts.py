"""Hopper copies fp8 keys in pairs, by TMA or by a gather. Wherever they lie, the result has the same bits."""

import pytest
import torch

from atom_backend.ops.decode.hopper.launch import _cache_maps
from atom_backend.runtime import devices
from tests.ops.decode.batches import assert_matches_reference, decode, plan_for, random_batch
from tests.ops.decode.forests import bundles_of, forest, sharing_plan

BF16, FP8, NAN_BYTE = torch.bfloat16, torch.float8_e4m3fn, 0x7F
LENGTHS = [1, 63, 64, 65, 127, 130, 641]  # after an odd one, the pair's other key holds NaN
LAYOUTS = {
    "padded pages": {"page_gap": 48},
    "pages across layers": {"layers": 3},
    "gaps between slots": {"slot_gap": 16},
    "base off a line": {"start": 16},
}
MODES = {"narrow": (1, {}), "wide": (4, {}), "invariant": (4, {"batch_invariant": True})}


def fp8_batch(lengths, device, **shape):
    batch = random_batch(lengths, device, dtype=BF16, **shape)
    return batch | {"kv_cache": batch["kv_cache"].to(FP8)}


def strides_of(page_size, width, *, slot_gap=0, page_gap=0, layers=1):
    return layers * page_size * (width + slot_gap) + page_gap, width + slot_gap, 1


def laid_out(batch, *, start=0, **gaps):
    """Moves the cache into memory that otherwise holds NaN."""
    cache = batch["kv_cache"].view(torch.uint8)
    strides = strides_of(*cache.shape[1:], **gaps)
    memory = cache.new_full((start + len(cache) * strides[0],), NAN_BYTE)
    return batch | {"kv_cache": memory.as_strided(cache.shape, strides, start).copy_(cache).view(FP8)}


def assert_same_bits(batch, other, **settings):
    for got, want in zip(decode(other, **settings), decode(batch, **settings), strict=True):
        assert torch.equal(got, want)


@pytest.mark.parametrize("page_size", [16, 32, 48, 64, 128, 256])
def test_only_gaps_between_slots_keep_tma_from_whole_pages(page_size):
    def has_maps(**gaps):
        with devices.building_for(devices.H100):
            return bool(_cache_maps(0, 0, (9, page_size, 576), strides_of(page_size, 576, **gaps), True, 512, True))

    assert has_maps() and has_maps(page_gap=48) and has_maps(layers=61)
    assert has_maps(page_gap=576 - 576 * page_size)  # SGLang's, in which a page starts at every slot
    assert not has_maps(slot_gap=16)


@pytest.mark.hopper
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("page_size", [1, 3, 16, 17, 48, 256])
def test_pages_and_gaps(device, page_size, mode):
    new_tokens, settings = MODES[mode]
    batch = fp8_batch(LENGTHS, device, page_size=page_size, new_tokens=new_tokens)
    assert_matches_reference(batch, **settings)
    for layout in LAYOUTS.values():
        assert_same_bits(batch, laid_out(batch, **layout), **settings)


@pytest.mark.hopper
@pytest.mark.parametrize(("latent", "rope", "new_tokens"), [(256, 64, 4), (256, 0, 1), (512, 0, 4)])
def test_other_widths(device, latent, rope, new_tokens):
    batch = fp8_batch(LENGTHS, device, latent=latent, rope=rope, page_size=16, new_tokens=new_tokens)
    assert_matches_reference(batch, num_splits=1)
    for layout in LAYOUTS.values():
        assert_same_bits(batch, laid_out(batch, **layout), num_splits=1)


@pytest.mark.hopper
@pytest.mark.parametrize("first_slot", [0, 1])
def test_a_page_starts_at_every_slot(device, first_slot):
    """As in SGLang. After an odd first slot, the count of slots is odd and pairs start within a line."""
    batch = fp8_batch(LENGTHS, device, new_tokens=4)
    pages = batch["kv_cache"].view(torch.uint8)
    slots = torch.cat([pages[0, :first_slot], pages.flatten(0, 1)])
    cache = slots.as_strided((len(slots) - 63, 64, 576), (576, 576, 1)).view(FP8)
    assert_same_bits(batch, batch | {"kv_cache": cache, "block_table": 64 * batch["block_table"] + first_slot})


@pytest.mark.hopper
def test_bundles(device):
    paths = [[("prefix", 512), (request, length)] for request, length in enumerate(LENGTHS)]
    batch = forest(paths, device, page_size=16, dtype=BF16, kv_dtype=FP8, latent=512)
    plan = sharing_plan(batch)
    assert bundles_of(plan, len(paths))
    assert_matches_reference(batch, plan=plan)
    for layout in LAYOUTS.values():
        assert_same_bits(batch, laid_out(batch, **layout), plan=plan)


@pytest.mark.hopper
@pytest.mark.parametrize("new_tokens", [1, 4])
@pytest.mark.parametrize("page_size", [1, 16])
def test_pages_outside_the_cache_read_as_zeros(device, page_size, new_tokens):
    """The length passes the table's end too. Each warp looks up its own 16 keys of a full tile."""
    batch = fp8_batch([320], device, page_size=page_size, new_tokens=new_tokens)
    table, pages = batch["block_table"][:, :-1], len(batch["kv_cache"])
    batch["kv_cache"].view(torch.uint8)[0] = 0
    wild = table.clone()
    for key, page in {0: -1, 80: pages, 160: 2**31 - 1, 240: -(2**31), 256: 2**26}.items():
        table[0, key // page_size], wild[0, key // page_size] = 0, page
    too_long = {"block_table": wild, "seq_lens": batch["seq_lens"] + 2**30}
    assert_same_bits(batch | {"block_table": table}, batch | too_long, plan=plan_for(batch, num_splits=1))


@pytest.mark.hopper
def test_pages_beyond_4_gib(device):
    batch = fp8_batch([64 * 8 + 33], device, new_tokens=4)  # TMA brings one of the last two of ten pages, at least
    cache = batch["kv_cache"].view(torch.uint8)
    spread = torch.empty_strided(cache.shape, (2**29, 576, 1), dtype=torch.uint8, device=device).copy_(cache)
    assert_same_bits(batch, batch | {"kv_cache": spread.view(FP8)})
