"""DeepSeek V4: SGLang's own backend, with its metadata and compressor, on our kernels."""

from typing import Any

import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend, DeepseekV4MultiStepBackend
from sglang.srt.layers.cp.utils import is_cp_active
from sglang.srt.runtime_context import get_parallel

from atom_backend import sparse_mla
from atom_backend.runtime.tracing import untraced
from atom_backend.serving import scratch
from atom_sglang import self_check, sparse, startup, v4_indexer
from atom_sglang.topk import V4Topk

_ATTENTION = "sglang.srt.layers.attention"
_BATCH = "sglang.srt.model_executor.forward_batch_info:ForwardBatch"
_UNINDEXED_RATIOS = (0, 128)  # of layers with a window alone, and with every compressed key too
REPLACED = {
    f"{_ATTENTION}.dsv4.indexer:topk_transform_flashinfer_fused": (
        "scores seq_lens page_tables out_page_indices page_size out_raw_indices"
    ),
}
USED = {
    **v4_indexer.USED,
    _BATCH: f"{v4_indexer.USED[_BATCH]} global_num_token_non_padded_cpu",
    f"{_ATTENTION}.deepseek_v4_backend:DeepseekV4AttnBackend": "speculative_step_id topk speculative_num_steps",
    f"{_ATTENTION}.deepseek_v4_backend:DeepseekV4AttnBackend.init_forward_metadata_prefill": (
        "extend_seq_lens need_compress"
    ),
}


class Backend(DeepseekV4AttnBackend):
    OWN_NAMES = ("_layers", "_heads", "_attend", "_picker", "_prefill", "_sliding")
    _prefill = _sliding = False

    def __init__(self, runner: Any, **step: Any) -> None:
        serving = sparse.prepare(runner, "deepseek_v4")
        super().__init__(runner, **step)
        layers = startup.attention_layers(runner)
        self._layers = layers if get_parallel().enable_cp_decode_attn_tp else layers[:1]
        self._flash_mla_with_kvcache = self._attend
        if serving.our_topk:
            self.dsa_topk_backend = V4Topk()
            self.flashinfer_topk_transform = self.dsa_topk_backend.transform
        self._picker = v4_indexer.Picker(runner) if serving.our_indexer else None
        self_check.check_v4(self, runner)

    @property
    def _heads(self) -> int:
        """Of the running layer. `--enable-cp-decode-attn-tp` lowers its count for as long as it runs."""
        return min(int(layer.tp_q_head_num) for layer in self._layers)

    def init_forward_metadata_prefill(self, *args: Any, **kwargs: Any) -> Any:
        """SGLang calls this before an eager prefill, and before a graph's capture and each of its replays."""
        if self._picker and kwargs.get("need_compress", True):  # a DSpark block has only its window
            self._picker.note_prefill(kwargs["extend_seq_lens"])
        return super().init_forward_metadata_prefill(*args, **kwargs)

    def forward_c4_indexer(
        self,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        c4_indexer: Any,
        forward_batch: Any,
        alt_streams: Any = None,
        enable_multi_stream: bool = False,
        q_lora_ready: Any = None,
        skip_compressor: bool = False,
        q_lora_quant: Any = None,
    ) -> None:
        if self._picker is None or forward_batch.forward_mode.is_idle():
            options = (alt_streams, enable_multi_stream, q_lora_ready, skip_compressor, q_lora_quant)
            super().forward_c4_indexer(x, q_lora, c4_indexer, forward_batch, *options)
            return
        positions = self.forward_metadata.core_metadata.positions
        tokens = min(len(x), len(q_lora), len(positions))  # any of them may be padded
        inputs = {"x": x[:tokens], "q_lora": q_lora[:tokens], "positions": positions[:tokens]}
        inputs |= {"c4_indexer": c4_indexer, "forward_batch": forward_batch}
        if enable_multi_stream:
            q, weights = self._forward_prepare_multi_stream(
                **inputs, alt_streams=alt_streams, q_lora_ready=q_lora_ready
            )
        else:
            quantised = q_lora_quant if len(q_lora) == tokens else None
            q, weights = self._forward_prepare_normal(**inputs, skip_compressor=skip_compressor, q_lora_quant=quantised)
        cache = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=c4_indexer.layer_id)
        self._picker.pick(self.forward_metadata, forward_batch, cache, q, weights, self.speculative_num_draft_tokens)

    def _forward_attention(
        self, q: Any, k: Any, v: Any, layer: Any, forward_batch: Any, compress_ratio: int, *args: Any, **options: Any
    ) -> Any:
        """Notes for `_attend` whether the tokens are those of prompts, and whether their windows slide.

        Context parallelism deals a prompt's tokens out in turn. A row of padding may pick the dummy slot, whose NaN
        would reach its team. A graph is replayed with such rows.
        """
        self._prefill = forward_batch.forward_mode.is_extend_without_speculative()
        in_order = self._prefill and not is_cp_active(forward_batch)
        real_rows = forward_batch.global_num_token_non_padded_cpu
        is_padded = (real_rows is not None and len(q) > real_rows) or v4_indexer.is_capturing(q)
        self._sliding = in_order and not is_padded and compress_ratio in _UNINDEXED_RATIOS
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
            prefill=self._prefill,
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
