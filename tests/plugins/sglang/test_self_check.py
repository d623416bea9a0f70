"""The self-check over SGLang's own pools. On a GPU every writer is SGLang's compiled one."""

import logging
import os
import re
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache import deepseek_v4_memory_pool, memory_pool
from sglang.srt.runtime_context import get_parallel
from sglang.test.kernels.deepseek_v4.k_cache_reference import quant_to_nope_fp8_rope_bf16_pack_triton

from atom_backend.serving import scratch, self_check
from atom_backend.serving.plans import DecodePlans, DecodeShape
from atom_backend.serving.self_check import SelfCheckError
from atom_sglang.backend import AtomBackend
from atom_sglang.models import deepseek_v4, deepseek_v32
from atom_sglang.self_check import check_dense, check_indexer, check_v4, check_v32
from tests.plugins.sglang.worker import KERNEL_FLAGS, sparse_worker, worker

HEADS, FP8 = 2, torch.float8_e4m3fn


@pytest.fixture
def on_request(monkeypatch, caplog):
    monkeypatch.setenv("ATOM_SELF_CHECK", "1")
    monkeypatch.setattr(self_check, "_passed", set())
    with (
        caplog.at_level(logging.INFO, "atom_backend"),
        get_parallel().override(attn_dcp_size=1, attn_dcp_rank=0, dcp_enabled=False),
    ):
        yield


def write_v4_in_triton(*, kv, out_loc, kvcache, page_size, **_):
    """SGLang's other writer of this format, which neither normalises nor rotates."""
    pool = deepseek_v4_memory_pool.DeepSeekV4SingleKVPool(0, page_size, FP8, 448, 64, 1, "cpu", False)
    pool.kv_buffer = [kvcache]
    pool.set_key_buffer(0, out_loc.long(), quant_to_nope_fp8_rope_bf16_pack_triton(kv))


def v4_writer():
    if torch.cuda.is_available():
        return nullcontext()
    return mock.patch.object(deepseek_v4_memory_pool, "fused_k_norm_rope_flashmla", write_v4_in_triton)


def runner_of(pool, device, dtype=torch.bfloat16):
    return SimpleNamespace(
        model=RadixAttention(HEADS, 576, 0.1, num_kv_heads=1, layer_id=0),
        model_config=SimpleNamespace(dtype=dtype, kv_lora_rank=512, qk_rope_head_dim=64, context_len=1),
        token_to_kv_pool=pool,
        req_to_token_pool=SimpleNamespace(req_to_token=torch.empty(0, device=device)),
        kv_cache_dtype=pool.dtype,
        page_size=pool.page_size,
    )


def bare(backend_class, **attributes):
    backend = object.__new__(backend_class)
    vars(backend).update(attributes)
    return backend


def passes_and_then_stops(check, fault, caplog):
    check()
    (line,) = filter(None, (re.search(r"passed: .* error (\S+) of (\S+) allowed", line) for line in caplog.messages))
    assert float(line[1]) <= 0.5 * float(line[2])
    self_check._passed.clear()
    with fault, pytest.raises(SelfCheckError, match=r"self-check failed: .* with SGLang"):
        check()


def swapped_rope(pool):
    stock = type(pool)._write_mla_kv_buffer
    return mock.patch.object(
        type(pool), "_write_mla_kv_buffer", lambda *inputs: stock(*inputs[:-1], inputs[-1].roll(32, -1))
    )


@pytest.mark.usefixtures("on_request")
@pytest.mark.parametrize(("kv_dtype", "page_size"), [(torch.float16, 1), (FP8, 16)])
def test_dense(device, caplog, kv_dtype, page_size):
    pool = memory_pool.MLATokenToKVPool(32, page_size, kv_dtype, 512, 64, 2, str(device), False, start_layer=3)
    plans = DecodePlans(DecodeShape(1, 1, 1, HEADS, 512, 64, torch.float16, kv_dtype, False, device))
    backend, runner = bare(AtomBackend, _page_size=page_size), runner_of(pool, device, torch.float16)
    passes_and_then_stops(lambda: check_dense(backend, runner, plans), swapped_rope(pool), caplog)
    assert not any(layer.any() for layer in pool.kv_buffer)


@pytest.mark.usefixtures("on_request")
@pytest.mark.parametrize(("kv_dtype", "kv_format"), [(torch.bfloat16, "plain"), (FP8, "deepseek_v32")])
def test_v32(device, caplog, kv_dtype, kv_format):
    sizes = {"use_dsa": True, "override_kv_cache_dim": 656}
    pool = memory_pool.MLATokenToKVPool(64, 64, kv_dtype, 512, 64, 1, str(device), False, **sizes)
    backend = bare(deepseek_v32.Backend, _kv_format=kv_format, _batch_invariant=False, _exchange=None)
    scratch.reserve_sparse(device, heads=HEADS, max_tokens=1, picks=1, kv_format=kv_format)
    passes_and_then_stops(lambda: check_v32(backend, runner_of(pool, device), kv_format), swapped_rope(pool), caplog)
    assert not pool.kv_buffer[0].any()


@pytest.mark.usefixtures("on_request")
def test_v4(device, caplog):
    """The whole pool needs a server's arguments, so this one has only its window."""
    window = deepseek_v4_memory_pool.DeepSeekV4SingleKVPool(256, 256, FP8, 448, 64, 1, str(device), False)
    pool = bare(deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool, **vars(window))
    vars(pool).update(swa_kv_pool=window, swa_page_size=256, request_window=None, uniform_fp8=False)
    scratch.reserve_sparse(device, heads=HEADS, max_tokens=1, picks=1, kv_format="deepseek_v4")
    backend = bare(deepseek_v4.Backend, _layers=[SimpleNamespace(tp_q_head_num=HEADS)])

    def write_other_exponents(**named):
        stock(**named)
        named["kvcache"][:, 256 * 576 :] += 1

    with v4_writer():
        stock = deepseek_v4_memory_pool.fused_k_norm_rope_flashmla
        fault = mock.patch.object(deepseek_v4_memory_pool, "fused_k_norm_rope_flashmla", write_other_exponents)
        passes_and_then_stops(lambda: check_v4(backend, runner_of(pool, device)), fault, caplog)
    assert not window.kv_buffer[0].any()


@pytest.mark.usefixtures("on_request")
def test_the_indexer(device, caplog):
    from sglang.kernels.ops.kvcache.dsa_index_k_cache import SetKAndS

    def write_doubled_scales(*, index_k_scale, **named):
        stock(index_k_scale=2 * index_k_scale, **named)

    stock = SetKAndS.execute
    fault = mock.patch.object(SetKAndS, "execute", write_doubled_scales)
    passes_and_then_stops(lambda: check_indexer(heads=32, k=64, device=device), fault, caplog)


def checks_at_start(runner):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    assert not self_check._passed
    with mock.patch.dict(os.environ, ATOM_SELF_CHECK="1"), v4_writer():
        ATTENTION_BACKENDS["atom"](runner)
    return {what.split(" (")[0] for _, what in self_check._passed}


@pytest.mark.sglang_on_cpu
def test_a_dense_server_checks_each_operation(small_model):
    with worker(small_model.folder) as run:
        assert run(checks_at_start) == {"decode", "prefill"}


@pytest.mark.sglang_on_cpu
@pytest.mark.parametrize(("family", "others"), [("v32", {"top-k", "prefill"}), ("v4", {"top-k"})])
def test_a_sparse_server_checks_each_operation(tmp_path, family, others):
    with sparse_worker(tmp_path, family, "--kv-cache-dtype", "fp8_e4m3", *KERNEL_FLAGS[family]) as run:
        assert run(checks_at_start) == {"sparse attention", "indexer", *others}
