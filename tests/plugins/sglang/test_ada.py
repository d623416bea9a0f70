"""V3.2 and GLM-5 on a GPU that has neither DeepGEMM nor FlashMLA."""

import sys
from unittest import mock

import pytest
import torch

from tests.helpers.common import assert_attention_close
from tests.plugins.sglang.test_newer_models import decode_over_picks
from tests.plugins.sglang.worker import load_on_ada, sparse_workers

pytestmark = [pytest.mark.sglang_on_cpu, pytest.mark.full]


def steps_as_on_cuda(runner):
    """Only there does SGLang turn to DeepGEMM."""
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.layers.attention.dsa import dsa_indexer

    from tests.plugins.sglang.indexer_steps import v32_step

    sys.modules["deep_gemm"] = sys.modules["flash_mla"] = None
    assert dsa_indexer.resolve_num_sms()
    with mock.patch.object(dsa_backend, "is_cuda", lambda: True):
        return v32_step(runner, "DECODE", [200, 5], [1, 1], True)[:2], decode_over_picks(runner)[1:]


def test_a_layer_picks_and_attends(tmp_path):
    sizes = {"index_topk": 128, "num_key_value_heads": 2}
    with sparse_workers(tmp_path, "glm", ranks=1, load=load_on_ada, **sizes) as run:
        (((picks, right), (out, want)),) = run(steps_as_on_cuda)
    assert torch.equal(picks[:-1], right)
    assert_attention_close(out, None, want, None)
