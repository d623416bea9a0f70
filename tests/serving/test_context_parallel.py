"""A rank's share of the keys, against counting them one by one."""

import itertools
import random

import pytest
import torch

from atom_backend.serving.context_parallel import KeyShare


@pytest.mark.parametrize(("ranks", "run"), [(2, 1), (3, 1), (8, 1), (2, 16), (4, 3)])
def test_each_token_sees_the_keys_of_this_rank_up_to_its_own(ranks, run):
    draw = random.Random(ranks * run)
    new = [draw.randint(0, 5) for _ in range(40)]
    lengths = [count + draw.choice([0, draw.randrange(100)]) for count in new]
    tokens = [(request, end) for request, n in enumerate(lengths) for end in range(n - new[request] + 1, n + 1)]
    offsets = torch.tensor([0, *itertools.accumulate(new)], dtype=torch.int32)
    for rank in range(ranks):
        share = KeyShare(ranks, rank, run)
        requests, counts = share.seen_by_tokens(torch.tensor(lengths, dtype=torch.int32), offsets, len(tokens) + 2)
        assert requests[:-2].tolist() == [request for request, _ in tokens] and requests.max() < len(lengths)
        held = [sum(key // run % ranks == rank for key in range(end)) for _, end in tokens]
        assert counts.tolist() == [*held, 0, 0]


def test_each_sink_counts_on_one_rank():
    sinks = torch.randn(3, 2)
    gathered = torch.stack([KeyShare(3, rank).sinks(own) for rank, own in enumerate(sinks)])
    assert torch.equal(gathered.logsumexp(0), sinks.flatten())
