"""`DecodePlan`: the schedule and scratch that all layers of a step share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from atom_backend._runtime import checks
from atom_backend._runtime.devices import Processor, processor_of
from atom_backend._runtime.placeholders import or_placeholder
from atom_backend.decode.policy import split_policy
from atom_backend.decode.schedule import CUT_INTS, atom_decode_schedule

CACHE_DTYPES = (*checks.ACTIVATION_DTYPES, *checks.FP8_DTYPES)
LATENT_WIDTHS = (32, 64, 128, 256, 512)
_MOST_GROUP_TILES = 4
_MOST_SPLITS = 1024


@dataclass(frozen=True)
class Layout:
    """The grid of the decode kernels, and the sizes that follow from it."""

    tile_rows: int  # query rows (tokens x heads) that one block computes
    group_tiles: int  # blocks that walk the same keys side by side, so that all but one read them from L2
    workers: int
    slots: int  # pieces that the scratch holds

    @property
    def group_rows(self) -> int:
        return self.tile_rows * self.group_tiles


def check_kv_lora_rank(value: object) -> int:
    return checks.check_choice("kv_lora_rank", checks.check_count("kv_lora_rank", value, 1), LATENT_WIDTHS)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def choose_layout(
    processor: Processor,
    requests: int,
    heads: int,
    seqlen_q: int,
    tokens: int,
    kv_dtype: torch.dtype,
    num_splits: int | None,
) -> Layout:
    rows = heads * seqlen_q
    widest = 64 if processor.shared_bytes >= 160 * 1024 and kv_dtype != torch.float32 else 16
    tile_rows = min(widest, max(16, 1 << (rows - 1).bit_length()))
    group_tiles = _ceil_div(rows, tile_rows)
    if group_tiles > _MOST_GROUP_TILES:  # a plan this long also serves single tokens, which must fill a group
        group_tiles = min(_ceil_div(heads, tile_rows), _MOST_GROUP_TILES)
    workers = max(processor.sm_count // group_tiles, 1)
    if num_splits is not None and num_splits > 1:
        group_rows = tile_rows * group_tiles
        workers = num_splits * min(requests * _ceil_div(rows, group_rows), requests + tokens * heads // group_rows)
    return Layout(tile_rows, group_tiles, workers, slots=0 if num_splits == 1 else 2 * workers)


class DecodePlan:
    """Holds the schedule and scratch of `mla_decode` at fixed addresses. One plan serves one stream.

    Build it once for a capacity, call `update` once a step, and pass it to every layer's call.

    Args:
        max_requests, max_seqlen_q: the most requests in a step, and the most query tokens of one request.
        max_tokens: the most query tokens in a step, if known. It shrinks the scratch that `num_splits` needs.
        heads, kv_lora_rank, kv_dtype, device: as in the calls that it will serve.
        num_splits: forces each request's keys into this many pieces. With 1, a request's result does not depend on
            the rest of the batch. By default the splits are chosen on the device, from the lengths.
        allocate_workspace: is called once with `workspace_bytes` and returns a uint8 tensor of at least that size.
            Its contents need not last from one `mla_decode` call to the next.
    """

    def __init__(
        self,
        *,
        max_requests: int,
        heads: int,
        device: torch.device | str,
        max_seqlen_q: int = 1,
        max_tokens: int | None = None,
        kv_lora_rank: int = 512,
        kv_dtype: torch.dtype = torch.bfloat16,
        num_splits: int | None = None,
        allocate_workspace: Callable[[int], torch.Tensor] | None = None,
    ) -> None:
        self._max_requests = checks.check_count("max_requests", max_requests, 1)
        self._heads = checks.check_count("heads", heads, 1)
        self._max_seqlen_q = checks.check_count("max_seqlen_q", max_seqlen_q, 1, 2**30 // self._heads)
        self._kv_lora_rank = check_kv_lora_rank(kv_lora_rank)
        self._kv_dtype = checks.check_choice("kv_dtype", kv_dtype, CACHE_DTYPES)
        self._num_splits = None if num_splits is None else checks.check_count("num_splits", num_splits, 1, _MOST_SPLITS)
        processor = processor_of(torch.device(device))
        tokens = max_requests * max_seqlen_q if max_tokens is None else checks.check_count("max_tokens", max_tokens, 0)
        self._layout = layout = choose_layout(
            processor, max_requests, heads, max_seqlen_q, tokens, kv_dtype, num_splits
        )
        self._policy = split_policy(processor, layout.tile_rows)
        self._cuts = torch.empty(layout.workers + 1, CUT_INTS.value, dtype=torch.int32, device=device)
        self._device = self._cuts.device
        self._has_schedule = False

        rows = layout.slots * layout.group_rows
        scratch = self._allocate(allocate_workspace)[: self.workspace_bytes].view(torch.float32)
        self._piece_out, self._piece_lse = scratch.split([rows * kv_lora_rank, rows])

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch. It does not depend on the lengths."""
        return self._layout.slots * self._layout.group_rows * (self._kv_lora_rank + 1) * 4

    def _allocate(self, allocate_workspace: Callable[[int], torch.Tensor] | None) -> torch.Tensor:
        if allocate_workspace is None:
            return torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self._device)
        name, size = "allocate_workspace's result", self.workspace_bytes
        workspace = checks.check_tensor(name, allocate_workspace(size), ["bytes"], (torch.uint8,), self._device)
        if len(workspace) < size or workspace.data_ptr() % 16 or not workspace.is_contiguous():
            raise ValueError(f"{name} has {len(workspace)} bytes; it needs {size}, contiguous and aligned to 16")
        return workspace

    def update(
        self, seq_lens: torch.Tensor, *, cu_seqlens_q: torch.Tensor | None = None, seqlen_q: int | None = None
    ) -> None:
        """Schedule a step, in one launch that a CUDA graph can capture.

        Give the query tokens of each request as offsets, or as one count `seqlen_q`, by default `max_seqlen_q`.
        Calls with other lengths than these are still correct, but share their work less evenly.
        """
        requests = len(checks.check_index_vector("seq_lens", seq_lens, "requests", self._device))
        checks.check_count("len(seq_lens)", requests, 0, self._max_requests)
        if cu_seqlens_q is None:
            seqlen_q = self._max_seqlen_q if seqlen_q is None else seqlen_q
            seqlen_q = checks.check_count("seqlen_q", seqlen_q, 0, self._max_seqlen_q)
        elif seqlen_q is None:
            checks.check_index_vector("cu_seqlens_q", cu_seqlens_q, requests + 1, self._device)
        else:
            raise ValueError(f"seqlen_q={seqlen_q} was given with cu_seqlens_q; drop one of them")
        layout, policy = self._layout, self._policy
        atom_decode_schedule(
            (layout.workers + 1,),
            self._cuts,
            seq_lens,
            or_placeholder(cu_seqlens_q, torch.int32, self._device),
            -1 if seqlen_q is None else seqlen_q,
            requests,
            self._heads,
            layout.group_rows,
            layout.workers,
            self._num_splits or 0,
            policy.least_tiles,
            policy.slack,
            policy.start_cost,
            policy.margin,
            num_warps=4,
        )
        self._has_schedule = True
