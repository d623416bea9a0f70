"""Prefill and decode context parallelism together: a rank has a share of a prompt's tokens, and a share of its keys.

So the ranks gather the prompt's pages. They travel as they are stored, which serves every cache format.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_dcp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view, triton_convert_req_index_to_global_index


@dataclass(frozen=True)
class Gather:
    """One collective, for the requests that own a run of the step's tokens."""

    tokens: slice
    pages: torch.Tensor  # of the requests in turn; every rank's cache has the same page numbers
    owners: torch.Tensor  # [tokens], the request of each, counted from the gather's first
    starts: torch.Tensor  # [requests], the row at which each begins in a rank's part


def most_pages(vllm_config: Any, page_size: int) -> int:
    """That a rank gives to one gather: its share of the longest request."""
    ranks = vllm_config.parallel_config.decode_context_parallel_size
    return int(-(-vllm_config.model_config.max_model_len // (page_size * ranks)))


def plan_gathers(step: Any, first_row: int, *, page_size: int, limit: int) -> list[Gather]:
    """For the rows of vLLM's batch from `first_row` on. Their sizes come from what all ranks have alike."""
    offsets, gathers = step.query_start_loc_cpu.tolist(), []
    for batch in _batches(_requests(step, first_row, page_size), limit):
        counts = [offsets[rows[-1] + 1] - offsets[rows[0]] for rows, _ in batch]
        starts = [0, *itertools.accumulate(pages * page_size for _, pages in batch[:-1])]
        owners = torch.repeat_interleave(torch.tensor(counts)).numpy()
        first, device = offsets[batch[0][0][0]], step.block_table_tensor.device
        gather = Gather(
            slice(first, first + sum(counts)),
            torch.cat([step.block_table_tensor[rows[0], :pages] for rows, pages in batch]),
            *(async_tensor_h2d(values, dtype=torch.int32, device=device) for values in (owners, starts)),
        )
        gathers.append(gather)
    return gathers


_Request = tuple[list[int], int]  # its rows of the batch, and its pages on a rank


def _requests(step: Any, first_row: int, page_size: int) -> Iterator[_Request]:
    """A rank has up to two pieces of a prompt, in adjacent rows. A dummy batch has a row a request, and no shares."""
    names = range(step.num_reqs) if step.req_idx is None else step.req_idx
    shares = step.dcp_local_seq_lens_cpu_upper_bound
    if shares is None:
        shares = -(-step.seq_lens_cpu_upper_bound // get_dcp_group().world_size)
    for _, group in itertools.groupby(range(first_row, step.num_reqs), names.__getitem__):
        rows = list(group)
        if pages := -(-int(shares[rows[0]]) // page_size):
            yield rows, pages


def _batches(requests: Iterator[_Request], limit: int) -> Iterator[list[_Request]]:
    batch: list[_Request] = []
    room = limit
    for rows, pages in requests:
        if batch and pages > room:
            yield batch
            batch, room = [], limit
        batch.append((rows, pages))
        room -= pages
    if batch:
        yield batch


def gather_keys(
    gather: Gather, cache: torch.Tensor, picks: torch.Tensor, metadata: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Every rank's pages, the tokens' `picks` as rows of those, and the count of each token's picks."""
    group, page_size = get_dcp_group(), metadata.block_size
    pages = group.all_gather(cache.view(torch.uint8)[gather.pages], dim=0).view(cache.dtype)
    rows, counts = triton_convert_req_index_to_global_index(
        metadata.req_id_per_token[gather.tokens],
        metadata.block_table,
        picks[gather.tokens],
        BLOCK_SIZE=page_size,
        BLOCK_STRIDE_ROWS=flat_kv_row_view(cache, page_size)[1],  # unused, but vLLM warms the kernel up with it
        NUM_TOPK_TOKENS=picks.shape[1],
        HAS_PREFILL_WORKSPACE=True,
        prefill_workspace_request_ids=gather.owners,
        prefill_workspace_starts=gather.starts,
        prefill_workspace_rank_stride=len(gather.pages) * page_size,
        dcp_size=group.world_size,
        dcp_rank=group.rank_in_group,
        cp_kv_cache_interleave_size=metadata.cp_kv_cache_interleave_size,
        return_valid_counts=True,
    )
    return pages, rows, counts
