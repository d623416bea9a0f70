"""The shape of a layer's decode calls, and the plans that serve them."""

import functools
import logging
from dataclasses import dataclass

import torch

from atom_backend import envs
from atom_backend.ops.decode.hopper.launch import has_variant
from atom_backend.ops.decode.plan import DecodePlan
from atom_backend.ops.decode.warmup import warm_up_decode
from atom_backend.runtime.devices import hopper_tier_allowed, processor_of
from atom_backend.serving import scratch

logger = logging.getLogger("atom_backend")

# The row tiles of the decode kernels, in heads x query tokens.
_ROW_TILES = (16, 32, 64)


@dataclass(frozen=True)
class DecodeShape:
    """All that a layer's decode calls can ask for."""

    max_requests: int
    max_query_len: int
    usual_query_len: int  # of a running request: one token and its drafts
    heads: int
    kv_lora_rank: int
    rope_dim: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    batch_invariant: bool
    device: torch.device
    fp8_queries: bool = False
    prefix_caching: bool = False


def rounding_pays(rows: int) -> bool:
    """For so many query rows a request: those that take the widest tile, which the tensor cores bound."""
    return rows > _ROW_TILES[-2]


def rounds_queries(shape: DecodeShape) -> bool:
    """Whether to take e4m3 queries from an engine whose own kernel for this cache takes them."""
    is_possible = shape.kv_dtype.itemsize == 1 and shape.dtype == torch.bfloat16  # which fp8 queries give as output
    pays = rounding_pays(shape.heads * shape.usual_query_len) and not shape.batch_invariant
    asked = envs.FP8_QUERIES.get()
    return is_possible and hopper_tier_allowed(processor_of(shape.device)) and (pays if asked is None else asked)


def _tiles_give_equal_bits(shape: DecodeShape) -> bool:
    """In batch-invariant mode the Hopper tier's do. Elsewhere a request's tile must not depend on its neighbours."""
    on_hopper = hopper_tier_allowed(processor_of(shape.device))
    return on_hopper and has_variant(shape.dtype, shape.kv_dtype, shape.kv_lora_rank, shape.rope_dim)


class DecodePlans:
    """A plan for each row tile, so that one-token steps do not pay for the longest query that may come."""

    def __init__(self, shape: DecodeShape, lane: int = 0) -> None:
        self._shape, self._lane = shape, lane
        self._may_share = shape.prefix_caching and envs.SHARE_PREFIXES.get()
        limits = {shape.max_query_len}
        if not shape.batch_invariant or _tiles_give_equal_bits(shape):
            useful = {1, shape.usual_query_len, *(rows // shape.heads for rows in _ROW_TILES)}
            limits |= {limit for limit in useful if 0 < limit < shape.max_query_len}
        # The widest comes first, so that the others fit the buffer that it makes.
        self._plans = {limit: self._new_plan(limit) for limit in sorted(limits, reverse=True)}

    def _new_plan(self, max_seqlen_q: int) -> DecodePlan:
        shape = self._shape
        return DecodePlan(
            max_requests=shape.max_requests,
            heads=shape.heads,
            device=shape.device,
            max_seqlen_q=max_seqlen_q,
            kv_lora_rank=shape.kv_lora_rank,
            kv_dtype=shape.kv_dtype,
            batch_invariant=shape.batch_invariant,
            share_prefixes=self._may_share,
            allocate_workspace=lambda size_bytes: scratch.reserve(shape.device, size_bytes, self._lane),
        )

    def warm_up(self) -> None:
        shape = self._shape
        for plan in self._plans.values():
            warm_up_decode(plan, dtype=shape.kv_dtype if shape.fp8_queries else shape.dtype, rope_dim=shape.rope_dim)
        if self._may_share:
            _announce_sharing(
                self.for_query_len(min(shape.usual_query_len, shape.max_query_len)).state.bundler is not None
            )

    def for_query_len(self, longest: int) -> DecodePlan:
        for limit, plan in reversed(self._plans.items()):
            if longest <= limit:
                return plan
        raise ValueError(f"a decode request has {longest} query tokens; atom planned for {self._shape.max_query_len}")


@functools.cache
def _announce_sharing(shares: bool) -> None:
    if shares:
        logger.info("decode reads shared prefixes once for several requests; ATOM_SHARE_PREFIXES=0 turns that off")
    else:
        logger.info(
            "decode reads each request's prefix apart: sharing needs ATOM_SHARE_PREFIXES=1, at most 32 query rows a "
            "request, a GPU with room for tiles of 64, and no batch-invariant mode"
        )


def reserve_scratch(shape: DecodeShape, lanes: int = 1) -> None:
    """Grow each lane's buffer now, so that the engine counts it when it sizes the cache. The plans come later."""
    for lane in range(lanes):
        DecodePlans(shape, lane)
