"""The promise of `batch_invariant` for prefill and sparse attention, at a server's sizes. Decode has its own file."""

import pytest
import torch

from atom_backend import mla_prefill
from tests.ops.prefill.cases import offsets, random_call
from tests.ops.sparse.batches import random_batch, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("tier")]


@pytest.mark.parametrize("causal", [True, False])
def test_a_prefill_is_the_same_alone_among_others_and_beside_a_long_one(device, causal):
    queries, keys = [200, *[37] * 64, 300], [131_072, *[1000] * 64, 9000]
    batch = random_call(queries, keys, device, heads=4, dtype=torch.bfloat16)

    def own_result(first):
        part = {name: batch[name][sum(keys[:first]) :] for name in "kv"} | {"q": batch["q"][sum(queries[:first]) :]}
        part |= {"cu_seqlens_q": offsets(queries[first:], device), "cu_seqlens_k": offsets(keys[first:], device)}
        return [result[-300:] for result in mla_prefill(**batch | part, causal=causal, batch_invariant=True)]

    for first in (0, 1):
        assert all(map(torch.equal, own_result(first), own_result(65)))


@pytest.mark.parametrize(("name", "heads"), [("bf16", 16), ("v32", 16), ("v4", 64)])
def test_a_sparse_token_is_the_same_alone_and_in_a_batch_of_wider_rows(device, name, heads):
    batch = random_batch(name, device, tokens=200, heads=heads, k=2048)
    batch["lengths"][0] = 700  # the one row without unreadable picks
    alone = batch | {"q": batch["q"][:1], "indices": batch["indices"][:1, :700], "lengths": batch["lengths"][:1]}
    for among, own in zip(run(batch, batch_invariant=True), run(alone, batch_invariant=True), strict=True):
        assert torch.equal(among[:1], own)
