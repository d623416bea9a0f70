"""Every patch that the plugin makes to SGLang. They are installed only in a process that builds our backend."""

import functools
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import attention_backends

from atom_backend import merge_states
from atom_sglang import NAME, sparse
from atom_sglang.backend import AtomBackend
from atom_sglang.drafts import AtomDraftSteps
from atom_sglang.seams import SGLANG


@functools.cache
def install() -> None:
    _use_our_merge()
    _offer_draft_backends()
    _allow_draft_extend_graphs()


def _use_our_merge() -> None:
    """DeepSeek's layer merges the chunks of a prefix itself, with a function that it looks up at each call."""
    module = SGLANG.find("sglang.srt.layers.attention.merge_state")
    stock = module.merge_state

    @functools.wraps(stock)
    def merge_state(
        prefix_output: torch.Tensor,
        prefix_lse: torch.Tensor,
        suffix_output: torch.Tensor,
        suffix_lse: torch.Tensor,
        output: torch.Tensor | None = None,
        output_lse: torch.Tensor | None = None,
    ) -> Any:
        states = prefix_output, prefix_lse, suffix_output, suffix_lse
        # A draft's backend may differ from the server's. Those of two-batch overlap's halves carry no name.
        if (get_attn_backend().prefill_attention_backend_str or attention_backends()[0]) != NAME:
            return stock(*states, output, output_lse)
        return merge_states(*states, out=output, out_lse=output_lse)

    module.merge_state = merge_state


def _offer_draft_backends() -> None:
    """EAGLE finds its draft's backends in two dictionaries that are local to their functions."""
    factory_class = SGLANG.find("sglang.srt.speculative.draft_utils:DraftBackendFactory")
    create = factory_class._create_backend

    @functools.wraps(create)
    def create_backend(
        factory: Any, backend_name: str, backend_map: Any, error_template: str, stamps_children: bool = False
    ) -> Any:
        def ours() -> tuple[str, Any]:
            runner = factory.draft_model_runner
            if family := sparse.module_for(runner):
                return NAME, family.draft_backend(factory, for_loop=stamps_children)
            return NAME, AtomDraftSteps(runner, factory.speculative_num_steps) if stamps_children else AtomBackend(
                runner
            )

        return create(factory, backend_name, {**backend_map, NAME: ours}, error_template, stamps_children)

    factory_class._create_backend = create_backend


def _allow_draft_extend_graphs() -> None:
    """EAGLE captures them for instances of a few stock classes. As a virtual subclass, ours inherits nothing."""
    SGLANG.find("sglang.srt.layers.attention.triton_backend:TritonAttnBackend").register(AtomBackend)
