"""A dry run's findings, as the JSON of `explain` and as text."""

import re
from collections.abc import Iterator
from typing import Any

from atom_backend.runtime.devices import Processor
from atom_backend.runtime.platforms import platform_name
from atom_backend.serving import checked
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.dry_run import Findings, ServedModel
from atom_backend.serving.support import MEASURED_GPUS, ignored_flag_notes

FORMAT = "atom-explain/1"
_CHECKS = {"GPU": "checked on a GPU", "CPU": "checked only on the CPU", None: "unchecked"}


def as_data(findings: Findings, model: str, processor: Processor) -> dict[str, Any]:
    served = not findings.reasons
    features = _features(findings) if served else []
    is_measured = any(gpu in processor.name.split() for gpu in MEASURED_GPUS)
    on_gpu = bool(features) and all(feature["checked"] == "GPU" for feature in features)
    return {
        "format": FORMAT,
        "served": served,
        "engine": findings.engine,
        "engine_version": findings.version,
        "model": model,
        "gpu": processor.name,
        "platform": platform_name(processor),
        "reasons": findings.reasons,
        "runs": list(map(_run, findings.models)) if served else [],
        "left_to_engine": _left_to_engine(findings) if served else [],
        "features": features,
        "checked_on_gpu": on_gpu and is_measured and findings.is_tested_release,
        "notes": list(_notes(findings, processor, is_measured)),
    }


def _run(model: ServedModel) -> dict[str, Any]:
    serving = model.serving
    packed = serving.sparse_attention is not None and serving.sparse_attention.always_packed
    return {
        "role": "draft" if serving.is_draft else "target",
        "architecture": serving.model,
        "family": checked.family_of(serving).name,
        "heads_per_gpu": model.heads // model.ranks,
        "cache": "fp8" if serving.fp8_cache or packed else str(serving.dtype).removeprefix("torch."),
        "tiers": model.tiers,
    }


def _left_to_engine(findings: Findings) -> list[str]:
    parts = [part for model in findings.models for part in _beside_our_kernels(model.serving)]
    always = "projections, rope, writing the cache, and all outside attention"
    return list(dict.fromkeys([*parts, *findings.left_to_engine, always]))


def _beside_our_kernels(serving: ServingConfig) -> list[str]:
    whose = "the draft's " if serving.is_draft else ""
    parts = {
        f"{whose}decode": not serving.our_decode,
        f"{whose}prefill": not serving.our_prefill and serving.has_expanded_form,
        f"{whose}top-k": serving.sparse and not serving.our_topk,
        f"{whose or 'the '}indexer's scores": serving.sparse and not serving.our_indexer,
    }
    return [part for part, stays in parts.items() if stays]


def _features(findings: Findings) -> list[dict[str, Any]]:
    serving = findings.models[0].serving
    family = checked.family_of(serving)
    return [
        {"name": _title(feature), "checked": checked.where_checked(findings.engine, family, feature)}
        for feature in [*checked.features_of(serving), *findings.features]
    ]


def _title(feature: str) -> str:
    markdown = checked.FEATURES[feature][0] if feature in checked.FEATURES else feature
    return re.sub(r"[`\[]|\]\(.*\)", "", markdown)


def _notes(findings: Findings, processor: Processor, is_measured: bool) -> Iterator[str]:
    if findings.models and not findings.reasons:
        yield from (f"{note}." for note in ignored_flag_notes(findings.models[0].serving))
    if not findings.is_tested_release:
        yield f"atom is untested with {findings.engine} {findings.version}."
    if not is_measured:
        yield f"atom is unmeasured on {processor.name}; run `atom-backend check` there first."
    if processor.backend == "hip":
        yield f"atom's refusals for ROCm were applied, but not all of {findings.engine}'s own."


def as_lines(data: dict[str, Any]) -> Iterator[str]:
    where = f"{data['model']} in {data['engine']} {data['engine_version']} on {data['gpu']}"
    yield f"{'Served' if data['served'] else 'Refused'}: {where}"
    yield from (f"  - {reason}" for reason in data["reasons"])
    for run in data["runs"]:
        sizes = f"{run['heads_per_gpu']} heads a GPU, {run['cache']} cache"
        yield f"\natom runs, for the {run['role']} ({run['architecture']}, {sizes}):"
        yield from (f"  {operation:<18}{tier} kernels" for operation, tier in run["tiers"].items())
    if data["left_to_engine"]:
        yield f"\n{data['engine']} keeps:"
        yield from (f"  {part}" for part in data["left_to_engine"])
    if features := data["features"]:
        verdict = "each feature, though not in every combination" if data["checked_on_gpu"] else "not all of this"
        verdict = verdict if any(feature["checked"] == "GPU" for feature in features) else "none of this"
        yield f"\nChecked on a GPU, with a small {data['runs'][0]['family']}: {verdict}"
        width = max(len(feature["name"]) for feature in features) + 2
        yield from (f"  {feature['name']:<{width}}{_CHECKS[feature['checked']]}" for feature in features)
    yield from (f"\n{note}" for note in data["notes"])
