"""Our side of SGLang's sparse contract, over caches that SGLang's own kernels wrote and against its plain top-k."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.quantization.dsa_quant_k_cache import quantize_k_cache
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.layers.attention.dsv4.indexer import topk_transform_pytorch_vectorized
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4SingleKVPool
from sglang.test.kernels.deepseek_v4.k_cache_reference import quant_to_nope_fp8_rope_bf16_pack_triton

from atom_backend.serving import scratch
from atom_sglang.models import deepseek_v4, deepseek_v32, hy_v4
from atom_sglang.topk import V4Topk, V32Topk
from tests.helpers.common import assert_attention_close
from tests.helpers.sparse_models import pad_heads
from tests.helpers.tracing import compiled, nothing_of_ours_traced
from tests.ops.sparse.batches import ints

HEADS, SCALE = 2, 0.05


@pytest.fixture(autouse=True)
def _scratch(device):
    """As a server has it before it builds a backend."""
    indexed = torch.empty(0, device=device).device
    scratch.reserve_sparse(indexed, heads=HEADS, max_tokens=2, picks=16, kv_format="plain")


@pytest.fixture(params=["eager", "compiled"])
def called(request, device):
    """Gives a function as SGLang's code calls it, without and with `--enable-torch-compile`."""
    if request.param == "eager":
        yield lambda function: function
    else:
        with nothing_of_ours_traced():
            yield lambda function: compiled(lambda *args, **kwargs: function(*args, **kwargs), device)


def exact_keys(count, width, group, device):
    """Keys that lose nothing in fp8: each group's largest is 448 times a power of two, and no two need share one."""
    values = torch.randint(-7, 8, (count, width // 64, 64)).float()
    values[:, :, 0] = 7
    sizes = torch.randint(-3, 0, (count, -(-width // group))).exp2().repeat_interleave(group, 1)[:, :width]
    return (values.flatten(1) * sizes).to(device, torch.bfloat16)


def plain_attention(q, keys, sink):
    logits = torch.cat([q.double() @ keys.double().T * SCALE, sink.double()[:, None]], 1)
    return logits.softmax(1)[:, :-1] @ keys[:, :512].double()


def test_v32_reads_the_packed_cache(device, called):
    keys = exact_keys(12, 576, 128, device)
    q = torch.randn(2, HEADS, 576).to(device, torch.bfloat16)
    picks = ints([[9, 0, 4, 11], [3, 5, -1, -1]], device)
    out = called(deepseek_v32.Backend._forward_fa3)(
        SimpleNamespace(_kv_format="deepseek_v32", _batch_invariant=False, _exchange=None, _prefill=False),
        q_rope=q[..., 512:],
        kv_cache=quantize_k_cache(keys[:, None, None]).view(12, 1, 656),
        v_head_dim=512,
        q_nope=q[..., :512],
        page_table=picks,
        cache_seqlens=ints([4, 2, 1], device),  # with a row of padding
        sm_scale=SCALE,
    )
    no_sink = torch.full((HEADS,), -torch.inf, device=device)
    want = [plain_attention(row, keys[slots[slots >= 0]], no_sink) for row, slots in zip(q, picks, strict=True)]
    assert_attention_close(out, None, torch.stack(want), None)


@pytest.mark.parametrize("prefill", [False, True])
def test_hy_v4_says_whether_a_call_is_a_prefill(device, prefill):
    q, cache = (torch.zeros(1, rows, 576, dtype=torch.bfloat16, device=device) for rows in (HEADS, 1))
    backend = SimpleNamespace(_batch_invariant=False, _prefill=prefill)
    with mock.patch.object(hy_v4, "sparse_mla", wraps=hy_v4.sparse_mla) as attend:
        hy_v4.Backend._forward_flashmla_sparse(backend, q, cache, 512, ints([[0]], device), SCALE)
    assert attend.call_args.kwargs["prefill"] == prefill


def v4_cache(keys, slots, page_size):
    """As SGLang's backend views its pool."""
    pool = DeepSeekV4SingleKVPool(512, page_size, torch.float8_e4m3fn, 448, 64, 1, str(keys.device), False)
    pool.kv_buffer[0].fill_(0xFF)
    pool.set_key_buffer(0, slots.long(), quant_to_nope_fp8_rope_bf16_pack_triton(keys))
    return pool.get_key_buffer(0)[:, : page_size * 584].view(-1, page_size, 1, 584)


@pytest.mark.parametrize("extra_page_size", [None, 64, 2])
def test_v4_reads_both_packed_caches_and_only_the_real_heads(device, called, extra_page_size):
    keys, slots = exact_keys(7, 512, 64, device), ints([255, 256, 300, 5, 63, 64, 129], device)
    q, sink = torch.randn(1, HEADS, 512).to(device, torch.bfloat16), torch.tensor([1.0, 2.0], device=device)
    (out,) = called(deepseek_v4.Backend._attend)(
        SimpleNamespace(_heads=HEADS, _prefill=False, _sliding=False),
        q=pad_heads(q, torch.nan)[:, None],
        k_cache=v4_cache(keys[:3], slots[:3], 256),
        indices=slots[None, None],
        topk_length=ints([3], device),
        extra_k_cache=extra_page_size and v4_cache(keys[3:], slots[3:], extra_page_size),
        extra_indices_in_kvcache=slots[None, None, 3:],
        extra_topk_length=ints([4], device),
        attn_sink=pad_heads(sink),
        softmax_scale=SCALE,
    )
    assert out.shape == (1, 1, 64, 512)
    assert_attention_close(
        out[0, 0, :HEADS], None, plain_attention(q[0], keys[: 7 if extra_page_size else 3], sink), None
    )


def test_v4_picks_are_those_of_sglangs_plain_top_k(device, called):
    scores, lengths = torch.randn(3, 640, device=device), ints([600, 512, 1], device)
    table = torch.randperm(30, dtype=torch.int32, device=device).view(3, 10)
    ours, plain = torch.zeros(2, 2, 3, 512, dtype=torch.int32, device=device)  # each: slots, and positions
    called(V4Topk().transform)(scores, lengths, table, ours[0], 64, ours[1])
    topk_transform_pytorch_vectorized(scores, lengths, table, plain[0], 64, plain[1])
    assert torch.equal(ours.sort().values, plain.sort().values)


@pytest.mark.parametrize("step", ["decode", "prefill", "prefill in chunks", "unfused"])
def test_v32_picks_are_those_of_sglangs_plain_top_k(device, called, step):
    """In prefill, the scores of two requests lie side by side."""
    scores, lengths = torch.randn(3, 200, device=device), ints([99, 100, 5], device)
    requests, starts = ints([0, 0, 1], device), None if step == "decode" else ints([0, 0, 100], device)
    table = ints([[7, 2], [4, 9]], device)
    metadata = SimpleNamespace(
        real_page_table=table[requests] if step == "decode" else table,
        token_to_batch_idx=None if step == "decode" else requests,
        dsa_seqlens_expanded=lengths,
        page_size=64,
        cu_seqlens_q=None,
        topk_indices_offset=None,
    )
    indexer = DSAIndexerMetadata(metadata, TopkTransformMethod.PAGED, V32Topk(), force_unfused_topk=step == "unfused")
    want = DSATopKBackend.TORCH.topk_func(scores, lengths, 16, starts).long()
    if step != "unfused":
        want = torch.where(want < 0, -1, table[requests[:, None], want // 64] * 64 + want % 64)
    if step == "prefill in chunks":
        picks = indexer.topk_transform(scores[1:], 16, starts[1:], ke_offset=lengths[1:], batch_idx_list=requests[1:])
    else:
        picks = called(indexer.topk_transform)(scores, 16, starts)
    assert picks.sort().values.tolist() == want[-len(picks) :].sort().values.tolist()
