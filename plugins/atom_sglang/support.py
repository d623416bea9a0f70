"""What atom refuses in SGLang, beyond the shared refusals. Imports nothing of SGLang's."""

from collections.abc import Iterator

import torch

from atom_backend.serving import models, support
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.support import DROP_ATOM, Refusal, Support
from atom_sglang.names import NAME

# Their indexers select with fused kernels of their own, which no top-k backend reaches.
KEEP_THEIR_TOPK = (models.DEEPSEEK_V41, models.GLM_53_FLASH, models.HY_V4_FLASH)

_WITHOUT_DRAFTS = f"drop the --speculative-* flags, or {DROP_ATOM}"
_DRAFT_METHODS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "DFLASH", "DSPARK", "DFLY")
_ATOM_FOR_BOTH = "drop --prefill-attention-backend and --decode-attention-backend"


def _flag(flag: str, feature: str) -> Refusal:
    return Refusal(lambda s: s.flags.get(flag), f"atom does not serve {feature}", f"drop {flag}, or {DROP_ATOM}")


def has_unscaled_rows(serving: ServingConfig) -> bool:
    """Whether a sparse model's cache is plain fp8, as SGLang keeps it for its tilelang kernels."""
    return bool(serving.fp8_cache and serving.flags.get("TileLang"))


def _division(serving: ServingConfig) -> Iterator[str]:
    """Which backend runs each kind of step, unless atom runs them all."""
    flags = serving.flags
    steps = {
        phase: flags.get(f"--{phase}-attention-backend") or flags.get("--attention-backend") or NAME
        for phase in ("prefill", "decode")
    }
    if serving.speculative_method:
        steps["verification"] = steps[flags.get("--speculative-attention-mode", "prefill")]
        if draft := flags.get("--speculative-draft-attention-backend"):
            steps["the draft model"] = draft
    if set(steps.values()) != {NAME}:
        yield "attention backends: " + ", ".join(f"{backend} for {step}" for step, backend in steps.items())
    if has_unscaled_rows(serving):
        yield "tilelang chooses only the cache's format, fp8 without scales; atom's kernels read it"
    if serving.our_prefill and not serving.our_decode:
        yield "the steps that atom runs use its decode kernel where they take the absorbed form"


_REFUSALS = (
    # Beside other backends
    Refusal(
        lambda s: s.flags.get("replacement"),
        "with these flags SGLang runs {model} on its {flags[replacement]} backend, not on atom",
    ),
    Refusal(
        lambda s: s.is_draft and not s.has_mla,
        "atom serves MLA layers, and the draft model {model} has none",
        "use --speculative-draft-attention-backend triton",
    ),
    Refusal(
        lambda s: s.sinks and not s.our_decode,
        "this model has attention sinks, which only atom's decode applies",
        "drop --decode-attention-backend",
    ),
    Refusal(
        lambda s: s.batch_invariant and s.other_backend == "flashinfer",
        "flashinfer chooses its form of attention by the batch, so its results are not batch-invariant",
        f"{_ATOM_FOR_BOTH}, and use --attention-backend atom",
    ),
    # Sparse models
    Refusal(
        lambda s: s.sparse and not (s.our_prefill and s.our_decode),
        "atom serves the prefill and the decode of {model} together, or neither",
        f"{_ATOM_FOR_BOTH}, and use --attention-backend atom",
    ),
    Refusal(
        lambda s: s.sparse and s.flags.get("sparse kernel flag"),
        "{flags[sparse kernel flag]} chooses the target's kernels, and would also reach a draft on atom",
        "drop it, or drop --speculative-draft-attention-backend atom",
    ),
    Refusal(
        lambda s: s.sparse_family is models.GLM_53_FLASH and s.fp8_cache and not s.flags.get("TileLang"),
        "SGLang serves an fp8 cache of {model} only in the format of its tilelang kernels",
        "add --dsa-prefill-backend tilelang --dsa-decode-backend tilelang, or use --kv-cache-dtype bfloat16",
    ),
    Refusal(
        lambda s: s.sparse_attention == models.DEEPSEEK_V32.sparse and s.lacks_fp8,
        "SGLang's indexer, and its experts with fp8 weights, use Triton's fp8 type, which sm_{older_sm} lacks",
        "serve it on sm_89 or Hopper, or in vLLM",
    ),
    Refusal(
        lambda s: s.sparse_family is models.DEEPSEEK_V4 and s.batch_invariant,
        "atom does not serve {model} in batch-invariant mode, since SGLang splits its hyper-connections by the batch",
        "drop --enable-deterministic-inference",
    ),
    Refusal(
        lambda s: s.sparse_family in KEEP_THEIR_TOPK and s.batch_invariant,
        "batch-invariant mode needs atom's top-k, and in SGLang the indexer of {model} has its own",
        "drop --enable-deterministic-inference",
    ),
    Refusal(
        lambda s: s.sparse and s.batch_invariant and not s.our_topk and s.sparse_family not in KEEP_THEIR_TOPK,
        "batch-invariant mode needs atom's top-k, whose picks come in a fixed order",
        "drop --dsa-topk-backend and --speculative-dsa-topk-backend",
    ),
    # AMD's model code
    Refusal(
        lambda s: s.on_amd and s.platform not in ("rocm", "gfx942") and s.flags.get("SGLANG_USE_AITER"),
        "on {platform} with AITER, SGLang leaves the rope to a fused kernel that it does not run for atom",
        f"set SGLANG_USE_AITER=0, or {DROP_ATOM}",
    ),
    Refusal(
        lambda s: s.on_amd and s.dtype != torch.bfloat16,
        "on ROCm, SGLang's MLA layer computes its queries in bfloat16, and the model's dtype is {dtype}",
        "use --dtype bfloat16",
    ),
    # Speculative decoding
    Refusal(
        lambda s: s.speculative_method not in (None, "NGRAM", "UNO", *_DRAFT_METHODS),
        "atom does not serve --speculative-algorithm {speculative_method}",
        f"{_WITHOUT_DRAFTS}; with a draft for them, {', '.join(_DRAFT_METHODS)} are served",
    ),
    Refusal(
        lambda s: s.speculative_method == "UNO",
        "SGLang runs --speculative-algorithm UNO only on its fa3 backend",
        _WITHOUT_DRAFTS,
    ),
    Refusal(
        lambda s: s.speculative_method == "DFLY" and s.sparse_family is not models.HY_V4_FLASH,
        "SGLang has DFLY drafts only for HY V4 Flash",
        "drop the --speculative-* flags",
    ),
    Refusal(
        lambda s: s.speculative_method == "NGRAM",
        "atom does not serve --speculative-algorithm NGRAM, whose drafts are trees at any breadth",
        _WITHOUT_DRAFTS,
    ),
    Refusal(
        lambda s: s.flags.get("block draft on atom"),
        "SGLang runs the block draft {model} only on its own backends, not on atom",
        "drop --speculative-draft-attention-backend",
    ),
    Refusal(
        lambda s: (
            s.speculative_method in ("DFLASH", "DSPARK")
            and s.flags.get("SGLANG_RAGGED_VERIFY_MODE") == "compact"
            and not (s.sparse_attention and s.sparse_attention.window)
        ),
        "atom verifies drafts of unequal lengths only in DeepSeek V4's layers",
        "set SGLANG_RAGGED_VERIFY_MODE=static",
    ),
    Refusal(
        lambda s: s.speculative_method not in (None, "NGRAM") and (s.flags.get("--speculative-eagle-topk") or 1) > 1,
        "atom does not serve tree drafts",
        "use --speculative-eagle-topk 1",
    ),
    _flag("--enable-multi-layer-eagle", "multi-layer EAGLE"),
    # Context parallelism
    Refusal(
        lambda s: s.decode_context_parallel and s.sparse,
        "atom does not serve {model} with decode context parallelism, which SGLang's own Hopper kernels lack too",
        "drop --dcp-size",
    ),
    Refusal(
        lambda s: (
            s.prefill_context_parallel
            and s.sparse_attention not in (None, models.DEEPSEEK_V32.sparse, models.DEEPSEEK_V4.sparse)
        ),
        "atom does not serve {model} with prefill context parallelism",
        f"drop --enable-prefill-cp and --cp-strategy, or {DROP_ATOM}",
    ),
    Refusal(
        lambda s: s.decode_context_parallel and s.speculative_method,
        "atom does not serve drafts with decode context parallelism, which SGLang's FA3 backend refuses too",
        "drop --dcp-size or the --speculative-* flags",
    ),
    Refusal(
        lambda s: s.context_parallel and s.flags.get("llama_4_scaling"),
        "with context parallelism, SGLang's layer would leave out the llama_4_scaling of {model}",
        "drop --dcp-size and --enable-prefill-cp",
    ),
    Refusal(
        lambda s: s.prefill_context_parallel and not s.sparse and s.flags.get("--cp-strategy") == "interleave",
        "atom, like SGLang's own backends, interleaves a prompt's tokens among the ranks only for sparse models",
        "use --cp-strategy zigzag",
    ),
    Refusal(
        lambda s: s.context_parallel and s.batch_invariant,
        "with context parallelism, the ranks' shares depend on the batch, so atom's results are not batch-invariant",
        "drop --enable-deterministic-inference, or drop --dcp-size and --enable-prefill-cp",
    ),
    # Other ways to lay out the cache, or to run a step
    _flag("--enable-kv-cache-sharding", "a sharded cache"),
    _flag("--enable-unified-memory", "the unified memory pool"),
    _flag("--enable-page-major-kv-layout", "a page-major cache"),
    _flag("--prefill-only-disable-kv-cache", "prefill without a cache"),
    _flag("--enable-pdmux", "prefill and decode on concurrent streams"),
    _flag("--enable-mis", "the masks of multi-item scoring"),
    _flag("--dllm-algorithm", "diffusion decoding"),
    _flag("--enable-nvidia-megakernel", "a megakernel, which has its own attention"),
    _flag("--enable-amd-monokernel", "a monokernel, which has its own attention"),
    Refusal(
        lambda s: s.our_prefill and s.flags.get("--cuda-graph-backend-prefill") == "full",
        "atom does not serve full prefill graphs",
        "use --cuda-graph-backend-prefill breakable",
    ),
)

SUPPORT = Support(
    _REFUSALS,
    ways_out={
        support.WIDE_HEADS: "name another --prefill-attention-backend",
        support.SINKS_IN_OTHER_PREFILL: "drop --prefill-attention-backend",
        support.HOST_CACHE: f"drop --enable-hisparse, or {DROP_ATOM}",
    },
    merges=False,
    division=_division,
)
