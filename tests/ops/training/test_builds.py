"""Which backward kernels are built, and when."""

import json

from tests.helpers.common import new_builds, run_without_interpreter
from tests.ops.training.cases import batched_call, differentiate, packed_call


def test_lengths_heads_and_options_build_nothing_new(device):
    differentiate(packed_call([1], [1], device, heads=1, kv_heads=1))
    with new_builds() as built:
        differentiate(batched_call(1, 16, 17, device, heads=2, kv_heads=1) | {"causal": False, "sink": None})
    assert built == []


def test_kernels_fit_in_shared_memory():
    printed = run_without_interpreter("""
import json, torch
from atom_backend.runtime import builds
from atom_backend.runtime.devices import H100, Processor, building_for
from atom_backend.ops.training.portable.launch import run_backward

offsets = torch.zeros(2, dtype=torch.int32)
for target, qk_dim, v_dim in ((H100, 192, 128), (Processor("small", "cuda", 89, 100, 101_376), 256, 256)):
    q, v = (torch.zeros(1, 1, dim, dtype=torch.bfloat16) for dim in (qk_dim, v_dim))
    with building_for(target):
        run_backward(v, v, torch.zeros(1, 1), q, q, v, None, offsets, offsets, 1.0, True)
print(json.dumps([build.shared_bytes for build in builds.history]))
""")
    limits = [232_448, 232_448, 101_376, 101_376]
    assert all(0 < used <= limit for used, limit in zip(json.loads(printed), limits, strict=True))
