"""On an untested release, building vLLM's layers runs the self-check. On a GPU every writer is vLLM's compiled one."""

import re
from unittest import mock

import pytest
import torch
import triton.language as tl
import vllm
from triton.runtime import interpreter
from vllm import _custom_ops
from vllm.platforms import current_platform

from atom_backend.serving import self_check
from atom_backend.serving.self_check import SelfCheckError
from atom_vllm.self_check import check_v32
from tests.helpers.common import new_builds
from tests.plugins.vllm.sparse_worker import V4Worker, V32Worker, V41Worker, sparse_config
from tests.plugins.vllm.test_v41 import v41_config
from tests.plugins.vllm.worker import DEVICE, ON_GPU, Worker, engine_config

pytestmark = pytest.mark.usefixtures("one_rank", "without_gpu_libraries")

V4_WRITER = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"


@pytest.fixture(autouse=True)
def _untested_release(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(self_check, "_passed", set())
    if not ON_GPU:
        monkeypatch.setattr(torch.ops._C, V4_WRITER, write_v4_in_triton, raising=False)
        monkeypatch.setattr(interpreter, "_convert_float", convert_float)


@pytest.fixture
def only_the_cache(monkeypatch):
    for name in "check_prefill", "check_merge", "check_topk", "check_indexer":
        monkeypatch.setattr(self_check, name, mock.Mock())


def convert_float(values, source, target, rounding, stock=interpreter._convert_float):
    """The interpreter drops a carry as it rounds to e4m3, so that 1.97 becomes 1. A GPU rounds as torch does."""
    if (source, target) != (tl.float32, tl.float8e4nv):
        return stock(values, source, target, rounding)
    return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def write_v4_in_triton(q, kv, cache, slots, positions, cos_sin, padded_heads, eps, block_size, *of_v41):
    """vLLM's other writer of this format, which rotates nothing."""
    from vllm.models.deepseek_v4.common.ops import quantize_and_insert_k_cache

    assert cos_sin[positions].tolist() == [[1] * 32 + [0] * 32] * len(kv) == [[1] * 32 + [0] * 32] * len(q)
    quantize_and_insert_k_cache(kv, cache, slots, block_size)


def passed(log):
    """The checks in the log. Each must have used no more than half of its limit."""
    found = [re.search(r"self-check passed: (.*), error (\S+) of (\S+) allowed", line) for line in log]
    assert all(float(line[2]) <= 0.5 * float(line[3]) for line in found if line), log
    return {line[1].split(" (")[0]: line[1] for line in found if line}


def test_a_dense_model_checks_each_operation_once_and_builds_nothing_for_it(model, server_log):
    with mock.patch.object(self_check, "why_due", return_value=None):
        Worker(engine_config(model), sinks=torch.zeros(2, device=DEVICE))
    with new_builds() as built:
        for _ in range(2):
            worker = Worker(engine_config(model), sinks=torch.zeros(2, device=DEVICE))
    assert passed(server_log).keys() == {"decode", "prefill", "merge"}
    assert sum("self-check passed" in line for line in server_log) == 3
    assert not built
    worker.step({0: 1})


@pytest.mark.usefixtures("only_the_cache")
@pytest.mark.parametrize("fp8_queries", ["0", pytest.param("1", marks=pytest.mark.hopper)])
def test_an_fp8_cache_passes(model, server_log, monkeypatch, fp8_queries):
    monkeypatch.setenv("ATOM_FP8_QUERIES", fp8_queries)
    Worker(engine_config(model, kv_cache_dtype="fp8"))
    assert "fp8 cache" in passed(server_log)["decode"]


@pytest.mark.skipif(ON_GPU, reason="only the stand-in writer can be made to write ROCm's format")
@pytest.mark.usefixtures("only_the_cache")
def test_rocms_fp8_passes_only_if_the_writer_uses_it(model, server_log, monkeypatch):
    def write_fnuz(latent, rope, cache, slots, kv_cache_dtype, scale, **_):
        rows = (torch.cat([latent, rope], 1).float() / scale).to(torch.float8_e4m3fnuz)
        cache.flatten(0, 1)[slots] = rows.view(cache.dtype)

    monkeypatch.setattr(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fnuz)
    with pytest.raises(SelfCheckError, match="failed: decode"):
        Worker(engine_config(model, kv_cache_dtype="fp8"))
    monkeypatch.setattr(_custom_ops, "concat_and_cache_mla", write_fnuz)
    Worker(engine_config(model, kv_cache_dtype="fp8"))
    assert "fp8 cache" in passed(server_log)["decode"]


@pytest.mark.usefixtures("only_the_cache")
@pytest.mark.parametrize("fault", ["swapped rope", "lost scale"])
def test_a_changed_dense_writer_stops_the_start(model, monkeypatch, fault):
    stock = _custom_ops.concat_and_cache_mla

    def write(latent, rope, cache, slots, scale, **named):
        rope, scale = (rope.roll(32, 1), scale) if fault == "swapped rope" else (rope, torch.ones_like(scale))
        stock(latent, rope, cache, slots, scale=scale, **named)

    monkeypatch.setattr(_custom_ops, "concat_and_cache_mla", write)
    with pytest.raises(SelfCheckError, match=r"failed: decode .* vLLM 0\.99\.0"):
        Worker(engine_config(model, kv_cache_dtype="fp8"))


def test_v32_checks_each_operation_and_a_sharded_prefills_heads(tmp_path, server_log):
    worker = V32Worker(sparse_config(tmp_path, "v32"), cached={})
    assert passed(server_log).keys() == {"top-k", "indexer", "sparse attention", "prefill", "merge"}
    worker.layer.impl.use_shardq, worker.config.parallel_config.tensor_parallel_size = True, 4
    check_v32(worker.config, worker.layer.layer_name, worker.cache.spec)
    assert "(8 heads" in passed(server_log)["sparse attention"]


@pytest.mark.usefixtures("only_the_cache", "with_flashinfer")
@pytest.mark.parametrize(("flag", "cache"), [("fp8_e4m3", "fp8"), ("fp8_ds_mla", "deepseek_v32")])
def test_v32s_fp8_caches_pass_until_the_writer_changes(tmp_path, server_log, monkeypatch, flag, cache):
    from vllm.models.deepseek_v32 import attention

    V32Worker(sparse_config(tmp_path, "v32", kv_cache_dtype=flag), cached={})
    assert f"{cache} cache" in passed(server_log)["sparse attention"]

    def write_rope_first(*, mla_kv_cache, **named):
        stock(mla_kv_cache=mla_kv_cache, **named)
        mla_kv_cache.copy_(mla_kv_cache.roll(128 if cache == "deepseek_v32" else 64, 2))

    stock = attention.fused_norm_rope
    monkeypatch.setattr(attention, "fused_norm_rope", write_rope_first)
    self_check._passed.clear()
    with pytest.raises(SelfCheckError, match="failed: sparse attention"):
        V32Worker(sparse_config(tmp_path, "v32", kv_cache_dtype=flag), cached={})


def test_a_changed_writer_of_the_indexers_keys_stops_the_start(tmp_path, monkeypatch):
    from vllm.models.deepseek_v32 import attention

    def write_scales_first(*, indexer_k_cache, **named):
        stock(indexer_k_cache=indexer_k_cache, **named)
        indexer_k_cache.copy_(indexer_k_cache.flatten(1).roll(256, 1).view_as(indexer_k_cache))

    stock = attention.fused_norm_rope
    monkeypatch.setattr(attention, "fused_norm_rope", write_scales_first)
    with pytest.raises(SelfCheckError, match="failed: indexer"):
        V32Worker(sparse_config(tmp_path, "v32"), cached={})


def test_v4_passes_until_the_writer_changes(tmp_path, server_log, monkeypatch):
    V4Worker(sparse_config(tmp_path, "v4"), {}, layer_index=1)
    assert passed(server_log).keys() == {"top-k", "indexer", "sparse attention"}

    def write_other_exponents(q, kv, cache, *rest):
        stock(q, kv, cache, *rest)
        cache[:, rest[-1] * 576 :] += 1

    stock = getattr(torch.ops._C, V4_WRITER)
    monkeypatch.setattr(torch.ops._C, V4_WRITER, write_other_exponents)
    self_check._passed.clear()
    with pytest.raises(SelfCheckError, match=r"failed: sparse attention .*deepseek_v4"):
        V4Worker(sparse_config(tmp_path, "v4"), {}, layer_index=0)


def test_v41_checks_its_own_writers_pages(tmp_path, server_log):
    V41Worker(v41_config(tmp_path), {}, layer_index=0)
    assert "deepseek_v4 cache, pages of 32" in passed(server_log)["sparse attention"]
