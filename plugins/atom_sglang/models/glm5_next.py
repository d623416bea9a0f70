"""GLM-5.3-Flash, whose sparse layers SGLang runs on V3.2's backend. Its pooled indexer selects for itself."""

from atom_sglang.models.deepseek_v32 import USED, Backend, draft_backend

__all__ = ["USED", "Backend", "draft_backend"]

BUILDS_ON = "deepseek_v32"
