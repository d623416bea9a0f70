"""Turns vLLM's description of a step into a planned decode call, once for all layers."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from atom_backend import DecodePlan
from atom_backend.serving.plans import DecodePlans
from atom_vllm import self_check
from atom_vllm.prefill import warm_up_merges


@dataclass
class AtomDecodeMetadata(MLACommonDecodeMetadata):
    OWN_NAMES = ("update_plan", "table_rows")

    plan: DecodePlan
    page_size: int
    longest_query: int
    cu_seqlens_q: torch.Tensor | None  # None where every request has `longest_query` tokens
    key_counts: torch.Tensor  # what the kernel takes for `seq_lens`
    table_rows: torch.Tensor | None = None

    def update_plan(self) -> None:
        self.plan.update(
            self.key_counts,
            cu_seqlens_q=self.cu_seqlens_q,
            seqlen_q=self.longest_query if self.cu_seqlens_q is None else None,
            block_table=self.block_table,
            page_size=self.page_size,
            table_rows=self.table_rows,
        )


class AtomMetadataBuilder(MLACommonMetadataBuilder):
    OWN_NAMES = ("_plans", "_key_share", "_has_sinks", "_causal", "_by_token", "_split_into_tokens")
    READ_BY: ClassVar[dict[str, str]] = {"supports_draft_decode_metadata_update": "vllm.v1.worker.utils"}

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[Any] = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar[bool] = True
    supports_non_causal_multi_token_dcp: ClassVar[bool] = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        # The layers of a group have one cache format and one head count.
        impl = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl
        self.reorder_batch_threshold = impl.decode_shape.max_query_len
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in layers:
            layer.impl.use_adapters_of(layer)
        self._key_share, self._has_sinks = impl.key_share, any(layer.impl.sinks is not None for layer in layers)
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1  # vLLM would not advance a rank's lengths
        # Each token's row of the table and count of keys, where a graph finds them again.
        self._by_token = [
            torch.zeros(impl.decode_shape.max_requests, dtype=torch.int32, device=device) for _ in range(2)
        ]
        self._plans = DecodePlans(impl.decode_shape, next(impl.lanes))
        self._plans.warm_up()
        self_check.check_dense(impl, kv_cache_spec, self._plans)
        warm_up_merges(vllm_config, impl.decode_shape.device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        self._causal = common_attn_metadata.causal is not False
        return super().build(common_prefix_len, common_attn_metadata, fast_build)

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        max_seq_len: int,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: torch.Tensor | None,
    ) -> AtomDecodeMetadata:
        # `max_query_len` also counts the prefills beside these requests.
        offsets = query_start_loc_cpu.numpy()
        longest = 1 if max_query_len == 1 else max(int((offsets[1:] - offsets[:-1]).max()), 1)
        # A graph's padding requests have no tokens by the offsets, but own rows of q. As a uniform batch of empty
        # requests they get zeros, and a replay takes the same plan and the same form as its capture.
        uniform = num_decode_tokens == longest * len(seq_lens_device)
        is_share = dcp_tot_seq_lens_device is not None
        decode = AtomDecodeMetadata(
            block_table=block_table_tensor,
            # vLLM drops the result of a rank that has no key by these lengths, which would lose its sinks.
            seq_lens=dcp_tot_seq_lens_device if is_share and self._has_sinks else seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            plan=self._plans.for_query_len(longest),
            page_size=self.kv_cache_spec.block_size,
            longest_query=longest,
            cu_seqlens_q=None if uniform else query_start_loc_device,
            key_counts=seq_lens_device,
        )
        if is_share and longest > 1 and self._causal:
            decode = self._split_into_tokens(decode, query_start_loc_device, num_decode_tokens)
        decode.update_plan()
        return decode

    def _split_into_tokens(self, decode: AtomDecodeMetadata, offsets: torch.Tensor, tokens: int) -> AtomDecodeMetadata:
        seen = self._key_share.seen_by_tokens(decode.dcp_tot_seq_lens, offsets, tokens)
        rows, counts = (kept[:tokens].copy_(values) for kept, values in zip(self._by_token, seen, strict=True))
        plan = self._plans.for_query_len(1)
        return replace(decode, table_rows=rows, key_counts=counts, plan=plan, longest_query=1, cu_seqlens_q=None)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Captured in the draft model's graph, which runs several steps with no call to `build`."""
        metadata.decode.update_plan()
