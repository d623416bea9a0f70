"""Our folders among the user's."""

from collections.abc import Callable
from pathlib import Path

import platformdirs


def _ours(find: Callable[[str], Path]) -> Path:
    try:
        return find("atom-backend")
    except RuntimeError:  # a container's user may have no home, and a server must still start
        return Path("/nonexistent/atom-backend")


def cache_folder() -> Path:
    return _ours(platformdirs.user_cache_path)


def config_folder() -> Path:
    return _ours(platformdirs.user_config_path)
