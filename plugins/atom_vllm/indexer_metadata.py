"""vLLM's description of an indexer's step, without what only DeepGEMM needs, and in `index_topk`'s terms."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.v1.attention.backends.mla.indexer import (
    DeepseekV4IndexerBackend,
    DeepseekV32IndexerBackend,
    DeepseekV32IndexerMetadata,
    DeepseekV32IndexerMetadataBuilder,
)

from atom_vllm.contract import CONTRACT, VLLM
from atom_vllm.sharding import ShardingBuilder

_INDEXER = "vllm.v1.attention.backends.mla.indexer"
USED = {
    f"{_INDEXER}:DeepseekV32IndexerMetadata": "decode prefill num_decode_tokens",
    f"{_INDEXER}:DeepSeekV32IndexerDecodeMetadata": "block_table seq_lens decode_is_uniform write_max_decode_len",
    f"{_INDEXER}:DeepseekV32IndexerPrefillMetadata": "chunks shardq_gather_indices",
    f"{_INDEXER}:DeepseekV32IndexerPrefillChunkMetadata": (
        "block_table cu_seqlen_ks cu_seqlen_ke local_cu_seq_lens max_seqlen_k token_start token_end"
    ),
}
_ANY_SCORE_BYTES = 1 << 60

_is_ours = ContextVar("is_ours", default=False)


@contextmanager
def _without_schedule() -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


@functools.cache
def install() -> None:
    """vLLM's builder plans DeepGEMM's work at every step, wherever that package is present."""

    def wrap(stock: Any) -> Any:
        def schedule(context_lens: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return context_lens.new_empty(0, 2) if _is_ours.get() else stock(context_lens, *args, **kwargs)

        return schedule

    CONTRACT.patch(f"{_INDEXER}:get_paged_mqa_logits_metadata", wrap, read_by=_INDEXER)
    if hasattr(VLLM.find(f"{_INDEXER}:"), "get_num_sms"):  # from 0.36 on, it asks DeepGEMM for the SMs to plan for
        CONTRACT.patch(
            f"{_INDEXER}:get_num_sms", lambda stock: lambda: 0 if _is_ours.get() else stock(), read_by=_INDEXER
        )


class Chunk(NamedTuple):
    tokens: slice
    block_table: torch.Tensor
    lengths: torch.Tensor
    offsets: torch.Tensor | None  # of its requests' tokens, unless they have equally many
    longest: int  # a bound on the keys of all ranks together


@dataclass(kw_only=True)
class Metadata(DeepseekV32IndexerMetadata):
    OWN_NAMES = ("prefill_chunks",)

    prefill_chunks: Sequence[Chunk] = ()


def _describe(chunk: Any) -> Chunk:
    """A token's window starts where its request's keys do.

    A request without keys so lends its tokens to the next one, or to none, which changes nothing at a length of 0.
    """
    starts, tokens = chunk.cu_seqlen_ks, slice(chunk.token_start, chunk.token_end)
    offsets = torch.searchsorted(starts, chunk.local_cu_seq_lens, out_int32=True)
    return Chunk(tokens, chunk.block_table, chunk.cu_seqlen_ke - starts, offsets, chunk.max_seqlen_k)


class Builder(DeepseekV32IndexerMetadataBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        with _without_schedule():
            metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        chunks = [] if metadata.prefill is None else list(map(_describe, metadata.prefill.chunks))
        return Metadata(**vars(metadata), prefill_chunks=chunks)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        with _without_schedule():
            super().update_draft_decode_metadata(metadata)

    @staticmethod
    def _split_indexer_prefill_chunks(
        compressed_seq_lens_cpu: torch.Tensor,
        prefill_query_lens_cpu: torch.Tensor,
        workspace_size: int,
        max_logits_bytes: int,
        request_offset: int = 0,
        fused_mqa_topk_eligible: bool = False,
    ) -> Any:
        """`index_topk` bounds its own scores, so no chunk is cut for them."""
        return DeepseekV32IndexerMetadataBuilder._split_indexer_prefill_chunks(
            compressed_seq_lens_cpu, prefill_query_lens_cpu, workspace_size, _ANY_SCORE_BYTES, request_offset
        )


class V32Backend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class V4Builder(Builder, ShardingBuilder):
    pass


class V4Backend(DeepseekV4IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[V4Builder]:
        return V4Builder


def decode_rows(decode: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A table with a row for each request, and a length for each of their tokens. Either side may have been padded."""
    table, (rows, together) = decode.block_table, decode.seq_lens.shape
    if together == 1 and decode.decode_is_uniform and decode.write_max_decode_len > 1:
        together = decode.write_max_decode_len  # vLLM gave each draft token a copy of its request's row
        table, rows = table[::together], rows // together
    requests = min(rows, tokens // together)
    return table[:requests], decode.seq_lens.view(-1)[: requests * together]
