"""Over an fp8 cache, our error against float64 beside that of vLLM's FlashMLA. `pytest -s` prints both."""

import pytest
import torch

from atom_backend.tools.bench import decode
from atom_backend.tools.bench.inputs import RandomPool


def result_of(contender):
    contender.after_capture()
    return contender.arrange(*contender.call(0))


def mean_error(contender, inputs):
    out, want = result_of(contender)[0], inputs._reference[0]
    return float(((out - want).norm(dim=-1) / want.norm(dim=-1)).mean())


@pytest.mark.hopper
@pytest.mark.parametrize("fp8_q", [False, True])
@pytest.mark.parametrize("name", ["fp8 h16 q1 32x4k", "fp8 h16 q3 8x4k", "fp8 h128 q1 1x70k"])
def test_fp8_decode_is_as_exact_as_flashmla(device, name, fp8_q):
    pytest.importorskip("vllm")
    inputs = decode.DECODE.parse(name).build(RandomPool(device), 1)
    ours, theirs = mean_error(decode.ours(inputs, fp8_q=fp8_q), inputs), mean_error(decode.flashmla(inputs), inputs)
    print(f"{name}, fp8 queries {fp8_q}: {ours:.4f} against {theirs:.4f}")
    assert ours <= 1.1 * theirs


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["fp8 h16 q3 64x300", "fp8 h16 q4 16x8k"])
def test_fp8_arithmetic_gives_each_row_the_lse_of_flashmla(device, name):
    """Both get their logits from the same instruction, whose 14 bits can cost a hundred times this tolerance."""
    pytest.importorskip("vllm")
    inputs = decode.DECODE.parse(name).build(RandomPool(device), 1)
    ours, theirs = result_of(decode.ours(inputs, fp8_q=True))[1], result_of(decode.flashmla(inputs))[1]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
