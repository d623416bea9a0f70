"""Prints docs/support.md. Needs neither engine: it asks each plugin's support check."""

import string
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import DEEPSEEK_V3, DEEPSEEK_V4, DEEPSEEK_V32, FAMILIES, GLM_5, KIMI_LINEAR, Family
from atom_backend.serving.support import Refusal
from atom_sglang.support import SUPPORT as SGLANG
from atom_vllm.support import SUPPORT as VLLM

# What has run in a real server on a GPU, by the keys of FEATURES.
ON_GPU: dict[tuple[str, Family], set[str]] = {
    ("vLLM", DEEPSEEK_V3): {"default", "fp8", "fp8 queries", "mtp", "draft", "ngram", "invariant", "other prefill"},
    ("vLLM", DEEPSEEK_V32): {"default", "fp8", "mtp"},
    ("vLLM", GLM_5): {"fp8"},
    ("vLLM", DEEPSEEK_V4): {"default", "fp8", "mtp"},
    ("SGLang", DEEPSEEK_V3): {"default", "fp8", "mtp", "draft", "invariant"},
    ("SGLang", DEEPSEEK_V32): {"default", "mtp", "invariant"},
    ("SGLang", GLM_5): {"fp8"},
    ("SGLang", DEEPSEEK_V4): {"default", "fp8", "mtp"},
}
# What tests/plugins runs through the engine's own layers on the CPU.
ON_CPU: dict[tuple[str, Family], set[str]] = {
    ("vLLM", DEEPSEEK_V3): {"float16", "context", "lora", "sinks"},
    ("vLLM", KIMI_LINEAR): {"default"},
    ("vLLM", DEEPSEEK_V32): {"tensor"},
    ("SGLang", DEEPSEEK_V3): {"float16", "other prefill", "tensor", "dp", "lora", "sinks"},
}

_Facts = dict[str, Any]


def _in_both(**facts: Any) -> dict[str, _Facts]:
    return {"vLLM": facts, "SGLang": facts}


def _drafts(vllm: str, sglang: str) -> dict[str, _Facts]:
    return {"vLLM": {"speculative_method": vllm}, "SGLang": {"speculative_method": sglang}}


# A feature's title, and what the support check is told of it in each engine that has it.
FEATURES: dict[str, tuple[str, dict[str, _Facts]]] = {
    "default": ("Default cache", _in_both()),
    "fp8": ("fp8 cache", _in_both(cache="fp8_e4m3")),
    "fp8 queries": ("`ATOM_FP8_QUERIES=1`", {"vLLM": {"cache": "fp8_e4m3"}}),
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
        {"SGLang": {"flags": {"sparse kernel flag": "--dsa-decode-backend"}}},
    ),
    "tensor": ("Tensor parallelism", _in_both()),
    "dp": ("DP attention", {"SGLang": {"flags": {"DP attention": True}}}),
    "context": ("Context parallelism", _in_both(context_parallel=True)),
    "hisparse": ("HiSparse", _in_both(host_cache=True)),
    "lora": ("LoRA", _in_both()),
    "sinks": ("Attention sinks in dense layers", _in_both(sinks=True)),
    "other gpus": ("GPUs other than Hopper", _in_both(on_hopper=False)),
}
_DENSE_ONLY, _SPARSE_ONLY = {"fp8 queries", "sinks"}, {"kernel flags", "hisparse"}
_ENGINES = {"vLLM": VLLM, "SGLang": SGLANG}

_INTRODUCTION = """\
<!-- Made by `python scripts/support_matrix.py > docs/support.md`. -->

# What is supported

| A cell says | Meaning |
| --- | --- |
| GPU | Checked in a running server on one H100 or H200, with a small model of random weights. |
| CPU | Checked only on the CPU, through the engine's own layers. |
| unchecked | atom does not refuse it, and it has had neither check. |
| refused | The server stops at start-up. The number is that of the message, under the table. |

An empty cell does not apply. Other dense MLA models are served as DeepSeek V3 is, and dense Kimi-K3 as Kimi-Linear."""


def _cell(engine: str, family: Family, feature: str) -> str:
    if feature in (_DENSE_ONLY if family.sparse else _SPARSE_ONLY):
        return ""
    model = ServingConfig(engine, family.architectures[0], family.model_type, sparse=bool(family.sparse))
    serving = replace(model, platform="cuda", **FEATURES[feature][1][engine])
    numbers = [str(number) for number, row in enumerate(_ENGINES[engine].refusals, 1) if row.applies(serving)]
    checks = {"GPU": ON_GPU, "CPU": ON_CPU}
    checked = [where for where, listed in checks.items() if feature in listed.get((engine, family), ())]
    if numbers and checked:
        raise ValueError(f"{feature} of {family.name} in {engine} is listed as checked, and is refused")
    return f"refused ({', '.join(numbers)})" if numbers else checked[0] if checked else "unchecked"


def _message(row: Refusal, engine: str) -> str:
    """With the name of each field in italics, where the real message has its value."""
    text = ""
    for literal, field, _, _ in string.Formatter().parse(row.problem):
        name = (field or "").removeprefix("flags[").removesuffix("]").replace("_", " ")
        text += literal + (engine if name == "engine" else name and f"*{name}*")
    return text


def _table(*rows: list[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _paragraphs() -> Iterator[str]:
    yield _INTRODUCTION
    for engine, support in _ENGINES.items():
        yield f"## {engine}"
        yield _table(
            ["Feature", *(family.name for family in FAMILIES)],
            *(
                [title, *(_cell(engine, family, feature) for family in FAMILIES)]
                for feature, (title, engines) in FEATURES.items()
                if engine in engines
            ),
        )
        yield f"### Every refusal in {engine}"
        rows = ([str(number), _message(row, engine), row.way_out] for number, row in enumerate(support.refusals, 1))
        yield _table(["", "Message", "Way out"], *rows)


if __name__ == "__main__":
    print(*_paragraphs(), sep="\n\n")
