"""`atom-backend warmup`: fills the disk caches with every kernel that either engine can ask of us for one model."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console

from atom_backend.ops.indexer.warmup import warm_up_indexer
from atom_backend.ops.merge.warmup import warm_up_merge
from atom_backend.ops.prefill.warmup import warm_up_prefill
from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.runtime import builds
from atom_backend.runtime.caches import nvrtc_cache_folder
from atom_backend.runtime.devices import building_for, processor_of
from atom_backend.runtime.platforms import fp8_dtype
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.dry_run import ServedModel
from atom_backend.serving.models import SPARSE_FAMILIES
from atom_backend.serving.plans import DecodePlans, DecodeShape, rounds_queries
from atom_backend.serving.support import Support
from atom_backend.tools.explain.engine_process import ask_engine
from atom_backend.tools.gpus import choose_gpu
from atom_backend.tools.launch_command import LaunchCommand

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "half": torch.float16}
_BUILD_SETTINGS = ("ATOM_", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")


class CannotWarmUp(ValueError):
    pass


def read_config(model: str) -> dict[str, Any]:
    """`model` is a folder, a config.json, or a name on the Hugging Face Hub."""
    try:
        path = Path(model).expanduser()
        if not path.exists():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
    except Exception as error:
        raise CannotWarmUp(f"{model} is no folder or file, and its config cannot be fetched: {error}") from None
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
        return {**config, **(config.get("text_config") or {})}
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CannotWarmUp(f"{path} is not a model's config: {error}") from None


def _size(config: dict[str, Any], name: str) -> int:
    value = config.get(name)
    if not isinstance(value, int) or value < 0:
        raise CannotWarmUp(f"the config's {name} is {value!r}; atom serves MLA models, which give that size")
    return value


def describe(config: dict[str, Any], dtype: str, cache: str, device: torch.device) -> ServingConfig:
    if (dtype := dtype.lower()) == "auto":
        dtype = str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    if dtype not in _DTYPES:
        raise CannotWarmUp(f"the dtype is {dtype}; give --dtype bfloat16 or float16")
    kind = config.get("model_type", "")
    attention = next((each.sparse for each in SPARSE_FAMILIES if kind in (each.model_type, each.text_model_type)), None)
    has_fixed_sizes = attention is not None and attention.always_packed  # by its cache format
    names, gpu = config.get("architectures"), processor_of(device)
    known: dict[str, Any] = {
        "model": names[0] if names and isinstance(names, list) else "this model",
        "model_type": kind,
        "sparse": has_fixed_sizes or bool(config.get("index_topk")),
        "dtype": _DTYPES[dtype],
        "cache": cache.lower(),
        "on_hopper": gpu.is_hopper,
        "older_sm": gpu.older_sm,
        "platform": "rocm" if gpu.backend == "hip" else "cuda",
    }
    if known["sparse"] and "index_n_heads" in config:
        known["index_heads"] = _size(config, "index_n_heads")
    if not has_fixed_sizes:
        rope = _size(config, "qk_rope_head_dim")
        known |= {"kv_lora_rank": _size(config, "kv_lora_rank"), "rope_dim": rope, "v_dim": _size(config, "v_head_dim")}
        known["qk_dim"] = _size(config, "qk_nope_head_dim") + rope
    serving = ServingConfig(**known)
    if reasons := Support().reasons(serving):
        raise CannotWarmUp(reasons[0])
    return serving


def build_kernels(
    serving: ServingConfig, heads: int, tp: int, index_topk: int, batch_invariant: bool, device: torch.device
) -> None:
    dtype, latent, rope, attention = serving.dtype, serving.kv_lora_rank, serving.rope_dim, serving.sparse_attention
    kv_dtype = fp8_dtype(processor_of(device)) if serving.fp8_cache else dtype
    if attention is None:
        shape = DecodeShape(
            2, 1 << 20, 1, heads, latent, rope, dtype, kv_dtype, batch_invariant, device, prefix_caching=True
        )
        DecodePlans(shape).warm_up()
        if rounds_queries(replace(shape, usual_query_len=shape.max_query_len)):  # with drafts, any server may
            DecodePlans(replace(shape, fp8_queries=True)).warm_up()
    else:
        warm_up_topk(k=index_topk, dtype=torch.float32, device=device)
        if serving.our_indexer:
            warm_up_indexer(device, heads=serving.index_heads, k=index_topk)
        for count in sorted({heads, heads * tp}) if attention.shards_queries else [heads]:
            if serving.fp8_cache or attention.always_packed:
                packed, sliding = attention.packed_format, attention.window > 0
                warm_up_sparse(device, heads=count, dtype=dtype, kv_format=packed, sliding=sliding)
            if not attention.always_packed:  # vLLM may also keep an fp8 cache under one scale
                warm_up_sparse(device, heads=count, dtype=dtype, kv_dtype=kv_dtype, kv_lora_rank=latent, rope_dim=rope)
    if serving.has_expanded_form:
        warm_up_prefill(
            qk_dim=serving.qk_dim, rope_dim=serving.rope_dim, v_dim=serving.v_dim, dtype=dtype, device=device
        )
        warm_up_merge(head_dim=serving.v_dim, dtype=dtype, device=device)


def _prepare_folders() -> list[Path]:
    folders = [Path(triton.knobs.cache.dir), nvrtc_cache_folder()]
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK) or not folder.is_dir():
            raise CannotWarmUp(f"cannot write to {folder}; TRITON_CACHE_DIR and XDG_CACHE_HOME move the caches")
    return folders


def is_command(words: Sequence[str]) -> bool:
    """A command may also come as one quoted text, and a model's path may hold spaces."""
    return len(words) > 1 or bool(re.search(r"(?:vllm|sglang)\S*\s+(?:serve\s|[\\-])", words[0]))


def run_warmup(
    model: str, console: Console, *, tp: int, dtype: str, cache: str, gpu: str | None, batch_invariant: bool
) -> None:
    processor, config = choose_gpu(gpu), read_config(model)
    heads = _size(config, "num_attention_heads")
    if heads % tp or not heads:
        raise CannotWarmUp(f"--tp {tp} does not divide the model's {heads} heads")
    with building_for(processor):
        serving = replace(describe(config, dtype, cache, torch.device("cpu")), batch_invariant=batch_invariant)
    pool = _size(config, "index_kpool") if config.get("index_kpool") else 1
    _build(
        [ServedModel(serving, heads, tp, _size(config, "index_topk") // pool if serving.sparse else 0)], console, gpu
    )


def run_warmup_for_command(command: LaunchCommand, console: Console, gpu: str | None) -> None:
    """For the target and its draft, with the command's own settings of atom and of the caches."""
    findings = ask_engine(command, choose_gpu(gpu))
    if findings.reasons:
        raise CannotWarmUp(". ".join(findings.reasons))
    os.environ |= {name: value for name, value in command.environment.items() if name.startswith(_BUILD_SETTINGS)}
    _build(findings.models, console, gpu)


def _build(models: Sequence[ServedModel], console: Console, gpu: str | None) -> None:
    device = torch.device("cpu") if gpu else torch.device("cuda", torch.cuda.current_device())
    folders = _prepare_folders()
    with building_for(choose_gpu(gpu)) if gpu else nullcontext():
        for model in models:
            serving, heads = model.serving, model.heads // model.ranks
            console.print(f"Building for {heads} heads of {serving.model} on {processor_of(device).name}.")
            with console.status("compiling"):
                build_kernels(serving, heads, model.ranks, model.index_topk, serving.batch_invariant, device)
                if model.decode_heads and model.decode_heads != heads:
                    build_kernels(serving, model.decode_heads, 1, model.index_topk, serving.batch_invariant, device)
    console.print(f"{len(builds.history)} kernels are in {folders[0]} and {folders[1]}.", soft_wrap=True)
    if "TRITON_CACHE_DIR" not in os.environ:
        console.print(
            "Set TRITON_CACHE_DIR for this command and for the server: without it, each engine picks its own."
        )
