"""Calls repeat their bits while another process has the GPU in turns, which stops our blocks at any instruction.

Rows end in partial tiles, so a block's last copies are gathers that may still be in flight as its threads finish.
"""

import functools
import subprocess
import sys

import pytest
import torch

from atom_backend import mla_decode, mla_prefill, sparse_mla, topk_transform
from tests.ops.decode import batches as dense
from tests.ops.decode.forests import forest, sharing_plan
from tests.ops.indexer import batches as indexer
from tests.ops.prefill.cases import random_call
from tests.ops.sparse import batches as sparse
from tests.ops.sparse.test_sliding import sliding_batch

pytestmark = pytest.mark.hopper

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
ROUNDS, CALLS_IN_A_ROUND = 60, 50
LENGTHS = [500] * 63 + [4100]
RIVAL = """
import select, sys, torch
matrix = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
matrix @ matrix
print("busy", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:  # until the test closes the pipe, or dies
    for _ in range(50):
        matrix @ matrix
    torch.cuda.synchronize()
"""


def decode(device, kv_dtype=BF16, new_tokens=4, **settings):
    batch = dense.random_batch(LENGTHS, device, new_tokens=new_tokens, dtype=BF16)
    batch["kv_cache"] = batch["kv_cache"].to(kv_dtype)
    return functools.partial(mla_decode, **batch, plan=dense.plan_for(batch, **settings))


def bundled_decode(device):
    batch = forest([[("prefix", 1024), (request, 100)] for request in range(64)], device, dtype=BF16, latent=512)
    return functools.partial(mla_decode, **batch, plan=sharing_plan(batch))


def prefill(device):
    call = random_call([300, 70, 9], [300, 500, 4100], device, heads=16, dtype=BF16)
    return functools.partial(mla_prefill, **call)


def picked(device, name, **sizes):
    return functools.partial(sparse_mla, **sparse.random_batch(name, device, k=500, **{"tokens": 64} | sizes))


def sliding(device):
    return functools.partial(sparse_mla, **sliding_batch("v4", device, 16), sliding=True)


def select(device):
    """Rows that one block bins, and rows that a cluster does."""
    scores = torch.randn(6, 70_001, device=device)
    lengths = torch.tensor([600, 12_288, 12_289, 20_000, 40_000, 70_001], dtype=torch.int32, device=device)
    return lambda: (topk_transform(scores, lengths, 512),)


def index(device, tokens=4, **changes):
    batch = indexer.random_batch([1500] * 7 + [70001], [tokens] * 8, device, heads=64, k=512) | changes
    return functools.partial(indexer.picks_and_scores, batch)


CALLS = {
    "decode": decode,
    "decode in splits": functools.partial(decode, num_splits=9),
    "narrow decode": functools.partial(decode, new_tokens=1),
    "fp8 decode": functools.partial(decode, kv_dtype=FP8),
    "invariant decode": functools.partial(decode, batch_invariant=True),
    "bundled decode": bundled_decode,
    "prefill": prefill,
    "sparse": functools.partial(picked, name="bf16"),
    "long sparse": functools.partial(picked, name="bf16", tokens=1100, heads=8),
    "wide sparse": functools.partial(picked, name="bf16", tokens=140, heads=64),
    "long wide sparse": functools.partial(picked, name="bf16", tokens=210, heads=64),
    "paired sparse": functools.partial(picked, name="bf16", tokens=110, heads=128),
    "sparse fp8": functools.partial(picked, name="v32"),
    "sparse widened": functools.partial(picked, name="v4", tokens=140, heads=64),
    "sliding": sliding,
    "top-k": select,
    "indexer": index,
    "one-token indexer": functools.partial(index, tokens=1, cu_seqlens_q=None),
    "indexer decode": functools.partial(index, cu_seqlens_q=None),  # whose consumers take turns with the pages
}


@pytest.fixture(scope="module")
def rival():
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"busy\n"
        yield process


def count_differing(call):
    """Calls follow each other closely, and are compared afterwards, so that most turns end inside our kernels."""
    first, differing = call(), 0
    for _ in range(ROUNDS):
        results = [call() for _ in range(CALLS_IN_A_ROUND)]
        same = [
            (torch.stack(each).view(torch.int32) == want.contiguous().view(torch.int32)).flatten(1).all(1)
            for want, each in zip(first, zip(*results, strict=True), strict=True)
        ]
        differing += (~torch.stack(same).all(0)).sum()
    return int(differing)


@pytest.mark.parametrize("name", CALLS)
def test_results_repeat_beside_a_busy_process(device, rival, name):
    assert count_differing(CALLS[name](device)) == 0
    assert rival.poll() is None
