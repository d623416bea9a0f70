"""A step of DeepSeek V4.1, GLM-5.3-Flash and HY V4 through SGLang's own pools and metadata. The picks are made up."""

from unittest import mock

import pytest
import sglang
import torch

from atom_backend.ops.sparse.formats import KvFormat, pack
from atom_backend.ops.sparse.reference import sparse_reference
from tests.helpers.common import assert_attention_close, new_builds
from tests.helpers.selection import in_full
from tests.helpers.sparse_models import HY_V4_FLASH
from tests.plugins.sglang.test_self_check import checks_at_start
from tests.plugins.sglang.worker import new_batch, scratch_is_as_at_sizing, sparse_worker

pytestmark = pytest.mark.sglang_on_cpu


def fill_packed(buffer, page_size):
    """Gives the random keys that the pages now hold, by slot."""
    keys = torch.randint(-7, 8, (len(buffer), page_size, 512)) / 4  # exact in fp8
    buffer.view(torch.uint8)[:, : page_size * 584] = pack(keys, KvFormat.DEEPSEEK_V4).flatten(1)
    return keys.flatten(0, 1)


def v41_decode(runner, index):
    from sglang.srt.layers.attention import deepseek_v4_backend
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    backend, pool, layer = runner.attn_backend, runner.token_to_kv_pool, runner.model.model.layers[index].self_attn
    table, slots, ratio = backend.req_to_token, 256 + torch.arange(200), layer.compress_ratio
    table[1, :200], pool.full_to_swa_index_mapping[slots] = slots, slots + 256
    with mock.patch.object(deepseek_v4_backend, "_create_flashmla_metadata", lambda: None):
        step = backend.make_core_attn_metadata(table, torch.tensor([1]), torch.tensor([200]).int(), 256, slots[-1:])
    backend.forward_metadata = deepseek_v4_backend.DSV4Metadata(step, None)
    keys = fill_packed(pool.get_swa_key_buffer_radix(index), pool.get_swa_key_page_size())[slots[-128:] + 256]
    if ratio:
        picks = 256 // ratio + torch.randperm(200 // ratio)
        step.sparse_page_indices(ratio)[0, : len(picks)] = picks
        compressed = fill_packed(pool.get_extra_key_buffer(index), pool.get_extra_key_page_size(index))
        keys = torch.cat([keys, compressed[picks]])
    q, sink = torch.randn(1, 2, 512).bfloat16(), 5 + torch.randn(2)
    batch = mock.Mock(forward_mode=ForwardMode.DECODE, global_num_token_non_padded_cpu=None)
    backend._swa_interleaved = False  # which SGLang sets only on CUDA
    with new_builds() as built:
        out = backend.forward(q, None, None, layer.attn_mqa, batch, ratio, save_kv_cache=False, attn_sink=sink)
    assert not built
    return ratio, out, sparse_reference(q, keys[None], torch.arange(len(keys))[None], scale=512**-0.5, sink=sink)[0]


def test_v41_attends_to_its_window_its_sources_keys_and_its_sink(tmp_path):
    with sparse_worker(tmp_path, "v41", o_groups=1, max_position_embeddings=4096) as run:
        for index, ratio in (0, 0), (2, 2), (4, 1):
            found, out, want = run(v41_decode, index)
            assert found == ratio
            assert_attention_close(out, None, want, None)
        assert run(scratch_is_as_at_sizing) and run(checks_at_start) == {"sparse attention"}


def decode_over_picks(runner, index=0, width=None):
    """Two requests, of which the first has more tokens than can be picked. The rest of the cache is NaN."""
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    backend = getattr(runner.attn_backend, "full_attn_backend", runner.attn_backend)
    attention = [module for module in runner.model.modules() if hasattr(module, "attn_mqa")][index]
    batch, layer = new_batch(runner, "DECODE", [302, 5], [1, 1]), attention.attn_mqa
    batch.seq_lens_cpu, cache = batch.seq_lens, runner.token_to_kv_pool.get_key_buffer(0)
    cache[batch.out_cache_loc] = torch.randn(2, 1, cache.shape[2]).to(cache.dtype)
    runner.token_to_kv_pool.get_key_buffer(layer.layer_id).copy_(cache)
    with mock.patch.object(dsa_backend.DeepseekSparseAttnBackend, "_build_topk_v2_plan"):  # a CUDA kernel of SGLang's
        backend.init_forward_metadata(batch)
    counts = backend.forward_metadata.dsa_cache_seqlens_int32.tolist()
    picks = torch.full((2, max(counts)), -1, dtype=torch.int32)
    for row, request, length, count in zip(picks, batch.req_pool_indices, batch.seq_lens, counts, strict=True):
        row[:count] = backend.req_to_token[request, torch.randperm(length)[:count]]
    q, sinks, picks = torch.randn(2, layer.tp_q_head_num, cache.shape[2]).bfloat16(), {}, picks[:, :width]
    if hasattr(attention, "learnable_sink_param"):
        sinks = {"attn_sink": attention.learnable_sink_param.normal_(5, 1)}
    parts = {"q": q[..., :512], "q_rope": q[..., 512:], "k": None, "v": None}
    with (
        new_builds() as built,
        mock.patch.object(dsa_backend, "concat_mla_absorb_q_general", lambda *q: torch.cat(q, -1)),
    ):
        out = backend.forward(**parts, layer=layer, forward_batch=batch, topk_indices=picks, **sinks)
    assert not built
    factory = DraftBackendFactory(runner, topk=1, speculative_num_steps=2)
    assert {type(each) for each in factory.create_decode_backend().attn_backends} == {type(backend)}
    return counts, out, sparse_reference(q, cache, picks, scale=layer.scaling, sink=sinks.get("attn_sink"))[0]


UNSCALED = "--kv-cache-dtype fp8_e4m3 --dsa-decode-backend tilelang --dsa-prefill-backend"


@pytest.mark.parametrize(
    ("name", "flags", "counts", "checks"),
    [
        ("glm53", "", [128 + 3, 6], {"prefill"}),
        ("hy4", "", [128, 6], {"top-k"}),
        in_full("glm53", f"{UNSCALED} flashmla_sparse_q8", [128 + 3, 6], {"prefill"}),
        in_full("v32", f"{UNSCALED} tilelang", [128, 6], {"prefill", "top-k", "indexer"}),
    ],
)
def test_a_decode_step_attends_to_the_picks(tmp_path, name, flags, counts, checks):
    sizes = {"index_topk": 128, "num_key_value_heads": 2, "linear_num_heads": 2}
    with sparse_worker(tmp_path, name, "--disable-radix-cache", *flags.split(), **sizes) as run:
        found, out, want = run(decode_over_picks)
        assert found == counts
        assert_attention_close(out, None, want, None)
        assert run(scratch_is_as_at_sizing) and run(checks_at_start) == {"sparse attention", *checks}


@pytest.mark.full
@pytest.mark.skipif(sglang.__version__.startswith("0."), reason="it lacks the model")
def test_hy4_flash_attends_to_its_picks_or_its_window(tmp_path):
    flash = HY_V4_FLASH | {"architectures": ["HYV4FlashForConditionalGeneration"]}
    with sparse_worker(tmp_path, "hy4", **flash) as run:
        for index, width, heads in (0, 128, 2), (1, 64, 4):  # a window is narrower than the count that comes with it
            _, out, want = run(decode_over_picks, index, width)
            assert out.shape[1] == heads
            assert_attention_close(out, None, want, None)
        assert run(scratch_is_as_at_sizing) and run(checks_at_start) == {"sparse attention"}
