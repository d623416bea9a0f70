"""The backend of EAGLE's drafting loop."""

from typing import Any, ClassVar

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from atom_sglang.backend import AtomBackend


class AtomDraftSteps(AttentionBackend):
    """One backend for each forward pass of the loop. The batch keeps its lengths while the draft grows."""

    READ_BY: ClassVar[dict[str, str]] = {"attn_backends": "sglang.srt.speculative.eagle_worker_v2"}

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        # The first step's token comes from the pass before the loop.
        self.attn_backends = [AtomBackend(runner, drafted=step) for step in range(1, steps)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph plans its own steps, from SGLang's buffers."""

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)
