"""Prints docs/support.md. Needs neither engine: it asks each plugin's support check."""

import string
from collections.abc import Iterator
from dataclasses import replace

from atom_backend.serving.checked import FEATURES, where_checked
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import FAMILIES, Family
from atom_backend.serving.support import Refusal
from atom_sglang.support import SUPPORT as SGLANG
from atom_vllm.support import SUPPORT as VLLM

_DENSE_ONLY, _SPARSE_ONLY = {"fp8 queries", "sinks"}, {"kernel flags", "both contexts", "hisparse"}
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
    checked = where_checked(engine, family, feature)
    if numbers and checked:
        raise ValueError(f"{feature} of {family.name} in {engine} is listed as checked, and is refused")
    return f"refused ({', '.join(numbers)})" if numbers else checked or "unchecked"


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
