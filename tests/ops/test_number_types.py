"""Any integer or real, NumPy's narrowest included, gives the same result as Python's own."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from atom_backend import DecodePlan, merge_states, mla_decode, mla_prefill, sink_attention, sparse_mla, topk_transform
from tests.ops.decode import batches as dense
from tests.ops.indexer import batches as indexer
from tests.ops.prefill.cases import random_call, random_state
from tests.ops.sparse import batches as sparse


def narrowest(number):
    return np.min_scalar_type(number).type(number)


def decode(device, integer, real):
    batch = dense.random_batch([70], device, new_tokens=[2], latent=128, rope=0)
    batch |= {"scale": real(0.125), "q_scale": real(0.5), "kv_scale": integer(2), "kv_lora_rank": integer(128)}
    sizes = {"max_requests": 1, "heads": 16, "max_seqlen_q": 16, "max_tokens": 2, "kv_lora_rank": 128, "num_splits": 1}
    plan = DecodePlan(**{name: integer(size) for name, size in sizes.items()}, device=device, kv_dtype=torch.float16)
    plan.update(batch["seq_lens"], seqlen_q=integer(2))
    batch |= {"max_seqlen_q": integer(2), "num_splits": integer(1)}
    return *mla_decode(**batch), *mla_decode(**batch, plan=plan), *mla_decode(**batch, plan=plan)


def prefill(device, integer, real):
    call = random_call([3], [9], device, heads=1) | {"scale": real(0.125)}
    return mla_prefill(**call, max_seqlen_q=integer(3), state=random_state(call), state_tokens=integer(2))


def merge(device, integer, real):
    sides = [torch.randn(shape, device=device) for shape in [(3, 1, 16), (3, 1)] * 2]
    return merge_states(*sides, tokens_with_context=integer(2), out_scale=real(0.5))


def sparse_attention(device, integer, real):
    numbers = {"scale": real(0.125), "kv_lora_rank": integer(512)}
    plain, packed = (sparse.random_batch(name, device, tokens=1, k=8) | numbers for name in ("fp8", "v32"))
    return *sparse_mla(**plain | {"kv_scale": real(0.5)}), *sparse_mla(**packed)


def topk(device, integer, real):
    numbers = {"k": integer(200), "page_size": integer(128), "draft_rows": integer(2), "compress_ratio": integer(4)}
    scores, table = torch.randn(2, 300, device=device), dense.ints([[5, 3, 4]], device)
    return (topk_transform(scores, dense.ints([1100], device), page_table=table, **numbers),)


def indexing(device, integer, real):
    batch = indexer.random_batch([300], [2], device, k=integer(200))
    numbers = {"max_seqlen_q": integer(2), "max_length": integer(250), "page_size": integer(128)}
    return indexer.picks_and_scores(batch, page_table=batch["block_table"], **numbers)


def training(device, integer, real):
    return (sink_attention(*torch.randn(3, 1, 4, 1, 16, device=device), scale=real(0.125)),)


@pytest.mark.parametrize("operation", [decode, prefill, merge, sparse_attention, topk, indexing, training])
def test_other_types_of_number(device, tier, operation):
    def result_bytes(integer, real):
        torch.manual_seed(0)
        return torch.cat([each.flatten().view(torch.uint8) for each in operation(device, integer, real)])

    want = result_bytes(int, float)
    assert torch.equal(result_bytes(narrowest, np.float16), want)
    assert torch.equal(result_bytes(np.int64, Fraction), want)
