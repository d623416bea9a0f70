"""`sink_attention` under PyTorch's own machinery, and the example in the docs."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from atom_backend import sink_attention
from atom_backend.ops.training.operators import attend, attend_backward
from tests.ops.training.cases import LEAVES, assert_same_bits, batched_call, differentiate, packed_call

ONE_HEAD = {"heads": 1, "kv_heads": 1}


@pytest.mark.parametrize("has_sink", [True, False])
def test_opcheck(device, has_sink):
    call = packed_call([5], [7], device, heads=2, kv_heads=1) | {"causal": True}
    grad_out = call.pop("grad_out")
    call["sink"] = call["sink"] if has_sink else None
    if has_sink:
        torch.library.opcheck(attend_backward, (grad_out, *attend(**call)), call)
    for name in LEAVES[: 3 + has_sink]:
        call[name].requires_grad_()
    torch.library.opcheck(attend, (), call)


@pytest.mark.parametrize("is_packed", [False, True])
def test_one_compiled_graph_serves_every_length(device, is_packed):
    torch.compiler.reset()
    # On a CPU, Inductor would spend many seconds in a C++ compiler.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(sink_attention, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in ((5, "default"), (11, "fail_on_recompile")):
        lengths = [rows, 2], [rows + 2, 2]
        call = packed_call(*lengths, device, **ONE_HEAD) if is_packed else batched_call(2, rows, 20, device, **ONE_HEAD)
        call |= {} if is_packed else {"scale": None}
        with torch.compiler.set_stance(stance):
            assert_same_bits(differentiate(call, compiled), differentiate(call))


def test_checkpointing_changes_no_bit(device):
    call = batched_call(1, 9, 9, device, **ONE_HEAD)
    got = differentiate(call, lambda **arguments: checkpoint(sink_attention, use_reentrant=False, **arguments))
    assert_same_bits(got, differentiate(call))


def test_a_half_precision_sink_is_trained_alone(device):
    call = batched_call(1, 9, 9, device, **ONE_HEAD)
    sink = call["sink"].half().requires_grad_()
    sink_attention(call["q"], call["k"], call["v"], sink, scale=call["scale"]).sum().backward()
    want = differentiate(call | {"sink": sink.float(), "grad_out": torch.ones_like(call["grad_out"])})
    assert torch.equal(sink.grad, want["sink"].half())


def test_a_second_derivative_is_refused(device):
    call = batched_call(1, 3, 3, device, **ONE_HEAD)
    q = call["q"].requires_grad_()
    (grad_q,) = torch.autograd.grad(sink_attention(q, call["k"], call["v"]).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="sink_attention_backward"):
        grad_q.sum().backward()


@pytest.mark.gpu
def test_a_captured_step_is_right_at_other_lengths(device, tier):
    call = packed_call([100, 200], [100, 200], device, dims=(128, 128), dtype=torch.bfloat16)
    differentiate(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = differentiate(call)
    call["cu_seqlens_q"][1], call["cu_seqlens_k"][1] = 270, 260
    graph.replay()
    assert_same_bits(got, differentiate(call))


def test_the_example_in_the_docs_learns_its_sinks():
    page = (Path(__file__).parents[3] / "docs/training.md").read_text()
    example = {}
    exec(re.search(r"## Example.*?```python\n(.*?)```", page, re.DOTALL)[1], example)
    assert example["losses"][-1] < example["losses"][0] / 100
    torch.testing.assert_close(example["sink"].detach(), example["true_sink"], rtol=0, atol=0.2)
