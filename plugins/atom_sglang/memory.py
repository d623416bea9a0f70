"""Reserves our scratch once a model has been loaded. SGLang sizes its cache next, and only then builds a backend."""

import functools
from typing import Any

import torch
from sglang.srt.runtime_context import attention_backends

from atom_backend.runtime.devices import processor_of
from atom_backend.serving import plans
from atom_sglang import config, contract, models, sparse, startup, v32_indexer
from atom_sglang.contract import CONTRACT, SGLANG
from atom_sglang.names import NAME

_RUNNER = "sglang.srt.model_executor.model_runner"

_devices_with_scratch: set[torch.device] = set()


@functools.cache
def reserve_after_loading() -> None:
    """The target and its draft are both loaded before either gets a cache."""

    def wrap(stock: Any) -> Any:
        def initialize(self: Any) -> None:
            backends = [self.draft_attention_backend] if self.draft_attention_backend else attention_backends()
            if NAME in backends:
                startup.check_platform(self)
                if config.describe(self.server_args, self.model_config).older_sm:
                    v32_indexer.do_without_deep_gemm(processor_of(startup.device_of(self)).sm_count)
            stock(self)
            if NAME in backends:
                _reserve(self)

        return initialize

    CONTRACT.patch(f"{_RUNNER}:ModelRunner.initialize", wrap, read_by=_RUNNER)


def _reserve(runner: Any) -> None:
    contract.check_all()
    if models.module_for(runner):
        sparse.reserve_scratch(runner)
    else:
        serving = startup.describe_loaded(runner)
        if serving.other_backend:
            startup.drop_kv_scales(runner)
        for shape in startup.decode_shapes(runner, serving):
            plans.reserve_scratch(shape)
    _devices_with_scratch.add(startup.device_of(runner))


def require_reserved(runner: Any) -> None:
    """SGLang logs a hook that it could not apply, and carries on."""
    if startup.device_of(runner) not in _devices_with_scratch:
        raise SGLANG.error(f"{_RUNNER}:ModelRunner", "sized its cache before atom could reserve its scratch")
