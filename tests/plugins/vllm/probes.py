"""A vLLM worker extension, through which the server tests look into a running worker and plant faults in it."""

import hashlib
from unittest import mock

import torch


class Probes:
    def cut_context_into_chunks_of(self, tokens):
        """vLLM cuts only contexts of over 64k tokens. Its own code does the cutting here too, at a lower limit."""
        self.most_chunks_of_a_request = 0
        for groups in self.model_runner.attn_groups:
            for group in groups:
                for builder in group.metadata_builders:
                    builder.chunked_prefill_workspace_size = int(tokens)
                    builder.build = self._counting_chunks(builder.build)

    def _counting_chunks(self, build):
        def counting(*args, **kwargs):
            metadata = build(*args, **kwargs)
            if metadata.prefill and metadata.prefill.chunked_context:
                firsts = [chunk.request_slice.start for chunk in metadata.prefill.chunked_context.chunks]
                self.most_chunks_of_a_request = max(self.most_chunks_of_a_request, *map(firsts.count, firsts))
            return metadata

        return counting

    def chunks_seen(self):
        return {"count": self.most_chunks_of_a_request}

    def watch_cache_writes(self):
        """Keeps a digest of the bytes that each step leaves in the first layer's cache. Needs --enforce-eager."""
        from vllm.forward_context import get_forward_context

        layers = self.vllm_config.compilation_config.static_forward_context.values()
        self.cache_writes = []

        def digest(layer, *_):
            slots, size = get_forward_context().slot_mapping[layer.layer_name], layer.kv_cache.shape[1]
            slots = slots[slots >= 0]
            rows = layer.kv_cache.view(torch.uint8)[slots // size, slots % size].cpu()
            self.cache_writes.append(f"{list(rows.shape)} {hashlib.sha256(rows.numpy().tobytes()).hexdigest()}")

        next(layer for layer in layers if hasattr(layer, "kv_b_proj")).register_forward_hook(digest)

    def cache_writes_seen(self):
        return {"digests": self.cache_writes}

    def start_kernel_trace(self):
        self.kernel_trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.kernel_trace.start()

    def stop_kernel_trace(self):
        torch.cuda.synchronize()
        self.kernel_trace.stop()
        on_gpu = [event for event in self.kernel_trace.events() if event.device_type.name == "CUDA"]
        return {"kernels": sorted({event.name for event in on_gpu})}

    def _replace(self, owner, name, value):
        self.planted = [*getattr(self, "planted", []), mock.patch.object(owner, name, value)]
        self.planted[-1].start()

    def remove_fault(self):
        while self.planted:
            self.planted.pop().stop()
