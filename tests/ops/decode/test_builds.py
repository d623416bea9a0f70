"""Which kernels get built, and that they compile for the GPUs that this machine lacks."""

import json

import pytest
import torch

from atom_backend import mla_decode
from atom_backend.ops.decode.warmup import warm_up_decode
from tests.helpers.common import new_builds, run_without_interpreter
from tests.helpers.selection import in_full
from tests.ops.decode.batches import ints, plan_for, random_batch

BUILD_FOR = """
import json, torch
from atom_backend import DecodePlan
from atom_backend.runtime import builds, devices
from atom_backend.runtime.triton_kernel import TritonKernel
from atom_backend.ops.decode.warmup import warm_up_decode
if not {with_triton}:
    TritonKernel.__call__ = lambda *args, **constants: None
with devices.building_for({processor}):
    for tokens, dtype, kv_dtype, latent, rope in {models}:
        settings = dict(max_seqlen_q=tokens, kv_lora_rank=latent, kv_dtype=kv_dtype, batch_invariant={invariant})
        plan = DecodePlan(max_requests=4, heads=16, device="cpu", **settings)
        warm_up_decode(plan, dtype=dtype, rope_dim=rope)
print(json.dumps([(build.kernel, build.shared_bytes, len(build.binary)) for build in builds.history]))
"""
BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
INVARIANT_ON_GPU = pytest.param(FP16, True, marks=pytest.mark.gpu)


def built_for(processor, models, invariant=False, with_triton=True):
    code = BUILD_FOR.format(processor=processor, models=models, invariant=invariant, with_triton=with_triton)
    return json.loads(run_without_interpreter(code))


@pytest.mark.parametrize("with_triton", [False, in_full(True)])
def test_hopper_kernels_compile(with_triton):
    """The warm-up also builds the portable tier's general variants, which take most of the time."""
    models = [(tokens, BF16, kv_dtype, 512, 64) for tokens in (1, 2, 4) for kv_dtype in (BF16, FP8)]
    models += [(1, FP16, FP16, 256, 64), (4, FP16, FP16, 256, 0), (4, FP16, FP8, 256, 0), (4, FP8, FP8, 512, 64)]
    built = built_for("devices.H100", models, with_triton=with_triton)
    assert sum(kernel in ("atom_decode_hopper", "atom_decode_hopper_fp8") for kernel, _, _ in built) == len(models)
    assert all(size > 0 and shared_bytes <= 232_448 for _, shared_bytes, size in built)


@pytest.mark.parametrize(("arch", "shared_bytes"), [(86, 101_376), in_full(80, 166_912), in_full(100, 232_448)])
def test_portable_kernels_compile_within_shared_memory(arch, shared_bytes):
    processor = f"devices.Processor('another GPU', 'cuda', {arch}, 100, {shared_bytes})"
    built = built_for(processor, [(4, BF16, BF16, 512, 64), (4, BF16, FP8, 512, 64)])
    assert [kernel for kernel, _, _ in built].count("atom_decode_portable") == 4
    assert all(size > 0 and used <= shared_bytes for _, used, size in built)


def test_batch_invariant_kernels_compile_within_shared_memory():
    """The warm-up also builds the portable tier's general variant."""
    built = built_for("devices.H100", [(4, BF16, FP8, 512, 64)], invariant=True)
    assert [kernel for kernel, _, _ in built].count("atom_decode_hopper_invariant_combine") == 1
    assert all(size > 0 and used <= (232_448 if "hopper" in kernel else 166_912) for kernel, used, size in built)


@pytest.mark.parametrize(("kv_dtype", "batch_invariant"), [(FP16, False), (FP8, False), INVARIANT_ON_GPU])
def test_nothing_builds_after_warm_up(device, tier, kv_dtype, batch_invariant):
    batch = random_batch([70, 3], device, heads=3, latent=256)
    batch["kv_cache"] = batch["kv_cache"].to(kv_dtype)
    plan = plan_for(batch, max_requests=17, max_seqlen_q=4099, batch_invariant=batch_invariant)
    warm_up_decode(plan, dtype=FP16, rope_dim=64)
    extras = [{}, {"sink": torch.zeros(3, device=device), "kv_scale": torch.ones(1, device=device), "causal": False}]
    with new_builds() as built:
        for turn, tokens in enumerate((1, 2, 16, 17, 4099 if device.type == "cuda" else 99)):
            offsets = ints([0, 0, 1, tokens], device)[1:]
            q = torch.zeros(tokens, 3, 321, dtype=FP16, device=device)[..., 1:]
            call = batch | extras[turn % 2] | {"cu_seqlens_q": offsets, "block_table": batch["block_table"][:, :turn]}
            plan.update(batch["seq_lens"], cu_seqlens_q=offsets)
            mla_decode(**call | {"q": q.contiguous()}, plan=plan, return_lse=False)
            mla_decode(**call | {"q": q}, plan=plan, out=q[..., :256].clone())
            mla_decode(**call | {"q": q.clone()}, plan=plan, out=q[..., :256])
    assert built == []
