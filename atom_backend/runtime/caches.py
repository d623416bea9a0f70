"""Keeps NVRTC's cubins on disk between processes. Triton keeps its own: see `triton_cache`."""

import functools
import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from atom_backend.runtime.files import write_atomically
from atom_backend.runtime.folders import cache_folder

logger = logging.getLogger("atom_backend")

_CHECKSUM_BYTES = 32


def nvrtc_cache_folder() -> Path:
    return cache_folder() / "nvrtc"


@functools.cache
def warn_unwritable(cache: Path) -> None:
    logger.warning("the kernel cache %s cannot be written; kernels that it lacks are built at every start", cache)


def warn_damaged(entry: Path) -> None:
    logger.warning("the cached kernel %s is damaged; building it again", entry)


def _entry(key: str, cubin: bytes) -> bytes:
    """The checksum covers the key, so another kernel's bytes do not pass either."""
    return cubin + hashlib.sha256(key.encode() + cubin).digest()


def cached_cubin(name: str, recipe: str, build: Callable[[], bytes]) -> bytes:
    """`recipe` holds all that the cubin depends on. Ranks that miss together each build it, and write the same file."""
    key = hashlib.sha256(recipe.encode()).hexdigest()
    path = nvrtc_cache_folder() / f"{name}-{key}.bin"
    with suppress(OSError):
        entry = path.read_bytes()
        if entry == _entry(key, cubin := entry[:-_CHECKSUM_BYTES]):
            return cubin
        warn_damaged(path)
    cubin = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _entry(key, cubin))
    except OSError:
        warn_unwritable(path.parent)
    return cubin
