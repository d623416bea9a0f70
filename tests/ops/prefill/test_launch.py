"""How the Hopper launcher divides a call, and what it tells its kernels."""

import struct

import pytest
import torch

from atom_backend.ops.prefill.args import PrefillCall
from atom_backend.ops.prefill.hopper import launch
from atom_backend.ops.prefill.hopper.strategy import SPLIT_WAVES, TILE_ROWS, Join, Strategy, choose_strategy
from atom_backend.runtime.devices import H100
from tests.ops.prefill.cases import offsets


def call_of(q_lengths, k_lengths, heads=1, causal=True):
    q, k = (torch.empty(128, dtype=torch.float16).expand(sum(each), heads, -1) for each in (q_lengths, k_lengths))
    inputs = q, None, k, None, k, offsets(q_lengths, "cpu"), offsets(k_lengths, "cpu")
    return PrefillCall(*inputs, q, None, scale=1, causal=causal, sink=None, state_out=q, state_lse=None, state_tokens=0)


def strategy_for(*sizes, batch_invariant=False):
    return choose_strategy(call_of(*sizes), 128, H100.sm_count, batch_invariant=batch_invariant)


@pytest.mark.parametrize(
    ("sizes", "strategy"),
    [
        (([], []), Strategy(128, None, False)),
        (([201], [300], 8, False), Strategy(64, None, False)),
        (([128], [961], 8, False), Strategy(64, Join.COMBINE, False)),
        (([128], [5000], 8, False), Strategy(128, Join.COMBINE, False)),
        (([128] * 4, [32_768] * 4, 16, False), Strategy(128, Join.COMBINE, True)),
        (([1] * 7 + [500], [9000] * 8, 16), Strategy(128, Join.LAST_WARP, True)),
        (([512] * 16, [512] * 16, 16), Strategy(128, Join.LAST_WARP, True)),
        (([8192], [8192], 16), Strategy(128, Join.LAST_WARP, True)),
        (([1000], [1000], 128), Strategy(128, None, True)),
    ],
)
def test_only_few_tiles_over_many_keys_get_the_combine(sizes, strategy):
    assert strategy_for(*sizes) == strategy


@pytest.mark.parametrize("sizes", [([128], [32_928]), ([7, 128], [40_000, 32_928]), ([128], [300])], ids=str)
def test_batch_invariant_tiles_are_whole_and_never_split(sizes):
    """Over 32,928 keys, tiles of 64 rows add the first rows' carried sums a step sooner, which rounds differently."""
    assert strategy_for(*sizes, batch_invariant=True) == Strategy(128, None, False)


class Recorder:
    def __init__(self):
        self.cleared, self.launches = 0, []

    def clear(self, _, count):
        self.cleared = count

    def launch(self, _, parameter):
        self.launches.append(parameter)


@pytest.mark.parametrize("sizes", [([9], [9]), ([9], [5000]), ([9, 9], [5000, 9]), ([4000], [4000], 16)], ids=str)
def test_the_scratch_has_the_parts_that_the_strategy_needs(monkeypatch, sizes):
    kernel, combine, strategy = Recorder(), Recorder(), strategy_for(*sizes)
    monkeypatch.setattr(launch, "_kernels", lambda *_: (kernel, combine))
    monkeypatch.setattr(launch, "swizzled_tensor_map", lambda *_: b"")
    launch.Launch(call_of(*sizes), H100, batch_invariant=False)([0] * 12)
    counters, shares, stats, out = struct.unpack_from("4Q", *kernel.launches, launch.ARGUMENTS.leaves["counters"][0])
    partials = SPLIT_WAVES * H100.sm_count
    assert bool(counters) == bool(kernel.cleared) == strategy.counts_places
    assert bool(shares) == (combine.launches == kernel.launches) == (strategy.join is Join.COMBINE)
    assert bool(out) == (strategy.join is not None)
    if out:
        assert counters + 4 * kernel.cleared <= (shares or stats)
        assert shares + 16 * partials <= stats <= out - 8 * TILE_ROWS * partials
