"""The benchmark of `merge_states`."""

import functools
from dataclasses import dataclass

import torch

import atom_backend
from atom_backend.ops.merge.reference import merge_reference
from atom_backend.tools.bench.compare import Verdict, compare_attention
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, OURS, Contender, Op, Outputs, match_case


@dataclass(frozen=True)
class MergeCase:
    tokens: int
    heads: int
    head_dim: int
    flops: float = 0
    groups: tuple[str, ...] = ("",)

    @property
    def nbytes(self) -> float:
        return 3 * self.tokens * self.heads * (self.head_dim * 2 + 4)

    def build(self, pool: RandomPool, copies: int) -> "MergeInputs":
        outs = pool.normal(2, copies, self.tokens, self.heads, self.head_dim, dtype=torch.bfloat16)
        lses = pool.normal(2, copies, self.heads, self.tokens, dtype=torch.float32).mT
        return MergeInputs(outs, lses, torch.empty_like(outs[0]), torch.empty_like(lses[0].mT).mT)


@dataclass
class MergeInputs:
    outs: torch.Tensor  # [side, copies, tokens, heads, head_dim]
    lses: torch.Tensor  # [side, copies, tokens, heads], stored with the tokens innermost, as vLLM does
    merged: torch.Tensor  # like one side
    merged_lse: torch.Tensor

    def sides(self, copy: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.outs[0, copy], self.lses[0, copy], self.outs[1, copy], self.lses[1, copy]

    @functools.cached_property
    def _reference(self) -> Outputs:
        return merge_reference(*self.sides(-1))

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        return compare_attention(outputs, self._reference, slack)


def parse_merge(name: str) -> MergeCase:
    match = match_case(rf"t({COUNT}) h({COUNT}) d({COUNT})", name, "'tTOKENS hHEADS dHEAD_SIZE'")
    return MergeCase(int(match[1]), int(match[2]), int(match[3]))


def _views(inputs: MergeInputs) -> list[tuple[torch.Tensor, ...]]:
    """Each copy's sides and outputs. Taking them in a call would cost the host more than the call itself."""
    return [(*inputs.sides(copy), inputs.merged[copy], inputs.merged_lse[copy]) for copy in range(len(inputs.merged))]


def ours(inputs: MergeInputs) -> Contender:
    views = _views(inputs)

    def call(copy: int) -> Outputs:
        out_a, lse_a, out_b, lse_b, out, lse = views[copy]
        atom_backend.merge_states(out_a, lse_a, out_b, lse_b, out=out, out_lse=lse)
        return out, lse

    return Contender(call)


def vllm_cuda(inputs: MergeInputs) -> Contender:
    from vllm._custom_ops import merge_attn_states

    views = [[view.T if view.ndim == 2 else view for view in copy] for copy in _views(inputs)]

    def call(copy: int) -> Outputs:
        out_a, lse_a, out_b, lse_b, out, lse = views[copy]
        merge_attn_states(out, out_a, lse_a, out_b, lse_b, lse)
        return out, lse

    return Contender(call, lambda out, lse: (out, lse.T))


MERGE = Op(
    "merge",
    ("t64 h12 d128", "t2048 h12 d128", "t8192 h16 d128", "t8192 h128 d128"),
    parse_merge,
    {OURS: ours, "vllm_cuda": vllm_cuda},
)
