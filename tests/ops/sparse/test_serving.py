"""What a server relies on: repeatable bits, CUDA graphs and bounded memory."""

import pytest
import torch

from atom_backend import sparse_mla
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.ops.sparse.workspace import workspace_bytes
from tests.helpers.common import assert_attention_close
from tests.ops.sparse.batches import random_batch, run


def only(batch, tokens):
    cache, indices, lengths = batch["extra"]
    picked = {name: batch[name][tokens] for name in ("q", "indices", "lengths")}
    return batch | picked | {"extra": (cache, indices[tokens], lengths[tokens])}


@pytest.mark.parametrize(("name", "heads"), [("v4", 8), pytest.param("bf16", 128, marks=pytest.mark.gpu)])
def test_an_invariant_token_has_the_same_bits_in_any_batch(device, tier, name, heads):
    tokens = 300 if device.type == "cuda" else 7
    batch = random_batch(name, device, tokens=tokens, heads=heads, k=70, extra_k=200)
    out, lse = run(batch, batch_invariant=True)
    for some in (slice(0, 1), slice(tokens - 3, tokens)):
        few_out, few_lse = run(only(batch, some), batch_invariant=True)
        assert torch.equal(few_out, out[some]) and torch.equal(few_lse, lse[some])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "heads"), [("v4", 16), ("v32", 64), ("bf16", 16)])
@pytest.mark.parametrize("tokens", [1, 50, 300])
def test_repeats_have_the_same_bits(device, tier, name, heads, tokens):
    batch = random_batch(name, device, tokens=tokens, heads=heads, k=128, extra_k=2048)
    first = run(batch)
    for _ in range(20):
        assert all(map(torch.equal, run(batch), first))


@pytest.mark.gpu
def test_a_graph_captured_on_empty_tokens_is_right_at_other_lengths(device, tier):
    batch = random_batch("v4", device, tokens=3, k=128, extra_k=8192)
    lengths = batch["extra"][2]
    real_lengths = lengths.clone()
    lengths.zero_()
    sparse_mla(**batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = sparse_mla(**batch)
    lengths.copy_(real_lengths)
    graph.replay()
    assert_attention_close(out, lse, *sparse_reference(**batch))
    first = out.clone()
    run(random_batch("v4", device, tokens=500))
    graph.replay()
    assert torch.equal(out, first)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32_768])
def test_scratch_stays_within_its_bound(device, tier, tokens):
    batch = random_batch("v4", device, tokens=1, heads=64, k=256, ragged=False)
    batch |= {"q": batch["q"].expand(tokens, -1, -1), "indices": batch["indices"].expand(tokens, -1)}
    out, _ = sparse_mla(**batch)
    workspace = torch.empty(workspace_bytes(device, 64), dtype=torch.uint8, device=device)
    unpacked = 2**18 * 512 * 2 + 2**15 if tokens > 1024 and tier == "hopper" else 0  # keys, and a word for each 64
    for given, allowed in ((None, workspace.nbytes + unpacked), (workspace, 0)):
        torch.cuda.reset_peak_memory_stats()
        sparse_mla(**batch, out=out, return_lse=False, workspace=given)
        memory = torch.cuda.memory_stats()
        assert memory["requested_bytes.all.peak"] - memory["requested_bytes.all.current"] <= allowed
    assert_attention_close(out[-1:], None, out[:1], None)
