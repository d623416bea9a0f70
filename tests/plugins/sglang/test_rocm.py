"""SGLang's model code for AMD's GPUs either reaches atom or is refused by name."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from atom_backend.runtime.platforms import PLATFORMS
from tests.plugins.sglang.worker import mla_layer, new_batch, worker

pytestmark = pytest.mark.sglang_on_cpu

_COMMON = "sglang.srt.models.deepseek_common"


def _gaps_between_platforms(runner):
    """By the form that the layer took on AMD's path: how far the model's output is from that on NVIDIA's."""
    layer, gaps = mla_layer(runner), {}
    for each in runner.model.model.layers:
        each.self_attn.chunked_prefix_cache_threshold = 16
    for mode, cached, new in ("DECODE", 20, 1), ("EXTEND", 0, 9), ("EXTEND", 20, 9):
        outputs = []
        for is_hip in False, True:
            torch.manual_seed(0)
            prefix = torch.tensor([cached], dtype=torch.int32)
            batch = new_batch(runner, mode, [cached], [new], extend_prefix_lens=prefix, seq_lens_cpu=prefix + new)
            batch.get_max_chunk_capacity = lambda: 16
            runner.attn_backend.init_forward_metadata(batch)
            with mock.patch(f"{_COMMON}.attention_backend_handler._is_hip", is_hip):
                form = layer.dispatch_attn_forward_method(batch).name
                outputs.append(runner.model.model(torch.arange(new) + 3, torch.arange(new) + cached, batch).float())
        gaps[form] = float((outputs[1] - outputs[0]).norm() / outputs[0].norm())
    return gaps


def _with_aiter_on_gfx950(runner):
    """Whether SGLang would apply the rope, and what the support check says."""
    from sglang.srt.environ import envs

    from atom_sglang.config import describe
    from atom_sglang.support import SUPPORT

    layer, batch = mla_layer(runner), new_batch(runner, "DECODE", [3], [1])
    layer.dispatch_attn_forward_method(batch)
    flags = dict.fromkeys(["_use_aiter", "_is_gfx95_supported", "_use_aiter_gfx95"], True)
    with mock.patch.multiple(f"{_COMMON}.attention_forward_methods.forward_mla_rocm", **flags):
        applies_rope = getattr(layer, "_applies_rope_in_prepare", lambda _: None)(batch)  # inline before SGLang 1.0
    with envs.SGLANG_USE_AITER.override(True), pytest.raises(ValueError) as refusal:
        SUPPORT.admit(describe(runner.server_args, runner.model_config), PLATFORMS["gfx950"])
    return SimpleNamespace(applies_rope=applies_rope, message=str(refusal.value))


@pytest.fixture(scope="module")
def run(small_model):
    with worker(small_model.folder, "--dtype", "bfloat16") as run:
        yield run


def test_each_of_amds_forms_gives_the_same_output_through_atom(run):
    gaps = run(_gaps_between_platforms)
    assert gaps.keys() == {"MLA_ROCM", "MHA_ONE_SHOT_ROCM", "MHA_CHUNKED_KV_ROCM"}
    assert all(gap < 0.03 for gap in gaps.values()), gaps


def test_aiter_on_gfx950_would_skip_the_rope_and_is_refused(run):
    found = run(_with_aiter_on_gfx950)
    assert not found.applies_rope and "set SGLANG_USE_AITER=0" in found.message
