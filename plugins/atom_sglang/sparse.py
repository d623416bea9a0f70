"""Finds a sparse model's backend, admits the model, and builds every kernel that it can need."""

import dataclasses
import importlib
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from atom_backend._runtime.devices import processor_of
from atom_backend._serving import gate
from atom_backend._serving.setup import Setup
from atom_backend.prefill.warmup import warm_up_prefill
from atom_backend.sparse.warmup import warm_up_sparse
from atom_backend.topk.warmup import warm_up_topk
from atom_sglang import refusals, seams


def module_for(runner: Any) -> Any:
    """The module with the model's `Backend` and `draft_backend`, or None for a dense model."""
    setup = refusals.describe(runner.server_args, runner.model_config)
    if not setup.sparse:
        return None
    gate.check(setup)  # a draft model has not been seen before
    seams.check_sparse(str(setup.sparse_family))
    return importlib.import_module(f"atom_sglang.deepseek_{'v4' if setup.sparse_family == 'V4' else 'v32'}")


def local_heads(runner: Any) -> int:
    layers = (module for module in runner.model.modules() if isinstance(module, RadixAttention))
    return max((int(layer.tp_q_head_num) for layer in layers), default=1)


def prepare(runner: Any, kv_format: str) -> Setup:
    model, device = runner.model_config, runner.req_to_token_pool.req_to_token.device
    setup = refusals.describe(runner.server_args, model)
    setup = dataclasses.replace(setup, cache="auto" if kv_format == "plain" else "fp8_e4m3")
    if setup.sparse_family == "V3.2":
        setup = dataclasses.replace(
            setup, qk_dim=model.qk_nope_head_dim + model.qk_rope_head_dim, v_dim=model.v_head_dim
        )
    gate.admit(setup, processor_of(device))

    warm_up_sparse(device, heads=local_heads(runner), dtype=setup.dtype, kv_format=kv_format)
    if setup.our_topk:
        warm_up_topk(k=model.hf_text_config.index_topk, dtype=torch.float32, device=device)
    if setup.sparse_family == "V3.2":
        warm_up_prefill(qk_dim=setup.qk_dim, v_dim=setup.v_dim, dtype=setup.dtype, device=device)
    return setup
