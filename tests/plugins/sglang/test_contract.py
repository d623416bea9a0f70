"""No override, assignment or patch escapes the check. Each case is a small plugin over SGLang's real classes."""

import importlib
import sys
import textwrap

import pytest
from sglang.srt.layers.attention import merge_state
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnMultiStepBackend
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

import atom_sglang
from atom_backend.serving.contract import Contract
from atom_backend.serving.engine import ContractError
from atom_sglang.contract import CONTRACT, SGLANG
from tests.helpers.contract import bare_assignments, bare_assignments_in

pytestmark = pytest.mark.sglang_on_cpu

MERGE = f"{merge_state.__name__}:merge_state"


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check_body(body):
        head = "from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend as Base\n"
        (tmp_path / "a_plugin.py").write_text(f"{head}class Ours(Base):\n{textwrap.indent(body, '    ')}\n")
        monkeypatch.syspath_prepend(tmp_path)
        importlib.import_module("a_plugin")
        Contract(SGLANG, "sglang", "a_plugin").check_subclasses()

    yield check_body
    del sys.modules["a_plugin"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def _forward_fa9(self): ...", "_forward_fa9 is missing"),
        ("needs_gpu_seq_lens = False", "needs_gpu_seq_lens is missing"),
        ("def __init__(self): self.use_mha = self.use_gqa = False", "use_gqa is missing"),
        ("def _build_topk_v2_plan(self): ...", r"takes \(self, seqlens_expanded\), where atom expects \(self\)"),
        ("def _build_topk_v2_plan(self, lengths, *args): ...", r"takes \(self, seqlens_expanded\)"),
        ("OWN_NAMES = ('use_mha',)\nuse_mha = 1", "use_mha is new, and atom has another use"),
        ("READ_BY = {'extra': 'sglang.srt.environ'}\ndef extra(self): ...", "environ does not use extra"),
    ],
)
def test_what_a_subclass_defines_is_checked_without_being_listed(check, body, message):
    with pytest.raises(ContractError, match=message):
        check(body)


def test_declared_names_and_calls_that_are_passed_on_are_accepted(check):
    check("OWN_NAMES = ('_mine',)\ndef _build_topk_v2_plan(self, *args): self._mine = self.use_mha = False")


def test_an_assignment_to_an_engines_object_needs_a_name_that_it_reads():
    steps = object.__new__(DeepseekSparseAttnMultiStepBackend)
    CONTRACT.assign(steps, "attn_backends", [])
    with pytest.raises(ContractError, match=r"MultiStepBackend\.backends is missing"):
        CONTRACT.assign(steps, "backends", [])
    assert vars(steps) == {"attn_backends": []}


def test_a_patch_is_refused_if_its_caller_would_not_see_it(monkeypatch):
    stock = merge_state.merge_state
    with pytest.raises(ContractError, match="environ does not use merge_state"):
        CONTRACT.patch(MERGE, lambda stock: lambda prefix_output, *others: None, read_by="sglang.srt.environ")
    monkeypatch.setattr(forward_mha, "merge_state", stock, raising=False)  # as an import at the top would
    with pytest.raises(ContractError, match=r"was copied by .*forward_mha"):
        CONTRACT.patch(MERGE, lambda stock: lambda prefix_output, *others: None, read_by=forward_mha.__name__)
    assert merge_state.merge_state is stock


def test_a_patch_is_refused_if_the_function_gained_a_parameter(monkeypatch):
    monkeypatch.setattr(merge_state, "merge_state", lambda prefix_output, base: None)
    with pytest.raises(ContractError, match=r"merge_state takes \(prefix_output, base\)"):
        CONTRACT.patch(MERGE, lambda stock: lambda prefix_output: None, read_by=forward_mha.__name__)


def test_the_plugin_changes_sglang_only_through_the_contract():
    assert bare_assignments_in(atom_sglang) == []


@pytest.mark.parametrize(
    "line", ["module.f = g", "a.b, c = d", "del a.b", "setattr(a, b, c)", "def patched(self): self.b = 1"]
)
def test_a_bare_assignment_is_found(line):
    assert list(bare_assignments(f"class A:\n    def f(self): self.b = 1\n{line}")) == [3]
