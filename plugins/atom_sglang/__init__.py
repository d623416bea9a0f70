"""The SGLang plugin. SGLang calls `register` in each of its processes, whether or not `atom` was chosen."""

import logging

logger = logging.getLogger("atom_backend")


def register() -> None:
    """Make `--attention-backend atom` available. Safe to repeat; imports no kernel and touches no GPU."""
    try:
        from atom_sglang import registries

        registries.offer_name()
    except Exception as error:  # a server that does not ask for atom must start on any release
        logger.warning("--attention-backend atom is unavailable with this SGLang release: %r", error)
