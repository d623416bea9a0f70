"""`DecodePlan`: the schedule and scratch that all layers of a step share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from atom_backend.ops.decode import invariant
from atom_backend.ops.decode.layout import Layout, choose_layout, tile_choices
from atom_backend.ops.decode.schedule import BOUNDARY_INTS, atom_decode_schedule
from atom_backend.ops.decode.sharing.bundler import Bundler, can_bundle
from atom_backend.ops.decode.sharing.kernels import BUNDLE_ROWS
from atom_backend.ops.decode.tuning.lookup import Tuning, tuning_for
from atom_backend.ops.decode.tuning.table import SplitPolicy
from atom_backend.runtime import checks
from atom_backend.runtime.devices import Processor, processor_of
from atom_backend.runtime.launch_cache import LaunchCache
from atom_backend.runtime.placeholders import or_placeholder
from atom_backend.runtime.tracing import untraced

_MOST_SPLITS = 1024


@dataclass(slots=True)
class PlanState:
    """What a `DecodePlan` holds, for this package's own use. The first eight are its checked arguments."""

    max_requests: int
    heads: int
    max_seqlen_q: int
    kv_lora_rank: int
    kv_dtype: torch.dtype
    num_splits: int | None
    batch_invariant: bool
    device: torch.device
    layout: Layout
    policy: SplitPolicy | None  # None in batch-invariant mode
    boundaries: torch.Tensor  # the schedule: int32 [workers + 1, BOUNDARY_INTS]
    bundler: Bundler | None  # None unless it may share prefixes
    partial_out: torch.Tensor = field(init=False)  # float32; the Hopper tier lays out the whole scratch from here
    partial_lse: torch.Tensor = field(init=False)
    has_schedule: bool = False
    launch_cache: LaunchCache = field(default_factory=LaunchCache)  # of `mla_decode`


class DecodePlan:
    """Holds the schedule and scratch of `mla_decode` at fixed addresses. One plan serves one stream.

    Build it once for a capacity, call `update` once a step, and pass it to every layer's call.

    Args:
        max_requests, max_seqlen_q: the most requests in a step, and the most query tokens of one request.
        max_tokens: the most query tokens in a step, if known. It shrinks the scratch that `num_splits` needs.
        heads, kv_lora_rank, kv_dtype, device: as in the calls that it will serve.
        num_splits: forces each request's keys into this many splits. With 1, a request's result does not depend on
            the rest of the batch. By default the splits are chosen on the device, from the lengths.
        batch_invariant: splits keys at fixed positions. In all calls with this plan, a token's bits then depend only on
            its query and the keys that it sees. Unlike `num_splits=1`, a lone request still fills the GPU.
        share_prefixes: reads the leading pages that requests have in common once for several of them, in the steps in
            which that pays. It has no effect above 32 query rows a request, or with either of the two settings above.
        allocate_workspace: is called once with `workspace_bytes` and returns a uint8 tensor of at least that size.
            Its contents need not last from one `mla_decode` call to the next.
    """

    @untraced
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
        batch_invariant: bool = False,
        share_prefixes: bool = False,
        allocate_workspace: Callable[[int], torch.Tensor] | None = None,
    ) -> None:
        max_requests = checks.check_count("max_requests", max_requests, 1)
        heads = checks.check_count("heads", heads, 1)
        max_seqlen_q = checks.check_count("max_seqlen_q", max_seqlen_q, 1, 2**30 // heads)
        kv_lora_rank = checks.check_kv_lora_rank(kv_lora_rank)
        kv_dtype = checks.check_choice("kv_dtype", kv_dtype, checks.CACHE_DTYPES)
        num_splits = None if num_splits is None else checks.check_count("num_splits", num_splits, 1, _MOST_SPLITS)
        batch_invariant = bool(batch_invariant)
        if batch_invariant and num_splits is not None:
            raise ValueError(f"num_splits={num_splits} was given with batch_invariant=True; drop one of them")
        processor = processor_of(torch.device(device))
        tokens = max_requests * max_seqlen_q if max_tokens is None else checks.check_count("max_tokens", max_tokens, 0)
        tiles = tile_choices(processor, heads * max_seqlen_q, kv_dtype)
        if batch_invariant:  # a tile can affect the bits, so no table is even read
            tile_rows, policy, sharing_costs = tiles[0], None, None
        else:
            tuning = self._tuning(processor, heads, kv_dtype)
            shares = share_prefixes and num_splits is None and can_bundle(processor, heads * max_seqlen_q, kv_dtype)
            sharing_costs = tuning.sharing.get(tiles[0]) if shares else None
            tile_rows = tiles[0] if sharing_costs else tuning.tile_for(heads * max_seqlen_q, tiles)
            policy = tuning.policies[tile_rows]
        layout = choose_layout(
            processor, max_requests, heads, max_seqlen_q, tokens, tile_rows, num_splits, batch_invariant
        )
        boundaries = torch.empty(layout.workers + 1, BOUNDARY_INTS.value, dtype=torch.int32, device=device)
        bundler = None
        if sharing_costs:
            start_cost = tuning.policies[BUNDLE_ROWS.value].start_cost
            bundler = Bundler(heads, max_seqlen_q, layout.workers, sharing_costs, start_cost, boundaries.device)
            partial_rows = 2 * layout.workers * BUNDLE_ROWS.value
            layout = replace(layout, partial_rows=partial_rows, float16_rows=partial_rows)
        self.state = PlanState(
            max_requests=max_requests,
            heads=heads,
            max_seqlen_q=max_seqlen_q,
            kv_lora_rank=kv_lora_rank,
            kv_dtype=kv_dtype,
            num_splits=num_splits,
            batch_invariant=batch_invariant,
            device=boundaries.device,
            layout=layout,
            policy=policy,
            boundaries=boundaries,
            bundler=bundler,
        )

        out_floats = layout.partial_rows * kv_lora_rank
        scratch = self._allocate(allocate_workspace)[: self.workspace_bytes].view(torch.float32)
        self.state.partial_out, self.state.partial_lse = scratch[:out_floats], scratch[out_floats:]

    @property
    def workspace_bytes(self) -> int:
        """The size of the scratch. It does not depend on the lengths."""
        layout, latent = self.state.layout, self.state.kv_lora_rank
        # The portable tier stores float32 and an LSE; the Hopper tier float16, an LSE and a scale.
        return max(layout.partial_rows * (4 * latent + 4), layout.float16_rows * (2 * latent + 8))

    def _tuning(self, processor: Processor, heads: int, kv_dtype: torch.dtype) -> Tuning:
        return tuning_for(processor, kv_dtype in checks.FP8_DTYPES)

    def _allocate(self, allocate_workspace: Callable[[int], torch.Tensor] | None) -> torch.Tensor:
        if allocate_workspace is None:
            return torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.state.device)
        name, size = "allocate_workspace's result", self.workspace_bytes
        workspace = checks.check_tensor(name, allocate_workspace(size), ["bytes"], (torch.uint8,), self.state.device)
        if len(workspace) < size or workspace.data_ptr() % 16 or not workspace.is_contiguous():
            raise ValueError(f"{name} has {len(workspace)} bytes; it needs {size}, contiguous and aligned to 16")
        return workspace

    @untraced
    def update(
        self,
        seq_lens: torch.Tensor,
        *,
        cu_seqlens_q: torch.Tensor | None = None,
        seqlen_q: int | None = None,
        block_table: torch.Tensor | None = None,
        page_size: int | None = None,
        table_rows: torch.Tensor | None = None,
    ) -> None:
        """Schedule a step. A CUDA graph can capture this.

        Give the query tokens of each request as offsets, or as one count `seqlen_q`, by default `max_seqlen_q`.
        Calls with other lengths than these are still correct, but share their work less evenly.

        With `share_prefixes`, also give the step's `block_table`, `page_size` and any `table_rows`; without them
        nothing is shared. The step's calls must then have these query tokens, no shorter lengths, and a table whose
        rows agree wherever this one's do.
        """
        state = self.state
        requests = len(checks.check_index_vector("seq_lens", seq_lens, "requests", state.device))
        checks.check_count("len(seq_lens)", requests, 0, state.max_requests)
        if cu_seqlens_q is None:
            seqlen_q = state.max_seqlen_q if seqlen_q is None else seqlen_q
            seqlen_q = checks.check_count("seqlen_q", seqlen_q, 0, state.max_seqlen_q)
        elif seqlen_q is None:
            checks.check_index_vector("cu_seqlens_q", cu_seqlens_q, requests + 1, state.device)
        else:
            raise ValueError(f"seqlen_q={seqlen_q} was given with cu_seqlens_q; drop one of them")
        if block_table is not None:
            checks.check_table(block_table, table_rows, requests, state.device)
            page_size = checks.check_count("page_size", page_size, 1, 2**30)
        elif page_size is not None or table_rows is not None:
            raise ValueError("page_size or table_rows was given without block_table; give the table too")
        layout, absent = state.layout, or_placeholder(None, torch.int32, state.device)
        lengths = (seq_lens, absent if cu_seqlens_q is None else cu_seqlens_q, -1 if seqlen_q is None else seqlen_q)
        step = (state.boundaries, *lengths, requests, state.heads, layout.group_rows, layout.workers)
        grid = (layout.workers + 1,)
        if (policy := state.policy) is None:
            costs = (invariant.SPLIT_COSTS[layout.tile_rows], invariant.OVERLOADS[layout.tile_rows])
            invariant.atom_decode_invariant_schedule(
                grid, *step, layout.split_tiles, *costs, layout.pool_rows, num_warps=4
            )
        else:
            constants = (policy.least_tiles, policy.slack, policy.start_cost, policy.margin)
            bundles, bundler = (False, absent, absent, 0.0, 0), state.bundler
            if (
                bundler
                and block_table is not None
                and bundler.bundle(*lengths, block_table, table_rows, page_size or 1)
            ):
                bundles = (True, bundler.bundled_requests, bundler.bundle_lens, bundler.costs.slack, bundler.start_cost)
            atom_decode_schedule(grid, *step, state.num_splits or 0, *constants, *bundles, num_warps=4)
        state.has_schedule = True
