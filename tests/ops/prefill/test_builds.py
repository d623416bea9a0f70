"""Which prefill kernels are built, and when."""

import json

import pytest
import torch

from atom_backend import mla_prefill
from atom_backend.ops.prefill.warmup import warm_up_prefill
from tests.helpers.common import new_builds, run_without_interpreter
from tests.helpers.selection import in_full
from tests.ops.merge.layouts import LAYOUTS, laid_out
from tests.ops.prefill.cases import in_parts, random_call, random_state


def test_nothing_is_built_after_warm_up(device, tier):
    warm_up_prefill(qk_dim=128, rope_dim=64, v_dim=128, dtype=torch.float16, device=device)
    with new_builds() as built:
        for tokens, heads, layout in zip((4099, 1, 2, 16, 17), (1, 1, 2, 16, 3), LAYOUTS, strict=True):
            call = random_call([tokens], [min(tokens, 17)], device, heads=heads, dims=(128, 128))
            call |= {name: laid_out(call[name], layout) for name in "qkv"}
            mla_prefill(**call, causal=False, return_lse=False)
            if tokens < 16:
                mla_prefill(**call | {"k": (call["k"][..., :64], call["k"][:, :1, 64:])})
                mla_prefill(**in_parts(call, 64))
            call |= {name: call[name][:, :1].expand(-1, heads, -1) for name in "kv"}
            mla_prefill(**call, sink=torch.zeros(heads, device=device), state=random_state(call), state_tokens=1)
    assert built == []


def builds_for(target, dims, dtype, kernels="portable"):
    """The name and shared memory of each kernel that an aligned call builds."""
    printed = run_without_interpreter(f"""
import json, os, torch
from atom_backend import mla_prefill
from atom_backend.runtime import builds
from atom_backend.runtime.devices import Processor, building_for
from tests.ops.prefill.cases import random_call

os.environ["ATOM_KERNELS"] = "{kernels}"
with building_for(Processor("test", "cuda", {target[0]}, 100, {target[1]})):
    for dims in {dims}:
        mla_prefill(**random_call([1], [1], "cpu", dims=dims, dtype={dtype}))
print(json.dumps([(build.kernel, build.shared_bytes) for build in builds.history if build.binary]))
""")
    return json.loads(printed)


@pytest.mark.parametrize(("arch", "limit"), [(89, 101_376), in_full(80, 166_912), in_full(90, 232_448)])
def test_portable_tiles_fit_in_shared_memory(arch, limit):
    built = builds_for((arch, limit), [(192, 128), (256, 256)], torch.bfloat16)
    assert [name for name, _ in built] == ["atom_prefill_portable"] * 2
    assert all(0 < shared_bytes <= limit for _, shared_bytes in built)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_hopper_kernels_compile(dtype):
    built = builds_for((90, 232_448), [(192, 128), (128, 128), (256, 256)], dtype, kernels="auto")
    assert [name for name, _ in built] == ["atom_prefill_hopper", "atom_prefill_hopper_combine"] * 3
    assert all(shared_bytes <= 232_448 for _, shared_bytes in built)
