"""The patches that serving needs. They are installed only in a process that builds our backend."""

import functools
from typing import Any

from atom_sglang import expanded, models
from atom_sglang.backend import AtomBackend
from atom_sglang.contract import CONTRACT, SGLANG
from atom_sglang.drafts import AtomDraftSteps
from atom_sglang.names import NAME

_DRAFT_UTILS = "sglang.srt.speculative.draft_utils"
_FORMS = "sglang.srt.models.deepseek_common.attention_forward_methods"
_ABSORBED_FORMS = f"{_FORMS}.forward_mla", f"{_FORMS}.forward_mla_rocm"


@functools.cache
def install() -> None:
    expanded.install()
    CONTRACT.patch(f"{_DRAFT_UTILS}:DraftBackendFactory._create_backend", _with_our_drafts, read_by=_DRAFT_UTILS)
    _allow_draft_extend_graphs()
    for layer in _ABSORBED_FORMS:  # each has its own copy of the name
        CONTRACT.patch(f"{layer}:is_mla_dcp_lse_base_on_e", _with_our_natural_lse, read_by=layer)


def _with_our_natural_lse(stock: Any) -> Any:
    """Decode context parallelism merges the ranks' results in base 2, except for a list of backends."""
    return lambda attention_backend: attention_backend == NAME or stock(attention_backend)


def _with_our_drafts(stock: Any) -> Any:
    """EAGLE finds its draft's backends in two dictionaries that are local to their functions."""

    def create_backend(
        self: Any, backend_name: str, backend_map: Any, error_template: str, stamps_children: bool = False
    ) -> Any:
        def ours() -> tuple[str, Any]:
            runner = self.draft_model_runner
            if family := models.module_for(runner):
                return NAME, family.draft_backend(self, for_loop=stamps_children)
            return NAME, AtomDraftSteps(runner, self.speculative_num_steps) if stamps_children else AtomBackend(runner)

        return stock(self, backend_name, {**backend_map, NAME: ours}, error_template, stamps_children)

    return create_backend


def _allow_draft_extend_graphs() -> None:
    """EAGLE captures them for instances of a few stock classes. As a virtual subclass, ours inherits nothing."""
    CONTRACT.require_read("TritonAttnBackend", by="sglang.srt.speculative.eagle_worker_v2")
    SGLANG.find("sglang.srt.layers.attention.triton_backend:TritonAttnBackend").register(AtomBackend)
