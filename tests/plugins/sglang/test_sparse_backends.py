"""What a server of a sparse model builds, and that it stops if SGLang renames something that we take over."""

import inspect
import logging
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.quantization.dsa_quant_k_cache import quantize_k_cache
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from atom_backend.serving.engine import ContractError
from tests.helpers.common import assert_attention_close
from tests.plugins.sglang import indexer_steps, sparse_ranks
from tests.plugins.sglang.worker import KERNEL_FLAGS, mla_layer, new_batch, scratch_is_as_at_sizing, sparse_worker

pytestmark = pytest.mark.sglang_on_cpu


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    with sparse_worker(
        tmp_path_factory.mktemp("v32"), "v32", "--kv-cache-dtype", "fp8_e4m3", *KERNEL_FLAGS["v32"]
    ) as run:
        yield run


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    with sparse_worker(tmp_path_factory.mktemp("v4"), "v4", *KERNEL_FLAGS["v4"]) as run:
        yield run


def backends(runner):
    """The modules of the model's backend and of EAGLE's, each with that of its top-k."""
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    factory = DraftBackendFactory(runner, topk=1, speculative_num_steps=3)
    built = [runner.attn_backend, factory.create_draft_extend_backend(), *factory.create_decode_backend().attn_backends]
    return {(type(backend).__module__, type(backend.dsa_topk_backend).__module__) for backend in built}


@pytest.mark.parametrize("family", ["v32", "v4"])
def test_the_model_and_its_draft_get_our_backend_our_top_k_and_the_early_scratch(request, family):
    run = request.getfixturevalue(family)
    assert run(backends) == {(f"atom_sglang.models.deepseek_{family}", "atom_sglang.topk")}
    assert run(scratch_is_as_at_sizing)


def decode_over_equal_keys(runner):
    """A decode step through SGLang's metadata, top-k seam and quantiser. Gives its output, and the keys' latent."""
    backend, layer = runner.attn_backend, mla_layer(runner).attn_mqa
    batch = new_batch(runner, "DECODE", [69], [1])
    batch.seq_lens_cpu, slots = batch.seq_lens, runner.req_to_token_pool.req_to_token[batch.req_pool_indices[0], :70]
    key = (torch.arange(576) % 15 - 7).bfloat16()  # exact in fp8
    cache = runner.token_to_kv_pool.get_key_buffer(0).view(torch.uint8)
    cache[slots] = quantize_k_cache(key[None, None, None]).view(torch.uint8).flatten()
    backend.init_forward_metadata(batch)
    picks = backend.get_indexer_metadata(0, batch).topk_transform(torch.randn(1, 128), 2048)
    q, q_rope = (torch.randn(1, 2, width).bfloat16() for width in (512, 64))
    out = backend.forward(q, None, None, layer, batch, save_kv_cache=False, q_rope=q_rope, topk_indices=picks)
    return out.view(2, 512), key[:512].expand(2, -1)


def test_v32_decodes_from_the_usual_cache_whatever_the_kernel_flags(v32):
    torch.testing.assert_close(*v32(decode_over_equal_keys))


@pytest.mark.parametrize(
    ("mode", "new", "is_mapped"),
    [("EXTEND", [2, 3], True), ("DECODE", [1, 1], False), ("TARGET_VERIFY", [3, 3], True)],
)
def test_v32s_picks_are_the_references_and_a_requests_tokens_share_its_row(v32, mode, new, is_mapped):
    picks, want, requests = v32(indexer_steps.v32_step, mode, [2100, 30], new, is_mapped)
    assert torch.equal(picks[:-1], want) and (picks[-1] == -1).all() and requests == 2


@pytest.mark.parametrize(
    ("mode", "new", "captured"),
    [("EXTEND", [2, 3], False), ("EXTEND", [2, 3], True), ("DECODE", [1, 1], False), ("TARGET_VERIFY", [3, 3], False)],
)
def test_v4s_picks_are_those_of_sglangs_own_scores(v4, mode, new, captured):
    picks, want, requests = v4(indexer_steps.v4_step, mode, [2100, 30], new, captured)
    assert torch.equal(picks, want) and (picks[0] >= 0).all()
    assert requests > 2 if captured else requests == 2


def test_v4s_drafts_of_unequal_lengths_each_keep_their_row(v4):
    picks, want, requests = v4(indexer_steps.v4_step, "TARGET_VERIFY", [2100, 2200, 30], [3, 1, 2])
    assert torch.equal(picks, want) and requests == 6


def slides(runner, rows, real_rows, captured):
    backend = runner.attn_backend
    batch = mock.Mock(forward_mode=ForwardMode.EXTEND, attn_cp_metadata=None, global_num_token_non_padded_cpu=real_rows)
    with (
        mock.patch.object(type(backend).__base__, "_forward_attention"),
        mock.patch("atom_sglang.v4_indexer.is_capturing", return_value=captured),
    ):
        backend._forward_attention(torch.empty(rows, 2, 512), None, None, None, batch, 0)
    return backend._sliding


def test_v4s_rows_of_padding_share_no_tile_with_a_prompt(v4):
    assert v4(slides, 600, 600, False)
    assert not v4(slides, 600, 599, False)
    assert not v4(slides, 600, 600, True)


def warnings_at_start(runner):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    with mock.patch("atom_backend.serving.support._log_once") as log:
        ATTENTION_BACKENDS["atom"](runner)
    return [call.args[1] for call in log.call_args_list if call.args[0] == logging.WARNING]


@pytest.mark.parametrize("family", ["v32", "v4"])
def test_the_log_names_each_flag_that_has_no_effect(request, family):
    warnings = request.getfixturevalue(family)(warnings_at_start)
    assert [line.split()[0] for line in warnings if "has no effect" in line] == KERNEL_FLAGS[family][::2]


def reservation(runner):
    from sglang.srt.runtime_context import get_schedule

    from atom_sglang import sparse

    with mock.patch.object(sparse.scratch, "reserve_sparse") as reserve:
        sparse.reserve_scratch(runner)
    asked = reserve.call_args.kwargs
    assert asked["max_tokens"] == get_schedule().chunked_prefill_size
    return asked["kv_format"], asked["heads"], asked["picks"] - runner.model_config.hf_text_config.index_topk


def test_the_scratch_is_sized_for_a_whole_chunk_over_the_real_cache(v32, v4):
    assert v32(reservation) == ("deepseek_v32", 2, 0)
    assert v4(reservation) == ("deepseek_v4", 2, 128)  # and the window


@pytest.mark.parametrize(
    ("mode", "cached", "new", "padding"),
    [("EXTEND", [70, 0], [2, 1], 2), ("DECODE", [64, 3], [1, 1], 1), ("DECODE", None, [1, 1], 0)],
    ids=["padded prefill", "padded decode", "idle in a graph"],
)
def test_a_rank_of_dp_attention_attends_its_own_rows_and_zeroes_the_padding(v32, mode, cached, new, padding):
    out, want = v32(sparse_ranks.padded_step, mode, cached, new, padding)
    assert_attention_close(out[: len(want)], None, want, None)
    assert len(out) == len(want) + padding and not out[len(want) :].any()


def start_after_renaming(runner, pattern, folder):
    """Builds the backend again, with `pattern` renamed in the source of each of its base classes."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    modules = {sys.modules[base.__module__] for base in type(runner.attn_backend).__mro__[1:-2]}
    paths = {module: module.__file__ for module in modules}
    try:
        for module in modules:
            renamed = Path(folder, f"{module.__name__}.py")
            renamed.write_text(re.sub(pattern, r"\g<0>_v2", inspect.getsource(module)))
            module.__file__ = str(renamed)
        ATTENTION_BACKENDS["atom"](runner)
    finally:
        for module, path in paths.items():
            module.__file__ = path


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("v4", "_flash_mla_with_kvcache"),
        ("v4", "flashinfer_topk_transform"),
        ("v4", "dsa_topk_backend"),
        ("v32", "dsa_topk_backend"),
        ("v32", "dsa_prefill_impl"),
        ("v32", "dsa_decode_impl"),
        ("v32", "supports_mha_one_shot"),
    ],
)
def test_a_renamed_attribute_stops_the_start(request, tmp_path, family, name):
    with pytest.raises(ContractError, match=rf"Backend\.{name} is missing"):
        request.getfixturevalue(family)(start_after_renaming, rf"\b{name}\b", tmp_path)


@pytest.mark.parametrize(
    ("family", "name", "use"), [("v4", "_flash_mla_with_kvcache", "= self."), ("v32", "_forward_fa3", "self.")]
)
def test_a_name_that_sglang_keeps_but_does_not_use_stops_the_start(request, tmp_path, family, name, use):
    with pytest.raises(ContractError, match=rf"Backend\.{name} is never read"):
        request.getfixturevalue(family)(start_after_renaming, rf"{use}{name}\b", tmp_path)


def start_with_other_parameters(runner):
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    with mock.patch.object(type(runner.attn_backend).__base__, "_use_sparse_prefill", lambda self, batch: True):
        ATTENTION_BACKENDS["atom"](runner)


def test_an_override_whose_parameters_changed_stops_the_start(v4):
    with pytest.raises(ContractError, match=r"_use_sparse_prefill takes \(self, batch\)"):
        v4(start_with_other_parameters)
