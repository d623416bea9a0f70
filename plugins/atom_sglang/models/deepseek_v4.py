"""DeepSeek V4: SGLang's own backend, with its metadata, compressor and indexer, on our kernels."""

from typing import Any

import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend, DeepseekV4MultiStepBackend

from atom_backend import sparse_mla
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import scratch
from atom_sglang import self_check, sparse
from atom_sglang.topk import V4Topk

_ATTENTION = "sglang.srt.layers.attention"
_UNINDEXED_RATIOS = (0, 128)  # of layers with a window alone, and with every compressed key too
REPLACED = {
    f"{_ATTENTION}.dsv4.indexer:topk_transform_flashinfer_fused": (
        "scores seq_lens page_tables out_page_indices page_size out_raw_indices"
    ),
}
USED = {f"{_ATTENTION}.deepseek_v4_backend:DeepseekV4AttnBackend": "speculative_step_id topk speculative_num_steps"}


class Backend(DeepseekV4AttnBackend):
    OWN_NAMES = ("_heads", "_attend", "_sliding")

    def __init__(self, runner: Any, **step: Any) -> None:
        serving = sparse.prepare(runner, "deepseek_v4")
        super().__init__(runner, **step)
        self._heads, self._sliding = sparse.local_heads(runner), False
        self._flash_mla_with_kvcache = self._attend
        if serving.our_topk:
            self.dsa_topk_backend = V4Topk()
            self.flashinfer_topk_transform = self.dsa_topk_backend.transform
        self_check.check_v4(self, runner)

    def _forward_attention(
        self, q: Any, k: Any, v: Any, layer: Any, forward_batch: Any, compress_ratio: int, *args: Any, **options: Any
    ) -> Any:
        """Notes for `_attend` whether the tokens are prompts' and have no picks of the indexer's."""
        is_prompt = forward_batch.forward_mode.is_extend_without_speculative()
        self._sliding = is_prompt and compress_ratio in _UNINDEXED_RATIOS
        return super()._forward_attention(q, k, v, layer, forward_batch, compress_ratio, *args, **options)

    def _use_sparse_prefill(self, forward_batch: Any, *, num_qo_tokens: int) -> bool:
        """Prefill is given the packed caches as decode is, so SGLang makes no dequantised copy."""
        return False

    @untraced
    def _attend(
        self,
        *,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        indices: torch.Tensor,
        topk_length: torch.Tensor,
        extra_k_cache: torch.Tensor | None,
        extra_indices_in_kvcache: torch.Tensor,
        extra_topk_length: torch.Tensor,
        attn_sink: torch.Tensor,
        softmax_scale: float,
        **for_flashmla: Any,
    ) -> tuple[torch.Tensor]:
        """Called as FlashMLA is. Under TP, q is padded to 64 heads; the model drops their part of the output unread."""
        heads, out = slice(self._heads), q.new_empty(q.shape)  # [tokens, 1, heads, 512]
        extra = None
        if extra_k_cache is not None:
            extra = _pages(extra_k_cache), extra_indices_in_kvcache.squeeze(1), extra_topk_length
        sparse_mla(
            q[:, 0, heads],
            _pages(k_cache),
            indices.squeeze(1),
            scale=softmax_scale,
            kv_format="deepseek_v4",
            lengths=topk_length,
            extra=extra,
            sink=attn_sink[heads],
            sliding=self._sliding,
            out=out[:, 0, heads],
            workspace=scratch.workspace(q.device),
            return_lse=False,
        )
        return (out,)


def _pages(cache: torch.Tensor) -> torch.Tensor:
    return cache.squeeze(2).view(torch.uint8)


class _DraftSteps(DeepseekV4MultiStepBackend):
    def _make_step_backend(self, model_runner: Any, step_id: int) -> Backend:
        steps = self.speculative_num_steps
        return Backend(model_runner, speculative_step_id=step_id, topk=self.topk, speculative_num_steps=steps)


def draft_backend(factory: Any, for_loop: bool) -> Any:
    """EAGLE's backend for the drafting loop, or for the pass before it."""
    runner = factory.draft_model_runner
    return _DraftSteps(runner, factory.topk, factory.speculative_num_steps) if for_loop else Backend(runner)
