"""The benchmark of `sink_attention`: forward plus backward, causal, in bfloat16."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import atom_backend
from atom_backend.ops.training.reference import sink_attention_reference
from atom_backend.tools.bench.compare import ROW_TOLERANCE, Verdict
from atom_backend.tools.bench.inputs import RandomPool
from atom_backend.tools.bench.op import COUNT, OURS, Contender, Op, Outputs, match_case

_RESULTS = ("output", "q's gradient", "k's gradient", "v's gradient", "the sink's gradient")
_SCORES_AT_ONCE = 2**25  # 256 MiB, of which autograd keeps several


@dataclass(frozen=True)
class TrainingCase:
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    batch: int
    tokens: int
    groups: tuple[str, ...] = ("",)

    @property
    def nbytes(self) -> float:
        """Queries, keys, values and outputs pass once forward and once backward, and so does a gradient of each."""
        return 3 * self.batch * self.tokens * (self.heads + self.kv_heads) * (self.qk_dim + self.v_dim) * 2

    @property
    def flops(self) -> float:
        """Two products forward and five backward, over half of the scores."""
        return float(self.batch * self.tokens**2 * self.heads * (4 * self.qk_dim + 3 * self.v_dim))

    def build(self, pool: RandomPool, copies: int) -> "TrainingInputs":
        def draw(heads: int, dim: int) -> Tensor:
            return pool.normal(copies, self.batch, self.tokens, heads, dim, dtype=torch.bfloat16)

        return TrainingInputs(
            self,
            q=draw(self.heads, self.qk_dim),
            k=draw(self.kv_heads, self.qk_dim),
            v=draw(self.kv_heads, self.v_dim),
            grad_out=draw(self.heads, self.v_dim),
            sink=math.log(self.tokens) + pool.normal(self.heads, dtype=torch.float32),  # near the LSE
        )


@dataclass
class TrainingInputs:
    case: TrainingCase
    q: Tensor  # [copies, batch, tokens, heads, dim], like the next three
    k: Tensor
    v: Tensor
    grad_out: Tensor
    sink: Tensor

    def contender(self, attend: Callable[..., Tensor], *, has_sink: bool = True, slack: float = 1.0) -> Contender:
        def call(copy: int) -> Outputs:
            tensors = [self.q[copy], self.k[copy], self.v[copy]] + [self.sink] * has_sink
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            out = attend(*leaves)
            return out.detach(), *torch.autograd.grad(out, leaves, self.grad_out[copy])

        return Contender(call, slack=slack)

    def _reference(self, sink: Tensor) -> Outputs:
        """One head and a few rows at a time, so that long sequences fit in memory."""
        case, tensors = self.case, (self.q[-1], self.k[-1], self.v[-1], sink)
        out, *gradients = (torch.zeros_like(tensor, dtype=torch.float64) for tensor in (self.grad_out[-1], *tensors))
        step = max(1, _SCORES_AT_ONCE // (case.batch * case.tokens))
        for head in range(case.heads):
            kv_head = head // (case.heads // case.kv_heads)
            for first in range(0, case.tokens, step):
                rows = (slice(None), slice(first, first + step), slice(head, head + 1))
                keys = (slice(None), slice(first + step), slice(kv_head, kv_head + 1))
                parts = (rows, keys, keys, rows[2:])
                leaves = [tensor[part].double().requires_grad_() for tensor, part in zip(tensors, parts, strict=True)]
                result = sink_attention_reference(*leaves)
                out[rows] = result.detach()
                shares = torch.autograd.grad(result, leaves, self.grad_out[-1][rows].double())
                for gradient, part, share in zip(gradients, parts, shares, strict=True):
                    gradient[part] += share
        return out, *gradients

    @functools.cached_property
    def _with_sink(self) -> Outputs:
        return self._reference(self.sink)

    @functools.cached_property
    def _without_sink(self) -> Outputs:
        return self._reference(torch.full_like(self.sink, -torch.inf))[:-1]

    def judge(self, outputs: Outputs, slack: float) -> Verdict:
        """By the worst row. A gradient's row can cancel to 0, so its error counts against an average row as well."""
        limit = ROW_TOLERANCE[self.q.dtype] * slack
        reference = self._with_sink if len(outputs) == len(_RESULTS) else self._without_sink
        for name, got, want in zip(_RESULTS, outputs, reference, strict=False):
            sizes = want.norm(dim=-1)
            error = float(((got - want).norm(dim=-1) / (sizes + sizes.mean() + 1e-3)).max())
            if not error <= limit:
                return Verdict(False, f"{name} has error {error:.1e} (limit {limit:.1e})")
        return Verdict(True, f"every error is within {limit:.1e}")


def parse_training(name: str) -> TrainingCase:
    pattern = rf"h({COUNT})(?:/({COUNT}))? d({COUNT})(?:/({COUNT}))? ({COUNT})x({COUNT})(k?)"
    form = "'hHEADS[/KV_HEADS] dSIZE[/VALUE_SIZE] BATCHxTOKENS'"
    heads, kv_heads, qk_dim, v_dim, batch, tokens, kilo = match_case(pattern, name, form).groups()
    length = int(tokens) * (1024 if kilo else 1)
    case = TrainingCase(int(heads), int(kv_heads or heads), int(qk_dim), int(v_dim or qk_dim), int(batch), length)
    if case.heads % case.kv_heads:
        raise ValueError(f"the {kv_heads} KV heads must divide the {heads} query heads")
    return case


def ours(inputs: TrainingInputs) -> Contender:
    return inputs.contender(atom_backend.sink_attention)


def flex(inputs: TrainingInputs) -> Contender | None:
    """Compiled for this shape. A sink scales a row by `sigmoid(lse - sink)`."""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    case, device = inputs.case, inputs.q.device
    if device.type != "cuda":  # it has no backward elsewhere
        return None
    mask = create_block_mask(lambda _batch, _head, row, key: row >= key, None, None, case.tokens, case.tokens, device)
    is_grouped = case.kv_heads < case.heads

    def attend(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out, aux = flex_attention(q, k, v, block_mask=mask, enable_gqa=is_grouped, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        return (out * torch.sigmoid(aux.lse - sink[:, None])[..., None]).to(out.dtype).transpose(1, 2)

    torch.compiler.reset()  # or many cases would reach the limit on recompiles
    return inputs.contender(torch.compile(attend, fullgraph=True, dynamic=False), slack=4.0)


def _sdpa(backend: SDPBackend, inputs: TrainingInputs) -> Contender | None:
    case = inputs.case
    if not inputs.q.is_cuda or (backend == SDPBackend.FLASH_ATTENTION and case.qk_dim != case.v_dim):
        return None

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=case.kv_heads < case.heads
            )
        return out.transpose(1, 2)

    # Without a sink, the gradients of a sequence's first rows are small differences of large, rounded terms.
    return inputs.contender(attend, has_sink=False, slack=16.0)


TRAINING = Op(
    "training",
    tuple(f"h16 d128 {batch}" for batch in ("1x1k", "1x2k", "1x4k", "1x8k", "1x16k", "16x1k", "4x4k")),
    parse_training,
    {
        OURS: ours,
        "flex": flex,
        "sdpa_cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "sdpa_flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    },
    yardsticks=("sdpa_cudnn", "sdpa_flash"),
)
