"""A vLLM worker extension, through which the server tests look into a running worker and plant faults in it."""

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

    def start_kernel_trace(self):
        self.kernel_trace = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.kernel_trace.start()

    def stop_kernel_trace(self):
        torch.cuda.synchronize()
        self.kernel_trace.stop()
        on_gpu = [event for event in self.kernel_trace.events() if event.device_type.name == "CUDA"]
        return {"kernels": sorted({event.name for event in on_gpu})}

    def plant_merge_fault(self):
        """Side a's LSE is read as base 2, both in the merge kernel and where prefill folds a state in."""
        from atom_vllm import attention, prefill

        merge, fold = prefill.merge_states, attention.mla_prefill

        def broken_merge(out_a, lse_a, *args, **kwargs):
            return merge(out_a, lse_a * 0.693, *args, **kwargs)

        def broken_fold(*args, state=None, **kwargs):
            if state is not None:
                state[1].mul_(0.693)
            return fold(*args, state=state, **kwargs)

        self._replace(prefill, "merge_states", broken_merge)
        self._replace(attention, "mla_prefill", broken_fold)

    def plant_split_fault(self):
        """The schedule says that no request is cut more than once, so the pieces after the second are lost."""
        from atom_backend import DecodePlan

        update = DecodePlan.update

        def broken_update(plan, *args, **kwargs):
            update(plan, *args, **kwargs)
            plan._cuts[:, 4].clamp_(max=1)

        self._replace(DecodePlan, "update", broken_update)

    def _replace(self, owner, name, value):
        self.planted = [*getattr(self, "planted", []), mock.patch.object(owner, name, value)]
        self.planted[-1].start()

    def remove_fault(self):
        while self.planted:
            self.planted.pop().stop()
