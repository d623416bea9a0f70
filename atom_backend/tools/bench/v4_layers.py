"""`sparse_mla` on the picks of DeepSeek V4's layers in a prefill, where neighbouring tokens share most keys."""

import functools
from dataclasses import dataclass

import torch

from atom_backend.tools.bench import sparse
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, OURS, Contender, Op, Outputs, match_case
from atom_backend.tools.bench.sparse_cases import SCALE, V4_WINDOW, SparseCase, SparseInputs

_INDEXED_RATIO, _INDEXER_PICKS = 4, 512
_PICKS_MULTIPLE = 128  # to which the engines pad a row of indices


@dataclass(frozen=True)
class LayerCase(SparseCase):
    """The last tokens of a context. The cache has its compressed keys first, and then those that windows reach."""

    context: int
    ratio: int  # tokens to a compressed key; 0 in a layer that has only its window

    @property
    def sliding(self) -> bool:
        return self.ratio != _INDEXED_RATIO

    @property
    def flops(self) -> float:
        picks = sum(int(each.sum()) for each in self._lengths(torch.device("cpu")))
        return 4.0 * picks * self.heads * self.width

    @property
    def groups(self) -> tuple[str, ...]:
        return "", f"h{self.heads}"

    def _seen(self, device: torch.device) -> torch.Tensor:
        """How many tokens each query sees, itself included."""
        return torch.arange(self.context - self.tokens, self.context, device=device) + 1

    def _lengths(self, device: torch.device) -> list[torch.Tensor]:
        seen = self._seen(device)
        compressed = [(seen // self.ratio).clamp(max=self.k - V4_WINDOW)] if self.ratio else []
        return [seen.clamp(max=V4_WINDOW), *compressed]

    def build(self, pool: RandomPool, copies: int) -> SparseInputs:
        seen, lengths = self._seen(pool.device)[:, None], self._lengths(pool.device)
        first_slot = seen - lengths[0][:, None] + self.slots - self.context
        picks = [first_slot + torch.arange(V4_WINDOW, device=pool.device)]
        if self.ratio:  # one from each of `count` equal runs of the visible keys, so all of them while they fit
            place, count = torch.arange(self.k - V4_WINDOW, device=pool.device), lengths[1][:, None].clamp(min=1)
            start, end = ((place + step) * (seen // self.ratio) // count for step in (0, 1))
            picks.append(start + pool.integers(2**30, *start.shape) % (end - start).clamp(min=1))
        indices = [
            each.where(torch.arange(each.shape[1], device=pool.device) < length[:, None], -1).int().repeat(copies, 1, 1)
            for each, length in zip(picks, lengths, strict=True)
        ]
        cache = self.random_cache(pool)
        q = pool.normal(self.tokens, self.heads, self.width, dtype=torch.bfloat16)
        return SparseInputs(self, q, cache, indices, pool.normal(self.heads, dtype=torch.float32) + 6)


def parse_layer(name: str) -> LayerCase:
    pattern = rf"h({COUNT}) q({COUNT}) kv({COUNT})k (?:window|ratio(4|128))"
    match = match_case(pattern, name, "'hHEADS qTOKENS kv32k window|ratio4|ratio128'")
    heads, tokens, context, ratio = int(match[1]), int(match[2]), 1024 * int(match[3]), int(match[4] or 0)
    if context < tokens:
        raise ValueError(f"the context of {context} tokens must include the {tokens} query tokens")
    compressed = context // ratio if ratio else 0
    picks = _INDEXER_PICKS if ratio == _INDEXED_RATIO else compressed + -compressed % _PICKS_MULTIPLE
    slots = compressed + min(context, tokens + V4_WINDOW - 1)
    return LayerCase("v4", True, heads, tokens, slots, V4_WINDOW + picks, True, context, ratio)


def flashmla_bf16(inputs: SparseInputs) -> Contender:
    """FlashMLA's prefill kernel, as vLLM calls it. Dequantising the cache counts, but not joining the two lists."""
    from vllm.v1.attention.ops.flashmla import flash_mla_sparse_fwd

    sink, keys = inputs.sink, inputs.q.new_empty(inputs.case.slots, inputs.case.width)
    assert sink is not None
    both = torch.cat(inputs.indices[::-1], dim=2)
    indices = both.gather(2, (both < 0).int().argsort(dim=2, stable=True)).unsqueeze(2)  # the padding comes last
    dequantise, lengths = sparse.dequantisation(inputs, keys), functools.reduce(torch.add, inputs.lengths)

    def call(copy: int) -> Outputs:
        dequantise()
        out, _, lse = flash_mla_sparse_fwd(
            inputs.q, keys[:, None], indices[copy], SCALE, attn_sink=sink, topk_length=lengths
        )
        return out, lse

    return Contender(call, lambda out, lse: (out, torch.logaddexp(lse, sink)))


V4_LAYERS = Op(
    "v4_layers",
    tuple(f"h{heads} q4096 kv32k {layer}" for heads in (8, 16, 64, 128) for layer in ("window", "ratio128", "ratio4")),
    parse_layer,
    {OURS: sparse.ours, "flashmla_bf16": flashmla_bf16},
)
