"""HY V4: V3.2's backend, on the one route by which SGLang passes on a layer's sinks. Its cache is bfloat16."""

import functools
from typing import Any

import torch

from atom_backend import sparse_mla
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import scratch
from atom_sglang import self_check
from atom_sglang.models import deepseek_v32

BUILDS_ON = "deepseek_v32"
USED: dict[str, str] = {}


class Backend(deepseek_v32.Backend):
    def __init__(self, runner: Any, **step: Any) -> None:
        super().__init__(runner, **step)
        if self._kv_format == "plain":  # SGLang allows fp8 only to a variant without sinks
            self.dsa_prefill_impl = self.dsa_decode_impl = "flashmla_sparse"
            self_check.check_sinks(self, runner)
        self.supports_mha_one_shot = False

    @untraced
    def _forward_flashmla_sparse(
        self,
        q_all: torch.Tensor,
        kv_cache: torch.Tensor,
        v_head_dim: int,
        page_table_1: torch.Tensor,
        sm_scale: float,
        topk_length: torch.Tensor | None = None,
        attn_sink: torch.Tensor | None = None,
        *for_flashmla: Any,
        **named_for_flashmla: Any,
    ) -> torch.Tensor:
        """`page_table_1` holds each token's picks, and `topk_length` their count. Padding can make the two differ."""
        tokens = len(q_all)
        out, _ = sparse_mla(
            q_all,
            kv_cache,
            page_table_1,
            scale=sm_scale,
            kv_lora_rank=v_head_dim,
            lengths=topk_length[:tokens] if topk_length is not None and len(topk_length) >= tokens else None,
            sink=attn_sink,
            batch_invariant=self._batch_invariant,
            prefill=self._prefill,
            workspace=scratch.workspace(q_all.device),
            return_lse=False,
        )
        return out


draft_backend = functools.partial(deepseek_v32.draft_backend, backend=Backend)
