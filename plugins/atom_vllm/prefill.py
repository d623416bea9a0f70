"""Our prefill and merge, behind vLLM's interfaces. vLLM lays their LSE out as [heads, tokens], our transpose."""

from typing import Any

import torch
from vllm import envs
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from atom_backend import merge_states, mla_prefill
from atom_backend.ops.merge.warmup import warm_up_merge
from atom_backend.ops.prefill.args import WholeOrParts
from atom_backend.ops.prefill.warmup import warm_up_prefill
from atom_vllm import self_check
from atom_vllm.contract import CONTRACT
from atom_vllm.device import worker_device
from atom_vllm.names import NAME


class AtomPrefill(MLAPrefillBackend):
    """For callers with their own loop over the context: Kimi's layer, context parallelism, other decode backends."""

    OWN_NAMES = ("sinks", "use_sinks")

    sinks: torch.Tensor | None = None

    def use_sinks(self, sinks: torch.Tensor | None) -> None:
        """Of the layer that calls next. They join the new tokens' softmax, and no chunk's."""
        self.sinks = sinks

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def clone(self) -> Any:
        """Each metadata builder clones its layer's backend at start-up, whichever backend does the decoding."""
        CONTRACT.check_subclasses()
        warm_up_prefill(
            qk_dim=self.qk_nope_head_dim + self.qk_rope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            v_dim=self.v_head_dim,
            dtype=self.vllm_config.model_config.dtype,
            device=worker_device(self.vllm_config),
        )
        self_check.check_prefill(self)
        return super().clone()

    def run_prefill_new_tokens(
        self,
        q: torch.Tensor,
        k: WholeOrParts,
        v: torch.Tensor,
        return_softmax_lse: bool,
        out: torch.Tensor | None = None,
        output_scale: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if output_scale is not None:
            raise ValueError("output_scale was given, but atom's prefill does not quantize its output")
        offsets = self._prefill_metadata.query_start_loc
        lse = _new_lse(q) if return_softmax_lse else None
        out, _ = mla_prefill(
            q,
            k,
            v,
            offsets,
            offsets,
            scale=self.scale,
            max_seqlen_q=self._prefill_metadata.max_query_len,
            sink=self.sinks,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            out=out,
            out_lse=None if lse is None else lse.T,
            return_lse=return_softmax_lse,
        )
        return out if lse is None else (out, lse)

    def run_prefill_context_chunk(
        self, chunk: Any, q: torch.Tensor, k: WholeOrParts, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        lse = _new_lse(q)
        out, _ = mla_prefill(
            q,
            k,
            v,
            chunk.query_start_loc,
            chunk.cu_seq_lens,
            scale=self.scale,
            causal=False,
            max_seqlen_q=chunk.max_query_len,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            out=out,
            out_lse=lse.T,
        )
        return out, lse


def _new_lse(q: torch.Tensor) -> torch.Tensor:
    return q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def warm_up_merges(vllm_config: Any, device: torch.device) -> None:
    """For every MLA layer of this process, since those of other backends, in a draft model say, get our merge too."""
    head_dims = set()
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if prefill := getattr(layer, "prefill_backend", None):
            head_dims.add(prefill.v_head_dim)
            if not prefill.supports_out():  # it may pad its output to the width of the keys
                head_dims.add(prefill.qk_nope_head_dim + prefill.qk_rope_head_dim)
    for head_dim in sorted(head_dims):
        warm_up_merge(head_dim=head_dim, dtype=vllm_config.model_config.dtype, device=device)
        self_check.check_merge(head_dim, vllm_config)


def merge_attn_states(
    output: torch.Tensor,
    prefix_output: torch.Tensor,
    prefix_lse: torch.Tensor,
    suffix_output: torch.Tensor,
    suffix_lse: torch.Tensor,
    output_lse: torch.Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: torch.Tensor | None = None,
) -> None:
    merge_states(
        prefix_output,
        prefix_lse.T,
        suffix_output,
        suffix_lse.T,
        tokens_with_context=prefill_tokens_with_context,
        out_scale=output_scale,
        out=output,
        out_lse=None if output_lse is None else output_lse.T,
        return_lse=output_lse is not None,
    )
