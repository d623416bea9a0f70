"""A module for each kind of sparse attention, under the name that the families' records give it."""

from typing import Any

from atom_sglang import config
from atom_sglang.contract import CONTRACT


def module_for(runner: Any) -> Any:
    """The module with the model's `Backend` and `draft_backend`, or None for a dense model."""
    serving = config.describe(runner.server_args, runner.model_config)
    return CONTRACT.load_family(serving.sparse_attention.module) if serving.sparse_attention else None
