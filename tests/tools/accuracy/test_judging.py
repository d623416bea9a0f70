"""How errors and profiles become verdicts."""

import math
from types import SimpleNamespace

import pytest

from atom_backend.tools.accuracy.clients import Answer
from atom_backend.tools.accuracy.kernel_checks import judge_profile
from atom_backend.tools.accuracy.parity import compare, mean_error


@pytest.mark.parametrize(
    ("served", "error"), [([-1.5, -1.75], 0.375), ([-1, math.nan], math.inf), ([None, -2], math.inf)]
)
def test_the_error_is_the_mean_gap(served, error):
    client = SimpleNamespace(answer=lambda *_: [Answer([7, 8], served)])
    assert mean_error(client, lambda *_: [[-1, -2]], [[5]], 2, "salt") == error


@pytest.mark.parametrize(
    ("ours", "stock", "passed"),
    [
        (0.125, 0.1, True),
        (0.126, 0.1, False),
        (math.inf, 0.1, False),
        (1, math.inf, False),
        (0, 0, True),
        (1, 0, False),
    ],
)
def test_the_ratio_is_held_against_the_threshold(ours, stock, passed):
    assert compare("phase", ours, stock, 1.25).passed is passed


@pytest.mark.parametrize(("error", "passed"), [(0.14, True), (0.51, False), (8, False)])
def test_two_servers_that_are_equally_wrong_do_not_pass(error, passed):
    assert compare("phase", error, error, 2).passed is passed


@pytest.mark.parametrize(
    ("kernels", "only_ours", "passed"),
    [
        ({"atom_decode_hopper", "atom_merge_states", "flashinfer::norm::RMSNormKernel"}, True, True),
        ({"atom_sparse_hopper", "void sglang::fused_k_norm_rope_flashmla<__nv_bfloat16, 512l>"}, True, True),
        ({"atom_decode_schedule", "atom_decode_invariant_schedule", "atom_merge_hopper", "atom_topk"}, False, False),
        ({"atom_decode_hopper_combine", "atom_decode_hopper_invariant_combine"}, False, False),
        ({"atom_decode_portable_combine", "atom_sparse_portable_combine", "atom_sparse_hopper_combine"}, False, False),
        ({"atom_sparse_hopper_clear", "atom_sparse_hopper_mark"}, False, False),
        ({"atom_decode_hopper_fp8"}, True, True),
        ({"atom_sparse_portable"}, True, True),
        ({"atom_sparse_hopper", "void cutlass::device_kernel<flash::FlashAttnFwdSm90>"}, True, False),
        ({"atom_sparse_hopper", "void vllm::topKPerRowPrefill<512>"}, True, False),
        ({"atom_prefill_hopper", "_fwd_grouped_kernel_stage1"}, True, False),
        ({"atom_prefill_hopper", "_fwd_grouped_kernel_stage1"}, False, True),
    ],
)
def test_a_profile_must_show_our_attention(kernels, only_ours, passed):
    assert judge_profile(kernels, only_ours=only_ours).passed is passed


@pytest.mark.parametrize(
    ("kernel", "our_indexer", "passed"),
    [
        ("void deep_gemm::sm90_fp8_mqa_logits<64u, 128u>", True, False),
        ("void deep_gemm::sm90_fp8_paged_mqa_logits<1u, 64u>", True, False),
        ("void deep_gemm::sm90_fp8_paged_mqa_logits<1u, 64u>", False, True),
        ("void deep_gemm::smxx_paged_mqa_logits_metadata<32u>", True, True),
    ],
)
def test_where_the_log_names_our_indexer_deep_gemm_must_score_nothing(kernel, our_indexer, passed):
    assert judge_profile({"atom_sparse_hopper", kernel}, only_ours=True, our_indexer=our_indexer).passed is passed
