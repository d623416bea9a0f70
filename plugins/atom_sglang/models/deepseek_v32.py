"""DeepSeek V3.2 and GLM-5: SGLang's own backend, with its metadata and cache writes, on our kernels."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend, DeepseekSparseAttnMultiStepBackend
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_mha import DeepseekMHAForwardMixin

from atom_backend import mla_prefill, sparse_mla
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import scratch
from atom_backend.serving.sharding import Shards
from atom_sglang import lora, self_check, sharding, sparse, v32_indexer
from atom_sglang.contract import CONTRACT
from atom_sglang.expanded import KeyParts, operand
from atom_sglang.topk import V32Topk

_ATTENTION = "sglang.srt.layers.attention"
_STOCK = f"{_ATTENTION}.dsa_backend:DeepseekSparseAttn"
USED = {
    **v32_indexer.USED,
    f"{_STOCK}Backend": "speculative_step_id topk speculative_num_steps seed_dsa_topk_from_draft_extend",
    f"{_STOCK}MultiStepBackend": "topk speculative_num_steps seed_dsa_topk_from_draft_extend",
    f"{_ATTENTION}.dsa_backend:DSAMetadata": (
        "real_page_table page_size token_to_batch_idx cu_seqlens_q cu_seqlens_k max_seq_len_q"
    ),
    f"{_ATTENTION}.dsa.dsa_topk_backend:DSATopKBackend.topk_transform": (
        "logits lengths topk topk_transform_method attn_metadata row_starts batch_idx_list force_unfused_topk"
    ),
}


class Backend(DeepseekSparseAttnBackend):
    OWN_NAMES = (
        "_kv_format",
        "_our_topk",
        "_our_indexer",
        "_batch_invariant",
        "_mla_layers",
        "_exchange",
        "_shards",
        "_prefill",
    )
    _prefill = False

    use_mha: bool

    def __init__(self, runner: Any, **step: Any) -> None:
        packed = runner.token_to_kv_pool.dsa_kv_cache_store_fp8
        self._kv_format = "deepseek_v32" if packed else "plain"
        serving = sparse.prepare(runner, self._kv_format)
        self._our_topk, self._batch_invariant = serving.our_topk, serving.batch_invariant
        self._our_indexer = serving.our_indexer
        self._mla_layers = [m for m in runner.model.modules() if isinstance(m, DeepseekMHAForwardMixin)]
        super().__init__(runner, **step)
        # On this route SGLang hands over the query's parts unjoined and the cache as it is, and plans nothing.
        self.dsa_prefill_impl = self.dsa_decode_impl = "fa3"
        self.enable_auto_select_prefill_impl = False  # or each batch would choose another route
        if self._batch_invariant:  # whether a short prompt is expanded would depend on the others
            self.supports_mha_one_shot = False
        if self._our_topk:
            self.dsa_topk_backend = V32Topk()
        if self._our_indexer:
            v32_indexer.take_over(runner.model, runner.token_to_kv_pool)
        self._exchange = sharding.exchange_for(runner, runner.req_to_token_pool.req_to_token.device)
        self._shards: Shards | None = None
        if sharding.may_shard(serving):
            sharding.shard_indexers(runner.model, self._exchange.layer if self._exchange else sharding.layer_of(runner))
        self_check.check_v32(self, runner, self._kv_format)

    def set_dsa_prefill_impl(self, forward_batch: Any = None) -> None:
        super().set_dsa_prefill_impl(forward_batch)
        if self.use_mha:
            self.use_mha = not any(lora.needs_absorbed_form(attn, forward_batch) for attn in self._mla_layers)

    def _refresh_paged_mqa_schedule_metadata(self, metadata: Any, seqlens_32_2d: torch.Tensor) -> None:
        if not self._our_indexer:  # it plans DeepGEMM's work
            super()._refresh_paged_mqa_schedule_metadata(metadata, seqlens_32_2d)

    def _build_topk_v2_plan(self, seqlens_expanded: torch.Tensor) -> Any:
        return None if self._our_topk else super()._build_topk_v2_plan(seqlens_expanded)

    def forward_extend(self, q: Any, k: Any, v: Any, layer: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Tells `_forward_fa3`, which is not given the batch, of its shards and whether it holds prompts."""
        self._prefill = forward_batch.forward_mode.is_extend_without_speculative()
        self._shards = sharding.shards_of(self._exchange.layer if self._exchange else None, forward_batch)
        try:
            return super().forward_extend(q, k, v, layer, forward_batch, *args, **kwargs)
        finally:
            self._shards, self._prefill = None, False

    @untraced
    def _forward_fa3(
        self,
        *,
        q_rope: torch.Tensor,
        kv_cache: torch.Tensor,
        v_head_dim: int,
        q_nope: torch.Tensor,
        page_table: torch.Tensor,
        cache_seqlens: torch.Tensor,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_k: torch.Tensor | None = None,
        max_seqlen_q: int = 1,
        sm_scale: float,
        logit_cap: float = 0.0,
        page_size: int = 1,
    ) -> torch.Tensor:
        """`page_table` holds each token's picks, and `cache_seqlens` their count. Padding can make the two differ."""

        def attend(rows: slice, q: Any, out: torch.Tensor | None = None) -> torch.Tensor:
            return sparse_mla(
                q,
                kv_cache if self._kv_format == "plain" else kv_cache.view(torch.uint8),
                page_table[rows],
                scale=sm_scale,
                kv_format=self._kv_format,
                kv_lora_rank=v_head_dim,
                lengths=cache_seqlens[rows] if len(cache_seqlens) >= rows.stop else None,
                batch_invariant=self._batch_invariant,
                prefill=self._prefill,
                workspace=scratch.workspace(q_nope.device),
                out=out,
                return_lse=False,
            )[0]

        if self._exchange and self._shards and self._shards.attention:
            return sharding.attend(self._exchange, (q_nope, q_rope), self._shards, attend)
        return attend(slice(len(q_nope)), (q_nope, q_rope))

    @untraced
    def _forward_standard_mha(
        self,
        q: torch.Tensor,
        k: torch.Tensor | KeyParts,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        metadata: Any,
    ) -> torch.Tensor:
        """Prompts so short that top-k keeps every key. The keys are whole sequences."""
        out, _ = mla_prefill(
            q.view(-1, layer.tp_q_head_num, layer.head_dim),
            operand(k.view(-1, layer.tp_k_head_num, layer.head_dim)),
            v.view(-1, layer.tp_v_head_num, layer.v_head_dim),
            metadata.cu_seqlens_q,
            metadata.cu_seqlens_k,
            scale=layer.scaling,
            max_seqlen_q=metadata.max_seq_len_q,
            return_lse=False,
        )
        return out


def draft_backend(factory: Any, for_loop: bool, backend: type[Backend] = Backend) -> Any:
    """EAGLE's backend for the drafting loop, or for the pass before it."""
    runner, seeding = (
        factory.draft_model_runner,
        {"seed_dsa_topk_from_draft_extend": factory.seed_dsa_topk_from_draft_extend},
    )
    if not for_loop:
        return backend(runner, **seeding)
    loop = {"topk": factory.topk, "speculative_num_steps": factory.speculative_num_steps, **seeding}
    steps = DeepseekSparseAttnMultiStepBackend(runner, **loop)  # which names the class of its steps
    ours = [backend(runner, speculative_step_id=step, **loop) for step in range(len(steps.attn_backends))]
    CONTRACT.assign(steps, "attn_backends", ours)
    return steps
