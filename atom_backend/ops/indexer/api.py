"""`index_topk`: checks its arguments, and hands them to a tier of kernels."""

import torch

from atom_backend.ops.indexer import slabs
from atom_backend.ops.indexer.args import HEAD_DIM, KEY_BYTES, MAX_HEADS, MAX_K, MAX_WIDTH, IndexerCall
from atom_backend.ops.indexer.hopper import launch as hopper
from atom_backend.ops.indexer.portable import launch as portable
from atom_backend.ops.indexer.workspace import row_bytes
from atom_backend.runtime import checks
from atom_backend.runtime.devices import Processor, Tier, announce_tier, hopper_tier_allowed, processor_of
from atom_backend.runtime.launch_cache import LaunchCache, describe
from atom_backend.runtime.tracing import untraced

_INT32, _FLOAT32 = (torch.int32,), (torch.float32,)

_launch_cache = LaunchCache()  # of the scoring, in calls of one slab; its second output is the scratch


@untraced
def index_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    k: int,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    table_rows: torch.Tensor | None = None,
    q_rows: torch.Tensor | None = None,
    max_length: int | None = None,
    page_table: torch.Tensor | None = None,
    page_size: int | None = None,
    out: torch.Tensor | None = None,
    raw_out: torch.Tensor | None = None,
    scores_out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Score each query token's keys, and pick the k best as `topk_transform` does.

    Key j's score for token t is `scale[j] * sum over h of weights[t, h] * relu(q[t, h] . key[j])`. Its bits depend only
    on that query and key. A key whose page is not in the cache scores -inf. A token sees no key if it belongs to no
    request, or if its request's table row does not exist.

    Args:
        q: e4m3 `[tokens, heads, 128]`, of 1 to 128 heads. The cache's codes are in the same dialect.
        weights: float32 `[tokens, heads]`.
        k_cache: uint8 `[pages, keys a page, 132]`, with any page stride. A page holds its keys' codes, and then their
            float32 scales.
        block_table: int32 `[rows, pages]`. Request r uses row `table_rows[r]`, by default row r.
        lengths: int32 `[tokens]`: how many of its request's keys each token sees, as far as the tables reach.
        k: 1 to 4096.
        cu_seqlens_q: int32 `[requests + 1]`, offsets into q. Without it the requests share the tokens equally.
        max_seqlen_q: the most tokens that a request has. It only guides how the work is divided.
        q_rows: int32 `[tokens]`: each token's row of q and weights, which may then have any number of rows but 0.
            One out of range stands for the nearest.
        max_length: no token sees more keys than this. Under a wide table it saves scratch and launches.
        page_table, page_size: int32 `[rows, pages]`, with the block table's rows, and any page size. Position `p`
            becomes the cache slot `table[p // page_size] * page_size + p % page_size`.
        out, raw_out: int32 `[tokens, k]`, with any strides. `raw_out` gets the positions without lookup.
        scores_out: float32 `[tokens, k]`, with any strides. It gets the picks' scores, and then -inf.
        workspace: uint8 scratch, with room for one token's scores at least. No call uses or allocates over 256 MiB.

    Returns:
        int32 `[tokens, k]`: `min(length, k)` picks in ascending order of position, and then -1.
    """
    scorer_inputs = q, weights, k_cache, block_table, lengths, cu_seqlens_q, table_rows, q_rows
    inputs = *scorer_inputs, page_table, raw_out, scores_out
    signature = describe((*inputs, out, workspace), (k, max_seqlen_q, max_length, page_size))
    if scored := _launch_cache.repeat(signature, out, workspace):
        out, scratch = scored
        assert scratch is not None
        (tokens, k), width = out.shape, _width(block_table, k_cache, page_table, page_size, max_length)
        slabs.select(slabs.slab_in(scratch, 0, tokens, width, k), page_table, page_size, out, raw_out, scores_out)
        return out

    tokens, heads, _ = checks.check_tensor("q", q, ("tokens", "heads", HEAD_DIM), checks.FP8_DTYPES).shape
    device = q.device
    checks.check_count("q's token count", tokens, 0, 2**30)
    checks.check_count("q's head count", heads, 1, MAX_HEADS)
    checks.check_tensor("weights", weights, (tokens, heads), _FLOAT32, device)
    if q_rows is not None:
        checks.check_count("q's row count", tokens, 1)
        tokens = checks.check_index_vector("q_rows", q_rows, "tokens", device).shape[0]
    _check_cache(k_cache, device)
    checks.check_tensor("block_table", block_table, ("rows", "pages"), _INT32, device)
    checks.check_index_vector("lengths", lengths, tokens, device)
    k = checks.check_count("k", k, 1, MAX_K)
    requests = _check_requests(block_table, table_rows, cu_seqlens_q, device)
    table_height = block_table.shape[0]
    if (page_table is None) != (page_size is None):
        given, missing = ("page_size", "page_table") if page_table is None else ("page_table", "page_size")
        raise ValueError(f"{given} was given without {missing}; pass both or neither")
    if page_table is not None:
        checks.check_tensor("page_table", page_table, (table_height, "pages"), _INT32, device)
        page_size = checks.check_count("page_size", page_size, 1)
    if max_length is not None:
        checks.check_count("max_length", max_length, 0)
    width = _width(block_table, k_cache, page_table, page_size, max_length)
    checks.check_count("the keys that block_table and max_length allow a token", width, 0, MAX_WIDTH)
    out = checks.check_output("out", out, (tokens, k), _INT32, device)
    if raw_out is not None:
        checks.check_output("raw_out", raw_out, (tokens, k), _INT32, device)
    if scores_out is not None:
        checks.check_output("scores_out", scores_out, (tokens, k), _FLOAT32, device)
    starts = [each.data_ptr() for each in (out, raw_out, scores_out) if each is not None]
    if tokens and len(set(starts)) < len(starts):
        raise ValueError("two of out, raw_out and scores_out are the same memory; they must not overlap")

    call = IndexerCall(
        q=q,
        weights=weights,
        k_cache=k_cache,
        block_table=block_table,
        lengths=lengths,
        k=k,
        requests=requests,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=_check_query_lengths(cu_seqlens_q, max_seqlen_q, tokens, requests),
        table_rows=table_rows,
        q_rows=q_rows,
        table_height=table_height,
        width=width,
        page_table=page_table,
        page_size=page_size,
        out=out,
        raw_out=raw_out,
        scores_out=scores_out,
        workspace=_check_workspace(workspace, width, k, device),
    )
    processor = processor_of(device)
    tier = tier_for(processor, heads, hopper.follows_layout(call))
    announce_tier("index_topk", tier, processor.name)
    if tier == "Hopper" and slabs.slab_rows(call) == tokens:
        slab = slabs.slab_in(slabs.scratch_for(call, tokens), 0, tokens, width, k)
        _launch_cache.launch(signature, hopper.Scorer(call, slab), inputs, out, slab.scratch)
        slabs.select(slab, page_table, page_size, out, raw_out, scores_out)
    else:
        (hopper if tier == "Hopper" else portable).launch(call)
    return out


def tier_for(processor: Processor, heads: int, plain_layout: bool = True) -> Tier:
    """The tier that scores such calls. A `plain_layout` is one that `hopper.follows_layout` accepts."""
    return "Hopper" if hopper_tier_allowed(processor) and heads in hopper.HEAD_COUNTS and plain_layout else "portable"


def _width(
    block_table: torch.Tensor,
    k_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    page_size: int | None,
    max_length: int | None,
) -> int:
    """The most keys that a token can see."""
    width = block_table.shape[1] * k_cache.shape[1]
    if page_table is not None and page_size is not None:
        width = min(width, page_table.shape[1] * int(page_size))
    return width if max_length is None else min(width, int(max_length))


def _check_cache(value: object, device: torch.device) -> None:
    cache = checks.check_tensor("k_cache", value, ("pages", "keys a page", KEY_BYTES), (torch.uint8,), device)
    checks.check_count("k_cache's page count", cache.shape[0], 0)
    keys_per_page = checks.check_count("k_cache's keys a page", cache.shape[1], 1)
    page_stride, key_stride, step = cache.stride()
    if step != 1 or (keys_per_page > 1 and key_stride != KEY_BYTES) or (cache.data_ptr() | page_stride) % 4:
        raise ValueError(
            f"k_cache has strides {cache.stride()} and offset {cache.storage_offset()}; "
            "each page must be contiguous and start on a multiple of 4 bytes"
        )


def _check_requests(block_table: torch.Tensor, table_rows: object, cu_seqlens_q: object, device: torch.device) -> int:
    """Returns how many there are."""
    if table_rows is not None:
        requests = checks.check_index_vector("table_rows", table_rows, "requests", device).shape[0]
        if cu_seqlens_q is not None:
            checks.check_index_vector("cu_seqlens_q", cu_seqlens_q, requests + 1, device)
        return requests
    if cu_seqlens_q is None:
        return block_table.shape[0]
    offsets = checks.check_index_vector("cu_seqlens_q", cu_seqlens_q, "requests + 1", device).shape[0]
    requests = checks.check_count("the length of cu_seqlens_q", offsets, 1) - 1
    checks.check_table(block_table, None, requests, device)
    return requests


def _check_query_lengths(cu_seqlens_q: object, max_seqlen_q: object, tokens: int, requests: int) -> int:
    """Returns the most tokens that a request has."""
    if cu_seqlens_q is not None:
        return tokens if max_seqlen_q is None else min(checks.check_count("max_seqlen_q", max_seqlen_q, 0), tokens)
    seqlen_q = tokens // max(requests, 1)
    if seqlen_q * requests != tokens:
        raise ValueError(f"q has {tokens} tokens, which {requests} requests cannot share equally; pass cu_seqlens_q")
    if max_seqlen_q is not None:
        checks.check_count("max_seqlen_q", max_seqlen_q, seqlen_q)
    return seqlen_q


def _check_workspace(value: object, width: int, k: int, device: torch.device) -> torch.Tensor | None:
    if value is None:
        return None
    workspace, needed = checks.check_tensor("workspace", value, ["bytes"], (torch.uint8,), device), row_bytes(width, k)
    if workspace.shape[0] < needed or workspace.stride(0) != 1 or workspace.data_ptr() % 16:
        raise ValueError(
            f"workspace has {workspace.shape[0]} bytes at offset {workspace.storage_offset()} with stride "
            f"{workspace.stride(0)}; a token that may see {width} keys needs {needed} contiguous bytes, aligned to 16"
        )
    return workspace
