"""Which kernels get built, and that they compile for the GPUs that this machine lacks."""

import json

import pytest
import torch

from atom_backend import sparse_mla
from atom_backend.ops.sparse.warmup import warm_up_sparse
from tests.helpers.common import new_builds, run_without_interpreter
from tests.helpers.selection import in_full
from tests.ops.sparse.batches import CACHES, random_batch

BUILD_FOR = """
import json
from atom_backend import sparse_mla
from atom_backend.runtime import builds, devices
from tests.ops.sparse.batches import random_batch
with devices.building_for({processor}):
    for name, heads, width in {models}:
        sparse_mla(**random_batch(name, "cpu", heads=heads, width=width, tokens={tokens}), batch_invariant={invariant})
print(json.dumps([(build.kernel, build.shared_bytes, len(build.binary)) for build in builds.history]))
"""

CALL_AFTER_WARM_UP = """
import itertools, torch
from atom_backend import sparse_mla
from atom_backend.ops.sparse.warmup import warm_up_sparse
from atom_backend.runtime import builds, devices
from tests.ops.sparse.batches import CACHES, random_batch
name, heads, cpu = {name!r}, {heads}, torch.device("cpu")
kv_format, dtype, kv_dtype, _ = CACHES[name]
with devices.building_for(devices.H100):
    warm_up_sparse(cpu, heads=heads, dtype=dtype, kv_format=kv_format, kv_dtype=kv_dtype, sliding=True)
    before = len(builds.history)
    for tokens, k in itertools.product((1, 40, 70, 130, 300, 600, 1025, 4099), (128, 256, 2048)):
        batch = random_batch(name, cpu, tokens=1, heads=heads, k=k, ragged=False)
        batch |= {{"q": batch["q"].expand(tokens, -1, -1), "indices": batch["indices"].expand(tokens, -1)}}
        for options in {{}}, {{"sliding": True}}, {{"batch_invariant": True}}:
            sparse_mla(**batch, **options)
            sparse_mla(**batch, **options, prefill=True)
print(len(builds.history) - before)
"""


def built_for(processor, models, tokens=2, invariant=True):
    script = BUILD_FOR.format(processor=processor, models=models, tokens=tokens, invariant=invariant)
    return json.loads(run_without_interpreter(script))


def test_hopper_kernels_compile():
    models = [("v4", 8, 512), ("v32", 128, 576), ("fp8", 32, 576), ("bf16", 64, 512), ("fp16", 16, 320)]
    built = built_for("devices.H100", models)
    kernels = [kernel for kernel, _, _ in built]
    assert (kernels.count("atom_sparse_hopper"), kernels.count("atom_sparse_hopper_fp8")) == (4, 1)
    assert all(size > 0 and shared_bytes <= 232_448 for _, shared_bytes, size in built)


def test_the_largest_tiles_with_a_third_back_fit_shared_memory():
    built = built_for("devices.H100", [("bf16", 32, 576), ("fp16", 64, 576)])
    sizes = [shared_bytes for kernel, shared_bytes, _ in built if kernel == "atom_sparse_hopper"]
    assert len(sizes) == 2 and all(227_328 < size <= 232_448 for size in sizes)


def test_the_kernels_that_unpack_a_prefills_keys_compile():
    built = built_for("devices.H100", [("v4", 16, 512)], tokens=1025, invariant=False)
    kernels = {kernel.removeprefix("atom_sparse_hopper") for kernel, _, size in built if size}
    assert kernels == {"_clear", "_mark", "", "_fp8", "_combine"}


@pytest.mark.parametrize(
    ("name", "heads"), [("v4", 16), in_full("v4", 8), in_full("bf16", 16), in_full("v4", 32), in_full("v32", 128)]
)
def test_warm_up_builds_the_hopper_kernels_of_short_and_of_long_calls(name, heads):
    assert int(run_without_interpreter(CALL_AFTER_WARM_UP.format(name=name, heads=heads))) == 0


@pytest.mark.parametrize(
    ("arch", "shared_bytes", "models"),
    [
        (86, 101_376, [("v32", 64, 576)]),
        in_full(86, 101_376, [("v4", 64, 512), ("bf16", 64, 576)]),
        in_full(80, 166_912, [("v4", 64, 512)]),
    ],
)
def test_portable_kernels_compile_within_shared_memory(arch, shared_bytes, models):
    built = built_for(f"devices.Processor('another GPU', 'cuda', {arch}, 100, {shared_bytes})", models)
    assert [kernel for kernel, _, _ in built].count("atom_sparse_portable") == len(models)
    assert all(size > 0 and used <= shared_bytes for _, used, size in built), built


@pytest.mark.parametrize(("name", "heads"), [("fp8", 3), ("v4", 3), pytest.param("v32", 40, marks=pytest.mark.gpu)])
def test_nothing_builds_after_warm_up(device, tier, name, heads):
    kv_format, dtype, kv_dtype, _ = CACHES[name]
    warm_up_sparse(device, heads=heads, dtype=dtype, kv_format=kv_format, kv_dtype=kv_dtype)
    with new_builds() as built:
        for turn, tokens in enumerate((1, 2, 16, 17, 4099) if device.type == "cuda" else (1, 2, 4)):
            shape = {"k": 1 + 15 * turn, "page_size": 2 << turn, "extra_k": 16 if turn % 2 else None}
            batch = random_batch(name, device, tokens=tokens, heads=heads, ragged=turn % 2 == 0, **shape)
            unaligned = torch.nn.functional.pad(batch["q"], (1, 0))[..., 1:]
            sparse_mla(**batch | {"sink": None}, return_lse=False, batch_invariant=True)
            sparse_mla(**batch)
            sparse_mla(**batch | {"q": unaligned})
            sparse_mla(**batch, out=unaligned[..., :512])
    assert built == []
