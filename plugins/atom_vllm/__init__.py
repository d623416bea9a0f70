"""The vLLM plugin. vLLM calls `register` in each of its processes, whether or not `atom` was chosen."""

import logging
from typing import Any

logger = logging.getLogger("atom_backend")


def register() -> None:
    """Make `--attention-backend atom` available. Safe to repeat; imports no kernel and touches no GPU."""
    try:
        from atom_vllm import names, patches

        # Without the patches some models would start under our name and run none of our code.
        patches.install()
        names.register(_restore_member)
    except Exception as error:  # a server that does not ask for atom must start on any release
        logger.warning("--attention-backend atom is unavailable with this vLLM release: %r", error)


def _restore_member(registry: Any, name: str) -> Any:
    register()
    return registry[name]
