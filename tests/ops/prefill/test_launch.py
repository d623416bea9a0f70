"""What the Hopper launcher tells its kernel."""

from types import SimpleNamespace

import pytest
import torch

from atom_backend.ops.prefill.args import PrefillCall
from atom_backend.ops.prefill.hopper import launch
from atom_backend.runtime.devices import H100
from tests.ops.prefill.cases import offsets


def tile_rows_for(monkeypatch, q_lengths, k_lengths, batch_invariant):
    fields = {}
    monkeypatch.setattr(launch, "_kernel", lambda *_: None)
    monkeypatch.setattr(launch, "_PACKER", SimpleNamespace(bind=fields.update))
    q, k = (torch.empty(sum(lengths), 1, 128, dtype=torch.float16) for lengths in (q_lengths, k_lengths))
    inputs = q, None, k, None, k, offsets(q_lengths, "cpu"), offsets(k_lengths, "cpu")
    call = PrefillCall(*inputs, q, None, scale=1, causal=True, sink=None, state_out=q, state_lse=None, state_tokens=0)
    launch.Launch(call, H100, batch_invariant=batch_invariant)
    return 1 << fields["log2_tile_rows"]


@pytest.mark.parametrize(("batch_invariant", "rows_alone"), [(False, 64), (True, 128)])
def test_neighbours_change_a_requests_tiles_unless_batch_invariant(monkeypatch, batch_invariant, rows_alone):
    """With these keys, tiles of 64 rows add the first rows' carried sums a step sooner, which rounds differently."""
    assert tile_rows_for(monkeypatch, [128], [32_928], batch_invariant) == rows_alone
    assert tile_rows_for(monkeypatch, [7, 128], [40_000, 32_928], batch_invariant) == 128
