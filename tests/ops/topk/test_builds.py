"""Which top-k kernels are built, and when."""

import itertools

import pytest
import torch

from atom_backend.ops.topk.api import topk_transform
from atom_backend.ops.topk.hopper import launch as hopper
from atom_backend.ops.topk.warmup import warm_up_topk
from atom_backend.runtime.devices import H100
from tests.helpers.common import new_builds, run_without_interpreter
from tests.helpers.selection import in_full
from tests.ops.topk.cases import ints


@pytest.mark.parametrize("dtype", [torch.bfloat16, in_full(torch.float32)], ids=["bf16", "fp32"])
def test_nothing_is_built_after_warm_up(device, tier, dtype):
    warm_up_topk(k=16, dtype=dtype, device=device)
    shapes = [(1, 1), (2, 16), (17, 33)]
    if device.type == "cuda":
        shapes += itertools.product((4, 200, 300, 4099), (2048, 4096, 8000, 9000, 20_000, 40_000))
    with new_builds() as built:
        for rows, width in shapes:
            scores, lengths = torch.randn(rows, width, device=device).to(dtype), ints([width] * rows, device)
            for view in (scores, scores[:, 1:], scores[:, ::2]):
                topk_transform(view, lengths, 16)
            topk_transform(scores, lengths, 16, starts_early=True)
            topk_transform(scores, lengths, 16, page_table=lengths[:, None], page_size=width, offsets=lengths)
    assert built == []


@pytest.mark.parametrize("k", [1, 512, 513, 1024, 1025, 2048, 2049, 4096])
def test_the_chosen_variant_is_warmed_up_and_holds_the_row(k):
    batches = (1, 132, 133, 264, 265, 396, 397, 528, 529, 70_000)
    for rows, columns in itertools.product(batches, (0, 2048, 2049, 4096, 4097, 8192, 8193, 16_385, 2**20)):
        variant = hopper.choose_variant(rows, columns, k, H100.sm_count)
        assert variant in hopper.variants_for(k)
        assert 2 * k <= variant.capacity if variant.stages else columns <= variant.capacity


def test_builds_for_hopper_and_ampere():
    printed = run_without_interpreter("""
import torch
from atom_backend.runtime import builds
from atom_backend.runtime.devices import H100, Processor, building_for
from atom_backend.ops.topk.warmup import warm_up_topk

A100 = Processor("A100", "cuda", 80, 108, 166_912)
for target, dtype in ((H100, torch.float32), (H100, torch.bfloat16), (A100, torch.float32)):
    with building_for(target):
        warm_up_topk(k=512, dtype=dtype, device=torch.device("cpu"))
print(*(build.kernel for build in builds.history if build.binary))
""")
    on_hopper = ["atom_topk_portable"] + ["atom_topk"] * len(hopper.variants_for(512))
    assert printed.split() == [*on_hopper, *on_hopper, "atom_topk_portable"]
