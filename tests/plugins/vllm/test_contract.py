"""No override, assignment or patch escapes the check. Each case changes vLLM's source as a later release might."""

import inspect
import re
from pathlib import Path

import pytest
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
from vllm.v1.attention.backends.mla.prefill import selector as prefill_selector

import atom_vllm
from atom_backend.serving.engine import ContractError
from tests.helpers.contract import bare_assignments
from tests.plugins.vllm.sparse_worker import V32Worker, sparse_config

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (mla_attention, "supports_quant_query_input"),  # assigned to `self`
        (mla_attention, "merge_attn_states"),  # replaced
        (sparse_mla_attention, "_forward_mqa_kernel"),  # overridden
        (sparse_mla_attention, "metadata_cls"),
        (sparse_attn_indexer, "forward_prefill"),  # assigned to vLLM's objects
        (sparse_attn_indexer, "topk_backend"),
        (prefill_selector, "mla_prefill_backend"),
    ],
)
def test_a_name_that_vllm_stops_using_stops_the_start(tmp_path, monkeypatch, module, name):
    renamed = tmp_path / "renamed.py"
    renamed.write_text(re.sub(rf"\b{name}\b", rf"{name}_v2", inspect.getsource(module)))
    config = sparse_config(tmp_path, "v32")
    monkeypatch.setattr(module, "__file__", str(renamed))
    with pytest.raises(ContractError, match=rf"{name} is (missing|never read)|does not use {name}"):
        V32Worker(config, {})


def test_the_plugin_changes_vllm_only_through_the_contract():
    not_in_servers = {"dry_run", "stand_ins"}  # `explain` runs them in a process of its own
    files = Path(atom_vllm.__file__).parent.rglob("*.py")
    sources = [file.read_text() for file in files if file.stem not in not_in_servers]
    targets = {source.splitlines()[line - 1].split()[0] for source in sources for line in bare_assignments(source)}
    assert targets == {"ours.parent", "registry[NAME].__reduce_ex__"}  # our logger, and pickle's hook on our member
