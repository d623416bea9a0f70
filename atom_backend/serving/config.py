"""What the support check is told about a server, in terms that fit either engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from atom_backend.serving import models


@dataclass(frozen=True)
class ServingConfig:
    """The defaults describe a DeepSeek-V3 that atom serves, so a plugin gives only what it knows so far."""

    engine: str = "the engine"

    # The model
    model: str = "this model"
    model_type: str = "deepseek_v3"
    has_mla: bool = True
    sparse: bool = False
    sliding_window: bool = False
    sinks: bool = False
    dtype: torch.dtype = torch.bfloat16
    kv_lora_rank: int = 512
    rope_dim: int = 64
    qk_dim: int = 192
    v_dim: int = 128
    index_heads: int = 64

    # How it is served
    cache: str = "auto"  # as --kv-cache-dtype spells it
    our_prefill: bool = True
    our_decode: bool = True
    other_backend: str | None = None  # which serves the prefill or the decode that is not ours
    our_topk: bool = True
    engine_scores: bool = False  # a setting needs the engine's own scoring of keys
    on_hopper: bool = True
    older_sm: int | None = None  # of an NVIDIA GPU before Hopper: 80, 89...
    platform: str = field(default_factory=lambda: "rocm" if torch.version.hip else "cuda")  # later sm_90, gfx942...
    is_draft: bool = False
    speculative_method: str | None = None  # in the engine's spelling
    batch_invariant: bool = False
    host_cache: bool = False  # HiSparse
    decode_context_parallel: bool = False  # the ranks divide the keys
    prefill_context_parallel: bool = False  # the ranks divide a prompt's tokens
    ignored_flags: tuple[str, ...] = ()  # which only choose among the engine's kernels that atom replaces
    flags: Mapping[str, Any] = field(default_factory=dict)  # other settings, which only the engine's plugin reads

    @property
    def sparse_family(self) -> models.Family | None:
        """None for a dense model, and for a sparse one that atom does not serve."""
        return models.sparse_family(self.model, self.model_type) if self.sparse else None

    @property
    def sparse_attention(self) -> models.SparseAttention | None:
        return self.sparse_family.sparse if self.sparse_family else None

    @property
    def our_indexer(self) -> bool:
        """A top-k of the engine's keeps its scoring too."""
        family = self.sparse_family
        return family is not None and family.our_indexer and self.our_topk and not self.engine_scores

    @property
    def lacks_fp8(self) -> bool:
        """Triton then has no e4m3 type."""
        return self.older_sm is not None and self.older_sm < 89

    @property
    def has_expanded_form(self) -> bool:
        return self.sparse_attention is None or self.sparse_attention.expands_short_prompts

    @property
    def context_parallel(self) -> bool:
        return self.decode_context_parallel or self.prefill_context_parallel

    @property
    def on_amd(self) -> bool:
        return self.platform.startswith(("rocm", "gfx"))

    @property
    def fp8_cache(self) -> bool:
        return self.cache.startswith("fp8")
