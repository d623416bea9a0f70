"""The self-check at start-up: on an untested engine release or GPU, each operation must match its reference.

The plugins have the engine's own writer fill temporary pages. The references see the keys as the writer was given
them, so they share no idea of the cache's format with the kernels, and run on the CPU.
"""

import copy
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from atom_backend import envs, index_topk, merge_states, mla_prefill, topk_transform
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.ops.indexer.args import HEAD_DIM, KEY_BYTES
from atom_backend.ops.merge.reference import merge_reference
from atom_backend.ops.prefill.reference import prefill_reference
from atom_backend.ops.sparse.reference import sparse_reference
from atom_backend.ops.topk.reference import topk_reference
from atom_backend.runtime.devices import Processor, only_building, processor_of
from atom_backend.runtime.platforms import fp8_dtype
from atom_backend.serving.engine import Engine
from atom_backend.serving.support import MEASURED_GPUS

logger = logging.getLogger("atom_backend")

# On the relative error of the worst head. Rounding to fp8 causes up to 0.2, and a misread cache 0.7 or more.
LIMIT_16_BIT, LIMIT_FP8 = 0.04, 0.3

_LOGIT_SPREAD = 1.5  # a wider one magnifies fp8's rounding, and a narrower one hides a misread rope
_SPARSE_KEYS, _SPARSE_PAGES, _PICKS_WIDTH = 24, 4, 256
_LONGEST_QUERY = 5
_INDEX_KEYS, _INDEX_PAGE_SIZE = 24, 64

_Results = Iterator[tuple[torch.Tensor, torch.Tensor]]  # pairs of ours and the reference's
_Picks = tuple[torch.Tensor, torch.Tensor]
_passed: set[tuple[torch.device, str]] = set()


class SelfCheckError(RuntimeError):
    pass


@dataclass(frozen=True)
class LayerShape:
    heads: int
    dtype: torch.dtype
    device: torch.device
    page_size: int
    cache: str = "16-bit"  # or "fp8", or a packed format of `sparse_mla`
    kv_lora_rank: int = 512
    rope_dim: int = 64  # beyond the latent, so 0 for V4
    scale: float = 192**-0.5
    sinks: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads} heads of {self.kv_lora_rank}+{self.rope_dim}{' with sinks' * self.sinks}"
        return f"{heads}, {_name(self.dtype)}, {self.cache} cache, pages of {self.page_size}"

    @property
    def limit(self) -> float:
        return LIMIT_16_BIT if self.cache == "16-bit" else LIMIT_FP8


@dataclass(frozen=True)
class Sample:
    """Keys to write and queries to attend with, on the layer's device."""

    pages: int  # how many the cache needs. The first stays unused, as engines keep it for padding
    slots: torch.Tensor  # int64 [keys]
    latent: torch.Tensor  # [keys, kv_lora_rank]. A row's RMS is 1, so that a writer's fused norm leaves it alone
    rope: torch.Tensor  # [keys, rope_dim]
    q: torch.Tensor  # [tokens, heads, kv_lora_rank + rope_dim]
    sink: torch.Tensor | None
    table: torch.Tensor  # int32. Dense: [1, pages] of the one request. Sparse: [tokens, k] slots, padded with -1
    lengths: torch.Tensor  # int32, the keys of each row of the table


def why_due(engine: Engine, processor: Processor) -> str | None:
    asked = envs.SELF_CHECK.get()
    if not engine.is_tested:
        return f"{engine.name} {engine.version()} is untested"
    if processor.backend != "interpreter" and set(re.split(r"\W", processor.name)).isdisjoint(MEASURED_GPUS):
        return f"{processor.name} is untested"
    return f"{envs.SELF_CHECK.name}=1" if asked else None


def check_decode(
    engine: Engine, shape: LayerShape, attend: Callable[[Sample], torch.Tensor], *, max_query_len: int
) -> None:
    """`attend` writes the keys to new pages, and attends causally: the queries are those of the last keys."""

    def results(draw: _Draw) -> _Results:
        size = shape.page_size
        positions = torch.arange(max(size, 64) + 7)  # past the end of a page and of a tile
        table = 1 + draw.order(-(-len(positions) // size))
        slots, lengths = table[positions // size] * size + positions % size, torch.tensor([len(positions)])
        for tokens in sorted({1, min(max_query_len, _LONGEST_QUERY)}):
            keys, q, sink = draw.attention(shape, len(slots), tokens)
            whole = keys[None], torch.zeros(1, 1, dtype=torch.int32), lengths
            want, _ = decode_reference(q, *whole, scale=shape.scale, kv_lora_rank=shape.kv_lora_rank, sink=sink)
            yield attend(_sample(shape, slots, keys, q, sink, table[None], lengths)), want

    _run(engine, shape.device, f"decode ({shape})", shape.limit, results)


def check_sparse(engine: Engine, shape: LayerShape, attend: Callable[[Sample], torch.Tensor]) -> None:
    """`attend` writes the keys to new pages, and has each token attend to the slots in its row of the table."""

    def results(draw: _Draw) -> _Results:
        slots = shape.page_size + draw.order(max(_SPARSE_PAGES * shape.page_size, _SPARSE_KEYS))[:_SPARSE_KEYS]
        lengths = torch.tensor([_SPARSE_KEYS, _SPARSE_KEYS * 2 // 3])
        picks = torch.full((len(lengths), _PICKS_WIDTH), -1)
        for row, count in zip(picks, lengths.tolist(), strict=True):
            row[:count] = draw.order(_SPARSE_KEYS)[:count]
        keys, q, sink = draw.attention(shape, len(slots), len(lengths))
        want, _ = sparse_reference(q, keys[None], picks, scale=shape.scale, kv_lora_rank=shape.kv_lora_rank, sink=sink)
        yield attend(_sample(shape, slots, keys, q, sink, slots[picks].where(picks >= 0, -1), lengths)), want

    _run(engine, shape.device, f"sparse attention ({shape})", shape.limit, results)


def check_prefill(
    engine: Engine, *, qk_dim: int, rope_dim: int, v_dim: int, dtype: torch.dtype, device: torch.device
) -> None:
    """New tokens first, then their context folded in, from keys in two parts. The head count selects no kernel."""

    def results(draw: _Draw) -> _Results:
        new, context, heads, scale = 37, 150, 2, _LOGIT_SPREAD * qk_dim**-0.5
        q = draw.normal(new, heads, qk_dim).to(dtype)
        k, v = (draw.normal(context + new, heads, dim).to(dtype) for dim in (qk_dim, v_dim))
        nope_dim = qk_dim - rope_dim
        k[:, 1:, nope_dim:] = k[:, :1, nope_dim:]
        of_new, of_context, of_all = (torch.tensor([0, count]).int() for count in (new, context, context + new))
        want, _ = prefill_reference(q, k, v, of_new, of_all, scale=scale)
        q, k, v, of_new, of_context = (each.to(device) for each in (q, k, v, of_new, of_context))
        out, lse = mla_prefill(q, k[context:], v[context:], of_new, of_new, scale=scale)
        assert lse is not None
        k_parts = k[:context, :, :nope_dim], k[:context, :1, nope_dim:]
        out, _ = mla_prefill(q, k_parts, v[:context], of_new, of_context, scale=scale, causal=False, state=(out, lse))
        yield out, want

    _run(engine, device, f"prefill (head sizes {qk_dim} and {v_dim}, {_name(dtype)})", LIMIT_16_BIT, results)


def check_merge(engine: Engine, *, head_dim: int, dtype: torch.dtype, device: torch.device) -> None:
    def results(draw: _Draw) -> _Results:
        outs, lses = draw.normal(2, 5, 2, head_dim).to(dtype), draw.normal(2, 5, 2)
        want, _ = merge_reference(outs[0], lses[0], outs[1], lses[1])
        out_a, lse_a, out_b, lse_b = (each.to(device) for each in (outs[0], lses[0], outs[1], lses[1]))
        yield merge_states(out_a, lse_a, out_b, lse_b)[0], want

    _run(engine, device, f"merge (head size {head_dim}, {_name(dtype)})", LIMIT_16_BIT, results)


def check_topk(engine: Engine, *, k: int, device: torch.device) -> None:
    def results(draw: _Draw) -> _Results:
        scores, lengths = draw.normal(2, 4 * k), torch.tensor([4 * k - 3, k // 2 + 1]).int()
        yield topk_transform(scores.to(device), lengths.to(device), k), topk_reference(scores, lengths, k)

    _run(engine, device, f"top-k (k = {k})", 0, results)


def check_indexer(
    engine: Engine,
    write: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None],
    *,
    heads: int,
    k: int,
    device: torch.device,
) -> None:
    """`write(keys, slots, pages)` stores bfloat16 keys. Each has mean 0 and RMS 1, which a fused norm leaves alone.

    The keys fill the start of two pages, a request each. Top-k keeps them all, so the picks' scores are compared.
    """

    def results(draw: _Draw) -> _Results:
        count, fp8 = min(_INDEX_KEYS, k), fp8_dtype(processor_of(device))
        keys = torch.nn.functional.layer_norm(draw.normal(2, count, HEAD_DIM) ** 3, [HEAD_DIM]).bfloat16()
        q, weights, table = draw.normal(2, heads, HEAD_DIM).to(fp8), draw.normal(2, heads), torch.tensor([[2], [1]])
        want = ((q.double() @ keys.double().mT).relu() * weights[..., None]).sum(1)
        pages = torch.full((3, _INDEX_PAGE_SIZE, KEY_BYTES), 0xFF, dtype=torch.uint8, device=device)
        slots = table * _INDEX_PAGE_SIZE + torch.arange(count)
        write(keys.flatten(0, 1).to(device), slots.flatten().to(device), pages)
        q, weights, table, lengths = (each.to(device) for each in (q, weights, table, torch.tensor([count] * 2)))
        scores = weights.new_empty(2, k)
        index_topk(q, weights, pages, table.int(), lengths.int(), k, scores_out=scores)
        yield scores[:, :count], want

    _run(engine, device, f"indexer ({heads} heads, k = {k})", LIMIT_FP8, results)


def halve_picks(sample: Sample) -> tuple[_Picks, _Picks]:
    """A sparse sample's table and lengths as two of each, for a layer with two caches."""
    table, lengths = sample.table, sample.lengths
    return (table[:, ::2].contiguous(), (lengths + 1) // 2), (table[:, 1::2].contiguous(), lengths // 2)


def copy_with(original: Any, **attributes: Any) -> Any:
    """A shallow copy. It bypasses `setattr`, by which a torch module would change what it shares with its copies."""
    changed = copy.copy(original)
    vars(changed).update(attributes)
    return changed


class _Draw:
    """The same inputs on every machine, from a generator that leaves the server's random numbers alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def order(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self._generator)

    def attention(
        self, shape: LayerShape, keys: int, tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Keys, queries and sinks. Groups of a key differ in size, so that each needs its own scale."""
        rank, rope = shape.kv_lora_rank, shape.rope_dim
        latent = self.normal(keys, rank) * self.normal(keys, 4).mul(0.7).exp2().repeat_interleave(rank // 4, 1)
        latent /= latent.square().mean(1, keepdim=True).sqrt()
        q = self.normal(tokens, shape.heads, rank + rope)
        # The last 64 columns hold the rope in every format. They are few, so they get half of the logits' variance.
        last = rope or min(64, rank // 2)
        q[..., :-last] *= (2 * (rank + rope - last)) ** -0.5
        q[..., -last:] *= (2 * last) ** -0.5
        sink = 4 + self.normal(shape.heads) / 2 if shape.sinks else None  # about as heavy as all the keys
        rows = torch.cat([latent, self.normal(keys, rope)], 1)
        return rows.to(shape.dtype), (q * _LOGIT_SPREAD / shape.scale).to(shape.dtype), sink


def _sample(
    shape: LayerShape,
    slots: torch.Tensor,
    keys: torch.Tensor,
    q: torch.Tensor,
    sink: torch.Tensor | None,
    table: torch.Tensor,
    lengths: torch.Tensor,
) -> Sample:
    device, rank = shape.device, shape.kv_lora_rank
    return Sample(
        pages=int(slots.max()) // shape.page_size + 1,
        slots=slots.to(device),
        latent=keys[:, :rank].contiguous().to(device),
        rope=keys[:, rank:].contiguous().to(device),
        q=q.to(device),
        sink=None if sink is None else sink.to(device),
        table=table.int().to(device),
        lengths=lengths.int().to(device),
    )


def _run(engine: Engine, device: torch.device, what: str, limit: float, results: Callable[[_Draw], _Results]) -> None:
    processor = processor_of(device)
    reason = why_due(engine, processor)
    if reason is None or only_building() or (device, what) in _passed:
        return
    where = f"{what} with {engine.name} {engine.version()} on {processor.name}"
    way_out = (
        f"atom is tested with {engine.name} {' and '.join(engine.tested_releases)} on {' and '.join(MEASURED_GPUS)}. "
        "Use those or a newer atom-backend, or drop --attention-backend atom."
    )
    try:
        with torch.device("cpu"), torch.no_grad():  # an engine changes the default device while it builds a model
            error = max(_worst_error(got, want) for got, want in results(_Draw()))
    except Exception as cause:
        raise SelfCheckError(f"atom's self-check could not run {where}: {cause!r}. {way_out}") from cause
    if error > limit:
        raise SelfCheckError(
            f"atom's self-check failed: {where} differs from the reference by {error:.2g}, where {limit:g} is allowed, "
            f"so the server would give wrong results. {way_out}"
        )
    _passed.add((device, what))
    logger.info("atom's self-check passed: %s, error %.2g of %g allowed (run because %s)", what, error, limit, reason)


def _worst_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """Of any row, relative to its norm. NaN counts as infinite."""
    errors = (got.cpu().double().view_as(want) - want).norm(dim=-1) / want.double().norm(dim=-1)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
