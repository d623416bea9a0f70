"""Each refusal comes as SGLang resolves its arguments, before any weights load, and its advice is then admitted."""

import json
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from atom_backend.runtime.devices import H100
from atom_backend.runtime.platforms import PLATFORMS
from atom_sglang import config, stand_ins, startup
from tests.helpers.advice import ATOM, Advice
from tests.helpers.sparse_models import write_config
from tests.plugins.sglang.test_drafts import draft_flags
from tests.plugins.sglang.test_launch import CHAIN, EAGLE, LLAMA

pytestmark = pytest.mark.sglang_on_cpu

DENSE = {
    "v3": {},
    "llama": LLAMA,
    "latent-384": {"kv_lora_rank": 384},
    "wide": {"qk_nope_head_dim": 256},
    "windows": {"layer_types": ["sliding_attention"] * 2, "num_hidden_layers": 2, "sliding_window": 64},
    "sparse-v3": {"index_topk": 128, "index_head_dim": 128, "index_n_heads": 2},
    "sinks": {"learnable_sink": True},
    "scaled": {"llama_4_scaling": {"original_max_position_embeddings": 64, "beta": 0.1}},
}
DROP_ATOM, DRAFT_ON_ATOM = f"drop {ATOM}", "--speculative-draft-attention-backend atom"
FP8, INVARIANT = f"{ATOM} --kv-cache-dtype fp8_e4m3", f"{ATOM} --enable-deterministic-inference"
BOTH_PHASES = f"drop --prefill-attention-backend and --decode-attention-backend, and use {ATOM}"
LLAMA_DRAFT = f"{ATOM} {CHAIN} --speculative-draft-model-path @llama"
WINDOW_DRAFT = f"{CHAIN} --speculative-draft-model-path @windows"
DSPARK = f"{ATOM} --speculative-algorithm DSPARK --speculative-draft-model-path @draft"
FLASHMLA, EMBEDDING = (
    "--dsa-decode-backend flashmla_sparse",
    "--is-embedding --chunked-prefill-size -1 --disable-radix-cache",
)
TILELANG = "--dsa-prefill-backend tilelang --dsa-decode-backend tilelang"
TWO_RANKS, INTERLEAVE = f"{ATOM} --tp 2", "--enable-prefill-cp --cp-strategy interleave"


def dropping(model, extra, kept=ATOM):
    return Advice(model, f"{kept} {extra}", f"drop {extra.split()[0]}", kept)


def using(model, flag, refused, followed, kept=ATOM):
    return Advice(model, f"{kept} {flag} {refused}", followed, f"{kept} {flag} {followed}")


ON_HOPPER = [
    Advice("llama", ATOM, DROP_ATOM, ""),
    Advice("latent-384", ATOM, DROP_ATOM, ""),
    Advice("v3", f"{ATOM} --device hpu", f"torch_native backend, not on atom; {DROP_ATOM}", "--device hpu"),
    Advice("windows", ATOM, DROP_ATOM, ""),
    Advice("sparse-v3", ATOM, DROP_ATOM, ""),
    Advice("wide", ATOM, "another --prefill-attention-backend", f"{ATOM} --prefill-attention-backend fa3"),
    dropping("sinks", "--prefill-attention-backend fa3"),
    dropping("sinks", "--decode-attention-backend fa3"),
    using("v3", "--dtype", "float32", "float16"),
    using("v3", "--kv-cache-dtype", "fp8_e5m2", "fp8_e4m3"),
    Advice("v3", f"{INVARIANT} --prefill-attention-backend flashinfer", BOTH_PHASES, INVARIANT),
    using("v3", "--cuda-graph-backend-prefill", "full", "breakable"),
    *(
        dropping("v3", f"--enable-{layout}")
        for layout in ("kv-cache-sharding", "unified-memory", "page-major-kv-layout")
    ),
    *(dropping("v3", f"--enable-{feature}") for feature in ("mis", "nvidia-megakernel", "amd-monokernel")),
    *([dropping("v3", "--enable-pdmux")] if sglang.__version__ == "0.5.23" else []),
    dropping("v3", "--dllm-algorithm LowConfidence"),
    dropping("v3", "--prefill-only-disable-kv-cache", f"{ATOM} {EMBEDDING}"),
    # Sparse models
    using("v32", "--dtype", "float16", "bfloat16"),
    using("v32", "--kv-cache-dtype", "fp8_e5m2", "fp8_e4m3"),
    dropping("v32", "--enable-hisparse"),
    Advice("v32", "--decode-attention-backend atom", BOTH_PHASES, ATOM),
    dropping("v32", "--dsa-topk-backend torch", INVARIANT),
    dropping("v4", "--enable-deterministic-inference"),
    dropping("glm53", "--enable-deterministic-inference"),
    using("glm53", "--kv-cache-dtype", "fp8_e4m3", "bfloat16"),
    Advice("glm53", FP8, f"add {TILELANG}", f"{FP8} {TILELANG}"),
    # Context parallelism
    dropping("v32", "--dcp-size 2", TWO_RANKS),
    dropping("v3", "--dcp-size 2", f"{TWO_RANKS} {CHAIN}"),
    dropping("scaled", "--dcp-size 2", TWO_RANKS),
    dropping("v3", "--enable-deterministic-inference", f"{TWO_RANKS} --dcp-size 2"),
    using("v3", "--cp-strategy", "interleave", "zigzag", f"{TWO_RANKS} --enable-prefill-cp"),
    *(dropping(name, INTERLEAVE, TWO_RANKS) for name in ("v41", "glm53", "hy4")),
    # Drafts
    Advice("v3", f"{ATOM} --speculative-algorithm NGRAM", "drop the --speculative-* flags", ATOM),
    Advice("v3", f"{ATOM} --speculative-algorithm UNO", "drop the --speculative-* flags", ATOM),
    Advice("v32", f"{ATOM} --speculative-algorithm DFLY", "drop the --speculative-* flags", ATOM),
    using("v3", "--speculative-eagle-topk", "2", "1", f"{ATOM} {EAGLE}"),
    dropping("v3", "--enable-multi-layer-eagle", f"{ATOM} {CHAIN}"),
    using("v3", "--speculative-draft-attention-backend", "atom", "triton", LLAMA_DRAFT),
    using("v3", "--speculative-draft-kv-cache-dtype", "fp8_e5m2", "fp8_e4m3", f"{ATOM} {CHAIN}"),
    dropping("v3", DRAFT_ON_ATOM, DSPARK),
    Advice("v3", f"{ATOM} {WINDOW_DRAFT}", DROP_ATOM, WINDOW_DRAFT),
    Advice("v3", f"{ATOM} --speculative-algorithm FROZEN_KV_MTP", "drop the --speculative-* flags", ATOM),
    Advice(
        "v3", f"SGLANG_RAGGED_VERIFY_MODE=compact {DSPARK}", "=static", f"SGLANG_RAGGED_VERIFY_MODE=static {DSPARK}"
    ),
    Advice("v32", f"{CHAIN} {DRAFT_ON_ATOM} {FLASHMLA}", "drop it", f"{CHAIN} {DRAFT_ON_ATOM}"),
    dropping("v32", DRAFT_ON_ATOM, f"{CHAIN} {FLASHMLA}"),
    Advice("latent-384", f"{CHAIN} {DRAFT_ON_ATOM}", "drop", CHAIN),
]
ON_OTHER_GPUS = [
    ("sm_100", Advice("v32", ATOM, DROP_ATOM, "")),
    ("sm_89", Advice("v32", f"{ATOM} --dsa-topk-backend torch", "drop those that name a top-k", ATOM)),
    (
        "gfx950",
        Advice(
            "v3", f"SGLANG_USE_AITER=1 {ATOM} --dtype bfloat16", "=0", f"SGLANG_USE_AITER=0 {ATOM} --dtype bfloat16"
        ),
    ),
    ("gfx942", Advice("v32", ATOM, DROP_ATOM, "")),
    ("gfx942", using("v3", "--dtype", "float16", "bfloat16")),
]


@pytest.fixture(scope="module")
def models(small_model, tmp_path_factory):
    load_plugins()
    folder, entries = tmp_path_factory.mktemp("models"), json.loads((small_model.folder / "config.json").read_text())
    for name, changes in DENSE.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(entries | changes))
    for name in "v32", "v4", "v41", "glm53", "hy4":
        write_config(folder / name, name)
    draft_flags(folder, "DSPARK")
    return folder


def launch(models, gpu, model, flags):
    flags = [flag.replace("@", f"{models}/") for flag in flags]
    with stand_ins.as_if_on(H100 if gpu.backend == "hip" else gpu):  # AMD's defaults need its libraries
        arguments = prepare_server_args(["--model-path", str(models / model), *flags])
        arguments.resolve_once()
        if gpu.backend == "hip" and config.is_named(arguments):  # only a scheduler knows which of AMD's GPUs it has
            runner = SimpleNamespace(server_args=arguments, model_config=config.target_model(arguments), device="cpu")
            with mock.patch.object(startup, "processor_of", return_value=gpu):
                startup.check_platform(runner)


@pytest.mark.parametrize("advice", ON_HOPPER, ids=str)
def test_the_advice_is_admitted(models, advice):
    advice.check(partial(launch, models, H100))


@pytest.mark.parametrize(("platform", "advice"), ON_OTHER_GPUS, ids=str)
def test_the_advice_on_other_gpus_is_admitted(models, platform, advice):
    advice.check(partial(launch, models, PLATFORMS[platform]))


@pytest.mark.parametrize(
    ("model", "refused", "says", "followed"),
    [
        ("v4", "sm_89", "a Hopper GPU", "sm_90"),
        ("hy4", "sm_89", "a Hopper GPU", "sm_90"),
        ("v32", "sm_80", "sm_89", "sm_89"),
    ],
)
def test_the_gpu_that_is_advised_is_admitted(models, model, refused, says, followed):
    with pytest.raises(ValueError, match=f"serve it on {says}"):
        launch(models, PLATFORMS[refused], model, ATOM.split())
    launch(models, PLATFORMS[followed], model, ATOM.split())
