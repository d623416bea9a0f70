"""A plan's buffers for bundles, and the launches that fill them. kernels.py says what a bundle is."""

import torch

from atom_backend.ops.decode.layout import tile_choices
from atom_backend.ops.decode.sharing import kernels
from atom_backend.ops.decode.tuning.table import SharingCosts
from atom_backend.runtime.devices import Processor
from atom_backend.runtime.placeholders import or_placeholder


def can_bundle(processor: Processor, query_rows: int, kv_dtype: torch.dtype) -> bool:
    """Whether the GPU has a bundle's tile, and two requests of that many query rows fit it."""
    rows: int = kernels.BUNDLE_ROWS.value
    return 2 * query_rows <= rows and rows in tile_choices(processor, rows, kv_dtype)


def may_bundle(requests: int) -> bool:
    return bool(2 <= requests <= kernels.MOST_REQUESTS.value)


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
