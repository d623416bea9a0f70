"""Which features have been checked, for which model and where. docs/support.md and `explain` both read this."""

from typing import Any

import torch

from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import (
    DEEPSEEK_V3,
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    DEEPSEEK_V41,
    FAMILIES,
    GLM_5,
    GLM_53_FLASH,
    HY_V4,
    HY_V4_FLASH,
    KIMI_LINEAR,
    Family,
)

# What has run in a real server on a GPU, by the keys of FEATURES.
ON_GPU: dict[tuple[str, Family], set[str]] = {
    ("vLLM", DEEPSEEK_V3): {
        *("default", "fp8", "fp8 queries", "mtp", "draft", "ngram", "invariant", "other prefill"),
        *("tensor", "overlap"),
    },
    ("vLLM", KIMI_LINEAR): {"fp8"},
    ("vLLM", DEEPSEEK_V32): {"default", "fp8", "mtp", "tensor", "context"},
    ("vLLM", GLM_5): {"fp8"},
    ("vLLM", DEEPSEEK_V4): {"default", "fp8", "mtp", "dspark", "tensor"},
    ("vLLM", DEEPSEEK_V41): {"default", "fp8"},
    ("vLLM", GLM_53_FLASH): {"default"},
    ("vLLM", HY_V4): {"default"},
    ("SGLang", DEEPSEEK_V3): {"default", "fp8", "mtp", "draft", "invariant"},
    ("SGLang", DEEPSEEK_V32): {"default", "mtp", "tensor", "dp"},
    ("SGLang", GLM_5): {"fp8"},
    ("SGLang", DEEPSEEK_V4): {"default", "fp8", "mtp", "dspark", "tensor"},
    ("SGLang", DEEPSEEK_V41): {"default", "fp8"},
    ("SGLang", GLM_53_FLASH): {"default"},
    ("SGLang", HY_V4): {"default"},
}
# What tests/plugins runs through the engine's own layers on the CPU.
ON_CPU: dict[tuple[str, Family], set[str]] = {
    ("vLLM", DEEPSEEK_V3): {"float16", "pipeline", "context", "context drafts", "lora", "sinks"},
    ("vLLM", KIMI_LINEAR): {"default"},
    ("vLLM", DEEPSEEK_V32): {"context drafts", "prefill context", "both contexts"},
    ("vLLM", GLM_5): {"dspark", "ngram", "ada", "ampere"},
    ("vLLM", GLM_53_FLASH): {"fp8"},
    ("vLLM", HY_V4_FLASH): {"default", "fp8"},
    ("SGLang", DEEPSEEK_V3): {
        *("float16", "other prefill", "lora", "sinks", "dspark"),
        *("tensor", "dp", "pipeline", "context", "prefill context"),
    },
    ("SGLang", DEEPSEEK_V32): {"kernel flags", "dspark"},
    ("SGLang", GLM_5): {"prefill context", "ada"},
    ("SGLang", DEEPSEEK_V4): {"kernel flags", "prefill context"},
    ("SGLang", GLM_53_FLASH): {"fp8"},
    ("SGLang", HY_V4_FLASH): {"default"},
}

_Facts = dict[str, Any]


def _in_both(**facts: Any) -> dict[str, _Facts]:
    return {"vLLM": facts, "SGLang": facts}


def _drafts(vllm: str, sglang: str) -> dict[str, _Facts]:
    return {"vLLM": {"speculative_method": vllm}, "SGLang": {"speculative_method": sglang}}


# A feature's title, and what the support check is told of it in each engine that has it.
FEATURES: dict[str, tuple[str, dict[str, _Facts]]] = {
    "default": ("Default cache", _in_both()),
    "fp8": ("fp8 cache", _in_both(cache="fp8_e4m3", flags={"TileLang": True})),  # GLM-5.3-Flash needs it in SGLang
    "fp8 queries": ("Queries rounded to fp8", {"vLLM": {"cache": "fp8_e4m3"}}),
    "other caches": ("FP4, MXFP8, int8 and e5m2 caches", _in_both(cache="fp8_e5m2")),
    "float16": ("float16 model", _in_both(dtype=torch.float16)),
    "float32": ("float32 model", _in_both(dtype=torch.float32)),
    "mtp": ("MTP drafts", _drafts("mtp", "EAGLE")),
    "draft": ("A whole model as the draft", _drafts("draft_model", "EAGLE")),
    "ngram": ("n-gram drafts", _drafts("ngram", "NGRAM")),
    "dspark": ("DFlash and DSpark drafts", _drafts("dspark", "DSPARK")),
    "trees": ("Tree drafts", {"SGLang": {"speculative_method": "EAGLE", "flags": {"--speculative-eagle-topk": 2}}}),
    "invariant": ("[Batch-invariant mode](batch-invariance.md)", _in_both(batch_invariant=True)),
    "other prefill": ("The engine's prefill beside atom's decode", _in_both(our_prefill=False)),
    "kernel flags": (
        "`--dsa-decode-backend` and its like",
        {"SGLang": {"ignored_flags": ("--dsa-decode-backend",)}},
    ),
    "tensor": ("Tensor parallelism", _in_both()),
    "dp": ("DP attention", {"SGLang": {}}),
    "overlap": ("Two-batch overlap", _in_both()),
    "pipeline": ("Pipeline parallelism", _in_both()),
    "context": ("Decode context parallelism", _in_both(decode_context_parallel=True)),
    "context drafts": (
        "Drafts with decode context parallelism",
        {engine: facts | {"decode_context_parallel": True} for engine, facts in _drafts("mtp", "EAGLE").items()},
    ),
    "prefill context": ("Prefill context parallelism", _in_both(prefill_context_parallel=True)),
    "both contexts": (
        "Prefill and decode context parallelism together",
        {"vLLM": {"decode_context_parallel": True, "prefill_context_parallel": True}},
    ),
    "hisparse": ("HiSparse", _in_both(host_cache=True)),
    "lora": ("LoRA", _in_both()),
    "sinks": ("Attention sinks in dense layers", _in_both(sinks=True)),
    "ada": ("`sm_89` GPUs", _in_both(on_hopper=False, older_sm=89)),
    "ampere": ("`sm_80` GPUs", _in_both(on_hopper=False, older_sm=80)),
    "other gpus": ("Blackwell and AMD GPUs", _in_both(on_hopper=False)),
}


def where_checked(engine: str, family: Family, feature: str) -> str | None:
    checks = {"GPU": ON_GPU, "CPU": ON_CPU}
    return next((where for where, listed in checks.items() if feature in listed.get((engine, family), ())), None)


def family_of(serving: ServingConfig) -> Family:
    """Of a model that atom serves. A dense one without a record is served as DeepSeek V3 is."""
    dense = (family for family in FAMILIES if not family.sparse and family.model_type == serving.model_type)
    return serving.sparse_family or next(dense, DEEPSEEK_V3)


def features_of(serving: ServingConfig) -> list[str]:
    """Those keys of FEATURES that the support check's own facts settle."""
    used = {
        "fp8" if serving.fp8_cache else "default": True,
        "float16": serving.dtype == torch.float16,
        "invariant": serving.batch_invariant,
        "other prefill": not serving.our_prefill,
        "context": serving.decode_context_parallel,
        "context drafts": serving.decode_context_parallel and serving.speculative_method,
        "prefill context": serving.prefill_context_parallel,
        "both contexts": serving.decode_context_parallel and serving.prefill_context_parallel,
        "sinks": serving.sinks and not serving.sparse,
        "ada": serving.older_sm == 89,
        "ampere": serving.lacks_fp8,
        "other gpus": not (serving.on_hopper or serving.older_sm),
    }
    return [feature for feature, is_used in used.items() if is_used]
