"""The portable tier of the indexer: scores each slab with the Triton kernel."""

import dataclasses
import functools

import torch

from atom_backend.kernels.triton_tiles import padded
from atom_backend.ops.indexer.args import IndexerCall
from atom_backend.ops.indexer.portable.kernel import atom_indexer_portable
from atom_backend.ops.indexer.slabs import Slab, select_in_slabs
from atom_backend.runtime.devices import processor_of
from atom_backend.runtime.placeholders import or_placeholder

_GROUP_TOKENS = 32  # this many tokens of a request share one read of its keys
_PROGRAMS_PER_SM = 16  # enough to even out requests of unlike lengths


def launch(call: IndexerCall) -> None:
    if call.q_rows is not None:
        rows = call.q_rows.clamp(0, len(call.q) - 1)
        q = call.q.view(torch.uint8)[rows].view(call.q.dtype)
        call = dataclasses.replace(call, q=q, weights=call.weights[rows], q_rows=None)
    select_in_slabs(call, functools.partial(score, call))


def score(call: IndexerCall, slab: Slab) -> None:
    device = call.out.device
    processor = processor_of(device)
    slots = slab.rows // _GROUP_TOKENS + call.requests + 2
    if processor.backend == "interpreter":  # which pays for each program and each step, whatever their size
        tile_keys, programs = 512, processor.sm_count
    else:
        tile_keys, programs = 128, _PROGRAMS_PER_SM * processor.sm_count
    groups = max(-(-slab.rows // min(max(call.max_seqlen_q, 1), _GROUP_TOKENS)), min(call.requests, slab.rows), 1)
    splits = max(min(-(-programs // groups), -(-call.width // tile_keys)), 1)
    atom_indexer_portable(
        (slots, splits),
        *(call.q.view(torch.uint8), *call.q.stride()),  # not every GPU has the fp8 types
        *(call.k_cache, call.k_cache.stride(0)),
        *(call.weights, *call.weights.stride()),
        *(call.block_table, *call.block_table.stride()),
        call.lengths,
        *(or_placeholder(vector, torch.int32, device) for vector in (call.cu_seqlens_q, call.table_rows)),
        *(slab.scores, slab.scores.stride(0), slab.lengths, slab.table_rows, slab.first, slab.rows),
        *(call.requests, call.max_seqlen_q if call.cu_seqlens_q is None else -1),
        *(call.table_rows is not None, call.table_height),
        *(call.k_cache.shape[0], call.keys_per_page, call.width, call.heads),
        HEADS=padded(call.heads),
        GROUP_TOKENS=_GROUP_TOKENS,
        TILE_KEYS=tile_keys,
        FNUZ=call.q.dtype == torch.float8_e4m3fnuz,
        num_warps=4,
    )
