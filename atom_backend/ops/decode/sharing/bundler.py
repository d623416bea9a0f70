"""A plan's buffers for bundles, and the launches that fill them. kernels.py says what a bundle is."""

import torch

from atom_backend.ops.decode.layout import Layout, tile_choices
from atom_backend.ops.decode.schedule import BOUNDARY_INTS
from atom_backend.ops.decode.sharing import apart, kernels
from atom_backend.ops.decode.sharing.variant import VARIANT
from atom_backend.ops.decode.tuning.table import SharingCosts, SplitPolicy
from atom_backend.runtime.devices import Processor
from atom_backend.runtime.placeholders import or_placeholder


def can_bundle(processor: Processor, query_rows: int, kv_dtype: torch.dtype) -> bool:
    """Whether the GPU has a bundle's tile, and two requests of that many query rows fit it."""
    rows: int = kernels.BUNDLE_ROWS.value
    return 2 * query_rows <= rows and rows in tile_choices(processor, rows, kv_dtype)


def may_bundle(requests: int) -> bool:
    return bool(2 <= requests <= kernels.MOST_REQUESTS.value)


class ScheduleApart:
    """The Hopper tier's schedule, in the two lines of apart.py."""

    def __init__(self, layout: Layout, max_requests: int, device: torch.device) -> None:
        places, workers = kernels.MOST_REQUESTS.value, layout.workers
        self.boundaries = torch.zeros(workers + 1, BOUNDARY_INTS.value, dtype=torch.int32, device=device)
        self.tails = self.boundaries.new_zeros(places, apart.TAIL_INTS.value)
        self.splits, self._lens = self.boundaries.new_zeros(2, places, 2), self.boundaries.new_zeros(2, places)
        self.wide_workers, self._workers = self.boundaries.new_zeros(1), workers
        self._wide_cost, self._slack = VARIANT["WIDE_COST"], VARIANT["APART_SLACK"]
        # Slots are counted in their own tile's rows, and the tails' lie after the bundles'.
        requests = min(max_requests, places)
        self.tail_slots = (workers + requests // 2) * kernels.BUNDLE_ROWS.value // layout.tile_rows
        self.slots = (self.tail_slots + workers + requests + 1) // 2 * 2

    def update(self, bundler: "Bundler", may_be_bundled: bool, step: tuple[object, ...], policy: SplitPolicy) -> None:
        """`step` is the schedule's arguments from the lengths to the workers."""
        lines, wide = (self.splits, self._lens, self.wide_workers), (self._slack, bundler.start_cost)
        if may_be_bundled:
            found = bundler.members, bundler.bundled_requests, self.tails
            costs = self._wide_cost, *wide, policy.start_cost
            apart.atom_decode_prefix_divide((1,), *found, *lines, self._workers, *costs, num_warps=8)
        constants = policy.least_tiles, policy.slack, policy.start_cost, policy.margin
        bundles = may_be_bundled, bundler.bundled_requests, *lines, *wide
        apart.atom_decode_schedule_apart(
            (self._workers + 1,), self.boundaries, *step, *constants, *bundles, num_warps=4
        )


class Bundler:
    def __init__(
        self, heads: int, max_seqlen_q: int, workers: int, costs: SharingCosts, start_cost: int, device: torch.device
    ) -> None:
        self.member_rows, self.costs, self.start_cost = heads * max_seqlen_q, costs, start_cost
        self._most_members = kernels.BUNDLE_ROWS.value // self.member_rows
        self._max_seqlen_q, self._workers = max_seqlen_q, workers
        places = kernels.MOST_REQUESTS.value
        self.members = torch.zeros(places, kernels.MEMBER_INTS.value, dtype=torch.int32, device=device)
        self._order, self._ranks, self.bundle_lens = torch.zeros(3, places, dtype=torch.int32, device=device)
        # A tile's rows may reach past the last member's tokens.
        self.member_tokens = self.members.new_zeros(places * max_seqlen_q + kernels.BUNDLE_ROWS.value)
        self.bundled_requests = torch.zeros(1, dtype=torch.int32, device=device)
        self.apart: ScheduleApart | None = None

    def bundle(
        self,
        seq_lens: torch.Tensor,
        offsets: torch.Tensor,
        seqlen_q: int,
        table: torch.Tensor,
        table_rows: torch.Tensor | None,
        page_size: int,
    ) -> bool:
        """Returns whether the step may be bundled. Only the device learns whether it is."""
        requests, most_keys = len(seq_lens), min(table.shape[1] * page_size, 2**30)
        if not may_bundle(requests):
            return False
        step = (
            *(self._order, self._ranks, seq_lens, offsets, seqlen_q, requests),
            *(table, *table.stride(), len(table)),
            *(or_placeholder(table_rows, torch.int32, table.device), table_rows is not None, most_keys, page_size),
        )
        bundles = self.members, self.bundle_lens
        kernels.atom_decode_prefix_rank((requests,), *step, num_warps=4)
        tokens = self.member_tokens, self._max_seqlen_q
        kernels.atom_decode_prefix_match((requests,), *step, *bundles, *tokens, num_warps=8)
        costs = self.costs.tile_cost, round(self.costs.step_cost * self._workers)
        kernels.atom_decode_prefix_bundle(
            (1,), *bundles, self.bundled_requests, requests, self._most_members, *costs, num_warps=8
        )
        return True
