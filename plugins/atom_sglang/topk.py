"""Our top-k, in the place of the `DSATopKBackend` that SGLang's sparse backends and indexers consult."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

from atom_backend import topk_transform
from atom_backend.runtime.tracing import untraced


class V32Topk:
    """Answers as SGLang's default does, since it too maps picks by the table of pages and needs no table of tokens."""

    def is_sgl_kernel(self) -> bool:
        return True

    def should_use_topk_v2(self) -> bool:
        return True

    @untraced
    def topk_transform(
        self,
        logits: torch.Tensor,
        lengths: torch.Tensor,
        topk: int,
        topk_transform_method: Any,
        attn_metadata: Any,
        row_starts: torch.Tensor | None = None,
        batch_idx_list: Any = None,
        force_unfused_topk: bool = False,
        **for_other_kernels: Any,
    ) -> torch.Tensor:
        """Cache slots; or positions, where SGLang maps them later itself."""
        rows, table = len(logits), attn_metadata.real_page_table
        if force_unfused_topk or not envs.SGLANG_DSA_FUSE_TOPK.get():
            return topk_transform(logits, lengths[:rows], topk, row_starts=row_starts)
        if topk_transform_method != TopkTransformMethod.PAGED:
            raise ValueError(f"SGLang asked for {topk_transform_method.name} picks; atom's attention reads PAGED ones")
        # In decode and verify the table has a row for each token, and in prefill one for each request.
        requests = attn_metadata.token_to_batch_idx if batch_idx_list is None else batch_idx_list
        return topk_transform(
            logits,
            lengths[:rows],
            topk,
            row_starts=row_starts,
            page_table=table,
            page_size=attn_metadata.page_size,
            table_rows=None if requests is None else requests[:rows].int(),
        )


class V4Topk:
    """V4's indexer calls its FlashInfer top-k through an attribute of the backend, so ours takes that route."""

    def is_flashinfer(self) -> bool:
        return True

    def is_torch(self) -> bool:
        return False

    def is_sgl_kernel(self) -> bool:
        return True  # then rows that keep every key are not scored

    def should_use_topk_v2(self) -> bool:
        return False  # or SGLang would plan that kernel's work at each step

    @untraced
    def transform(
        self,
        scores: torch.Tensor,
        seq_lens: torch.Tensor,
        page_tables: torch.Tensor,
        out_page_indices: torch.Tensor,
        page_size: int,
        out_raw_indices: torch.Tensor | None = None,
    ) -> None:
        topk_transform(
            scores,
            seq_lens.reshape(-1),
            out_page_indices.shape[1],
            page_table=page_tables,
            page_size=page_size,
            out=out_page_indices,
            raw_out=out_raw_indices,
        )
