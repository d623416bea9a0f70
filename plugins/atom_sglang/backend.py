"""SGLang's attention interface, over our decode (the absorbed form) and our prefill (the expanded form)."""

from typing import Any, ClassVar

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from sglang.srt.layers.cp.base import get_cp_strategy
from sglang.srt.layers.cp.utils import is_cp_active
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_mha import DeepseekMHAForwardMixin
from sglang.srt.runtime_context import get_parallel

from atom_backend import mla_decode, mla_prefill
from atom_backend.runtime.tracing import untraced
from atom_backend.serving.context_parallel import KeyShare
from atom_sglang import forms, metadata, self_check, startup
from atom_sglang.contract import CONTRACT
from atom_sglang.expanded import KeyParts, operand

_EXPANDED_FORM = DeepseekMHAForwardMixin.__module__
_CONTEXT = "sglang.srt.model_executor.forward_context"


class AtomBackend(AttentionBackend):
    OWN_NAMES = (
        *("_plans", "_drafted", "_model", "_mla_layer", "_page_size", "_verifies", "_verify_mask"),
        *("_attend_absorbed", "_attend_expanded", "_pages", "_table"),
        *("_prompt_plans", "_key_share", "_plan"),
        "max_context_len",  # 0.5.23 sizes a mask of drafts by it, and fails without it
    )
    READ_BY: ClassVar[dict[str, str]] = {
        "token_to_kv_pool": _CONTEXT,
        "req_to_token_pool": _CONTEXT,
        "forward_metadata": __name__,  # SGLang only clears it
        "can_run_prefill_cuda_graph": "sglang.srt.model_executor.runner.prefill_cuda_graph_runner",
    }

    needs_cpu_seq_lens = False
    forward_metadata: metadata.Step

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        """`drafted` is for a step of EAGLE's loop: the tokens that it sees beyond the batch's lengths."""
        self._plans, self._prompt_plans = startup.prepare(runner)
        self._key_share = KeyShare(get_parallel().attn_dcp_size, get_parallel().attn_dcp_rank)
        self._drafted = drafted
        self._model = runner.model_config
        self._mla_layer = next((m for m in runner.model.modules() if isinstance(m, DeepseekMHAForwardMixin)), None)
        self._page_size = runner.page_size
        self._verifies = not runner.is_draft_worker and not runner.spec_algorithm.is_none()
        self._verify_mask: Any = None
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.max_context_len = runner.req_to_token_pool.req_to_token.shape[1]
        # SGLang's layers look on the backend for the runner's translator of cache slots: in 1.0, and in 0.5.23.
        translator = "runner_ids" if hasattr(runner, "runner_ids") else "kv_index_translator"
        CONTRACT.assign(self, translator, getattr(runner, translator), read_by=_EXPANDED_FORM)
        self_check.check_dense(self, runner, self._plans)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Eager steps come here too. A graph plans from SGLang's own buffers, so a replay needs no host work."""
        if not forward_batch.forward_mode.is_idle():
            self.forward_metadata = self._plan(forward_batch)

    def _plan(self, batch: Any) -> metadata.Step:
        if is_cp_active(batch):
            return metadata.plan_prompt_pieces(batch, self._prompt_plans, self._table(), self._page_size)
        if self._key_share.ranks == 1:
            return metadata.plan_step(batch, self._plans, self._drafted, self._table(), self._page_size)
        if batch.forward_mode.is_decode():
            slots = self.req_to_token_pool.req_to_token
            return metadata.plan_key_share(batch, self._plans, self._key_share, slots, self._page_size)
        return metadata.plan_gathered_prompts(batch, self._prompt_plans)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if self._verifies:  # a chain of drafts needs no mask; the smallest kind spares SGLang writing a full one
            cells = max_num_tokens * (max_num_tokens // max_bs)
            buffer = self.req_to_token_pool.req_to_token.new_zeros(cells, dtype=torch.bool)
            self._verify_mask = VerifyMask(buffer=buffer, mode=TreeMaskMode.QLEN_ONLY, max_bs=max_bs, is_read=False)

    @property
    def verify_mask(self) -> Any:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """Nothing that we plan depends on which tokens were drafted."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def can_run_prefill_cuda_graph(self, forward_batch: Any) -> bool:
        """A graph holds the absorbed form. Under DP attention the ranks have already agreed to replay it."""
        if self._mla_layer is None or forward_batch.global_num_tokens_cpu is not None:
            return True
        return not forms.gains_much_by_expanding(self._mla_layer, forward_batch)

    def shared_read_ends(self, fm: Any) -> Any:
        """Every layer reads SGLang's table in place, so the overlap scheduler must not write it until they all end."""
        declared = super().shared_read_ends(fm)
        return SharedReadEnds.max_of([declared, SharedReadEnds.POST_REPLAY])

    @untraced
    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **kwargs: Any,
    ) -> Any:
        sink = kwargs.get("attn_sink", kwargs.get("sinks"))
        if not startup.is_absorbed(layer, self._model):
            return self._attend_expanded(q, k, v, layer, forward_batch, sink)
        if save_kv_cache and k is not None:
            slots, k_rope = KVWriteLoc.for_batch(forward_batch), kwargs.get("k_rope")
            if is_cp_active(forward_batch):
                get_cp_strategy().materialize_full_mla_kv(forward_batch, layer, k, k_rope)
            elif k_rope is None:
                self.token_to_kv_pool.set_kv_buffer(layer, slots, k, v)
            else:
                self.token_to_kv_pool.set_mla_kv_buffer(layer, slots, k, k_rope)
        return self._attend_absorbed(q, kwargs.get("q_rope"), layer, forward_batch, sink)

    forward_decode = forward_extend

    def _attend_absorbed(
        self, q: torch.Tensor, q_rope: torch.Tensor | None, layer: Any, batch: Any, sink: torch.Tensor | None
    ) -> Any:
        step, tokens, heads, rank = self.forward_metadata, len(q), layer.tp_q_head_num, layer.v_head_dim
        q = q.view(tokens, heads, layer.qk_head_dim if q_rope is None else rank)
        given = getattr(batch, "_attn_output", None)  # where a prefill graph will read the result
        pages, partial = self._pages(layer), self._key_share.ranks > 1
        if partial and not batch.forward_mode.is_decode():
            pages, partial = batch.attn_dcp_metadata.dcp_kv_buffer, False
        out, lse = mla_decode(
            q if q_rope is None else (q, q_rope.view(tokens, heads, layer.qk_head_dim - rank)),
            pages,
            step.table,
            step.seq_lens,
            scale=layer.scaling,
            kv_lora_rank=rank,
            cu_seqlens_q=step.query_offsets(tokens),
            table_rows=step.table_rows,
            sink=self._key_share.sinks(sink) if partial else sink,
            plan=step.plan,
            out=None if given is None else given.view(tokens, heads, rank),
            return_lse=partial,
        )
        return (out, lse) if partial else out.flatten(1)

    def _pages(self, layer: Any) -> torch.Tensor:
        """A view of the cache.

        SGLang's table holds every token's slot. With a page made to start at every slot, the slot of a page's first
        token is that page's number.
        """
        slots, size = self.token_to_kv_pool.get_key_buffer(layer.layer_id), self._page_size  # [slots, 1, width]
        shape, stride = (len(slots) - size + 1, size, slots.shape[2]), slots.stride(0)
        pages: torch.Tensor = slots.as_strided(shape, (stride, stride, 1))
        return pages

    def _table(self) -> torch.Tensor:
        table: torch.Tensor = self.req_to_token_pool.req_to_token[:, :: self._page_size]
        return table

    def _attend_expanded(
        self,
        q: torch.Tensor,
        k: torch.Tensor | KeyParts,
        v: torch.Tensor,
        layer: Any,
        batch: Any,
        sink: torch.Tensor | None,
    ) -> Any:
        """The keys are one chunk of the prefixes, or whole sequences, or the new tokens. The model wrote the cache."""
        step, in_prefix = self.forward_metadata, batch.attn_attend_prefix_cache
        offsets = step.ragged_offsets
        if offsets is None:
            raise ValueError(
                f"{batch.forward_mode.name} batches take the absorbed form, and layer {layer.layer_id} did not"
            )
        if in_prefix:
            key_offsets = batch.prefix_chunk_cu_seq_lens[batch.prefix_chunk_idx]
        else:
            key_offsets = step.key_offsets if batch.mha_one_shot else offsets
        state = None
        if isinstance(k, KeyParts) and k.state:  # SGLang may have cut the padding off q
            state = k.state[0][: len(q)], k.state[1][: len(q)]
        out, lse = mla_prefill(
            q.view(len(q), layer.tp_q_head_num, layer.qk_head_dim),
            operand(k),
            v,
            offsets,
            key_offsets,
            scale=layer.scaling,
            causal=not in_prefix,
            max_seqlen_q=step.longest_query,
            sink=None if in_prefix else sink,
            state=state,
            out=state[0] if state else None,
            out_lse=state[1] if state else None,
            return_lse=bool(batch.mha_return_lse),
        )
        return out.flatten(1) if lse is None else (out, lse)
