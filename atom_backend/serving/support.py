"""The support check: for a model, a GPU and a set of flags, the kernels that will run, or the reason why none will."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from atom_backend.runtime.devices import Processor, hopper_tier_allowed
from atom_backend.runtime.platforms import PLATFORMS, platform_name
from atom_backend.serving.config import ServingConfig

logger = logging.getLogger("atom_backend")

MEASURED_GPUS = ("H100", "H200")

_DROP = "drop --attention-backend atom"
_CACHES = {
    torch.bfloat16: ("auto", "bf16", "bfloat16", "fp8", "fp8_e4m3"),
    torch.float16: ("auto", "float16", "fp8", "fp8_e4m3"),
}


class Refusal(NamedTuple):
    """`problem` may name the serving config's fields. A row holds for the engines for which it gives a way out."""

    applies: Callable[[ServingConfig], object]
    problem: str
    vllm: str | None = None
    sglang: str | None = None


def _sglang_flag(flag: str, feature: str) -> Refusal:
    return Refusal(lambda s: s.flags.get(flag), f"atom does not serve {feature}", sglang=f"drop {flag}, or {_DROP}")


# The first row that applies stops the launch.
REFUSALS = (
    # Models
    Refusal(
        lambda s: s.sparse and not s.sparse_family,
        "{model} ({model_type}) has sparse attention layers, and of such models atom serves only DeepSeek V3.2, "
        "DeepSeek V4 without vision, and GLM-5; not V4.1",
        vllm=_DROP,
        sglang=_DROP,
    ),
    Refusal(
        lambda s: s.is_draft and not s.has_mla,
        "atom serves MLA layers, and the draft model {model} has none",
        sglang="add --speculative-draft-attention-backend triton",
    ),
    Refusal(
        lambda s: not s.has_mla,
        "atom serves MLA layers, and {engine} runs {model} without any",
        vllm=_DROP,
        sglang=_DROP,
    ),
    Refusal(
        lambda s: s.sliding_window,
        "atom does not serve sliding-window MLA layers",
        vllm="give them another backend with "
        """--attention-config '{"backend_per_kind": {"sliding_window_mla": "TRITON_MLA"}}'""",
        sglang=_DROP,
    ),
    Refusal(
        lambda s: s.kv_lora_rank not in (32, 64, 128, 256, 512) or s.rope_dim not in (0, 16, 32, 64),
        "{model} has a latent of {kv_lora_rank} and a rope of {rope_dim}; "
        "atom supports powers of two up to 512, and 0, 16, 32 or 64",
        sglang=_DROP,
    ),
    Refusal(
        lambda s: s.our_prefill and max(s.qk_dim, s.v_dim) > 256,
        "{model} has head sizes {qk_dim} and {v_dim}; atom's prefill supports up to 256",
        sglang="name another --prefill-attention-backend",
    ),
    Refusal(
        lambda s: s.sinks and not s.our_prefill,
        "this model has attention sinks, which only atom's prefill applies",
        vllm="drop mla_prefill_backend",
        sglang="drop --prefill-attention-backend",
    ),
    Refusal(
        lambda s: s.sinks and not s.our_decode,
        "this model has attention sinks, which only atom's decode applies",
        sglang="drop --decode-attention-backend",
    ),
    Refusal(
        lambda s: s.scaled_cache and not (s.our_prefill and s.our_decode),
        "this checkpoint has KV scales, which another backend would apply to a cache that atom keeps unscaled",
        sglang="drop --prefill-attention-backend and --decode-attention-backend",
    ),
    Refusal(
        lambda s: s.batch_invariant and s.other_backend == "flashinfer",
        "flashinfer chooses its form of attention by the batch, so its results are not batch-invariant",
        sglang="drop --prefill-attention-backend and --decode-attention-backend, and use --attention-backend atom",
    ),
    # Sparse models
    Refusal(
        lambda s: s.sparse and not s.on_hopper,
        "atom serves {model} only on Hopper GPUs; on others, {engine} runs it through code that atom does not reach",
        vllm=_DROP,
        sglang=_DROP,
    ),
    Refusal(
        lambda s: s.sparse and s.dtype != torch.bfloat16,
        "the model's dtype is {dtype}; atom serves sparse models in bfloat16",
        vllm="use --dtype bfloat16",
        sglang="use --dtype bfloat16",
    ),
    Refusal(
        lambda s: s.sparse and s.cache not in (*_CACHES[s.dtype], "fp8_ds_mla"),
        "atom does not serve {model} with --kv-cache-dtype {cache}",
        vllm="use auto, fp8 or fp8_ds_mla",
    ),
    Refusal(
        lambda s: s.sparse and s.context_parallel,
        "atom does not serve sparse attention with context parallelism",
        vllm="drop --decode-context-parallel-size and --prefill-context-parallel-size",
    ),
    Refusal(
        lambda s: s.sparse and s.speculative_method not in (None, "mtp", "EAGLE", "NEXTN"),
        "atom does not serve sparse attention with {speculative_method} drafts",
        vllm="use the method mtp",
        sglang="use --speculative-algorithm EAGLE",
    ),
    Refusal(
        lambda s: s.sparse and not (s.our_prefill and s.our_decode),
        "atom serves the prefill and the decode of {model} together, or neither",
        sglang="drop --prefill-attention-backend and --decode-attention-backend",
    ),
    Refusal(
        lambda s: s.sparse and s.flags.get("sparse kernel flags"),
        "{flags[sparse kernel flags]} chooses among SGLang's sparse attention kernels, which atom replaces",
        sglang=f"drop it, or {_DROP}",
    ),
    Refusal(
        lambda s: s.sparse_family == "V3.2" and s.flags.get("DP attention"),
        "with DP attention, SGLang keeps the all-reduce of {model} safe in graphs only for its own backend",
        sglang=f"serve it without DP attention, or {_DROP}",
    ),
    Refusal(
        lambda s: s.sparse and s.flags.get("--enable-hisparse"),
        "atom does not serve HiSparse, which keeps the cache in host memory",
        vllm=f"drop hisparse_config, or {_DROP}",
        sglang=f"drop --enable-hisparse, or {_DROP}",
    ),
    Refusal(
        lambda s: s.sparse and s.batch_invariant,
        "atom does not serve sparse attention in batch-invariant mode, which vLLM's indexer refuses",
        vllm="unset VLLM_BATCH_INVARIANT",
    ),
    Refusal(
        lambda s: s.sparse_family == "V4" and s.batch_invariant,
        "atom does not serve {model} in batch-invariant mode, since SGLang splits its hyper-connections by the batch",
        sglang="drop --enable-deterministic-inference",
    ),
    Refusal(
        lambda s: s.sparse and s.batch_invariant and not s.our_topk,
        "batch-invariant mode needs atom's top-k, whose picks come in a fixed order",
        sglang="drop --dsa-topk-backend and --speculative-dsa-topk-backend",
    ),
    # Dtypes. vLLM refuses the others itself, from the lists in its backend class.
    Refusal(
        lambda s: s.dtype not in _CACHES,
        "the model's dtype is {dtype}, which atom does not serve",
        sglang="use --dtype bfloat16 or float16",
    ),
    Refusal(
        lambda s: s.cache not in _CACHES[s.dtype],
        "atom does not serve --kv-cache-dtype {cache} with a {dtype} model",
        sglang="use --kv-cache-dtype auto or fp8_e4m3",
    ),
    # AMD's model code. Its other dense layers call the backend as NVIDIA's do.
    Refusal(
        lambda s: s.on_amd and s.model_type == "kimi_linear" and s.fp8_cache,
        "on ROCm, Kimi's layer takes an fp8 cache past atom's interface",
        vllm="drop --kv-cache-dtype",
    ),
    Refusal(
        lambda s: s.on_amd and s.flags.get("decode_backend") == "latency_specialized",
        "on ROCm, Kimi's latency_specialized decode runs its own attention kernels",
        vllm=f"drop decode_backend from --additional-config, or {_DROP}",
    ),
    Refusal(
        lambda s: s.on_amd and s.platform not in ("rocm", "gfx942") and s.flags.get("SGLANG_USE_AITER"),
        "on {platform} with AITER, SGLang leaves the rope to a fused kernel that it does not run for atom",
        sglang=f"set SGLANG_USE_AITER=0, or {_DROP}",
    ),
    Refusal(
        lambda s: s.on_amd and s.dtype != torch.bfloat16,
        "on ROCm, SGLang's MLA layer computes its queries in bfloat16, and the model's dtype is {dtype}",
        sglang="use --dtype bfloat16",
    ),
    # Kimi on NVIDIA
    Refusal(
        lambda s: s.model_type == "kimi_linear" and s.fp8_cache and s.our_prefill,
        "over an fp8 cache Kimi's layer needs an fp8 prefill, which atom lacks",
        vllm="drop --kv-cache-dtype, or name one as mla_prefill_backend",
    ),
    # Speculative decoding
    Refusal(
        lambda s: s.speculative_method not in (None, "EAGLE", "EAGLE3", "NEXTN", "STANDALONE"),
        "atom does not serve --speculative-algorithm {speculative_method}",
        sglang="use EAGLE, EAGLE3, NEXTN or STANDALONE",
    ),
    Refusal(
        lambda s: s.speculative_method and (s.flags.get("--speculative-eagle-topk") or 1) > 1,
        "atom does not serve tree drafts",
        sglang="use --speculative-eagle-topk 1",
    ),
    _sglang_flag("--enable-multi-layer-eagle", "multi-layer EAGLE"),
    # Context parallelism
    Refusal(
        lambda s: s.context_parallel and s.batch_invariant,
        "with context parallelism, a prompt's results depend on how it is cut into chunks, so are not batch-invariant",
        vllm="unset VLLM_BATCH_INVARIANT, or drop --decode-context-parallel-size and --prefill-context-parallel-size",
    ),
    Refusal(
        lambda s: s.context_parallel and s.speculative_method,
        "atom does not serve multi-token context-parallel decode",
        vllm="drop --speculative-config or --decode-context-parallel-size",
    ),
    Refusal(
        lambda s: s.context_parallel and s.sinks,
        "atom does not serve attention sinks with context parallelism",
        vllm="drop --decode-context-parallel-size",
    ),
    Refusal(
        lambda s: s.context_parallel,
        "atom does not serve context parallelism in SGLang",
        sglang="drop --dcp-size, --attn-cp-size and --enable-prefill-cp, and use --tp-size or --attn-dp-size",
    ),
    # Other ways to lay out the cache, or to run a step
    _sglang_flag("--enable-kv-cache-sharding", "a sharded cache"),
    _sglang_flag("--enable-unified-memory", "the unified memory pool"),
    _sglang_flag("--enable-page-major-kv-layout", "a page-major cache"),
    _sglang_flag("--prefill-only-disable-kv-cache", "prefill without a cache"),
    _sglang_flag("--enable-pdmux", "prefill and decode on concurrent streams"),
    _sglang_flag("--enable-mis", "the masks of multi-item scoring"),
    _sglang_flag("--dllm-algorithm", "diffusion decoding"),
    _sglang_flag("--enable-nvidia-megakernel", "a megakernel, which has its own attention"),
    _sglang_flag("--enable-amd-monokernel", "a monokernel, which has its own attention"),
    Refusal(
        lambda s: s.flags.get("--monokernel"),
        "--monokernel runs its own attention kernels",
        vllm="drop it or --attention-backend atom",
    ),
    Refusal(
        lambda s: s.our_prefill and s.flags.get("--cuda-graph-backend-prefill") == "full",
        "atom does not serve full prefill graphs",
        sglang="use --cuda-graph-backend-prefill breakable",
    ),
)


class Operation(NamedTuple):
    name: str
    runs: Callable[[ServingConfig], bool]
    on_hopper: Callable[[ServingConfig], bool]  # on an H100 or H200; other shapes and GPUs get the portable kernel


OPERATIONS = (
    Operation("decode", lambda s: not s.sparse, lambda s: s.kv_lora_rank in (256, 512) and s.rope_dim in (0, 64)),
    Operation("top-k", lambda s: s.sparse and s.our_topk, lambda s: True),
    Operation("sparse attention", lambda s: s.sparse, lambda s: s.kv_lora_rank == 512),
    # V3.2 takes these for prompts so short that top-k keeps every key.
    Operation(
        "prefill",
        lambda s: s.our_prefill and s.sparse_family != "V4",
        lambda s: (s.qk_dim, s.v_dim) in ((192, 128), (128, 128), (256, 256)),
    ),
    Operation(
        "merge",
        lambda s: s.sparse_family != "V4" if s.engine == "vLLM" else s.our_prefill and not s.sparse,
        lambda s: s.v_dim in (128, 192, 256, 512),
    ),
)


def refusal(serving: ServingConfig) -> str | None:
    """Why atom cannot serve this, and what to do instead."""
    for row in REFUSALS:
        way_out = row.vllm if serving.engine == "vLLM" else row.sglang
        if way_out and row.applies(serving):
            return f"{row.problem.format_map(vars(serving))}; {way_out}"
    return None


def check(serving: ServingConfig) -> None:
    if reason := refusal(serving):
        raise ValueError(reason)


def kernels(serving: ServingConfig, processor: Processor) -> dict[str, str]:
    """The tier of each operation that will run."""
    hopper = hopper_tier_allowed(processor)
    return {
        op.name: "Hopper" if hopper and op.on_hopper(serving) else "portable" for op in OPERATIONS if op.runs(serving)
    }


def admit(serving: ServingConfig, processor: Processor) -> None:
    """Refuse, or log the decision: once, however many layers and backends of a process ask."""
    platform = platform_name(processor)
    if processor.backend != "interpreter":
        serving = dataclasses.replace(serving, platform=platform)
    check(serving)
    tiers = ", ".join(f"{tier} {operation}" for operation, tier in kernels(serving, processor).items())
    cache = serving.cache.removesuffix("_e4m3") if serving.fp8_cache else str(serving.dtype).removeprefix("torch.")
    _log_once(logging.INFO, f"atom serves the MLA layers on {processor.name}")
    _log_once(logging.INFO, f"atom's kernels: {tiers}; {cache} cache")
    if not any(gpu in processor.name for gpu in MEASURED_GPUS):
        slower = f"may be slower there than {serving.engine}'s own backends"
        _log_once(logging.WARNING, f"atom is unmeasured on {processor.name}, and {slower}")
    if processor.backend != "interpreter" and not processor.is_hopper:
        proof = "have been compiled but never run" if platform in PLATFORMS else "have been neither compiled nor run"
        _log_once(logging.WARNING, f"for {platform}, atom's kernels {proof}; try `atom-backend check` first")


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
