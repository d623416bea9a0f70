"""Which backward kernels are built, and when."""

import json

import pytest

from tests.helpers.common import new_builds, run_without_interpreter
from tests.helpers.selection import in_full
from tests.ops.training.cases import batched_call, differentiate, packed_call


def test_lengths_heads_and_options_build_nothing_new(device):
    differentiate(packed_call([1], [1], device, heads=1, kv_heads=1))
    with new_builds() as built:
        differentiate(batched_call(1, 16, 17, device, heads=2, kv_heads=1) | {"causal": False, "sink": None})
    assert built == []


@pytest.mark.parametrize(
    ("arch", "limit", "qk_dim", "v_dim"), [(89, 101_376, 256, 256), in_full(90, 232_448, 192, 128)]
)
def test_kernels_fit_in_shared_memory(arch, limit, qk_dim, v_dim):
    printed = run_without_interpreter(f"""
import json, torch
from atom_backend.runtime import builds
from atom_backend.runtime.devices import Processor, building_for
from atom_backend.ops.training.portable.launch import run_backward

offsets = torch.zeros(2, dtype=torch.int32)
q, v = (torch.zeros(1, 1, dim, dtype=torch.bfloat16) for dim in ({qk_dim}, {v_dim}))
with building_for(Processor("test", "cuda", {arch}, 100, {limit})):
    run_backward(v, v, torch.zeros(1, 1), q, q, v, None, offsets, offsets, 1.0, True)
print(json.dumps([build.shared_bytes for build in builds.history]))
""")
    assert [0 < used <= limit for used in json.loads(printed)] == [True, True]
