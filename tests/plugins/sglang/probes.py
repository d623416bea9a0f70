"""Lets the server tests look into a running scheduler and plant faults in it, through /set_internal_state."""

import collections
import contextlib
import hashlib
import json
import os
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_RUNNERS = "sglang.srt.model_executor.runner"
_GRAPH_RUNNERS = {
    "decode": f"{_RUNNERS}.decode_cuda_graph_runner.DecodeCudaGraphRunner",
    "prefill": f"{_RUNNERS}.prefill_cuda_graph_runner.PrefillCudaGraphRunner",
    "draft": "sglang.srt.speculative.eagle_draft_cuda_graph_runner.EAGLEDraftCudaGraphRunner",
    "draft extend": "sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner.EAGLEDraftExtendCudaGraphRunner",
}


def install():
    probes = pkgutil.resolve_name(os.environ.get("PROBES", f"{__name__}:Probes"))()
    HookRegistry.register(f"{_SCHEDULER}.set_internal_state", probes.answer, HookType.REPLACE)


class Probes:
    def __init__(self):
        self._seen = collections.Counter()

    def answer(self, scheduler, request):
        from sglang.srt.managers.io_struct import SetInternalStateReqOutput

        (name,) = request.server_args
        with Path(os.environ["PROBE_RESULT"]).open("a") as results:  # a line for each rank
            results.write(json.dumps(getattr(self, name)()) + "\n")
        return SetInternalStateReqOutput(updated=True)

    def _watch(self, target, note):
        owner, name = target.rsplit(".", 1)
        owner = pkgutil.resolve_name(owner)
        method = getattr(owner, name)

        def watched(*args, **kwargs):
            result = method(*args, **kwargs)
            self._seen[note(result, *args)] += 1
            return result

        setattr(owner, name, watched)

    def start_watching(self):
        """Counts graph replays, the forms that the layers take outside graphs, and the chunks of prefixes."""
        for name, runner in _GRAPH_RUNNERS.items():
            self._watch(f"{runner}.execute", lambda *_, name=name: f"{name} graph")
        layer = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA"
        self._watch(
            f"{layer}.dispatch_attn_forward_method", lambda form, _, batch: f"{batch.forward_mode.name} {form.name}"
        )
        self._watch(f"{_SCHEDULER}.run_batch", lambda _, scheduler, batch, *__: f"{batch.forward_mode.name} batch")
        self._watch(
            "sglang.srt.model_executor.forward_batch_info.ForwardBatch.prepare_chunked_prefix_cache_info",
            lambda _, batch, *__: f"{batch.num_prefix_chunks} chunks",
        )

    def watch_cache_writes(self):
        """Counts, under their digest, the bytes that each prompt's step leaves in the first layer's cache."""

        def digest(_, runner, batch, *__):
            if not batch.forward_mode.is_extend():
                return "other steps"
            rows = runner.token_to_kv_pool.get_key_buffer(0).view(torch.uint8)[batch.out_cache_loc].cpu()
            return f"cache {list(rows.shape)} {hashlib.sha256(rows.numpy().tobytes()).hexdigest()}"

        self._watch("sglang.srt.model_executor.model_runner.ModelRunner.forward", digest)

    def our_modules(self):
        return sorted(name for name in sys.modules if name.startswith("atom_"))

    def seen(self):
        """Since the last call."""
        seen, self._seen = self._seen, collections.Counter()
        return seen

    def start_kernel_trace(self):
        self._trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._trace.start()

    def stop_kernel_trace(self):
        torch.cuda.synchronize()
        self._trace.stop()
        return sorted({event.name for event in self._trace.events() if event.device_type.name == "CUDA"})

    def stop_replaying_graphs(self):
        """A graph keeps the code that it captured, so a fault shows only without it."""
        self._no_graphs = contextlib.ExitStack()
        for runner in _GRAPH_RUNNERS.values():
            self._no_graphs.enter_context(mock.patch(f"{runner}.can_run_graph", lambda *_: False))

    def replay_graphs(self):
        self._no_graphs.close()

    def _plant(self, target, broken):
        self._fault = mock.patch(target, broken)
        self._fault.start()

    def plant_merge_fault(self):
        """The state's LSE is read as base 2."""
        from atom_backend import mla_prefill

        def broken_prefill(*args, state, **kwargs):
            return mla_prefill(*args, state=state and (state[0], state[1] * 0.693), **kwargs)

        self._plant("atom_sglang.backend.mla_prefill", broken_prefill)

    def plant_split_fault(self):
        """The schedule says that no request has more than two splits, so the later ones are lost."""
        from atom_backend import DecodePlan

        update = DecodePlan.update

        def broken_update(plan, *args, **kwargs):
            update(plan, *args, **kwargs)
            plan.state.boundaries[:, 4].clamp_(max=1)

        self._plant("atom_backend.DecodePlan.update", broken_update)

    def remove_fault(self):
        self._fault.stop()
