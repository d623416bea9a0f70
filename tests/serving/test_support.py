"""The support check's tables, apart from any engine. Each plugin's tests reach the refusals through a real launch."""

import logging
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from atom_backend import DecodePlan, merge_states, mla_decode, mla_prefill, sparse_mla
from atom_backend.ops.indexer import api as indexer
from atom_backend.runtime import devices
from atom_backend.runtime.platforms import PLATFORMS
from atom_backend.serving import support
from atom_backend.serving.config import ServingConfig
from atom_sglang.support import SUPPORT as SGLANG
from atom_vllm.support import SUPPORT as VLLM

A100 = devices.Processor("NVIDIA A100", "cuda", 80, sm_count=108, shared_bytes=166_912)


def launched_tiers(serving, *operations):
    """What the launchers choose on an H100, with the launches themselves left out."""
    one = torch.ones(1, dtype=torch.int32)
    offsets = torch.tensor([0, 1], dtype=torch.int32)
    cache, q, v = (
        torch.zeros(1, 1, width, dtype=serving.dtype)
        for width in (serving.kv_lora_rank + serving.rope_dim, serving.qk_dim, serving.v_dim)
    )
    plan = DecodePlan(max_requests=1, heads=1, device="cpu", kv_lora_rank=serving.kv_lora_rank)
    plan.update(one)
    calls = {
        "decode": lambda: mla_decode(
            cache, cache, one[None], one, scale=1, kv_lora_rank=serving.kv_lora_rank, plan=plan
        ),
        "prefill": lambda: mla_prefill(q, q, v, offsets, offsets, scale=1),
        "merge": lambda: merge_states(v, torch.zeros(1, 1), v, torch.zeros(1, 1)),
        "sparse": lambda: sparse_mla(cache, cache, one[None], scale=1, kv_lora_rank=serving.kv_lora_rank),
    }
    tiers = {}
    for operation in operations:
        announce = mock.patch(f"atom_backend.ops.{operation}.api.announce_tier", side_effect=InterruptedError)
        with devices.building_for(devices.H100), announce as announced, pytest.raises(InterruptedError):
            calls[operation]()
        tiers[operation] = announced.call_args.args[1]
    return tiers


@pytest.mark.parametrize(
    "sizes", [(512, 64, 192, 128), (512, 0, 256, 256), (256, 64, 128, 128), (256, 32, 96, 64), (128, 64, 256, 192)]
)
def test_the_table_names_the_kernels_that_the_launchers_choose(sizes):
    serving = ServingConfig("SGLang", **dict(zip(["kv_lora_rank", "rope_dim", "qk_dim", "v_dim"], sizes, strict=True)))
    assert SGLANG.kernels(serving, devices.H100) == launched_tiers(serving, "decode", "prefill")
    assert VLLM.kernels(serving, devices.H100) == launched_tiers(serving, "decode", "prefill", "merge")


@pytest.mark.parametrize(("latent", "rope", "tier"), [(512, 64, "Hopper"), (256, 64, "Hopper"), (512, 32, "portable")])
def test_the_log_names_the_sparse_kernel_that_the_launcher_chooses(latent, rope, tier):
    serving = ServingConfig(model="DeepseekV32ForCausalLM", sparse=True, kv_lora_rank=latent, rope_dim=rope)
    assert (
        VLLM.kernels(serving, devices.H100)["sparse attention"] == launched_tiers(serving, "sparse")["sparse"] == tier
    )


@pytest.mark.parametrize(
    ("engine", "model", "operations"),
    [
        (VLLM, "GlmMoeDsaForCausalLM", ["top-k", "sparse attention", "prefill", "merge"]),
        (SGLANG, "GlmMoeDsaForCausalLM", ["top-k", "sparse attention", "prefill"]),
        (VLLM, "DeepseekV4ForCausalLM", ["top-k", "sparse attention"]),
        (SGLANG, "DeepseekV4ForCausalLM", ["top-k", "sparse attention"]),
    ],
)
def test_a_sparse_family_runs_its_own_operations(engine, model, operations):
    serving = ServingConfig(model=model, sparse=True, cache="fp8_e4m3")
    scoring = {"indexer": indexer.tier_for(devices.H100, 64)}
    assert engine.kernels(serving, devices.H100) == dict.fromkeys(operations, "Hopper") | scoring


@pytest.mark.parametrize(("setting", "picks"), [({"our_topk": False}, False), ({"engine_scores": True}, True)])
def test_the_engine_scores_for_its_own_top_k_and_for_settings_that_need_it(setting, picks):
    kernels = VLLM.kernels(ServingConfig(model="DeepseekV32ForCausalLM", sparse=True, **setting), devices.H100)
    assert "indexer" not in kernels and ("top-k" in kernels) == picks


def test_every_reason_is_given():
    serving = ServingConfig(dtype=torch.float32, sliding_window=True, flags={"--enable-mis": True})
    window, dtype, flag = SGLANG.reasons(serving)
    assert "sliding-window" in window and "torch.float32" in dtype and "drop --enable-mis" in flag


def test_the_shared_refusals_name_only_flags_that_both_engines_have():
    text = " ".join(row.problem + " " + row.way_out for row in support.SHARED_REFUSALS)
    assert set(re.findall(r"--[\w-]+", text)) == {"--attention-backend", "--dtype", "--kv-cache-dtype"}


def test_other_gpus_and_the_setting_get_the_portable_kernels(monkeypatch):
    assert set(VLLM.kernels(ServingConfig("vLLM"), A100).values()) == {"portable"}
    monkeypatch.setenv("ATOM_KERNELS", "portable")
    assert set(VLLM.kernels(ServingConfig("vLLM"), devices.H100).values()) == {"portable"}


def test_a_row_holds_only_for_the_engines_that_it_advises():
    assert not VLLM.reasons(ServingConfig("vLLM", decode_context_parallel=True, speculative_method="mtp"))
    drafting = ServingConfig("SGLang", decode_context_parallel=True, speculative_method="EAGLE")
    assert "drop --dcp-size" in SGLANG.reasons(drafting)[0]


@pytest.mark.parametrize(
    ("facts", "way_out"),
    [
        ({"sinks": True, "our_prefill": False}, "drop --prefill-attention-backend"),
        ({"sinks": True, "our_decode": False}, "drop --decode-attention-backend"),
        ({"qk_dim": 320}, "name another --prefill-attention-backend"),
        ({"sliding_window": True}, "drop --attention-backend atom"),
    ],
)
def test_layers_that_sglang_could_build_are_refused_with_a_way_out(facts, way_out):
    with pytest.raises(ValueError, match=f"; {way_out}$"):
        SGLANG.admit(ServingConfig("SGLang", **facts), devices.H100)


@pytest.mark.parametrize("engine", [VLLM, SGLANG])
@pytest.mark.parametrize("platform", [*PLATFORMS, "gfx90a"])
def test_each_platform_serves_dense_models_and_says_how_well_it_is_known(platform, engine, caplog):
    processor = PLATFORMS.get(platform, devices.Processor("MI250", "hip", "gfx90a", 104, 65_536, 64))
    support._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "atom_backend"):
        engine.admit(ServingConfig(cache="fp8"), processor)
    assert ("Hopper decode" if platform == "sm_90" else "portable decode") in caplog.text
    assert ("compiled but never run" in caplog.text) == (platform not in ("sm_90", "gfx90a"))
    assert ("neither compiled nor run" in caplog.text) == (platform == "gfx90a")


@pytest.mark.parametrize("platform", PLATFORMS)
def test_aiter_is_refused_only_where_it_takes_over_the_rope(platform):
    refused = pytest.raises(ValueError, match=r"on gfx950 with AITER.*set SGLANG_USE_AITER=0")
    with refused if platform == "gfx950" else nullcontext():
        SGLANG.admit(ServingConfig("SGLang", flags={"SGLANG_USE_AITER": True}), PLATFORMS[platform])


def test_float16_is_refused_where_sglang_casts_to_bfloat16():
    serving = ServingConfig(dtype=torch.float16, platform="rocm")
    assert SGLANG.reasons(serving)[0].endswith("use --dtype bfloat16") and not VLLM.reasons(serving)


def test_the_decision_is_logged_once(caplog):
    support._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "atom_backend"):
        for _ in range(3):
            SGLANG.admit(ServingConfig("SGLang", cache="fp8_e4m3", our_prefill=False), A100)
    assert caplog.messages == [
        "atom serves the MLA layers on NVIDIA A100",
        "atom's kernels: portable decode; fp8 cache",
        "atom is unmeasured on NVIDIA A100, and may be slower there than SGLang's own backends",
        "for sm_80, atom's kernels have been compiled but never run; try `atom-backend check` first",
    ]
