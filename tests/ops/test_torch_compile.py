"""The functions for serving, called by a function under `torch.compile`."""

import pytest
import torch

from atom_backend import DecodePlan, merge_states, mla_decode, mla_prefill, sparse_mla, topk_transform
from atom_backend.runtime.tracing import untraced
from tests.helpers.common import run_without_interpreter
from tests.helpers.tracing import compiled, nothing_of_ours_traced
from tests.ops.decode import batches as dense
from tests.ops.prefill.cases import random_call
from tests.ops.sparse import batches as sparse

# Each gives a step and its input. The step negates before and after our call, so that both sides have a graph.


def decode(device):
    batch = dense.random_batch([70, 3], device)
    return lambda q: [-each for each in mla_decode(-q, **batch)], batch.pop("q")


def planned_decode(device):
    batch = dense.random_batch([70, 3], device)
    plan = DecodePlan(max_requests=2, heads=batch["q"].shape[1], device=device, kv_dtype=torch.float16)

    def step(q):
        plan.update(batch["seq_lens"])
        wide = q.new_zeros(q.shape)
        mla_decode(-q, **batch, plan=plan, out=wide[..., :512], return_lse=False)
        return [-wide]

    return step, batch.pop("q")


def decode_with_a_new_plan(device):
    batch = dense.random_batch([3], device)

    def step(q):
        plan = DecodePlan(max_requests=1, heads=q.shape[1], device=q.device, kv_dtype=q.dtype)
        plan.update(batch["seq_lens"])
        return [-each for each in mla_decode(-q, **batch, plan=plan)]

    return step, batch.pop("q")


def prefill_in_place(device):
    call = random_call([3], [9], device, heads=1)

    def step(q):
        out, lse = mla_prefill(-q, **call)
        mla_prefill(q, **call, state=(out, lse), out=out, out_lse=lse)
        return -out, -lse

    return step, call.pop("q")


def merge(device):
    out, lse = torch.randn(3, 2, 128, dtype=torch.float16, device=device), torch.randn(3, 2, device=device)
    return lambda out: [-each for each in merge_states(out, lse, -out, -lse)], out


def sparse_attention(device):
    batch = sparse.random_batch("v32", device, tokens=1, k=8)
    return lambda q: [-each for each in sparse_mla(-q, **batch)], batch.pop("q")


def topk(device):
    lengths = dense.ints([300, 9], device)
    return lambda scores: [-topk_transform(-scores, lengths, 16)], torch.randn(2, 300, device=device)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case", [decode, planned_decode, decode_with_a_new_plan, prefill_in_place, merge, sparse_attention, topk]
)
def test_the_bits_are_eager_and_nothing_compiles_twice(device, tier, case):
    step, first = case(device)
    with nothing_of_ours_traced():
        compiled_step = compiled(step, device)
        assert_same(compiled_step(first), step(first))
        with torch.compiler.set_stance("fail_on_recompile"):
            second = torch.randn_like(first)
            assert_same(compiled_step(second), step(second))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [planned_decode, prefill_in_place, merge, sparse_attention, topk])
def test_a_cuda_graph_captures_a_compiled_step(device, tier, case):
    step, given = case(device)
    graph = torch.cuda.CUDAGraph()
    with nothing_of_ours_traced():
        compiled_step = compiled(step, device)
        compiled_step(given)
        with torch.compiler.set_stance("fail_on_recompile"), torch.cuda.graph(graph):
            got = compiled_step(given)
    given.normal_()
    graph.replay()
    assert_same(got, step(given))


def test_a_caller_that_dynamo_gave_up_on_is_no_way_in(device):
    step, given = merge(device)
    with nothing_of_ours_traced():
        assert_same(
            compiled(lambda out: torch.compiler.disable(step, recursive=False)(out), device)(given), step(given)
        )


def test_a_function_may_be_compiled_itself(device):
    arguments = torch.randn(2, 300, device=device), dense.ints([300, 9], device), 16
    with nothing_of_ours_traced():
        assert_same(compiled(topk_transform, device)(*arguments), topk_transform(*arguments))


def test_a_wrong_argument_raises_our_error(device):
    scores, lengths = torch.randn(2, 300, device=device), dense.ints([300, 9], device)
    with nothing_of_ours_traced(), pytest.raises(ValueError, match="k is 0"):
        compiled(lambda: topk_transform(-scores, lengths, 0), device)()


def test_a_full_graph_is_refused(device):
    step, given = merge(device)
    with nothing_of_ours_traced(), pytest.raises(torch._dynamo.exc.Unsupported, match="merge_states"):
        compiled(step, device, fullgraph=True)(given)


def test_a_torch_without_the_marks_gets_its_public_wrapper(device, monkeypatch):
    with monkeypatch.context() as other_torch:
        other_torch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
        is_traced = untraced(lambda tensor: torch.compiler.is_dynamo_compiling())
    assert not compiled(lambda tensor: is_traced(-tensor), device)(torch.ones(1, device=device))


def test_eager_callers_get_no_wrapper_and_no_dynamo():
    run_without_interpreter("""
import sys
from atom_backend import DecodePlan, merge_states, mla_decode, mla_prefill, sparse_mla, topk_transform

for function in DecodePlan.update, merge_states, mla_decode, mla_prefill, sparse_mla, topk_transform:
    assert not hasattr(function, "__wrapped__")
assert "torch._dynamo" not in sys.modules
""")
