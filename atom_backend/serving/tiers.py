"""Asks each operation which tier of kernels it would give a server's calls."""

import torch

from atom_backend.ops.decode import api as decode
from atom_backend.ops.indexer import api as indexer
from atom_backend.ops.merge import api as merge
from atom_backend.ops.prefill import api as prefill
from atom_backend.ops.sparse import api as sparse
from atom_backend.ops.sparse.formats import FORMATS, PACKED_LATENT, PACKINGS
from atom_backend.ops.topk import api as topk
from atom_backend.runtime.devices import Processor
from atom_backend.runtime.platforms import fp8_dtype
from atom_backend.serving.config import ServingConfig


def tiers_of(serving: ServingConfig, processor: Processor) -> dict[str, str]:
    dtype = serving.dtype
    cache = fp8_dtype(processor) if serving.fp8_cache else dtype, serving.kv_lora_rank, serving.rope_dim
    if (attention := serving.sparse_attention) and attention.always_packed and attention.packed_format:
        cache = torch.uint8, PACKED_LATENT, PACKINGS[FORMATS[attention.packed_format]].rope
    return {
        "decode": decode.tier_for(processor, dtype, *cache),
        "top-k": topk.tier_for(processor),
        "sparse attention": sparse.tier_for(processor, dtype, *cache),
        "indexer": indexer.tier_for(processor, serving.index_heads),
        "prefill": prefill.tier_for(processor, dtype, serving.qk_dim, serving.v_dim),
        "merge": merge.tier_for(processor, dtype, serving.v_dim),
    }
