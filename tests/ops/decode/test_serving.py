"""What a server relies on: repeatable bits, batch invariance and CUDA graphs."""

import pytest
import torch

from atom_backend import mla_decode, mla_prefill
from atom_backend.ops.decode.reference import decode_reference
from tests.helpers.common import assert_attention_close
from tests.ops.decode.batches import decode, ints, plan_for, random_batch

pytestmark = pytest.mark.usefixtures("tier")


def assert_same_bits(first, second):
    assert torch.equal(first[0], second[0])
    assert torch.equal(first[1], second[1])


def assert_repeatable(batch, num_splits, repeats):
    plan = plan_for(batch, num_splits=num_splits)
    first = decode(batch, plan=plan)
    assert_attention_close(*first, *decode_reference(**batch))
    for _ in range(repeats):
        assert_same_bits(decode(batch, plan=plan), first)


def test_a_repeat_gives_the_same_bits(device):
    assert_repeatable(random_batch([700, 90], device), None, repeats=1)


@pytest.mark.gpu
@pytest.mark.parametrize("new_tokens", [1, 2, 4])
@pytest.mark.parametrize("lengths", [[20_000], [4100, 9000], [500] * 63 + [4100]], ids=len)
def test_every_split_count_is_right_and_repeatable(device, lengths, new_tokens):
    batch = random_batch(lengths, device, new_tokens=new_tokens, dtype=torch.bfloat16)
    for num_splits in (None, 1, 2, 3, 4, 5, 8, 9, 10, 17, 18, 19, 35, 37, 64, *([73, 137, 300] * (len(lengths) == 1))):
        assert_repeatable(batch, num_splits, repeats=20)


@pytest.mark.parametrize("new_tokens", [1, 4])
def test_with_one_split_a_request_ignores_its_neighbours(device, new_tokens):
    others = [130] * 64 + [30_000] if device.type == "cuda" else [130] * 7 + [900]
    batch = random_batch([*others, 333], device, new_tokens=new_tokens)
    plan = plan_for(batch, num_splits=1)
    among_others = [result[-new_tokens:] for result in decode(batch, plan=plan)]
    alone = batch | {name: batch[name][-1:] for name in ("block_table", "seq_lens")} | {"q": batch["q"][-new_tokens:]}
    plan.update(alone["seq_lens"])
    assert_same_bits(decode(alone, plan=plan), among_others)


@pytest.mark.gpu
@pytest.mark.parametrize("own_plan", [False, True])
def test_graph_captured_short_replays_long(device, own_plan):
    batch = random_batch([80_000], device, dtype=torch.bfloat16)
    batch["seq_lens"].fill_(16)
    plan = None if own_plan else plan_for(batch)
    mla_decode(**batch, plan=plan)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if plan:
            plan.update(batch["seq_lens"])
        result = mla_decode(**batch, plan=plan)
    batch["seq_lens"].fill_(80_000)
    graph.replay()
    assert_attention_close(*result, *decode_reference(**batch))
    if plan:
        assert (plan.state.boundaries[:, 2] > 0).sum() >= 0.8 * plan.state.layout.workers

    before = [tensor.clone() for tensor in result]
    q, offsets = torch.randn(8192, 16, 192, dtype=torch.bfloat16, device=device), ints([0, 8192], device)
    mla_prefill(q, q, q[..., :128], offsets, offsets, scale=0.1)
    graph.replay()
    assert_same_bits(result, before)


@pytest.mark.gpu
def test_back_to_back_calls_wait_for_each_other(device):
    """Each call's query is the one before's output, and all share one scratch."""
    batch = random_batch([9000, 700], device, new_tokens=2)
    plan, rope = plan_for(batch), batch["q"][..., 512:]

    def chain(between_calls):
        result = (batch["q"][..., :512], None)
        for _ in range(8):
            result = mla_decode(**batch | {"q": (result[0], rope)}, plan=plan)
            between_calls()
        return result

    stepwise, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapped = chain(lambda: None)
    graph.replay()
    assert_same_bits(overlapped, stepwise)


@pytest.mark.gpu
def test_long_extend_needs_only_the_declared_scratch(device):
    batch = random_batch([32_768], device, heads=64, dtype=torch.bfloat16)
    batch["q"] = torch.randn(32_768, 1, 576, dtype=torch.bfloat16, device=device).expand(-1, 64, -1)
    batch["seq_lens"].fill_(200)  # only the last 200 tokens see a key
    out = torch.empty(32_768, 64, 512, dtype=torch.bfloat16, device=device)
    declared = plan_for(batch).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mla_decode(**batch, out=out, return_lse=False)
    assert torch.cuda.max_memory_allocated() - before <= declared + 2**21
    assert not out[:-200].any()
    assert_attention_close(out[-200:], None, *decode_reference(**batch | {"q": batch["q"][-200:]}))
