"""The partition of a prefill's rows, the choice of how to shard it, and the exchange, with a thread for each rank."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from atom_backend.serving import sharding
from atom_backend.serving.sharding import Exchange, Layer, Shards, choose, partition, with_exchange

V32 = Layer(ranks=8, index_heads=64, picks=2048, heads=16)
V4 = Layer(ranks=8, index_heads=64, picks=512, compress_ratio=4)


def random_shards(draw, attention=False):
    ranks = draw.randint(2, 8)
    rows = draw.randint(ranks, 40)
    return Shards((0, *sorted(draw.sample(range(1, rows), ranks - 1)), rows), attention)


def on_ranks(ranks, run):
    """Calls `run(rank, share)` on each. `share(value)` is a collective that gives every rank's value."""
    values, barrier = [None] * ranks, threading.Barrier(ranks, timeout=20)

    def on_rank(rank):
        def share(value):
            values[rank] = value
            barrier.wait()
            shared = list(values)
            barrier.wait()
            return shared

        return run(rank, share)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(on_rank, range(ranks)))


def test_a_partition_gives_each_rank_rows_and_no_more_than_its_share_of_the_work():
    for draw in map(random.Random, range(300)):
        ranks = draw.randint(1, 16)
        sizes = draw.choice([[0], [1], [0, 0, 0, 10**12], range(1000)])
        work = torch.tensor(draw.choices(sizes, k=draw.choice([ranks, draw.randint(ranks, 400)])))
        shards = Shards(partition(work, ranks))
        assert (shards.bounds[0], shards.bounds[-1], len(shards.sizes)) == (0, len(work), ranks)
        assert min(shards.sizes) >= 1
        assert max(part.sum() for part in work.split(shards.sizes)) <= work.sum() // ranks + work.max() + ranks


def test_any_choice_covers_the_batch_and_fits_the_exchange():
    kinds = set()
    for draw in map(random.Random, range(200)):
        layer = with_exchange(replace(draw.choice([V32, V4]), ranks=draw.choice([2, 3, 8])), 4096)
        new = [draw.choice([1, draw.randint(1, 2500)]) for _ in range(draw.randint(1, 5))]
        lengths = [count + draw.choice([0, draw.randint(0, 150_000)]) for count in new]
        shards = choose(layer, tuple(lengths), tuple(new))
        kinds.add(shards and shards.attention)
        if shards:
            assert sum(shards.sizes) == sum(new) and min(shards.sizes) >= 1 and len(shards.sizes) == layer.ranks
            assert not shards.attention or max(shards.sizes) * layer.ranks <= layer.exchange_rows
    assert kinds == {None, False, True}


@pytest.mark.parametrize(
    ("layer", "lengths", "new", "sharded"),
    [
        (V32, [8192], [8192], "indexer"),
        (V32, [131072], [64], "indexer"),
        (V32, [4096], [64], None),
        (V32, [2048] * 4, [2048] * 4, None),  # top-k keeps every key
        (V32, [2100, *[200] * 30], [2100, *[200] * 30], None),  # short prompts' picks cost more to send than to find
        (V32, [1 << 24], [7], None),  # a rank would have no row
        (replace(V32, ranks=1), [131072], [8192], None),
        (with_exchange(V32, 8192), [8192], [8192], "attention"),
        (with_exchange(V32, 8192), [131072], [8192], "attention"),
        (with_exchange(V32, 8192), [131072], [64], "indexer"),
        (with_exchange(V32, 1 << 17), [131072], [32768], "indexer"),  # too many rows for the buffers
        (V4, [8192], [8192], "indexer"),
        (V4, [4096], [2048], None),
    ],
)
def test_a_prefill_is_sharded_where_that_pays(layer, lengths, new, sharded):
    shards = choose(layer, tuple(lengths), tuple(new))
    assert (shards and ("attention" if shards.attention else "indexer")) == sharded


def test_no_room_is_kept_where_a_rank_already_has_many_heads():
    assert [with_exchange(replace(V32, ranks=n, heads=128 // n), 8192).exchange_rows for n in (2, 4, 8)] == [
        0,
        0,
        12288,
    ]


def test_early_rows_are_cheap_so_their_rank_gets_more():
    sizes = choose(V32, (8192,), (8192,)).sizes
    assert sizes == sorted(sizes, reverse=True) and sizes[0] > 4 * sizes[-1]


def test_collectives_cost_15_us_and_their_bytes_at_300_gb_a_second():
    even = Shards(tuple(range(0, 8193, 1024)))
    assert sharding.collective_bytes(V32, even, 3) == [7168 * 2048 * 4]
    assert sharding.collective_bytes(V32, replace(even, attention=True), 3) == [7168 * 32 * 576, 7168 * 32 * 512]
    assert sharding.collective_time([300e6, 0]) / sharding.US == pytest.approx(1030, abs=1)


@pytest.mark.parametrize("seed", range(10))
def test_every_rank_gets_every_pick_and_keeps_its_padding(seed):
    shards = random_shards(random.Random(seed))
    whole = torch.arange((shards.bounds[-1] + 2) * 4).view(-1, 4)
    whole[-2:] = -1

    def run(rank, share):
        picks = torch.full_like(whole, -1)
        picks[shards.rows(rank)] = whole[shards.rows(rank)]
        sharding.gather_picks(picks, shards, rank, lambda own, sizes: torch.cat(share(own.clone())))
        return picks

    assert all(torch.equal(picks, whole) for picks in on_ranks(len(shards.sizes), run))


@pytest.mark.parametrize("seed", range(20))
def test_each_head_of_each_row_is_attended_on_the_rows_rank_and_comes_home(seed):
    draw = random.Random(seed)
    shards, heads, padding, rope = (
        random_shards(draw, True),
        draw.randint(1, 3),
        draw.randint(0, 2),
        draw.choice([0, 4]),
    )
    ranks, rows = len(shards.sizes), shards.bounds[-1]
    layer = Layer(ranks, 1, 1, heads=heads, q_width=8 + rope, out_width=8, exchange_rows=max(shards.sizes) * ranks)
    q = torch.randn(rows + padding, ranks * heads, 8 + rope, generator=torch.Generator().manual_seed(seed)).bfloat16()

    def run(rank, share):
        def all_to_all(received, sent, received_sizes, sent_sizes):
            parts = [each[rank] for each in share(sent.clone().split(sent_sizes))]
            assert list(map(len, parts)) == received_sizes
            received.copy_(torch.cat(parts))

        def attend(own, out):
            assert torch.equal(own, q[shards.rows(rank)])
            out.copy_(-own[..., :8])

        own = q[:, rank * heads : (rank + 1) * heads].split([8, rope], 2)
        return Exchange(layer, q.dtype, q.device).attend(own, shards, rank, all_to_all, attend)

    out = torch.cat(on_ranks(ranks, run), 1)
    assert torch.equal(out[:rows], -q[:rows, :, :8]) and len(out) == len(q) and not out[rows:].any()
