"""What atom refuses in vLLM, beyond the shared refusals. Imports nothing of vLLM's."""

from collections.abc import Iterator

from atom_backend.serving import support
from atom_backend.serving.config import ServingConfig
from atom_backend.serving.models import DEEPSEEK_V32, DEEPSEEK_V41, KIMI_LINEAR
from atom_backend.serving.support import DROP_ATOM, Refusal, Support

_NO_CONTEXT_PARALLELISM = "drop --decode-context-parallel-size and --prefill-context-parallel-size"

_REFUSALS = (
    # Sparse models
    Refusal(
        lambda s: s.sparse and s.batch_invariant,
        "atom does not serve sparse attention in batch-invariant mode, which vLLM's indexer refuses",
        "unset VLLM_BATCH_INVARIANT",
    ),
    Refusal(
        lambda s: s.sparse_attention == DEEPSEEK_V32.sparse and s.lacks_fp8 and s.fp8_cache,
        "vLLM writes an fp8 cache of {model} with Triton's fp8 type, which sm_{older_sm} lacks",
        "use --kv-cache-dtype bfloat16",
    ),
    # Kimi's own layer. AMD's other dense layers call the backend as NVIDIA's do.
    Refusal(
        lambda s: s.model_type == KIMI_LINEAR.model_type and s.fp8_cache and s.on_amd,
        "on ROCm, Kimi's layer takes an fp8 cache past atom's interface",
        "drop --kv-cache-dtype",
    ),
    Refusal(
        lambda s: s.on_amd and s.flags.get("decode_backend") == "latency_specialized",
        "on ROCm, Kimi's latency_specialized decode runs its own attention kernels",
        f"drop decode_backend from --additional-config, or {DROP_ATOM}",
    ),
    Refusal(
        lambda s: s.model_type == KIMI_LINEAR.model_type and s.fp8_cache and s.context_parallel and not s.on_amd,
        "over an fp8 cache, the ranks of Kimi's layer exchange fp8 queries, and atom's are not always rounded",
        f"drop --kv-cache-dtype, or {_NO_CONTEXT_PARALLELISM}",
    ),
    # Context parallelism
    Refusal(
        lambda s: s.context_parallel and s.sparse_attention not in (None, DEEPSEEK_V32.sparse),
        "atom does not serve {model} with context parallelism",
        _NO_CONTEXT_PARALLELISM,
    ),
    Refusal(
        lambda s: s.context_parallel and s.batch_invariant,
        "with context parallelism, a prompt's results depend on how it is cut into chunks, so are not batch-invariant",
        f"unset VLLM_BATCH_INVARIANT, or {_NO_CONTEXT_PARALLELISM}",
    ),
    # Other ways to run a step
    Refusal(
        lambda s: not s.sparse and s.flags.get("enable_adaptive_verification"),
        "in dense layers atom does not serve adaptive verification, which changes the lengths of drafts on the device",
        "drop enable_adaptive_verification from --speculative-config",
    ),
    Refusal(
        lambda s: s.flags.get("--monokernel"),
        "--monokernel runs its own attention kernels",
        "drop it or --attention-backend atom",
    ),
)


def _division(serving: ServingConfig) -> Iterator[str]:
    if serving.sparse_family is DEEPSEEK_V41 and serving.our_topk:
        yield "the layers that pick among candidate blocks keep vLLM's top-k"


SUPPORT = Support(
    _REFUSALS,
    ways_out={
        support.SLIDING_WINDOW: "give them another backend with "
        """--attention-config '{"backend_per_kind": {"sliding_window_mla": "TRITON_MLA"}}'""",
        support.WIDE_HEADS: "name another mla_prefill_backend",
        support.SINKS_IN_OTHER_PREFILL: "drop mla_prefill_backend",
        support.ENGINE_SCORES: "drop --sparse-indexer-topk-backend and --prefill-context-parallel-size",
        support.SPARSE_CACHE: "use auto, fp8 or fp8_ds_mla",
        support.HOST_CACHE: f"drop hisparse_config, or {DROP_ATOM}",
    },
    division=_division,
)
