"""Compiles the portable kernels for GPUs that this machine lacks, and checks their shared memory. See scripts/compile.

Each tile configuration that a launcher can choose is built at the largest sizes that select it, with each cache format.
"""

import argparse
import os
import sys
import time
from functools import partial

import torch
import triton

import atom_backend
from atom_backend.ops.training.portable.launch import run_backward
from atom_backend.runtime import builds
from atom_backend.runtime.devices import building_for
from atom_backend.runtime.platforms import PLATFORMS, fp8_dtype

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INTS = torch.zeros(2, dtype=torch.int32)


def rows(*shape, dtype, aligned=True):
    return torch.empty(shape, dtype=dtype) if aligned else torch.empty(*shape, 2, dtype=dtype)[..., 0]


def decode(heads, dtype, kv_dtype, aligned=True, **options):
    q, cache = rows(1, heads, 576, dtype=dtype, aligned=aligned), rows(1, 64, 576, dtype=kv_dtype)
    atom_backend.mla_decode(q, cache, INTS[None], INTS[:1], scale=1.0, **options)


def sparse(heads, dtype, kv_dtype, kv_format="plain", aligned=True):
    width, stored = {"plain": (576, 576), "deepseek_v32": (576, 656), "deepseek_v4": (512, 584)}[kv_format]
    q, cache = rows(1, heads, width, dtype=dtype, aligned=aligned), rows(1, 64, stored, dtype=kv_dtype)
    atom_backend.sparse_mla(q, cache, INTS.new_zeros(1, 512), scale=1.0, kv_format=kv_format)


def prefill(qk_dim, v_dim, dtype, aligned=True, rope_dim=0):
    q, v = rows(1, 1, qk_dim, dtype=dtype, aligned=aligned), rows(1, 1, v_dim, dtype=dtype)
    atom_backend.mla_prefill(q, q.split([qk_dim - rope_dim, rope_dim], dim=2), v, INTS, INTS, scale=1.0)


def backward(qk_dim, v_dim, dtype):
    q, v = rows(1, 1, qk_dim, dtype=dtype), rows(1, 1, v_dim, dtype=dtype)
    run_backward(v, v, torch.zeros(1, 1), q, q, v, None, INTS, INTS, 1.0, True)


def merge(head_dim, out_dtype):
    side, out = (rows(1, 1, head_dim, dtype=BF16), torch.zeros(1, 1)), rows(1, 1, head_dim, dtype=out_dtype)
    atom_backend.merge_states(*side, *side, out=out, out_scale=None if out_dtype == BF16 else 1.0)


def topk(dtype):
    atom_backend.topk_transform(rows(1, 4096, dtype=dtype), INTS[:1], 2048)


def indexer(heads, fp8, aligned=True):
    q, cache = rows(1, heads, 128, dtype=fp8, aligned=aligned), rows(1, 64, 132, dtype=torch.uint8)
    atom_backend.index_topk(q, torch.zeros(1, heads), cache, INTS[None], INTS[:1], 64, scores_out=torch.zeros(1, 64))


def configurations(fp8):
    """By name. `fp8` is the platform's dialect."""
    calls = {}
    for heads in 16, 32, 64:
        calls[f"decode h{heads} bf16"] = partial(decode, heads, BF16, BF16)
        calls[f"decode h{heads} fp8"] = partial(decode, heads, BF16, fp8)
        calls[f"sparse h{heads} bf16"] = partial(sparse, heads, BF16, BF16)
    for name, attend in {"decode": decode, "sparse": sparse}.items():
        calls[f"{name} h64 fp16"] = partial(attend, 64, FP16, FP16)
        calls[f"{name} h64 fp32"] = partial(attend, 64, FP32, FP32)
        calls[f"{name} h64 unaligned"] = partial(attend, 64, BF16, BF16, aligned=False)
    calls["decode h64 invariant"] = partial(decode, 64, BF16, BF16, batch_invariant=True)
    calls["sparse h64 fp8"] = partial(sparse, 64, BF16, fp8)
    for model in "v32", "v4":
        calls[f"sparse h64 {model}"] = partial(sparse, 64, BF16, torch.uint8, f"deepseek_{model}")
    for name, attend in {"prefill": prefill, "backward": backward}.items():
        for qk_dim, v_dim in (64, 64), (128, 128), (192, 128), (256, 256):
            calls[f"{name} d{qk_dim}/{v_dim}"] = partial(attend, qk_dim, v_dim, BF16)
        calls[f"{name} fp32"] = partial(attend, 256, 256, FP32)
    for qk_dim, v_dim in (128, 128), (256, 256):
        calls[f"prefill d{qk_dim}/{v_dim} in parts"] = partial(prefill, qk_dim, v_dim, BF16, rope_dim=64)
    for heads in 16, 32, 64, 128:
        calls[f"indexer h{heads}"] = partial(indexer, heads, fp8)
    calls["indexer unaligned"] = partial(indexer, 128, fp8, aligned=False)
    calls["prefill unaligned"] = partial(prefill, 192, 128, BF16, aligned=False)
    calls |= {"merge bf16": partial(merge, 512, BF16), "merge fp8": partial(merge, 128, fp8)}
    return calls | {"top-k fp32": partial(topk, FP32), "top-k bf16": partial(topk, BF16)}


# A part for each Triton release. Together they reach every platform, every operation and both fp8 dialects.
SAMPLES = {
    "3.6": {"sm_80": ["decode h16 fp8", "merge fp8"], "gfx950": ["prefill d192/128"]},
    "3.8": {"gfx942": ["decode h16 fp8", "merge fp8"], "sm_100": ["prefill d192/128"], "sm_90": ["top-k fp32"]},
    "3.9": {"sm_120": ["sparse h64 v4"], "sm_89": ["backward d128/128"]},
}


def problem_with(call, processor):
    """None if the call's kernels build and fit."""
    before = len(builds.history)
    try:
        with building_for(processor):
            call()
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()[-300:]}"
    for build in builds.history[before:]:
        if not build.binary:
            return f"{build.kernel} was not compiled; unset TRITON_INTERPRET"
        if build.shared_bytes > processor.shared_bytes:
            return f"{build.kernel} needs {build.shared_bytes} bytes of shared memory, of {processor.shared_bytes}"
    return None


def main():
    parser = argparse.ArgumentParser(prog="scripts/compile")
    parser.add_argument("--sample", action="store_true", help="only what CI builds")
    parser.add_argument("--platform", action="append", choices=PLATFORMS, help="repeatable; default: all")
    parser.add_argument("--filter", default="", help="only the configurations whose name has this text")
    options, release = parser.parse_args(), triton.__version__.rpartition(".")[0]
    os.environ["ATOM_KERNELS"] = "portable"
    failures = 0
    for platform in options.platform or PLATFORMS:
        processor = PLATFORMS[platform]
        calls = configurations(fp8_dtype(processor))
        for name in SAMPLES[release].get(platform, ()) if options.sample else calls:
            if options.filter in name:
                started, before = time.monotonic(), len(builds.history)
                problem = problem_with(calls[name], processor)
                used = max((build.shared_bytes for build in builds.history[before:]), default=None)
                fine = "as above" if used is None else f"{used:>6} bytes of shared memory"
                verdict = f"FAILED: {problem}" if problem else f"ok  {fine}"
                print(
                    f"Triton {release}  {platform:7} {name:22} {time.monotonic() - started:3.0f} s  {verdict}",
                    flush=True,
                )
                failures += bool(problem)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
