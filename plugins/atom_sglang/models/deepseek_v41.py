"""DeepSeek V4.1, which SGLang runs on V4's backend. Its indexers have a selector of their own, which stays."""

from atom_sglang.models.deepseek_v4 import USED, Backend, draft_backend

__all__ = ["USED", "Backend", "draft_backend"]

BUILDS_ON = "deepseek_v4"
