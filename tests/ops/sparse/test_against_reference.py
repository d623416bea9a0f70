import pytest
import torch

from atom_backend import mla_decode, sparse_mla
from tests.helpers.common import assert_attention_close, nans
from tests.ops.sparse.batches import BF16, CACHES, FP16, assert_matches_reference, ints, random_batch, run

GPU = pytest.mark.gpu
HOPPER_VARIANTS = [
    (name, heads, width, dtype)
    for name, dtype in (("bf16", BF16), ("fp16", FP16), ("fp8", BF16), ("fp8", FP16), ("v32", BF16), ("v4", BF16))
    for heads in ((16, 32, 64) if name.endswith("16") else (8, 16, 32, 64))
    for width in ((256, 320, 512, 576) if CACHES[name][0] == "plain" else (CACHES[name][3],))
]


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_each_format_with_two_caches(device, tier, name, batch_invariant):
    assert_matches_reference(random_batch(name, device, k=100, extra_k=130), batch_invariant=batch_invariant)


@pytest.mark.parametrize(
    ("name", "heads", "page_size", "width"),
    [
        ("v4", 1, 256, 512),
        ("v4", 8, 2, 512),
        ("v32", 20, 1, 576),
        ("bf16", 12, 480, 512),
        ("fp16", 96, 16, 320),
        pytest.param("v4", 64, 64, 512, marks=GPU),
        pytest.param("v32", 128, 64, 576, marks=GPU),
        pytest.param("fp8", 200, 1, 512, marks=GPU),
    ],
)
def test_odd_geometry(device, tier, name, heads, page_size, width):
    assert_matches_reference(random_batch(name, device, heads=heads, page_size=page_size, width=width))


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "heads", "width", "dtype"), HOPPER_VARIANTS)
def test_every_hopper_variant(device, name, heads, width, dtype):
    batch = random_batch(name, device, heads=heads, width=width)
    assert_matches_reference(batch | {"q": batch["q"].to(dtype)}, batch_invariant=True)


@pytest.mark.hopper
@pytest.mark.parametrize("heads", [5, 16])
@pytest.mark.parametrize("name", ["fp8", "v32", "v4"])
def test_queries_far_outside_the_range_of_float16(device, name, heads):
    """Each head has its own size, which also changes from one token of an SM to its next."""
    batch = random_batch(name, device, tokens=300, heads=heads)
    sizes = torch.tensor([1, 0, 2**-3, 2**-30, 1, 2**-90], device=device)
    batch["q"] *= sizes[torch.randint(len(sizes), (300, heads, 1), device=device)]
    for power in 2.0**40, 1.0, 2.0**-40:
        assert_matches_reference(batch | {"q": batch["q"] * power, "scale": batch["scale"] / power})


@pytest.mark.parametrize("tokens", [0, 1, 7])
@pytest.mark.parametrize("k", [0, 1, 65])
def test_small_counts(device, tier, tokens, k):
    assert_matches_reference(random_batch("fp16", device, tokens=tokens, k=k, ragged=False))


@GPU
@pytest.mark.parametrize(
    ("name", "heads"), [("v4", 8), ("v32", 16), ("bf16", 16), ("v32", 32), ("v4", 64), ("bf16", 128)]
)
def test_every_way_of_sharing_the_device(device, tier, name, heads):
    for tokens in (1, 3, 9, 32, 50, 66, 67, 90, 132, 133, 150, 256, 700):
        assert_matches_reference(random_batch(name, device, tokens=tokens, heads=heads, k=128, extra_k=1100))


@pytest.mark.hopper
@pytest.mark.parametrize(("heads", "width"), [(16, 576), (16, 512), (32, 576), (32, 512), (64, 576), (64, 512)])
def test_short_tokens_start_at_every_place_in_the_rings_of_buffers(device, heads, width):
    """Each SM takes several tokens, of one to four tiles. The indices' width chooses the main loop."""
    batch = random_batch("bf16", device, tokens=1100, heads=heads, k=192, width=width)
    assert_matches_reference(batch)
    batch = random_batch("bf16", device, tokens=1100, heads=heads, k=256, width=width)
    assert_matches_reference(batch | {"indices": torch.nn.functional.pad(batch["indices"], (0, 256), value=-1)})


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_packed_caches_are_read_exactly_in_float32(device, name):
    batch = random_batch(name, device, heads=4, k=70)
    assert_matches_reference(batch | {"q": batch["q"].float()})


def test_other_fp8_pairings(device, tier):
    batch = random_batch("fp8", device, k=70)
    assert_matches_reference(batch | {"q": batch["q"].to(FP16), "kv_scale": 0.5})
    assert_matches_reference(batch | {"kv_cache": batch["kv_cache"].float().to(torch.float8_e4m3fnuz)})


def test_views_give_the_same_bits_as_copies(device, tier):
    batch = random_batch("v32", device, tokens=3, heads=8)
    want_out, want_lse = run(batch)
    latent, rope = batch["q"].split([512, 64], dim=2)
    views = {
        "q": (latent.transpose(0, 1).contiguous().transpose(0, 1), rope.repeat(1, 8, 1)[:, 8:16]),
        "kv_cache": batch["kv_cache"].repeat(1, 2, 1)[:, :64],
        "indices": batch["indices"].repeat_interleave(2, dim=1)[:, 1::2],
        "lengths": batch["lengths"].repeat(2)[3:],
    }
    wide_out = nans(3, 64, 512, dtype=BF16, device=device)
    out, lse = run(batch | views, out=wide_out[:, 8:16], out_lse=nans(8, 3, dtype=torch.float32, device=device).T)
    assert torch.equal(out, want_out) and torch.equal(lse, want_lse)
    assert int(wide_out.isnan().sum()) == 3 * 56 * 512
    out, lse = sparse_mla(**batch, return_lse=False)
    assert torch.equal(out, want_out) and lse is None


def test_unaligned_layouts(device, tier):
    batch = random_batch("v4", device, page_size=1, k=70)
    assert_matches_reference(batch | {"kv_cache": batch["kv_cache"].contiguous()})  # pages 584 bytes apart
    batch = random_batch("fp16", device, k=70, extra_k=10)
    cache, *picks = batch["extra"]
    assert_matches_reference(batch | {"extra": (cache.repeat_interleave(2, dim=2)[..., 1::2], *picks)})
    assert_matches_reference(batch, out=nans(2, 16, 513, dtype=FP16, device=device)[..., 1:])


def test_picking_everything_equals_dense_decode(device, tier):
    q, cache = torch.randn(2, 16, 576).to(device, FP16), torch.randn(4, 64, 576).to(device, FP16)
    table, lengths = ints([[2, 0], [3, 1]], device), ints([100, 128], device)
    slots = (table[..., None] * 64 + torch.arange(64, device=device)).flatten(1).int()
    want = mla_decode(q.float(), cache.float(), table, lengths, scale=0.1)
    assert_attention_close(*sparse_mla(q, cache, slots, scale=0.1, lengths=lengths), *want)
