"""Divides a sparse prefill's rows among the ranks that share its heads, where a model of the costs says that it pays.

Each rank scores a run of rows. Then either all gather the picks, and attention stays divided by head, or each attends
its own rows with every rank's heads. Ranks that disagreed would hang, so the choice is made in whole numbers, from
lengths that they all have on the host.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

# A layer's costs in femtoseconds. The kernels' were timed on an H200; the rest is modelled.
US = 10**9
_SCORE = 280  # for a row, a key and an indexer head
_PICK_KEY, _PICK_ROW = 2000, 6_000_000  # top-k, for a row's key and for the row
_ATTEND_HEAD, _ATTEND_LEAST = 4150, 170_000  # for a row's pick: by the head, but no less than reading the key takes
_COPY_BYTE = 800
_LINK_BYTE, _COLLECTIVE = 3333, 15 * US  # 300 GB/s
_GATHER_LAUNCHES, _EXCHANGE_LAUNCHES = 25 * US, 170 * US

_MOST_EXCHANGED_TOKENS = 16384
_UNEVENNESS = 1.5  # a rank with early rows, which are cheap, may have this many times an even share


@dataclass(frozen=True)
class Layer:
    ranks: int
    index_heads: int
    picks: int
    compress_ratio: int = 1
    heads: int = 0  # of one rank; this and the widths matter only with room to exchange rows
    q_width: int = 576
    out_width: int = 512
    exchange_rows: int = 0


@dataclass(frozen=True)
class Shards:
    bounds: tuple[int, ...]  # rank r has the rows from bounds[r] up to bounds[r + 1], and at least one
    attention: bool = False  # or else only the indexer is sharded

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)]

    def rows(self, rank: int) -> slice:
        return slice(*self.bounds[rank : rank + 2])


def partition(work: torch.Tensor, ranks: int) -> tuple[int, ...]:
    """Bounds of runs of rows with equal shares of `work`, an int64 for each row. There must be a row for each rank."""
    done = work.cumsum(0)
    shares = torch.arange(1, ranks, device=work.device) * (done[-1] // ranks)
    bounds = [0]
    for rank, cut in enumerate(torch.searchsorted(done, shares, right=True).tolist(), 1):
        bounds.append(min(max(cut, bounds[-1] + 1), len(work) - ranks + rank))
    return (*bounds, len(work))


def collective_bytes(layer: Layer, shards: Shards, rank: int) -> list[int]:
    """For each of a layer's collectives, the more of what the rank sends and what it receives."""
    own, rows = shards.sizes[rank], shards.bounds[-1]
    if not shards.attention:
        return [(rows - own) * layer.picks * torch.int32.itemsize]
    moved = max(own * (layer.ranks - 1), rows - own) * layer.heads * torch.bfloat16.itemsize
    return [moved * layer.q_width, moved * layer.out_width]


def collective_time(sizes: Sequence[int]) -> int:
    return sum(_COLLECTIVE + size * _LINK_BYTE for size in sizes)


@functools.lru_cache(maxsize=8)  # every layer asks
def choose(layer: Layer, lengths: tuple[int, ...], new_tokens: tuple[int, ...]) -> Shards | None:
    """The quickest way for the slowest rank; None is unsharded. `lengths` count the new tokens, and may be padded."""
    rows, longest = sum(new_tokens), max(lengths, default=0) // layer.compress_ratio
    if not 1 < layer.ranks <= rows or longest <= layer.picks:  # the engines score nothing if top-k keeps every key
        return None
    spans = zip(lengths, new_tokens, strict=False)
    keys = torch.cat([torch.arange(end - new, end, device="cpu") + 1 for end, new in spans]) // layer.compress_ratio
    scoring, picked = keys * (layer.index_heads * _SCORE + _PICK_KEY) + _PICK_ROW, keys.clamp(max=layer.picks)

    def attending(heads: int) -> torch.Tensor:
        return picked * max(heads * _ATTEND_HEAD, _ATTEND_LEAST)

    def slowest(work: torch.Tensor, shards: Shards) -> int:
        return max(
            int(work[shards.rows(rank)].sum()) + collective_time(collective_bytes(layer, shards, rank))
            for rank in range(layer.ranks)
        )

    by_head, gathered = int(attending(layer.heads).sum()), Shards(partition(scoring, layer.ranks))
    times = {None: int(scoring.sum()) + by_head, gathered: slowest(scoring, gathered) + by_head + _GATHER_LAUNCHES}
    if rows <= layer.exchange_rows:
        row_bytes = layer.heads * (layer.q_width + layer.out_width) * torch.bfloat16.itemsize
        work = scoring + attending(layer.heads * layer.ranks)
        exchanged = Shards(partition(work + (layer.ranks - 1) * row_bytes * _LINK_BYTE, layer.ranks), attention=True)
        if max(exchanged.sizes) * layer.ranks <= layer.exchange_rows:
            times[exchanged] = slowest(work, exchanged) + rows * row_bytes * _COPY_BYTE + _EXCHANGE_LAUNCHES
    return min(times, key=times.__getitem__)


def with_exchange(layer: Layer, max_tokens: int) -> Layer:
    """The layer with room to exchange a step's rows, unless that would not pay even in a long prompt's chunk."""
    tokens = min(max_tokens, _MOST_EXCHANGED_TOKENS)
    roomy = replace(layer, exchange_rows=int(tokens * _UNEVENNESS))
    shards = choose(roomy, (tokens + 16 * layer.picks,), (tokens,))
    return roomy if shards and shards.attention else layer


def gather_picks(
    picks: torch.Tensor, shards: Shards, rank: int, all_gather: Callable[[torch.Tensor, list[int]], torch.Tensor]
) -> None:
    """Completes `picks`, which has this rank's rows. `all_gather(rows, sizes)` is the engine's collective."""
    picks[: shards.bounds[-1]] = all_gather(picks[shards.rows(rank)].contiguous(), shards.sizes)


# `all_to_all(received, sent, received_sizes, sent_sizes)`, as torch.distributed's `all_to_all_single`.
AllToAll = Callable[[torch.Tensor, torch.Tensor, list[int], list[int]], object]


class Exchange:
    """Turns a rank's heads of every row into every head of its rows, and back.

    A rank's part travels as [heads, rows, width], so that what arrives is one tensor, which attention reads in place.
    """

    def __init__(self, layer: Layer, dtype: torch.dtype, device: torch.device) -> None:
        self.layer = layer
        size = layer.exchange_rows * layer.heads * layer.q_width
        self.sent, self.received = torch.empty(2, size, dtype=dtype, device=device)

    def attend(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        shards: Shards,
        rank: int,
        all_to_all: AllToAll,
        attend_rows: Callable[[torch.Tensor, torch.Tensor], object],
    ) -> torch.Tensor:
        """`q` is the latent and rope parts, [tokens, heads, n]. Tokens past the shards are padding, and give zeros.

        `attend_rows(q, out)` gets the rank's rows with the heads of all ranks.
        """
        layer, own, rows = self.layer, [shards.sizes[rank]] * self.layer.ranks, shards.bounds[-1]
        for peer, part in enumerate(self._parts(self.sent, shards.sizes, layer.q_width)):
            for target, source in zip(part.split([each.shape[2] for each in q], 2), q, strict=True):
                _copy(target, source[shards.rows(peer)])
        self._swap(all_to_all, own, shards.sizes, layer.q_width)
        attend_rows(
            self.all_heads(self.received, own[0], layer.q_width), self.all_heads(self.sent, own[0], layer.out_width)
        )
        self._swap(all_to_all, shards.sizes, own, layer.out_width)
        out: torch.Tensor = self.sent.new_empty(len(q[0]), layer.heads, layer.out_width)
        for peer, part in enumerate(self._parts(self.received, shards.sizes, layer.out_width)):
            _copy(out[shards.rows(peer)], part)
        out[rows:].zero_()
        return out

    def all_heads(self, buffer: torch.Tensor, rows: int, width: int) -> torch.Tensor:
        heads = self.layer.heads * self.layer.ranks
        return buffer[: heads * rows * width].view(heads, rows, width).transpose(0, 1)

    def _parts(self, buffer: torch.Tensor, sizes: list[int], width: int) -> list[torch.Tensor]:
        """A view [rows, heads, width] for each rank."""
        parts = self._rows(buffer, sizes, width).split(sizes)
        return [part.view(self.layer.heads, -1, width).transpose(0, 1) for part in parts]

    def _rows(self, buffer: torch.Tensor, sizes: list[int], width: int) -> torch.Tensor:
        return buffer[: sum(sizes) * self.layer.heads * width].view(sum(sizes), -1)

    def _swap(self, all_to_all: AllToAll, received: list[int], sent: list[int], width: int) -> None:
        all_to_all(self._rows(self.received, received, width), self._rows(self.sent, sent, width), received, sent)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """torch copies strided tensors an element at a time, so wide elements are faster."""
    target.view(torch.int64).copy_(source.view(torch.int64))
