"""HY V4 Flash, which SGLang runs as it does HY V4. Its indexers select for themselves, and some only list a window."""

from atom_sglang.models.hy_v4 import USED, Backend, draft_backend

__all__ = ["USED", "Backend", "draft_backend"]

BUILDS_ON = "hy_v4"
