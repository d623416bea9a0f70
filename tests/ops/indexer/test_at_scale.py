"""Long contexts: the bound on scratch, offsets past 32 bits, graphs, and the error beside DeepGEMM's."""

import pytest
import torch

from atom_backend import index_topk
from atom_backend.ops.indexer.portable import launch as portable
from atom_backend.ops.indexer.reference import indexer_reference, pack_keys, scores_reference
from atom_backend.ops.topk.reference import topk_reference
from atom_backend.tools.bench.indexer import deep_gemm_scorer
from atom_backend.tools.bench.indexer_cases import parse_indexer
from atom_backend.tools.bench.inputs import RandomPool
from tests.ops.indexer.batches import FP8, assert_matches_reference, picks_and_scores, random_batch
from tests.ops.topk.cases import ints

MILLION, CHUNK, BOUND = 2**20, 16_384, 256 << 20


def test_the_slabs_of_a_million_keys_cover_a_chunk_within_the_bound(monkeypatch):
    """Nothing is launched, and no page of the large tensors is touched."""
    slabs = []
    monkeypatch.setattr(portable, "score", lambda call, slab: slabs.append(slab))
    monkeypatch.setattr("atom_backend.ops.indexer.slabs.topk_transform", lambda *_, **__: None)
    q, weights = torch.empty(CHUNK, 16, 128, dtype=FP8), torch.empty(CHUNK, 16)
    table, lengths = torch.empty(1, MILLION // 64, dtype=torch.int32), torch.empty(CHUNK, dtype=torch.int32)
    index_topk(q, weights, torch.empty(1, 64, 132, dtype=torch.uint8), table, lengths, 2048)
    assert [slab.first for slab in slabs] + [CHUNK] == [0] + [slab.first + slab.rows for slab in slabs]
    assert BOUND // 2 < max(slab.scores.untyped_storage().nbytes() for slab in slabs) <= BOUND


@pytest.mark.gpu
def test_the_last_chunk_of_a_million_tokens(device, tier):
    def draw(*shape):
        return torch.randint(-3, 4, shape, dtype=torch.int8, device=device).half()

    pages = MILLION // 64
    cache = pack_keys(draw(pages, 64, 128).to(FP8), torch.ones(pages, 64, device=device))
    q, weights, table = (
        draw(CHUNK, 32, 128).to(FP8),
        draw(CHUNK, 32).float(),
        torch.randperm(pages).int()[None].to(device),
    )
    lengths = torch.arange(MILLION - CHUNK + 1, MILLION + 1, dtype=torch.int32, device=device)
    out = lengths.new_empty(CHUNK, 2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    index_topk(q, weights, cache, table, lengths, 2048, out=out)
    assert torch.cuda.max_memory_allocated() - before <= BOUND
    some = slice(0, None, CHUNK // 3)
    assert torch.equal(out[some], indexer_reference(q[some], weights[some], cache, table, lengths[some], 2048))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "k"), [(16, 2048), (32, 1152), (64, 512)])
def test_a_large_mixed_batch(device, tier, heads, k):
    contexts, new_tokens = [70_000, 3000, 1, 129, 9000, 2049, 0, 20_000], [1, 700, 1, 129, 4, 3, 0, 33]
    assert_matches_reference(random_batch(contexts, new_tokens, device, heads, k))
    for seqlen_q in 1, 2, 3, 4, 6:
        contexts = torch.randint(1, 6000, (150,)).tolist()
        assert_matches_reference(random_batch(contexts, [seqlen_q] * 150, device, heads, k) | {"cu_seqlens_q": None})


@pytest.mark.gpu
@pytest.mark.parametrize("workspace_bytes", [None, 100_000])
def test_one_token_a_request_with_gaps(device, tier, workspace_bytes):
    """Hopper guesses each token's request and prefetches its pages. Here requests, rows and pages are missing."""
    contexts, new_tokens = [3000, 70, 900, 1, 5000, 64, 2000] * 3, [1, 0, 1, 1, 1, 0, 1] * 3
    batch = random_batch(contexts, new_tokens, device, heads=64)
    batch["table_rows"] = ints([-1, 1, 99, *range(3, 21)], device)
    batch["block_table"][4, :3] = ints([-1, 2**30, len(batch["k_cache"])], device)
    workspace = workspace_bytes and torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
    assert_matches_reference(batch, max_seqlen_q=1, workspace=workspace)


@pytest.mark.gpu
def test_pages_beyond_4_gib(device, tier):
    batch = random_batch([700], [3], device, heads=64)
    pages = batch["k_cache"]
    spread = torch.empty_strided(pages.shape, (2**29, 132, 1), dtype=torch.uint8, device=device).copy_(pages)
    assert torch.equal(index_topk(**batch | {"k_cache": spread}), indexer_reference(**batch))


@pytest.mark.gpu
def test_a_graph_is_right_at_other_lengths_and_offsets(device, tier):
    batch = random_batch([9000, 300, 5000], [2, 1, 5], device, heads=64, k=512)
    dummy = {"lengths": torch.ones_like(batch["lengths"]), "cu_seqlens_q": ints([0, 1, 2, 3], device)}
    out, graph = index_topk(**batch | dummy), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        index_topk(**batch | dummy, out=out)
    for name, tensor in dummy.items():
        tensor.copy_(batch[name])
    graph.replay()
    assert torch.equal(out, indexer_reference(**batch))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "name", ["prefill h64 q1024 kv32k k2048", "prefill h32 q1024 kv32k k2048", "decode h64 q4 128x8k k2048"]
)
def test_the_error_beside_deep_gemms(device, tier, name):
    pytest.importorskip("vllm.utils.deep_gemm")
    case = parse_indexer(name)
    inputs = case.build(RandomPool(device), copies=1)
    table, requests = inputs.tables[0, :, : case.keys // 64], torch.arange(case.tokens, device=device) // case.seqlen_q
    exact = scores_reference(inputs.q[0], inputs.weights, inputs.cache, table, requests)
    best = topk_reference(exact, inputs.lengths, case.k).long()
    is_best = torch.zeros_like(exact, dtype=torch.bool).scatter_(1, best, True)

    batch = {"q": inputs.q[0], "weights": inputs.weights, "k_cache": inputs.cache, "block_table": table}
    picks, scores = picks_and_scores(batch | {"lengths": inputs.lengths, "k": case.k})
    ((_, their_scores),) = deep_gemm_scorer(inputs)(0)
    their_picks = topk_reference(their_scores[:, : case.keys], inputs.lengths, case.k)

    at_picks = exact.gather(1, picks.long())  # both errors are taken over the same scores
    errors = [float((each - at_picks).abs().max()) for each in (scores, their_scores.gather(1, picks.long()))]
    misses = [int((~is_best.gather(1, each.long())).sum()) for each in (picks, their_picks)]
    print(f"{name}, {tier}: largest error {errors[0]:.2e} (DeepGEMM {errors[1]:.2e}); wrong picks {misses}")
    assert errors[0] <= 2 * errors[1] and misses[0] <= 1.1 * misses[1]
