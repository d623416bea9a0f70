"""A prefill over an fp8 cache reads a 16-bit copy of its picked keys, or the cache itself if they do not fit."""

import pytest
import torch

from atom_backend import sparse_mla
from atom_backend.ops.sparse import api
from atom_backend.ops.sparse.hopper import launch
from atom_backend.ops.sparse.hopper.unpacking import GROUP_KEYS, MOST_GROUPS, least_tokens
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.runtime.launch_cache import LaunchCache
from atom_backend.serving import scratch
from tests.helpers.common import assert_attention_close
from tests.ops.sparse.batches import BF16, FP16, assert_matches_reference, cache_of, random_batch, run

pytestmark = pytest.mark.hopper


@pytest.fixture
def copies(monkeypatch):
    """Those that the calls make, one for each new shape."""
    made, copy_for = [], launch.copy_for

    def kept(call):
        if copy := copy_for(call):
            made.append(copy)
        return copy

    monkeypatch.setattr(launch, "copy_for", kept)
    monkeypatch.setattr(api, "_launch_cache", LaunchCache())
    return made


@pytest.fixture
def workspace(device):
    """With room for any copy, and no zeros."""
    return torch.full((330 << 20,), 0xFF, dtype=torch.uint8, device=device)


def picked_groups(copy, workspace):
    return int(workspace[copy.offsets["picked_groups"] :][:4].view(torch.int32))


def keys_of(copy, workspace):
    return workspace[copy.start : copy.offsets["picked_groups"]].view(BF16).view(-1, copy.width)


def groups_in(source):
    cache, indices, lengths = source
    counts = torch.arange(indices.shape[1], device=indices.device) < lengths[:, None]
    counts &= (indices >= 0) & (indices < cache.shape[0] * cache.shape[1])
    return len((indices[counts] // GROUP_KEYS).unique())


@pytest.mark.parametrize(
    ("name", "heads", "width", "dtype"),
    [
        ("v32", 9, 576, BF16),
        ("v4", 16, 512, BF16),
        ("v4", 64, 512, BF16),
        ("v32", 20, 576, BF16),
        ("v32", 128, 576, BF16),
        ("fp8", 16, 576, BF16),
        ("fp8", 40, 256, FP16),
    ],
)
def test_the_copy_holds_the_picked_groups_of_both_caches(device, copies, workspace, name, heads, width, dtype):
    batch = random_batch(name, device, tokens=1100, heads=heads, k=100, extra_k=300, page_size=48, width=width)
    batch["q"] = batch["q"].to(dtype)
    batch["indices"][batch["indices"] // GROUP_KEYS == 1] = -1
    assert_matches_reference(batch, workspace=workspace)
    first = [batch[key] for key in ("kv_cache", "indices", "lengths")]
    assert picked_groups(copies[0], workspace) == groups_in(first) + groups_in(batch["extra"]) <= copies[0].capacity
    assert all(map(torch.equal, run(batch, workspace=workspace), run(batch, workspace=None)))


@pytest.mark.parametrize(("name", "heads"), [("v4", 16), ("v32", 16), ("v32", 32)])
def test_a_long_prefill_with_a_copy_and_in_a_workspace_without_room(device, copies, name, heads):
    batch = random_batch(name, device, tokens=1100, heads=heads, k=512)
    assert_matches_reference(batch)
    assert not copies
    assert_matches_reference(batch, workspace=None)
    assert copies


@pytest.mark.parametrize(
    ("name", "heads", "tokens"), [("v4", 12, 150), ("v32", 16, 150), ("v32", 32, 70), ("v4", 128, 40)]
)
def test_a_short_call_unpacks_only_if_it_is_declared_a_prefill(device, copies, name, heads, tokens):
    batch = random_batch(name, device, tokens=tokens, heads=heads, k=2600)
    assert_matches_reference(batch, workspace=None)
    assert not copies
    assert_matches_reference(batch, workspace=None, prefill=True)
    assert copies


def test_at_16_heads_a_sliding_prefill_unpacks_from_fewer_indices(device, copies):
    batch = random_batch("v4", device, tokens=230, heads=16, k=128, extra_k=1024)
    assert_matches_reference(batch, workspace=None, prefill=True)
    assert not copies
    assert_matches_reference(batch, workspace=None, prefill=True, sliding=True)
    assert copies


@pytest.mark.parametrize(("heads", "tokens"), [(12, 1100), (16, 1056), (32, 1100), (64, 1100)])
def test_a_graph_reads_the_cache_itself_once_the_picks_outgrow_the_copy(device, copies, workspace, heads, tokens):
    k = 128
    batch = random_batch("v4", device, tokens=tokens, heads=heads, k=k, ragged=False)
    batch["kv_cache"] = cache_of(torch.randn(600, GROUP_KEYS, 512, device=device), "v4")
    sparse_mla(**batch, workspace=workspace)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = sparse_mla(**batch, workspace=workspace)
    copy = copies[-1]
    for groups in (copy.capacity, copy.capacity + 1, 600, 3):
        spread = torch.arange(tokens * k, device=device).view(tokens, k) % groups * GROUP_KEYS
        batch["indices"].copy_(spread + torch.randint_like(spread, GROUP_KEYS))
        out.fill_(torch.nan), workspace.fill_(0xFF)
        graph.replay()
        assert picked_groups(copy, workspace) == groups
        assert bool(keys_of(copy, workspace).isnan().all()) == (groups > copy.capacity)
        assert_attention_close(out, lse, *sparse_reference(**batch))


@pytest.mark.parametrize("pages", [3000, 20_000])
def test_pages_that_lie_far_apart_in_a_huge_cache(device, copies, workspace, pages):
    """Each has a word of `claimed` to itself. With the larger number, one block alone sees more than fit."""
    batch = random_batch("v4", device, tokens=600, heads=32, k=2048, ragged=False)
    page = cache_of(torch.randn(1, GROUP_KEYS, 512, device=device), "v4")
    batch["kv_cache"] = page.expand(32 * pages, -1, -1)
    rows = torch.randint_like(batch["indices"], GROUP_KEYS)
    batch["indices"] = torch.randint_like(rows, pages) * 32 * GROUP_KEYS + rows
    out, lse = sparse_mla(**batch, prefill=True, workspace=workspace)
    assert min(picked_groups(copies[0], workspace), MOST_GROUPS + 1) == min(pages, MOST_GROUPS + 1)
    want = sparse_reference(**batch | {"q": batch["q"][::20], "kv_cache": page, "indices": rows[::20]})
    assert_attention_close(out[::20], lse[::20], *want)


@pytest.mark.parametrize("heads", [16, 32])
def test_calls_in_a_row_share_a_workspace_whether_or_not_their_picks_fit(device, copies, workspace, heads):
    """Attention reads the copy's places before the kernel that fills it has ended."""
    batch = random_batch("v4", device, tokens=1100, heads=heads, k=128, ragged=False)
    batch["kv_cache"] = cache_of(torch.randn(600, GROUP_KEYS, 512, device=device), "v4")
    calls = [
        batch | {"indices": torch.randint_like(batch["indices"], first * GROUP_KEYS, end * GROUP_KEYS)}
        for first, end in ((0, 100), (50, 130), (0, 600), (3, 5))
    ]
    alone = [run(call, workspace=None) for call in calls]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        in_a_row = [sparse_mla(**call, workspace=workspace) for call in calls]
    for _ in range(5):
        graph.replay()
        assert all(all(map(torch.equal, got, want)) for got, want in zip(in_a_row, alone, strict=True))


def test_no_slot_above_the_highest_pick_is_read(device, copies, workspace):
    """vLLM maps only the start of its cache while it warms up."""
    batch = random_batch("v4", device, tokens=least_tokens(16), ragged=False)
    batch["kv_cache"] = cache_of(torch.randn(200, 2, 512, device=device), "v4")
    batch["indices"] %= 10
    sparse_mla(**batch, workspace=workspace)
    assert keys_of(copies[0], workspace).isfinite().any(1).nonzero().flatten().tolist() == list(range(10))


def test_no_copy_is_made_for_decode_for_8_heads_in_invariant_mode_or_in_a_workspace_without_room(device, copies):
    batch = random_batch("v4", device, tokens=least_tokens(16))
    run(batch)
    sparse_mla(**batch, batch_invariant=True)
    sparse_mla(**random_batch("v4", device, tokens=least_tokens(16) - 1))
    sparse_mla(**random_batch("v4", device, tokens=least_tokens(8), heads=8), prefill=True)
    assert not copies
    sparse_mla(**batch)
    assert copies


@pytest.mark.parametrize(("tokens", "heads"), [(1100, 16), (1024, 64), (1000, 128)])
def test_reserved_scratch_holds_the_copy_of_a_prefill_or_of_a_ranks_shard(device, copies, monkeypatch, tokens, heads):
    monkeypatch.setattr(scratch, "_buffers", {})
    batch = random_batch("v32", device, tokens=tokens, heads=heads)
    want = sparse_mla(**batch)
    scratch.reserve_sparse(device, heads=heads, max_tokens=tokens, picks=150, kv_format="deepseek_v32")
    buffers = {"workspace": scratch.workspace(device).fill_(0xFF), "out": want[0].clone(), "out_lse": want[1].clone()}
    torch.cuda.reset_peak_memory_stats()
    got = sparse_mla(**batch, **buffers)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert len(copies) == 2 and copies[1].end <= len(buffers["workspace"])
    assert all(map(torch.equal, got, want))
