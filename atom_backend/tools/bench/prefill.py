"""The benchmark of `mla_prefill`."""

import functools
from dataclasses import dataclass

import torch

import atom_backend
from atom_backend.ops.prefill.args import WholeOrParts
from atom_backend.ops.prefill.reference import prefill_reference
from atom_backend.tools.bench.compare import Verdict, compare_attention
from atom_backend.tools.bench.inputs import RandomPool, offsets
from atom_backend.tools.bench.op import COUNT, OURS, Contender, Op, Outputs, match_case

NOPE_DIM, ROPE_DIM, V_DIM = 128, 64, 128
QK_DIM = NOPE_DIM + ROPE_DIM
SCALE = QK_DIM**-0.5


@dataclass(frozen=True)
class PrefillCase:
    heads: int
    requests: int
    seqlen_q: int
    seqlen_k: int
    causal: bool
    in_parts: bool = False  # k as a layer has it: the nope part beside v, and one rope part for all heads
    groups: tuple[str, ...] = ("",)

    @property
    def nbytes(self) -> float:
        shared = self.seqlen_k * (self.heads - 1) * ROPE_DIM if self.in_parts else 0
        return self.requests * ((self.seqlen_q + self.seqlen_k) * self.heads * (QK_DIM + V_DIM) - shared) * 2

    @property
    def flops(self) -> float:
        visible_keys = self.seqlen_k - (self.seqlen_q / 2 if self.causal else 0)  # for the average query
        return 2.0 * self.requests * self.seqlen_q * visible_keys * self.heads * (QK_DIM + V_DIM)

    def build(self, pool: RandomPool, copies: int) -> "PrefillInputs":
        def rows(length: int, heads: int, dim: int) -> torch.Tensor:
            return pool.normal(copies, self.requests * length, heads, dim, dtype=torch.bfloat16)

        q = rows(self.seqlen_q, self.heads, QK_DIM)
        k: list[WholeOrParts]
        if self.in_parts:
            k_nope, v = rows(self.seqlen_k, self.heads, NOPE_DIM + V_DIM).split([NOPE_DIM, V_DIM], dim=3)
            k = list(zip(k_nope, rows(self.seqlen_k, 1, ROPE_DIM), strict=True))
        else:
            k, v = list(rows(self.seqlen_k, self.heads, QK_DIM)), rows(self.seqlen_k, self.heads, V_DIM)
        starts_q, starts_k = (offsets(self.requests, length, pool.device) for length in (self.seqlen_q, self.seqlen_k))
        return PrefillInputs(self, q, k, v, starts_q, starts_k)


@dataclass
class PrefillInputs:
    case: PrefillCase
    q: torch.Tensor  # [copies, tokens, heads, dim], like v
    k: list[WholeOrParts]
    v: torch.Tensor
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor

    def tensors(self, copy: int) -> tuple[torch.Tensor, WholeOrParts, torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.q[copy], self.k[copy], self.v[copy], self.cu_seqlens_q, self.cu_seqlens_k

    @functools.cached_property
    def _reference(self) -> Outputs:
        return prefill_reference(*self.tensors(-1), scale=SCALE, causal=self.case.causal)

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        return compare_attention(outputs, self._reference, slack)


def parse_prefill(name: str, in_parts: bool = False) -> PrefillCase:
    pattern = rf"h({COUNT}) ({COUNT})x q({COUNT}) kv({COUNT}) causal=(True|False)"
    *sizes, causal = match_case(pattern, name, "'hHEADS REQUESTSx qTOKENS kvTOKENS causal=True|False'").groups()
    heads, requests, seqlen_q, seqlen_k = map(int, sizes)
    if causal == "True" and seqlen_k < seqlen_q:
        raise ValueError(f"under a causal mask the {seqlen_k} keys must include the {seqlen_q} query tokens")
    return PrefillCase(heads, requests, seqlen_q, seqlen_k, causal == "True", in_parts)


def ours(inputs: PrefillInputs) -> Contender:
    def call(copy: int) -> Outputs:
        out, lse = atom_backend.mla_prefill(
            *inputs.tensors(copy), scale=SCALE, causal=inputs.case.causal, max_seqlen_q=inputs.case.seqlen_q
        )
        assert lse is not None
        return out, lse

    return Contender(call)


def _joined_as_in_vllm(k: WholeOrParts) -> torch.Tensor:
    if isinstance(k, torch.Tensor):
        return k
    whole = k[0].new_empty(*k[0].shape[:2], QK_DIM)
    whole[..., :NOPE_DIM], whole[..., NOPE_DIM:] = k
    return whole


def fa3(inputs: PrefillInputs) -> Contender:
    """The time of joining k's parts for it counts."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    attend = functools.partial(
        flash_attn_varlen_func,
        cu_seqlens_q=inputs.cu_seqlens_q,
        cu_seqlens_k=inputs.cu_seqlens_k,
        max_seqlen_q=inputs.case.seqlen_q,
        max_seqlen_k=inputs.case.seqlen_k,
        softmax_scale=SCALE,
        causal=inputs.case.causal,
        return_softmax_lse=True,
        fa_version=3,
    )
    return Contender(
        lambda copy: attend(inputs.q[copy], _joined_as_in_vllm(inputs.k[copy]), inputs.v[copy]),
        lambda out, lse: (out, lse.T),
    )


PREFILL = Op(
    "prefill",
    (
        "h16 1x q8192 kv8192 causal=True",
        "h16 16x q512 kv512 causal=True",
        "h16 1x q2048 kv32768 causal=False",
        "h16 4x q128 kv32768 causal=False",
    ),
    parse_prefill,
    {OURS: ours, "fa3": fa3},
)
PREFILL_PARTS = Op(
    "prefill_parts", PREFILL.standard_cases, functools.partial(parse_prefill, in_parts=True), PREFILL.contenders
)
