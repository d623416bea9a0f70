"""When the self-check is due, and that it passes sound caches and stops misread ones, both with room."""

import logging
from dataclasses import replace

import pytest
import torch

from atom_backend import mla_decode, sparse_mla
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.ops.sparse.formats import FORMATS, pack
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.runtime.devices import INTERPRETER, building_for
from atom_backend.runtime.platforms import PLATFORMS
from atom_backend.serving import self_check
from atom_backend.serving.engine import Engine
from atom_backend.serving.self_check import LayerShape, SelfCheckError

TESTED, UNTESTED = (Engine("vLLM", lambda found=found: found, ("0.36",)) for found in ("0.36.1", "0.99.0"))
KV_SCALE = 0.3


@pytest.fixture(autouse=True)
def _nothing_passed_yet(monkeypatch):
    monkeypatch.delenv("ATOM_SELF_CHECK", raising=False)
    monkeypatch.setattr(self_check, "_passed", set())


@pytest.mark.parametrize(
    ("engine", "gpu", "setting", "reason"),
    [
        (TESTED, "NVIDIA H100 80GB HBM3", "", None),
        (TESTED, "NVIDIA H200", "0", None),
        (TESTED, None, "", None),
        (TESTED, "NVIDIA H200", " 1 ", "ATOM_SELF_CHECK=1"),
        (UNTESTED, "NVIDIA H200", "0", "vLLM 0.99.0 is untested"),
        *[(TESTED, gpu, "0", f"{gpu} is untested") for gpu in ("NVIDIA H20", "NVIDIA H800", "NVIDIA GH200", "MI300X")],
    ],
)
def test_when_it_is_due(monkeypatch, engine, gpu, setting, reason):
    monkeypatch.setenv("ATOM_SELF_CHECK", setting)
    processor = replace(INTERPRETER, name=gpu, backend="cuda") if gpu else INTERPRETER
    assert self_check.why_due(engine, processor) == reason


def test_a_mistyped_setting_is_refused(monkeypatch):
    monkeypatch.setenv("ATOM_SELF_CHECK", "yes")
    with pytest.raises(ValueError, match="ATOM_SELF_CHECK is 'yes'"):
        self_check.why_due(TESTED, INTERPRETER)


def shape_of(cache, heads=2, device="cpu", dtype=torch.bfloat16):
    v4 = cache == "deepseek_v4"
    return LayerShape(heads, dtype, torch.device(device), 16, cache, rope_dim=0 if v4 else 64, sinks=v4)


def written(shape, sample, change_keys=lambda keys: keys, fp8=torch.float8_e4m3fn):
    keys = change_keys(torch.cat([sample.latent, sample.rope], 1))
    pages = keys.new_zeros(sample.pages * shape.page_size, keys.shape[1]).index_copy(0, sample.slots, keys)
    pages = pages.unflatten(0, (-1, shape.page_size))
    if shape.cache in FORMATS:
        return pack(pages, FORMATS[shape.cache])
    return (pages.float() / KV_SCALE).to(fp8) if shape.cache == "fp8" else pages


def read(shape, sample, cache, attend=sparse_reference, **changes):
    arguments = {"lengths": sample.lengths, "sink": sample.sink, "kv_scale": KV_SCALE if shape.cache == "fp8" else None}
    kv_format = shape.cache if shape.cache in FORMATS else "plain"
    return attend(sample.q, cache, sample.table, scale=shape.scale, kv_format=kv_format, **arguments | changes)[0]


def scale_limits(monkeypatch, factor):
    for name in "LIMIT_16_BIT", "LIMIT_FP8":
        monkeypatch.setattr(self_check, name, factor * getattr(self_check, name))


CACHES = ["16-bit", "fp8", "deepseek_v32", "deepseek_v4"]


@pytest.mark.parametrize("cache", CACHES)
def test_the_worst_of_128_heads_passes_with_room(monkeypatch, cache):
    scale_limits(monkeypatch, 0.4)
    shape = shape_of(cache, heads=128)
    self_check.check_sparse(UNTESTED, shape, lambda sample: read(shape, sample, written(shape, sample)).bfloat16())
    assert self_check._passed


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_fp8_queries_over_an_fp8_cache_pass_with_room(monkeypatch, fp8):
    scale_limits(monkeypatch, 0.6)
    shape = shape_of("fp8", heads=128)

    def attend(sample):
        inputs = sample.q.to(fp8), written(shape, sample, fp8=fp8), sample.table, sample.lengths
        return decode_reference(*inputs, scale=shape.scale, kv_scale=KV_SCALE)[0]

    self_check.check_decode(UNTESTED, shape, attend, max_query_len=128)
    assert self_check._passed


def with_keys(change):
    return lambda shape, sample: read(shape, sample, written(shape, sample, change))


def with_cache(change, **changes):
    return lambda shape, sample: read(shape, sample, change(written(shape, sample)), **changes)


def first_scale_for_all(cache):
    cache[..., 516:528] = cache[..., 512:516].repeat(1, 1, 3)
    return cache


def scales_after_each_row(cache):
    rows, scales = cache.flatten(1).split([16 * 576, 16 * 8], 1)
    return torch.cat([rows.unflatten(1, (16, -1)), scales.unflatten(1, (16, -1))], 2)


FAULTS = {
    "rope first": (CACHES, with_keys(lambda keys: keys.roll(64, 1))),
    "rope's halves swapped": (CACHES, with_keys(lambda keys: torch.cat([keys[:, :-64], keys[:, -64:].roll(32, 1)], 1))),
    "rope lost": (CACHES, with_keys(lambda keys: torch.cat([keys[:, :-64], 0 * keys[:, -64:]], 1))),
    "one NaN": (CACHES, with_keys(lambda keys: keys.index_fill(1, torch.tensor(500), torch.nan))),
    "pages shifted": (CACHES, with_cache(lambda cache: cache.view(torch.uint8).roll(1, 0).view(cache.dtype))),
    "scale lost": (["fp8"], with_cache(lambda cache: cache, kv_scale=None)),
    "fnuz read as fn": (["fp8"], with_cache(lambda cache: cache.float().to(torch.float8_e4m3fnuz).view(cache.dtype))),
    "one scale for a key": (["deepseek_v32"], with_cache(first_scale_for_all)),
    "scales beside their rows": (["deepseek_v4"], with_cache(scales_after_each_row)),
    "sink lost": (["deepseek_v4"], with_cache(lambda cache: cache, sink=None)),
}


@pytest.mark.parametrize(
    ("fault", "cache"), [(name, cache) for name, (caches, _) in FAULTS.items() for cache in caches]
)
def test_a_misread_cache_stops_the_server_with_room(monkeypatch, fault, cache):
    scale_limits(monkeypatch, 2)
    shape = shape_of(cache)
    with pytest.raises(SelfCheckError, match=rf"failed: sparse .*{cache} cache.* vLLM 0\.99\.0 .*drop --attention-b"):
        self_check.check_sparse(UNTESTED, shape, lambda sample: FAULTS[fault][1](shape, sample))


def test_our_kernels_pass_once_and_leave_the_random_numbers_alone(device, caplog):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    dense, v4 = shape_of("16-bit", device=device, dtype=dtype), shape_of("deepseek_v4", device=device)

    def decode(sample):
        return mla_decode(sample.q, written(dense, sample), sample.table, sample.lengths, scale=dense.scale)[0]

    state = torch.get_rng_state()
    with caplog.at_level(logging.INFO, "atom_backend"):
        for _ in range(2):
            self_check.check_decode(UNTESTED, dense, decode, max_query_len=1)
            self_check.check_sparse(UNTESTED, v4, lambda sample: read(v4, sample, written(v4, sample), sparse_mla))
            self_check.check_prefill(UNTESTED, qk_dim=192, rope_dim=64, v_dim=128, dtype=dtype, device=device)
            self_check.check_merge(UNTESTED, head_dim=128, dtype=dtype, device=device)
            self_check.check_topk(UNTESTED, k=64, device=device)
    lines = [line for line in caplog.messages if line.startswith("atom's self-check passed: ")]
    assert [line.split()[3] for line in lines] == ["decode", "sparse", "prefill", "merge", "top-k"]
    assert lines[-1].endswith("error 0 of 0 allowed (run because vLLM 0.99.0 is untested)")
    assert torch.equal(state, torch.get_rng_state())


def test_wrong_prefill_merge_and_picks_stop_the_server(monkeypatch):
    place, picks = {"dtype": torch.float16, "device": torch.device("cpu")}, self_check.topk_reference
    prefill = self_check.prefill_reference
    monkeypatch.setattr(self_check, "mla_prefill", lambda *inputs, state=None, **named: prefill(*inputs, **named))
    monkeypatch.setattr(self_check, "merge_states", lambda a, lse_a, b, lse_b: ((a + b) / 2, None))
    monkeypatch.setattr(self_check, "topk_transform", lambda scores, lengths, k: picks(scores, lengths - 1, k))
    with pytest.raises(SelfCheckError, match="failed: prefill"):
        self_check.check_prefill(UNTESTED, qk_dim=192, rope_dim=64, v_dim=128, **place)
    with pytest.raises(SelfCheckError, match="failed: merge"):
        self_check.check_merge(UNTESTED, head_dim=128, **place)
    with pytest.raises(SelfCheckError, match="failed: top-k"):
        self_check.check_topk(UNTESTED, k=2048, device=place["device"])


def test_a_check_that_cannot_run_is_no_pass_unless_it_is_not_due():
    def attend(sample):
        raise TypeError("the writer takes no 'slots'")

    self_check.check_sparse(TESTED, shape_of("fp8"), attend)
    with building_for(next(iter(PLATFORMS.values()))):  # which launches nothing
        self_check.check_sparse(UNTESTED, shape_of("fp8"), attend)
    with pytest.raises(SelfCheckError, match=r"could not run sparse attention .* takes no 'slots'"):
        self_check.check_sparse(UNTESTED, shape_of("fp8"), attend)
