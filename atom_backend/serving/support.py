"""The support check: for a model, a GPU and a set of flags, the kernels that will run, or the reasons why none will.

The refusals here hold for any engine. Each plugin's `support.py` adds its engine's, and names its flags.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from atom_backend.runtime.devices import Processor
from atom_backend.runtime.platforms import PLATFORMS, platform_name
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import DEEPSEEK_V4, SPARSE_FAMILIES

logger = logging.getLogger("atom_backend")

MEASURED_GPUS = ("H100", "H200")

DROP_ATOM = "drop --attention-backend atom"
_CACHES = {
    torch.bfloat16: ("auto", "bf16", "bfloat16", "fp8", "fp8_e4m3"),
    torch.float16: ("auto", "float16", "fp8", "fp8_e4m3"),
}


class Refusal(NamedTuple):
    applies: Callable[[ServingConfig], object]  # is asked of any config, one that an earlier row refuses too
    problem: str  # may name the config's fields
    way_out: str = DROP_ATOM


SLIDING_WINDOW = Refusal(lambda s: s.has_mla and s.sliding_window, "atom does not serve sliding-window MLA layers")
WIDE_HEADS = Refusal(
    lambda s: s.our_prefill and max(s.qk_dim, s.v_dim) > 256,
    "{model} has head sizes {qk_dim} and {v_dim}; atom's prefill supports up to 256",
    "name another prefill backend",
)
SINKS_IN_OTHER_PREFILL = Refusal(
    lambda s: s.sinks and not s.our_prefill,
    "this model has attention sinks, which only atom's prefill applies",
    "name no other prefill backend",
)
SPARSE_CACHE = Refusal(
    lambda s: s.sparse and s.cache not in (*_CACHES[torch.bfloat16], "fp8_ds_mla"),
    "atom does not serve {model} with --kv-cache-dtype {cache}",
    "use auto or fp8_e4m3",
)
HOST_CACHE = Refusal(
    lambda s: s.sparse and s.host_cache,
    "atom does not serve HiSparse, which keeps the cache in host memory",
    f"turn it off, or {DROP_ATOM}",
)
ENGINE_SCORES = Refusal(
    lambda s: s.older_sm and s.sparse_family and s.sparse_family.our_indexer and not s.our_indexer,
    "these settings keep {engine}'s own scoring of keys, for which it has no DeepGEMM before Hopper",
    "drop those that name a top-k or a scorer, and context parallelism",
)

SHARED_REFUSALS = (
    Refusal(
        lambda s: s.sparse and not s.sparse_family,
        "{model} ({model_type}) has sparse attention layers, and of such models atom serves only "
        f"{', '.join(family.name for family in SPARSE_FAMILIES)}",
    ),
    Refusal(
        lambda s: not s.has_mla and not s.is_draft, "atom serves MLA layers, and {engine} runs {model} without any"
    ),
    SLIDING_WINDOW,
    Refusal(
        lambda s: s.kv_lora_rank not in (32, 64, 128, 256, 512) or s.rope_dim not in (0, 16, 32, 64),
        "{model} has a latent of {kv_lora_rank} and a rope of {rope_dim}; "
        "atom supports powers of two up to 512, and 0, 16, 32 or 64",
    ),
    WIDE_HEADS,
    SINKS_IN_OTHER_PREFILL,
    Refusal(
        lambda s: s.sparse and s.on_amd,
        "on ROCm, {engine} runs {model} in layers of its own for AITER, whose indexer and cache atom does not reach",
    ),
    Refusal(
        lambda s: s.sparse and not (s.on_hopper or s.older_sm or s.on_amd),
        "on GPUs after Hopper, {engine} runs {model} with other kernels and cache formats, which atom does not reach",
    ),
    Refusal(
        lambda s: s.older_sm and s.sparse_family is DEEPSEEK_V4,
        "{model} needs Hopper outside attention: for DeepGEMM in vLLM's output projection, "
        "and in SGLang for its MXFP4 experts and for DeepGEMM in its hyper-connections",
        "serve it on a Hopper GPU",
    ),
    Refusal(
        lambda s: s.older_sm and s.sparse_family and not s.sparse_family.our_indexer,
        "before Hopper atom serves a sparse model only with its own indexer, and {engine}'s scores the keys of {model}",
        f"serve it on a Hopper GPU, or {DROP_ATOM}",
    ),
    ENGINE_SCORES,
    Refusal(
        lambda s: s.sparse and s.dtype != torch.bfloat16,
        "the model's dtype is {dtype}; atom serves sparse models in bfloat16",
        "use --dtype bfloat16",
    ),
    SPARSE_CACHE,
    HOST_CACHE,
    Refusal(
        lambda s: not s.sparse and s.dtype not in _CACHES,
        "the model's dtype is {dtype}, which atom does not serve",
        "use --dtype bfloat16 or float16",
    ),
    Refusal(
        lambda s: not s.sparse and s.dtype in _CACHES and s.cache not in _CACHES[s.dtype],
        "atom does not serve --kv-cache-dtype {cache} with a {dtype} model",
        "use --kv-cache-dtype auto or fp8_e4m3",
    ),
)


@dataclass(frozen=True)
class Support:
    """What atom serves in one engine. Without arguments, what it could serve in any."""

    own_refusals: Sequence[Refusal] = ()
    ways_out: Mapping[Refusal, str] = field(default_factory=dict)  # of shared refusals, in this engine's flags
    merges: bool = True  # whether its expanded form calls our merge
    division: Callable[[ServingConfig], Iterable[str]] = lambda serving: ()  # log lines on what other backends run

    @property
    def refusals(self) -> list[Refusal]:
        shared = (row._replace(way_out=self.ways_out.get(row, row.way_out)) for row in SHARED_REFUSALS)
        return [*shared, *self.own_refusals]

    def reasons(self, serving: ServingConfig) -> list[str]:
        """Every reason why atom cannot serve this, each with what to do instead."""
        rows = (row for row in self.refusals if row.applies(serving))
        return [f"{row.problem.format_map(vars(serving))}; {row.way_out}" for row in rows]

    def check(self, serving: ServingConfig) -> None:
        if reasons := self.reasons(serving):
            raise ValueError(reasons[0])

    def kernels(self, serving: ServingConfig, processor: Processor) -> dict[str, str]:
        """The tier of each operation that will run."""
        from atom_backend.serving.tiers import tiers_of  # which imports the kernels, as an entry point must not

        runs = {
            "decode": serving.our_decode and not serving.sparse,
            "top-k": serving.sparse and serving.our_topk,
            "sparse attention": serving.sparse,
            "indexer": serving.our_indexer,
            "prefill": serving.our_prefill and serving.has_expanded_form,
            "merge": self.merges and serving.has_expanded_form,
        }
        return {operation: tier for operation, tier in tiers_of(serving, processor).items() if runs[operation]}

    def admit(self, serving: ServingConfig, processor: Processor) -> None:
        """Refuse, or log the decision: once, however many layers and backends of a process ask."""
        if processor.backend != "interpreter":
            serving = replace(serving, platform=platform_name(processor))
        self.check(serving)
        _log_decision(serving, processor, self.kernels(serving, processor), self.division(serving))


def ignored_flag_notes(serving: ServingConfig) -> list[str]:
    why = f"it chooses among {serving.engine}'s kernels, which atom replaces"
    return [f"{flag} has no effect: {why}" for flag in serving.ignored_flags]


def _log_decision(
    serving: ServingConfig, processor: Processor, kernels: Mapping[str, str], division: Iterable[str]
) -> None:
    tiers = ", ".join(f"{tier} {operation}" for operation, tier in kernels.items())
    cache = serving.cache.removesuffix("_e4m3") if serving.fp8_cache else str(serving.dtype).removeprefix("torch.")
    _log_once(logging.INFO, f"atom serves the MLA layers on {processor.name}")
    _log_once(logging.INFO, f"atom's kernels: {tiers}; {cache} cache")
    for line in division:
        _log_once(logging.INFO, line)
    for note in ignored_flag_notes(serving):
        _log_once(logging.WARNING, note)
    if not any(gpu in processor.name for gpu in MEASURED_GPUS):
        slower = f"may be slower there than {serving.engine}'s own backends"
        _log_once(logging.WARNING, f"atom is unmeasured on {processor.name}, and {slower}")
    if processor.backend != "interpreter" and not processor.is_hopper:
        platform = platform_name(processor)
        proof = "have been compiled but never run" if platform in PLATFORMS else "have been neither compiled nor run"
        _log_once(logging.WARNING, f"for {platform}, atom's kernels {proof}; try `atom-backend check` first")


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
