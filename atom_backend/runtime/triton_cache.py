"""Makes Triton's disk cache safe for our kernels, when its files are damaged or it cannot be written."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

from atom_backend.runtime.caches import warn_damaged, warn_unwritable


def _checksum(paths: Iterable[str]) -> bytes:
    return b"".join(hashlib.sha256(Path(path).read_bytes()).digest() for path in sorted(paths))


class _CheckedCache(FileCacheManager):  # type: ignore[misc]
    """Triton trusts any file that exists. This keeps checksums, and calls it a miss when they do not match.

    A kernel is a group of files. Its launcher is a lone shared library, which the engine may have built too.
    """

    def _checksum_path(self, filename: str) -> Path:
        return Path(self.cache_dir, f"{filename}.sha256")

    def _put_checksum(self, filename: str, paths: Iterable[str]) -> None:
        super().put(_checksum(paths), self._checksum_path(filename).name)

    def _is_whole(self, filename: str, paths: Iterable[str]) -> bool:
        if self._checksum_path(filename).read_bytes() == _checksum(paths):
            return True
        warn_damaged(Path(self.cache_dir))
        return False

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        self._put_checksum(filename, group.values())
        return super().put_group(filename, group)

    def get_group(self, filename: str) -> Any:
        try:
            group = super().get_group(filename)
            return group if group and self._is_whole(filename, group.values()) else None
        except (OSError, ValueError):  # no checksum, or a list of the files that is not JSON
            return None

    def put(self, data: Any, filename: str, binary: bool = True) -> Any:
        path = super().put(data, filename, binary)
        if filename.endswith(".so"):
            self._put_checksum(filename, [path])
        return path

    def get_file(self, filename: str) -> Any:
        path = super().get_file(filename)
        is_ours = path and self._checksum_path(filename).exists()
        return None if is_ours and not self._is_whole(filename, [path]) else path


@functools.cache
def _spare_folder(unwritable: str) -> TemporaryDirectory[str]:
    """Stands in for a cache that cannot be written, until this process ends."""
    warn_unwritable(Path(unwritable))
    return TemporaryDirectory(prefix="atom-kernels-")


def build_in_cache(build: Callable[[], Any]) -> Any:
    """Runs `build`, which calls Triton's compiler. A cache manager that the user has chosen stays in charge."""
    settings = triton.knobs.cache
    with settings.scope():
        settings.manager_class = settings.manager_class or _CheckedCache
        try:
            return build()
        except OSError:  # Triton cannot build without a cache to write to
            settings.dir = _spare_folder(settings.dir).name
            return build()
