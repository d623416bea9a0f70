"""No value in a tensor of offsets, lengths, pages or picks may take a kernel out of bounds, or keep it from ending.

The interpreter checks every access, and on a GPU compute-sanitizer does. ATOM_TEST_SEEDS sets the number of draws.
"""

import os
import shutil

import pytest
import torch

from atom_backend import DecodePlan, index_topk, mla_decode, mla_prefill, sparse_mla, topk_transform
from atom_backend.ops.training.operators import attend_backward
from tests.helpers.bounds import check_accesses
from tests.helpers.sanitizer import assert_runs_clean
from tests.ops.decode import batches as dense
from tests.ops.decode.forests import sharing_plan
from tests.ops.indexer import batches as indexer
from tests.ops.prefill.cases import random_call
from tests.ops.sparse import batches as sparse
from tests.ops.training.cases import differentiate, packed_call

BF16 = torch.bfloat16
EDGES = torch.tensor([-(2**31), 1 - 2**31, -2 * 10**9, -(2**30), -1, 0, 2**26, 2**30, 2 * 10**9, 2**31 - 64, 2**31 - 1])
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="compute-sanitizer checks a GPU's accesses")


def wild(tensor):
    """Swaps a random share of its entries: for any int32, for one of any magnitude, an edge or another entry."""
    shape, own = tensor.shape, tensor.cpu().long()
    anything = torch.randint(-(2**31), 2**31, shape)
    others = own.flatten()[torch.randint(own.numel(), shape)]
    choices = [anything, anything >> torch.randint(32, shape), EDGES[torch.randint(len(EDGES), shape)], others]
    drawn = torch.stack(choices).gather(0, torch.randint(len(choices), (1, *shape)))[0]
    return torch.where(torch.rand(shape) < 2 * torch.rand(()), drawn, own).to(tensor)


def with_wild_integers(call):
    return {name: wild(each) if getattr(each, "dtype", None) == torch.int32 else each for name, each in call.items()}


def decode(device, seed):
    on_gpu = device.type == "cuda"
    sizes = {"latent": 512, "rope": 64} if on_gpu else {"latent": 32, "rope": 0}
    batch = dense.random_batch([300, 64, 700, 5], device, new_tokens=[1, 3, 0, 2], dtype=BF16, **sizes)
    if seed // 3 % 2:
        batch["kv_cache"] = batch["kv_cache"].to(torch.float8_e4m3fn)
    batch["table_rows"] = torch.arange(4, dtype=torch.int32, device=device)
    plan = dense.plan_for(batch, max_seqlen_q=1, **({}, {"num_splits": 3}, {"batch_invariant": True})[seed % 3])
    call = with_wild_integers(batch)
    for planned in (call, with_wild_integers(batch)):  # a call's lengths need not be those of the schedule
        plan.update(planned["seq_lens"], cu_seqlens_q=planned["cu_seqlens_q"])
        mla_decode(**call, plan=plan)


def shared_prefixes(device, seed):
    """The offsets stay sound in most plans, since a wild one would keep the step from being bundled."""
    requests, sizes = (9, {}) if device.type == "cuda" else (4, {"latent": 32, "rope": 0})
    batch = dense.random_batch([512], device, dtype=BF16, **sizes)
    batch |= {"q": batch["q"].repeat(requests, 1, 1), "seq_lens": batch["seq_lens"].repeat(requests)}
    batch["block_table"] = batch["block_table"].repeat(requests, 1)
    batch["table_rows"] = torch.arange(requests, dtype=torch.int32, device=device)
    batch["cu_seqlens_q"] = torch.arange(requests + 1, dtype=torch.int32, device=device)
    plan = sharing_plan(batch)
    assert plan.state.bundler
    planned = with_wild_integers(batch) | ({"cu_seqlens_q": batch["cu_seqlens_q"]} if seed % 3 else {})
    step = {name: planned[name] for name in ("seq_lens", "cu_seqlens_q", "block_table", "table_rows")}
    plan.update(**step | ({name: batch[name] for name in step} if seed % 2 else {}), page_size=64)
    mla_decode(**with_wild_integers(batch), plan=plan)


def prefill(device, seed):
    lengths = [300, 0, 1500, 70] if device.type == "cuda" else [100, 0, 130, 7]
    heads = 24 if device.type == "cuda" and seed // 2 % 2 else 1  # the last warp joins the splits, or the combine
    call = random_call([3, 20, 130, 1], lengths, device, heads=heads, dtype=BF16)
    mla_prefill(**with_wild_integers(call), causal=bool(seed % 2))


def training(device, seed):
    call = with_wild_integers(packed_call([3, 70, 1], [80, 9, 0], device, heads=1, kv_heads=1, dtype=BF16))
    out = differentiate(call)["out"]
    # Called by itself, the operator gets offsets that may fall.
    inputs = [call[name] for name in ("q", "k", "v", "sink", "cu_seqlens_q", "cu_seqlens_k", "scale")]
    attend_backward(call["grad_out"], out, torch.zeros(1, len(out), device=device), *inputs, bool(seed % 2))


def sparse_attention(device, seed):
    unpacks = device.type == "cuda" and seed % 8 == 7
    name = "v32" if unpacks else ("bf16", "v32", "v4")[seed % 3]
    sizes = {"tokens": 520, "heads": 64, "k": 150} if unpacks else {"tokens": 3, "k": 70}
    batch = with_wild_integers(sparse.random_batch(name, device, extra_k=20, **sizes))
    cache, indices, lengths = batch["extra"]
    sparse_mla(**batch | {"extra": (cache, wild(indices), wild(lengths))})


def topk(device, seed):
    rows, width = 8, 70_000 if device.type == "cuda" and seed % 3 == 0 else 600
    each_row = torch.arange(rows, dtype=torch.int32, device=device)
    call = {"row_starts": each_row, "table_rows": each_row, "offsets": each_row}
    call["lengths"] = each_row.new_full((rows // 2,), width - 9)
    call["page_table"] = each_row.new_ones(rows, width // 48)
    scores = torch.randint(-(2**31), 2**31, (rows, width), dtype=torch.int32).view(torch.float32).to(device)
    if seed >= 12:  # the binned method gives up on random bits
        scores.normal_()
    options = {
        "page_size": (48, 64)[seed // 4 % 2],
        "lengths_are_ends": bool(seed % 2),
        "compress_ratio": 1 + seed // 2 % 2,
    }
    topk_transform(scores, k=64, draft_rows=2, **options, **with_wild_integers(call))


def indexing(device, seed):
    scale = 20 if device.type == "cuda" else 1
    batch = indexer.random_batch([300 * scale, 64, 9, 100], [1, 2 * scale, 0, 1], device, heads=(64, 32, 16)[seed % 3])
    if seed % 4 == 1:
        batch["cu_seqlens_q"] = None
        batch |= {name: batch[name][:4] for name in ("q", "weights", "lengths")}
    if seed % 4 == 3:
        batch["max_seqlen_q"] = 1  # the one-token scorer guesses a slot's request from the offsets
    if seed % 2 == 0:
        batch |= {"table_rows": dense.ints([0, 1, 2, 3], device), "page_table": batch["block_table"], "page_size": 64}
    if seed % 5 == 2:
        batch["q_rows"] = torch.arange(len(batch["q"]), dtype=torch.int32, device=device)
    index_topk(**with_wild_integers(batch), scores_out=torch.empty(len(batch["q"]), batch["k"], device=device))


# A merge takes no tensor of integers.
OPERATIONS = (decode, shared_prefixes, prefill, training, sparse_attention, topk, indexing)


def draw(operation, device, seeds):
    for seed in range(int(os.environ.get("ATOM_TEST_SEEDS", seeds))):
        print(operation.__name__, "seed", seed)
        torch.manual_seed(seed)
        operation(device, seed)


@interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the NaN in the slots that wild picks reach
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_access_is_in_bounds(device, monkeypatch, operation):
    check_accesses(monkeypatch)
    draw(operation, device, 6 if operation is decode else 3)


def test_offsets_whose_difference_wraps(device, tier, monkeypatch):
    if device.type == "cpu":
        check_accesses(monkeypatch)
    batch = dense.filled([[1, 2, 3, 4], [9], [9]], device)
    batch |= {"q": batch["q"][[0] * 4], "seq_lens": dense.ints([4, 1, 0], device)}
    # The third request would share the first one's rows if it had any.
    offsets = dense.ints([0, 2_000_000_000, -2_000_000_000, 0], device)
    dense.assert_rows(
        mla_decode(**batch, cu_seqlens_q=offsets, max_seqlen_q=4), [1, 1.5, 2, 2.5], torch.arange(1, 5).log().tolist()
    )
    mla_decode(**batch, cu_seqlens_q=dense.ints([0, 2_000_000_000, -2_000_000_000, 4], device), max_seqlen_q=4)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_schedule_stays_in_order_for_the_largest_requests(device, batch_invariant):
    """The combine finds partial results by the boundaries, so a sum that wrapped would send it out of bounds."""
    plan = DecodePlan(max_requests=8192, heads=16, device=device, batch_invariant=batch_invariant)
    offsets = dense.ints([0, 2**31 - 1] * 1024 + [0], device)
    plan.update(dense.ints([2**31 - 1] * 2048, device), cu_seqlens_q=offsets)
    requests = plan.state.boundaries[:-1, 0]
    assert (requests.diff() > 0).all()
    assert requests[-1] < 2048


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
def test_memcheck_is_clean(tier):
    assert_runs_clean(__name__, "memcheck")


if __name__ == "__main__":
    for each in OPERATIONS:
        draw(each, torch.device("cuda", 0), 24)
    torch.cuda.synchronize()
