"""The record of every kernel variant that this process has built."""

import logging
from dataclasses import dataclass

logger = logging.getLogger("atom_backend")


@dataclass(frozen=True)
class Build:
    kernel: str
    variant: str
    binary: bytes = b""  # empty in the interpreter, which counts variants as a GPU would
    shared_bytes: int = 0


history: list[Build] = []


def record(build: Build) -> None:
    history.append(build)
    logger.info("built kernel %s (%s)", build.kernel, build.variant)
