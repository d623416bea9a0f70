"""The backend's forward passes, called through SGLang's own layers and pools, against the references."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from atom_backend import mla_prefill
from atom_backend.ops.decode.reference import decode_reference
from atom_backend.ops.prefill.reference import prefill_reference
from tests.helpers.common import assert_attention_close
from tests.helpers.tracing import compiled, nothing_of_ours_traced
from tests.plugins.sglang.servers import FP8
from tests.plugins.sglang.worker import mla_layer, new_batch, scratch_is_as_at_sizing, worker

pytestmark = pytest.mark.sglang_on_cpu

HEADS, CACHED = 2, [0, 70, 17]
NEW_TOKENS = {
    "DECODE": [1] * 3,
    "EXTEND": [9, 1, 20],
    "MIXED": [30, 1, 1],
    "TARGET_VERIFY": [4] * 3,
    "DRAFT_EXTEND_V2": [4] * 3,
}


@pytest.fixture(scope="module")
def run(small_model):
    with worker(small_model.folder) as run:
        yield run


@pytest.fixture(scope="module")
def run_paged_fp8(small_model):
    with worker(small_model.folder, "--page-size", "16", *FP8) as run:
        yield run


def absorbed(runner, mode, joined=False, sink=None, padding=0):
    """Our result and the reference's. `padding` adds rows after the step has been planned, as DP attention does."""
    new, layer = NEW_TOKENS[mode], mla_layer(runner).attn_mqa
    batch, tokens = new_batch(runner, mode, CACHED, new), sum(new) + padding
    lengths = batch.seq_lens.int()
    if mode == "TARGET_VERIFY":  # whose lengths leave the drafts out
        batch.seq_lens, batch.spec_info = torch.tensor(CACHED), SimpleNamespace(draft_token_num=4)
    runner.attn_backend.init_forward_metadata(batch)
    batch.out_cache_loc = torch.nn.functional.pad(batch.out_cache_loc, (0, padding))

    q, k = torch.randn(HEADS, tokens, 576).half().transpose(0, 1), torch.randn(tokens, 1, 576).half()
    extra = {} if sink is None else {"attn_sink": sink}
    if joined:
        out = layer(q, k, k[..., :512], batch, **extra)
    else:
        out = layer(q[..., :512], k[..., :512], k[..., :512], batch, q_rope=q[..., 512:], k_rope=k[..., 512:], **extra)

    cache = runner.token_to_kv_pool.get_key_buffer(0)
    assert torch.equal(cache.float()[batch.out_cache_loc[: sum(new)]], k[: sum(new)].to(cache.dtype).float())
    table, offsets = runner.req_to_token_pool.req_to_token[batch.req_pool_indices], offsets_of(new)
    want, _ = decode_reference(q, cache, table, lengths, scale=layer.scaling, cu_seqlens_q=offsets, sink=sink)
    return out.view(tokens, HEADS, 512), None, want, None


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


@pytest.mark.parametrize("mode", NEW_TOKENS)
@pytest.mark.parametrize("cache", ["run", "run_paged_fp8"])
def test_the_absorbed_form(request, cache, mode):
    assert_attention_close(*request.getfixturevalue(cache)(absorbed, mode))


def drafting(runner):
    """Each pass of EAGLE's loop adds a token, and leaves the batch's lengths as they were."""
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    steps, layer = DraftBackendFactory(runner, 1, 3).create_decode_backend(), mla_layer(runner).attn_mqa
    batch, results = new_batch(runner, "DECODE", CACHED, [2] * 3, seq_lens=torch.tensor(CACHED)), []
    steps.init_forward_metadata(batch)
    cache, table = runner.token_to_kv_pool.get_key_buffer(0), runner.req_to_token_pool.req_to_token
    for step, slots in enumerate(batch.out_cache_loc.view(3, 2).T.contiguous()):
        q, k, batch.out_cache_loc = torch.randn(3, HEADS, 576).half(), torch.randn(3, 1, 576).half(), slots
        with forward_context(ForwardContext(attn_backend=steps.attn_backends[step])):
            out = layer(q, k, k[..., :512], batch)
        lengths = torch.tensor(CACHED, dtype=torch.int32) + step + 1
        want, _ = decode_reference(q, cache, table[batch.req_pool_indices], lengths, scale=layer.scaling)
        results.append((out.view(3, HEADS, 512), None, want, None))
    return results


def test_each_drafting_step_sees_the_drafts_before_it(run):
    first, second = run(drafting)
    assert_attention_close(*first)
    assert_attention_close(*second)


def positions_to_verify(runner):
    """With no graphs, and no lengths on the host, as under the overlap scheduler."""
    from sglang.srt.speculative.eagle_utils import TreeMaskMode
    from sglang.srt.speculative.eagle_worker_common import build_eagle_verify_input

    batch = new_batch(runner, "DECODE", [9], [1], seq_lens_sum=None)
    chain = torch.tensor([[-1, 0, 1]]), torch.tensor([[0, 1, 2]]), torch.tensor([[7, 8, 9]])
    settings = {"topk": 1, "num_steps": 3, "num_draft_tokens": 4, "tree_mask_mode": TreeMaskMode.FULL_MASK}
    drafted, target = SimpleNamespace(bonus_tokens=torch.tensor([6])), SimpleNamespace(model_runner=runner)
    verify = build_eagle_verify_input(batch, drafted, *chain, None, target_worker=target, device="cpu", **settings)
    return verify.positions.tolist()


def test_drafts_can_be_verified_without_lengths_on_the_host(run):
    assert run(positions_to_verify) == [10, 11, 12, 13]


def test_scratch_is_reserved_before_the_cache_is_sized(run):
    run(drafting)
    assert run(scratch_is_as_at_sizing)


def test_queries_and_keys_may_come_joined(run):
    assert_attention_close(*run(absorbed, "DECODE", True))


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND"])
def test_sinks_join_the_softmax(run, mode):
    assert_attention_close(*run(absorbed, mode, False, torch.tensor([3.0, 5.0])))


@pytest.mark.parametrize(("mode", "padding"), [("DECODE", 3), ("DRAFT_EXTEND_V2", 12), ("EXTEND", 2)])
def test_rows_that_were_added_after_planning_are_zero(run, mode, padding):
    out, *want = run(absorbed, mode, False, None, padding)
    assert_attention_close(out, *want)
    assert not out[-padding:].any()


def expanded(runner, keys_of):
    new, layer, sink = NEW_TOKENS["EXTEND"], mla_layer(runner).attn_mha, torch.tensor([2.0, 3.0])
    batch = new_batch(runner, "EXTEND", CACHED, new)
    keys = {"new": new, "chunk": CACHED, "all": batch.seq_lens.tolist()}[keys_of]
    batch.mha_one_shot, batch.mha_return_lse = keys_of == "all", keys_of != "all"
    if keys_of == "chunk":
        batch.attn_attend_prefix_cache, batch.prefix_chunk_idx = True, 1
        batch.prefix_chunk_cu_seq_lens = torch.stack([offsets_of(new), offsets_of(keys)])
    runner.attn_backend.init_forward_metadata(batch)

    q, k = torch.randn(sum(new), HEADS, 192).half(), torch.randn(sum(keys), HEADS, 192).half()
    v = torch.randn(sum(keys), HEADS, 256).half()[..., 128:]
    result = layer(q, k, v, batch, save_kv_cache=False, attn_sink=sink)
    out, lse = result if batch.mha_return_lse else (result.view(-1, HEADS, 128), None)
    once = {"causal": False} if keys_of == "chunk" else {"sink": sink}  # the pass over new tokens has taken the sink
    return out, lse, *prefill_reference(q, k, v, offsets_of(new), offsets_of(keys), scale=layer.scaling, **once)


@pytest.mark.parametrize("keys_of", ["new", "chunk", "all"])
def test_the_expanded_form(run, keys_of):
    assert_attention_close(*run(expanded, keys_of))


def through_the_layer(runner, capacity, padding):
    """The output after a prefix, expanded and absorbed, and each prefill's kind of k and whether it had a state."""
    attn, cached, new, outs = mla_layer(runner), [20, 7], [9, 4], []
    prefix, tokens = torch.tensor(cached, dtype=torch.int32), torch.arange(sum(new) + padding)
    with (
        mock.patch("atom_sglang.backend.mla_prefill", wraps=mla_prefill) as prefill,
        attn.o_proj.register_forward_pre_hook(lambda _, inputs: outs.append(inputs[0][: sum(new)].float())),
    ):
        for threshold in 1, 1000:
            torch.manual_seed(0)
            batch = new_batch(runner, "EXTEND", cached, new, extend_prefix_lens=prefix)
            batch.seq_lens_cpu, batch.get_max_chunk_capacity = batch.seq_lens, lambda: capacity
            runner.attn_backend.init_forward_metadata(batch)
            batch.out_cache_loc = torch.nn.functional.pad(batch.out_cache_loc, (0, padding))
            batch.global_num_token_non_padded_cpu = sum(new)
            with (
                mock.patch.multiple(attn, chunked_prefix_cache_threshold=threshold),
                mock.patch.object(runner.model.model, "end_layer", 1),
            ):
                runner.model.model(tokens + 3, tokens, batch)
    return *outs, [(type(call.args[1]), call.kwargs["state"] is not None) for call in prefill.call_args_list]


@pytest.mark.parametrize(("capacity", "padding", "chunks"), [(40, 0, 0), (20, 0, 2), (40, 3, 0), (20, 3, 2)])
def test_keys_stay_in_two_parts_and_chunks_are_folded_in(run, capacity, padding, chunks):
    out, want, calls = run(through_the_layer, capacity, padding)
    assert (out - want).norm() < 0.01 * want.norm()
    assert calls == [(tuple, False)] + [(tuple, True)] * chunks


def eager_and_compiled(runner, mode):
    """Two steps through SGLang's layer. The second is as the capture of a graph, which must compile nothing."""
    new, results = NEW_TOKENS[mode], []
    layer, widths = (
        (mla_layer(runner).attn_mqa, (576, 512)) if mode == "DECODE" else (mla_layer(runner).attn_mha, (192, 128))
    )

    def attend(q, k, batch):
        return -layer(-q, k, k[..., : widths[1]], batch)

    with nothing_of_ours_traced():
        compiled_attend = compiled(attend, torch.device("cpu"))
        for stance in "default", "fail_on_recompile":
            batch = new_batch(runner, mode, CACHED, new)
            runner.attn_backend.init_forward_metadata(batch)
            q, k = (torch.randn(sum(new), heads, widths[0]).half() for heads in (HEADS, layer.tp_k_head_num))
            with torch.compiler.set_stance(stance):
                got = compiled_attend(q, k, batch)  # first: the slots that it must write hold NaN
            results.append((got, attend(q, k, batch)))
    return results


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND"])
def test_torch_compile_changes_no_bit_and_stays_out_of_the_backend(run, mode):
    for got, want in run(eager_and_compiled, mode):
        assert torch.equal(got, want)


def forms(runner, cached, new, sinks=False):
    """The form that SGLang's layer takes, and whether a prefill graph may serve the batch."""
    attn = mla_layer(runner)
    attn.learnable_sink_param = torch.zeros(HEADS) if sinks else None
    attn.num_local_heads = 16
    batch = new_batch(runner, "EXTEND", [0], [1], extend_prefix_lens_cpu=[cached], extend_seq_lens_cpu=[new])
    found = attn.dispatch_attn_forward_method(batch).name, runner.attn_backend.can_run_prefill_cuda_graph(batch)
    attn.learnable_sink_param, attn.num_local_heads = None, HEADS
    return found


@pytest.mark.parametrize(
    ("cached", "new", "form", "in_graph"),
    [
        (0, 100, "MHA_ONE_SHOT", True),
        (0, 8192, "MHA_ONE_SHOT", False),
        (500, 100, "MLA", True),
        (500, 8192, "MHA_ONE_SHOT", False),
        (100_000, 16, "MHA_ONE_SHOT", True),
        (200_000, 2048, "MHA_CHUNKED_KV", False),
    ],
)
def test_long_prompts_leave_the_graph_for_the_expanded_form(run, cached, new, form, in_graph):
    assert run(forms, cached, new) == (form, in_graph)


def test_a_layer_with_sinks_is_always_absorbed(run):
    assert run(forms, 0, 8192, True) == ("MLA", True)


def arguments_of_a_decode_call(runner):
    """What SGLang's layer hands to its absorbed attention."""
    attn, seen = mla_layer(runner), {}
    batch = new_batch(runner, "DECODE", [5], [1], positions=torch.tensor([5]))
    runner.attn_backend.init_forward_metadata(batch)
    hook = attn.attn_mqa.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True)
    runner.model.model(batch.input_ids, batch.positions, batch)
    hook.remove()
    return set(seen)


def test_the_layer_hands_over_the_rope_unjoined(run):
    assert {"q_rope", "k_rope"} <= run(arguments_of_a_decode_call)


def start_with_a_kv_scale(runner):
    from atom_sglang import memory

    layer = mla_layer(runner).attn_mqa
    layer.k_scale, layer.v_scale = torch.nn.Parameter(torch.tensor(0.25)), torch.nn.Parameter(torch.tensor(0.5))
    layer.k_scale_float, layer.v_scale_float = 0.25, 0.5
    memory._reserve(runner)
    return {layer.k_scale.item(), layer.v_scale.item(), layer.k_scale_float, layer.v_scale_float}


def test_kv_scales_are_dropped_beside_a_backend_that_applies_them(small_model):
    with worker(small_model.folder, "--decode-attention-backend", "triton", *FP8) as run:
        assert run(start_with_a_kv_scale) == {1}


def test_mistrals_query_scaling_gets_the_one_path_that_applies_it(small_model):
    scaling = {"llama_4_scaling": {"original_max_position_embeddings": 2, "beta": 0.1}}
    with worker(small_model.folder, "--json-model-override-args", json.dumps(scaling)) as run:
        assert "q_rope" not in run(arguments_of_a_decode_call)
        assert run(forms, 0, 8192) == ("MLA", True)


def read_ends(runner):
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    return {runner.attn_backend.shared_read_ends(mode).name for mode in ForwardMode}


def test_the_overlap_scheduler_is_told_that_every_layer_reads_its_table(run):
    assert run(read_ends) == {"POST_REPLAY", "UNKNOWN"}
