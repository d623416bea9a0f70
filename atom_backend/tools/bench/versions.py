"""The installed packages that a result depends on, read from their metadata so that none is imported."""

import contextlib
from collections.abc import Iterable
from importlib import metadata

LIBRARIES = ("atom-backend", "torch", "triton", "cuda-bindings")
ENGINES = ("vllm", "sglang")


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
