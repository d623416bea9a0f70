"""Each refusal comes before any weights load, and its advice leads to a launch that is admitted."""

import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from atom_backend.runtime.devices import H100
from atom_vllm import dry_run
from tests.helpers.advice import ATOM, Advice
from tests.helpers.sparse_models import write_config
from tests.plugins.vllm import without_gpu
from tests.plugins.vllm.test_rocm import KIMI
from tests.plugins.vllm.worker import write_model

pytestmark = pytest.mark.usefixtures("without_gpu_libraries")

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
DENSE = {
    "v3": {},
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "windows": WINDOWS,
    "latent-384": {"kv_lora_rank": 384},
    "wide": {"qk_nope_head_dim": 256},
    "sinks": {"learnable_sink": True},
    "kimi": KIMI | {"linear_attn_config": KIMI["linear_attn_config"] | {"short_conv_kernel_size": 4}},
}
SPARSE = {name: (name, {}) for name in ("v32", "v4", "v41", "glm53", "hy4")}
SPARSE["sparse-v3"] = "v32", {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}


def setting(flag, **fields):
    return f"--{flag}-config '{json.dumps(fields)}'"


def draft(model, **fields):
    return setting("speculative", method="draft_model", model=f"@{model}", num_speculative_tokens=2, **fields)


STOCK_PREFILL = setting("attention", mla_prefill_backend="FLASH_ATTN")
OTHER_WINDOWS = """--attention-config '{"backend_per_kind": {"sliding_window_mla": "TRITON_MLA"}}'"""
HISPARSE = (
    setting("attention", hisparse_config={})
    + " "
    + setting(
        "kv-transfer",
        kv_connector="HiSparseConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"host_pool_gib": 1},
    )
)
FP8, TWO_RANKS = f"{ATOM} --kv-cache-dtype fp8", "--tensor-parallel-size 2"
DROP_ATOM, TEXT_ONLY = f"drop {ATOM}", f"{ATOM} --language-model-only"
DCP, NO_CP = "--decode-context-parallel-size 2", "drop --decode-context-parallel-size and --prefill-context-parallel"

OF_THE_TARGET = [
    Advice("sparse-v3", ATOM, DROP_ATOM, ""),
    Advice("llama", ATOM, DROP_ATOM, ""),
    Advice("latent-384", ATOM, DROP_ATOM, ""),
    Advice("windows", ATOM, OTHER_WINDOWS, f"{ATOM} {OTHER_WINDOWS}"),
    Advice("wide", ATOM, "name another mla_prefill_backend", f"{ATOM} {STOCK_PREFILL}"),
    Advice("sinks", f"{ATOM} {STOCK_PREFILL}", "drop mla_prefill_backend", ATOM),
    Advice("v32", f"{ATOM} --dtype float16", "use --dtype bfloat16", f"{ATOM} --dtype bfloat16"),
    Advice("v32", f"{ATOM} --kv-cache-dtype fp8_e5m2", "use auto, fp8 or fp8_ds_mla", FP8),
    Advice("v32", f"{ATOM} {HISPARSE}", "drop hisparse_config", ATOM),
    Advice("v32", f"VLLM_BATCH_INVARIANT=1 {ATOM}", "unset VLLM_BATCH_INVARIANT", ATOM),
    Advice("v3", f"{ATOM} --dtype float32", "bfloat16 or float16", f"{ATOM} --dtype float16"),
    Advice("v3", f"{ATOM} --kv-cache-dtype fp8_e5m2", "auto or fp8_e4m3", f"{ATOM} --kv-cache-dtype fp8_e4m3"),
    Advice("v3", f"{ATOM} {setting('kernel', monokernel=True)}", "drop it", ATOM),
    Advice("kimi", f"{FP8} {TWO_RANKS} {DCP}", NO_CP, f"{FP8} {TWO_RANKS}"),
    Advice("v3", f"VLLM_BATCH_INVARIANT=1 {ATOM} {TWO_RANKS} {DCP}", NO_CP, f"{ATOM} {TWO_RANKS} {DCP}"),
    *(
        Advice(name, f"{TEXT_ONLY} {TWO_RANKS} {DCP}", NO_CP, f"{TEXT_ONLY} {TWO_RANKS}")
        for name in ("v4", "v41", "glm53", "hy4")
    ),
    Advice(
        "v3",
        f"{ATOM} {setting('speculative', method='dspark', model='@dspark', enable_adaptive_verification=True)}",
        "drop enable_adaptive_verification",
        f"{ATOM} {setting('speculative', method='dspark', model='@dspark')}",
    ),
]
OF_THE_DRAFT = [
    Advice("v3", f"{ATOM} {draft('windows')}", OTHER_WINDOWS, f"{ATOM} {draft('windows')} {OTHER_WINDOWS}"),
    Advice("v3", f"{ATOM} {draft('latent-384')}", DROP_ATOM, draft("latent-384")),
    Advice("v3", f"{ATOM} {draft('wide')}", "another mla_prefill_backend", f"{ATOM} {draft('wide')} {STOCK_PREFILL}"),
    Advice(
        "v3",
        f"{ATOM} {draft('v3', kv_cache_dtype='fp8_e5m2')}",
        "auto or fp8_e4m3",
        f"{ATOM} {draft('v3', kv_cache_dtype='fp8_e4m3')}",
    ),
]
ON_OTHER_GPUS = [
    (100, Advice("v32", ATOM, DROP_ATOM, "")),
    (89, Advice("v32", f"{ATOM} --sparse-indexer-topk-backend persistent", "drop --sparse-indexer-topk-backend", ATOM)),
    (80, Advice("v32", FP8, "use --kv-cache-dtype bfloat16", f"{ATOM} --kv-cache-dtype bfloat16")),
    ("amd", Advice("v32", ATOM, DROP_ATOM, "")),
    ("amd", Advice("kimi", FP8, "drop --kv-cache-dtype", ATOM)),
    ("amd", Advice("kimi", f"{ATOM} {setting('additional', decode_backend='latency_specialized')}", "drop deco", ATOM)),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    without_gpu.allow_vision_imports()
    folder = tmp_path_factory.mktemp("models")
    for name, changes in DENSE.items():
        write_model(folder / name, **changes)
        write_model(folder / f"draft-{name}", **changes | {"model_type": "deepseek_v2"})  # V3's would mean MTP
    for name, (family, changes) in SPARSE.items():
        write_config(folder / name, family, **changes)
    dspark = {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "block_size": 3, "markov_rank": 16}
    write_model(folder / "draft-dspark", **dspark)
    return folder


def configure(models, model, flags):
    flags = [flag.replace("@", f"{models}/draft-") for flag in flags]
    return dry_run._configure(str(models / model), ["--skip-tokenizer-init", *flags])


def ask_as_the_layers_do(models, model, flags):
    """vLLM builds all of a model's layers before it loads the first weight. `explain` asks what they ask."""
    launch = replace(dry_run.dry_run(), configure=partial(configure, models))
    findings = launch.run(SimpleNamespace(processor=H100, model=model, with_atom=flags, stock=flags))
    assert not findings.bad_input
    if findings.reasons and "atom" in flags:
        raise ValueError(" ".join(findings.reasons))


@pytest.mark.parametrize("advice", OF_THE_TARGET, ids=str)
def test_the_advice_on_a_target_is_admitted(models, advice):
    advice.check(partial(ask_as_the_layers_do, models))


@pytest.mark.parametrize("advice", OF_THE_DRAFT, ids=str)
def test_a_draft_is_refused_with_the_configuration_and_the_advice_is_admitted(models, advice):
    advice.check(partial(configure, models))
    advice.check(partial(ask_as_the_layers_do, models))


def pose_as(monkeypatch, sm):
    capability = classmethod(lambda cls, device_id=0: DeviceCapability(*divmod(sm, 10)))
    monkeypatch.setattr(type(current_platform), "get_device_capability", capability)


@pytest.mark.parametrize("model", ["v4", "hy4"])
def test_the_gpu_that_is_advised_is_admitted(models, monkeypatch, model):
    configure(models, model, ATOM.split())
    pose_as(monkeypatch, 89)
    with pytest.raises(ValueError, match="serve it on a Hopper GPU"):
        configure(models, model, ATOM.split())


@pytest.mark.parametrize(("gpu", "advice"), ON_OTHER_GPUS, ids=str)
def test_the_advice_on_other_gpus_is_admitted(models, monkeypatch, gpu, advice):
    if gpu == "amd":
        monkeypatch.setattr("atom_backend.serving.config.ServingConfig.on_amd", True)
    else:
        pose_as(monkeypatch, gpu)
    advice.check(partial(configure, models))
