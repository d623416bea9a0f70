"""Calls of `index_topk` whose scores are exact in any order of summing, so that every tier must give the same picks."""

import itertools

import torch

from atom_backend import index_topk
from atom_backend.ops.indexer.reference import indexer_reference, pack_keys, scores_reference, token_table_rows
from atom_backend.ops.topk.reference import topk_reference
from tests.ops.topk.cases import INF, NAN, POISON, ints

FP8 = torch.float8_e4m3fn


def paged(requests, device, keys_per_page=64, spare_pages=1):
    """A cache and a table for each request's (codes, scales). Pages are shuffled, and unused slots hold NaN."""
    counts = [-(-len(scales) // keys_per_page) for _, scales in requests]
    order = torch.randperm(sum(counts) + 1, dtype=torch.int32)
    codes, scales = torch.full((len(order) * keys_per_page, 128), NAN), torch.full((len(order) * keys_per_page,), NAN)
    table = order[-1].repeat(len(requests), max(counts, default=0) + spare_pages)
    for row, pages, (own_codes, own_scales) in zip(table, order[:-1].split(counts), requests, strict=True):
        row[: len(pages)] = pages
        slots = (pages[:, None] * keys_per_page + torch.arange(keys_per_page)).flatten()[: len(own_scales)]
        codes[slots], scales[slots] = own_codes, own_scales
    cache = pack_keys(codes.to(FP8).view(-1, keys_per_page, 128), scales.view(-1, keys_per_page))
    return {"k_cache": cache.to(device), "block_table": table.to(device)}


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).float()


def random_batch(contexts, new_tokens, device, heads=16, k=32, draw=whole_numbers, **paging):
    """Causal: a request's last token sees all of its context."""
    tokens = sum(new_tokens)
    requests = [(draw(keys, 128), 2.0 ** torch.randint(-1, 2, (keys,))) for keys in contexts]
    lengths = [keys - later for keys, new in zip(contexts, new_tokens, strict=True) for later in reversed(range(new))]
    return paged(requests, device, **paging) | {
        "q": draw(tokens, heads, 128).to(FP8).to(device),
        "weights": draw(tokens, heads).to(device),
        "lengths": ints(lengths, device),
        "k": k,
        "cu_seqlens_q": ints([0, *itertools.accumulate(new_tokens)], device),
    }


def batch_with_scores(rows, lengths, k, device):
    """A request for each row of scores, which are its keys' scales: every sum over the heads is 1."""
    rows = torch.as_tensor(rows, dtype=torch.float32).cpu()
    q, weights = torch.zeros(len(rows), 32, 128), torch.ones(len(rows), 32)
    q[:, 5, 77] = 1
    inputs = {"q": q.to(FP8).to(device), "weights": weights.to(device), "lengths": ints(lengths, device), "k": k}
    return inputs | paged([(torch.ones(len(row), 128), row) for row in rows], device, spare_pages=0)


def picks_and_scores(batch, **options):
    shape, device = (len(batch["q"]), batch["k"]), batch["q"].device
    out, scores = torch.full(shape, POISON, dtype=torch.int32, device=device), torch.full(shape, NAN, device=device)
    assert index_topk(**batch, **options, out=out, scores_out=scores) is out
    return out, scores


def exact_scores(batch):
    rows = token_table_rows(len(batch["q"]), batch["block_table"], batch.get("cu_seqlens_q"), batch.get("table_rows"))
    return scores_reference(batch["q"], batch["weights"], batch["k_cache"], batch["block_table"], rows)


def assert_matches_reference(batch, **options):
    """`options` are those that must not change the result."""
    want = indexer_reference(**batch)
    picks, scores = picks_and_scores(batch, **options)
    wrong = (picks != want).any(dim=1)
    assert not wrong.any(), f"tokens {wrong.nonzero().flatten().tolist()[:20]} of {len(want)} differ"
    assert torch.equal(index_topk(**batch, **options), want)

    all_scores = torch.nn.functional.pad(exact_scores(batch), (0, 1), value=-INF)  # where -1 points
    counts = batch["lengths"].where(want[:, 0] >= 0, 0).clamp(max=batch.get("max_length", 2**31 - 1))
    positions = topk_reference(all_scores, counts, batch["k"]) if "page_table" in batch else want
    want_scores = all_scores.gather(1, positions.long() % all_scores.shape[1])
    torch.testing.assert_close(scores.double(), want_scores, rtol=0, atol=0, equal_nan=True)
