"""One layer's attention: the absorbed form for short queries, the expanded form for long ones."""

import dataclasses
import itertools
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl, MLACommonMetadataBuilder
from vllm.platforms import current_platform
from vllm.v1.attention.backend import max_decode_query_len

from atom_backend import mla_decode
from atom_backend.serving import plans
from atom_backend.serving.context_parallel import KeyShare
from atom_vllm import device, expanded, layer_patches, lora, memory, names
from atom_vllm.config import admit_layer
from atom_vllm.prefill import AtomPrefill

# The longest query that takes the absorbed form. That form spends 3.4 times the arithmetic on a pair of tokens, but
# spares expanding the whole context, which costs as much as some hundreds of query tokens do on the fastest kernel.
_LONGEST_ABSORBED = 128
_LONGEST_ABSORBED_FP8 = 32


class AtomAttention(MLACommonImpl):
    OWN_NAMES = (
        *("sinks", "adapters", "decode_shape", "lanes", "fp8_cache", "_expansion_bytes", "_temporary_bytes"),
        *("_our_prefill", "key_share"),
        *("use_adapters_of", "reserve_all_temporaries", "_longest_absorbed_query", "_peak_bytes"),
    )
    READ_BY: ClassVar[dict[str, str]] = {"supports_quant_query_input": MLACommonImpl.__module__}

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    adapters: Any = None

    def __init__(self, *, sinks: torch.Tensor | None = None, **layer: Any) -> None:
        super().__init__(**layer)
        config = get_current_vllm_config()
        names.choose_prefill(config.attention_config)  # the layer selects its prefill backend next
        self._our_prefill = names.is_atom(config.attention_config.mla_prefill_backend)
        admit_layer(
            config,
            self,
            sliding_window=layer["sliding_window"],
            has_sinks=sinks is not None,
            our_prefill=self._our_prefill,
        )
        self.sinks = sinks
        self.fp8_cache = self.kv_cache_dtype.startswith("fp8")
        dtype, gpu = config.model_config.dtype, device.worker_device(config)
        self.key_share = KeyShare(
            self.dcp_world_size, self.dcp_rank, config.parallel_config.cp_kv_cache_interleave_size
        )
        longest = self._longest_absorbed_query(config)
        shape = plans.DecodeShape(
            max_requests=config.scheduler_config.max_num_seqs * (longest if self.dcp_world_size > 1 else 1),
            max_query_len=longest,
            usual_query_len=1 + config.num_speculative_tokens,
            heads=self.num_heads * self.dcp_world_size,  # context parallelism gathers every rank's heads
            kv_lora_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            dtype=dtype,
            kv_dtype=current_platform.fp8_dtype() if self.fp8_cache else dtype,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            device=gpu,
            prefix_caching=bool(config.cache_config.enable_prefix_caching),
        )
        self.supports_quant_query_input = plans.rounds_queries(shape)
        self.decode_shape = dataclasses.replace(shape, fp8_queries=self.supports_quant_query_input)
        self._expansion_bytes, self._temporary_bytes = self._peak_bytes(config)
        layer_patches.install()
        plans.reserve_scratch(self.decode_shape, memory.lanes(config))
        # vLLM makes a group's builders in a row, one for each micro-batch, and tells none which it is.
        self.lanes = itertools.cycle(range(memory.lanes(config)))

    def use_adapters_of(self, layer: Any) -> None:
        """Once vLLM has wrapped the layers."""
        self.adapters = lora.adapters_of(layer)

    def _longest_absorbed_query(self, config: Any) -> int:
        if self.dcp_world_size > 1:  # where each token reads the keys by itself
            return int(max_decode_query_len(config))
        longest: int = _LONGEST_ABSORBED_FP8 if self.fp8_cache else _LONGEST_ABSORBED
        # A prompt's chunks depend on the rest of the batch, so batch invariance needs one kernel for every length.
        # vLLM's own expanded form leaves out an adapter on `kv_b_proj`.
        loses_adapters = config.lora_config and not names.is_atom(config.attention_config.mla_prefill_backend)
        if envs.VLLM_BATCH_INVARIANT or loses_adapters:
            longest = config.scheduler_config.max_num_batched_tokens + config.scheduler_config.max_num_seqs
        return max(longest, int(max_decode_query_len(config)))

    def reserve_workspace(self) -> None:
        """In vLLM's memory profile, take for a moment what our temporaries can need beyond those that it allows for."""
        memory.take_briefly(self._temporary_bytes - self._expansion_bytes, self.decode_shape.device)

    def reserve_all_temporaries(self) -> None:
        """The same, for a layer that allows for none."""
        memory.take_briefly(self._temporary_bytes, self.decode_shape.device)

    def _peak_bytes(self, config: Any) -> tuple[int, int]:
        """Of a chunk of context in the expanded form, and of a whole call in either form."""
        shape = self.decode_shape
        tokens = min(config.scheduler_config.max_num_batched_tokens, shape.max_requests * shape.max_query_len)
        absorbed = 2 * tokens * shape.heads * shape.kv_lora_rank  # queries and outputs
        context_tokens = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
        expansion = context_tokens * self.num_heads * (self.qk_nope_head_dim + self.v_head_dim) * shape.dtype.itemsize
        return expansion, max(absorbed * shape.dtype.itemsize, expansion + memory.PREFILL_SCRATCH_BYTES)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        decode = attn_metadata.decode
        return mla_decode(
            q,
            kv_c_and_k_pe_cache,
            decode.block_table,
            decode.key_counts,
            scale=self.scale,
            kv_lora_rank=self.kv_lora_rank,
            cu_seqlens_q=decode.cu_seqlens_q,
            max_seqlen_q=decode.longest_query,
            table_rows=decode.table_rows,
            causal=attn_metadata.causal,
            sink=self.key_share.sinks(self.sinks),
            q_scale=layer._q_scale if self.supports_quant_query_input else None,
            kv_scale=layer._k_scale if self.fp8_cache else None,
            fp8_arithmetic=self.supports_quant_query_input,
            plan=decode.plan,
            return_lse=self.need_to_return_lse_for_decode,
        )

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        prefill = attn_metadata.prefill
        arguments = q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output
        if expanded.serves(self, prefill):
            expanded.attend(self, *arguments, sinks=self.sinks, adapters=self.adapters)
            return
        if isinstance(prefill.prefill_backend, AtomPrefill):  # which the layers of a group share
            prefill.prefill_backend.use_sinks(self.sinks)
        super().forward_mha(*arguments, output_scale)

    def _concat_k_nope_k_pe(self, k_nope: torch.Tensor, k_pe: torch.Tensor) -> Any:
        """vLLM's own loops only hand the result to the prefill backend."""
        return (k_nope, k_pe) if self._our_prefill else super()._concat_k_nope_k_pe(k_nope, k_pe)
