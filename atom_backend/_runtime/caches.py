"""Where compiled kernels are kept between processes."""

import functools
import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory

logger = logging.getLogger("atom_backend")


def nvrtc_cache_folder() -> Path:
    """The default of cuda-core's program cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cuda-python" / "program-cache"


@functools.cache
def spare_folder(unusable: str) -> TemporaryDirectory[str]:
    """Stands in for a cache that cannot be written, until this process ends."""
    logger.warning("the kernel cache %s cannot be written; kernels that it lacks are built at every start", unusable)
    return TemporaryDirectory(prefix="atom-kernels-")
