"""vLLM's real layers and metadata builders over our kernels. `Worker.step` checks every row that it computes."""

import copy
import inspect
import random

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend
from vllm.v1.worker.utils import AttentionGroup

from atom_backend import DecodePlan
from atom_backend.serving import scratch
from atom_vllm import prefill
from tests.helpers.common import new_builds
from tests.helpers.selection import in_full
from tests.plugins.vllm.worker import DEVICE, DTYPE, LAYER_NAME, STOCK_PREFILL, Worker, engine_config

pytestmark = pytest.mark.usefixtures("one_rank")

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


class KimiWorker(Worker):
    """Kimi's layer has its own loop over the context, and never calls the backend's."""

    def make_layer(self):
        sizes = 128, self.heads, self.nope, self.rope, self.v_dim, None, self.rank
        config = KimiLinearConfig()
        return MultiHeadLatentAttention(config, *sizes, cache_config=self.config.cache_config, prefix=LAYER_NAME)

    def attend(self, q, latent, rope):
        out = q.new_empty(len(q), self.heads * self.v_dim)
        named = (
            {"layer_name": LAYER_NAME} if "layer_name" in inspect.signature(self.layer._attention).parameters else {}
        )
        self.layer._attention(torch.arange(len(q), device=DEVICE), q, latent, rope, out, **named)  # 0.35 has no name
        return out


@pytest.fixture
def merges(monkeypatch):
    """Counts the calls that reach our merge."""
    calls, merge = [], prefill.merge_states
    monkeypatch.setattr(prefill, "merge_states", lambda *args, **kwargs: calls.append(merge(*args, **kwargs)))
    return calls


@pytest.fixture
def rope_heads(monkeypatch):
    """For each call of our prefill, the heads of k's rope part, or None if k was joined."""
    calls, attend = [], prefill.mla_prefill

    def noting(q, k, *args, **kwargs):
        calls.append(k[1].shape[1] if isinstance(k, tuple) else None)
        return attend(q, k, *args, **kwargs)

    for module in "expanded", "prefill":
        monkeypatch.setattr(f"atom_vllm.{module}.mla_prefill", noting)
    return calls


def serve_a_mixed_batch(worker):
    """A decode, a short extend, a context of three chunks, a prompt with no context, and a context of one chunk."""
    worker.builder.chunked_prefill_workspace_size = 64
    worker.preload({0: 90, 1: 33, 2: 150, 4: 16})
    with new_builds() as built:
        worker.step({0: 1, 1: 5, 2: 130, 3: 131, 4: 133})
        assert (worker.metadata.num_decodes, worker.metadata.num_prefills) == (2, 3)
        assert [chunk.request_slice.start for chunk in worker.metadata.prefill.chunked_context.chunks] == [0, 0, 0, 2]
        worker.step({2: 1, 3: 1, 5: 129})
    assert not built


def test_mixed_batches_fold_the_context_in_without_a_merge_or_a_join(model, merges, rope_heads):
    serve_a_mixed_batch(Worker(engine_config(model)))
    assert not merges and rope_heads == [1] * 6


def test_an_fp8_cache_with_a_scale(model):
    worker = Worker(engine_config(model, kv_cache_dtype="fp8"), kv_scale=0.25)
    assert not worker.layer.impl.supports_quant_query_input
    serve_a_mixed_batch(worker)


@pytest.mark.hopper
def test_fp8_queries_on_request(model, monkeypatch):
    monkeypatch.setenv("ATOM_FP8_QUERIES", "1")
    worker = Worker(engine_config(model, kv_cache_dtype="fp8"), heads=64, kv_scale=0.25)
    assert worker.layer.impl.supports_quant_query_input
    worker.layer._q_scale.fill_(0.125)
    worker.tolerance = 0.3  # e4m3 queries move each logit by a few percent
    worker.preload({0: 90, 1: 33})
    with new_builds() as built:
        worker.step({0: 1, 1: 5})
    assert not built


def test_sinks_count_once(model):
    serve_a_mixed_batch(Worker(engine_config(model), sinks=torch.tensor([5.0, 7.0], device=DEVICE)))


def test_the_users_prefill_is_kept_and_gets_our_merge(model, merges):
    worker = Worker(engine_config(model, attention_config=STOCK_PREFILL))
    serve_a_mixed_batch(worker)
    assert not isinstance(worker.metadata.prefill.prefill_backend, prefill.AtomPrefill)
    assert len(merges) == 3  # two between chunks, one with the new tokens


def test_kimis_layer_gets_our_decode_prefill_and_merge(model, merges, rope_heads):
    worker = KimiWorker(engine_config(model))
    serve_a_mixed_batch(worker)
    assert isinstance(worker.metadata.prefill.prefill_backend, prefill.AtomPrefill)
    assert len(merges) == 3
    assert rope_heads == [None, 1, 1, 1, 1, None]  # its cache write joins the keys of new tokens


@pytest.mark.parametrize("prefill_choice", [{}, in_full(STOCK_PREFILL)], ids=["our prefill", "stock prefill"])
def test_kimis_layer_over_an_fp8_cache_keeps_its_queries_exact(model, prefill_choice):
    config = engine_config(model, kv_cache_dtype="fp8", attention_config=prefill_choice)
    serve_a_mixed_batch(KimiWorker(config, kv_scale=0.25))


@pytest.mark.parametrize(
    "geometry",
    [{"heads": 1, "nope": 192, "v_dim": 256}, {"heads": 3, "rank": 256, "nope": 64}, {"nope": 256, "rope": 0}],
    ids=["glm", "mistral", "no rope"],
)
def test_other_geometries(model, geometry):
    worker = Worker(engine_config(model), **geometry)
    worker.preload({0: 40, 1: 20})
    with new_builds() as built:
        worker.step({0: 2, 1: 129})
    assert not built


def test_verifying_drafts_uniform_ragged_and_padded(model):
    worker = Worker(engine_config(model, speculative_config=NGRAM), heads=16)
    worker.preload({0: 200, 1: 3, 2: 64})
    with new_builds() as built:
        worker.step({0: 4, 1: 4, 2: 4}, padding=1)
        worker.step({0: 4, 1: 2, 2: 1})
        worker.step({0: 1, 2: 1}, padding=2)
    assert not built


def test_a_non_causal_draft_block(model):
    worker = Worker(engine_config(model), non_causal_multi_token_decode=True)
    worker.preload({0: 70, 1: 2})
    worker.step({0: 5, 1: 5}, causal=False, padding=1)


def test_random_batches_build_nothing(model):
    worker, draw = Worker(engine_config(model), heads=5), random.Random(0)
    with new_builds() as built:
        for _ in range(6):
            counts = sorted(draw.choice([1, 1, 2, 3, 7, 16, 17, 129]) for _ in range(draw.randint(1, 3)))
            worker.step(dict(zip(draw.sample(range(8), len(counts)), counts, strict=True)))
    assert not built


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_replayed_graph_finds_its_plan_updated(model, tokens):
    """A graph holds what the capture's metadata held, so a later `build` must refresh those same objects."""
    worker = Worker(engine_config(model, speculative_config=NGRAM), heads=16)
    worker.step(dict.fromkeys(range(4), tokens))
    captured = worker.metadata.decode
    worker.preload({5: 300})
    worker.step({5: tokens}, padding=3)
    replayed = worker.metadata.decode
    assert replayed.plan is captured.plan
    assert (replayed.longest_query, replayed.cu_seqlens_q) == (captured.longest_query, None)


def test_decodes_beside_a_prefill_keep_the_narrowest_plan(model):
    worker = Worker(engine_config(model), heads=16)
    worker.step({0: 1})
    alone = worker.metadata.decode.plan
    worker.step({0: 1, 1: 129})
    assert worker.metadata.decode.plan is alone


def test_a_step_is_planned_once_and_a_draft_step_again(model, monkeypatch):
    worker, updates, update = Worker(engine_config(model)), [], DecodePlan.update
    monkeypatch.setattr(DecodePlan, "update", lambda *args, **kwargs: updates.append(update(*args, **kwargs)))
    worker.step({0: 1, 1: 1})
    assert len(updates) == 1
    worker.builder.update_draft_decode_metadata(worker.metadata)
    assert len(updates) == 2


@pytest.mark.parametrize("attention_config", [{}, STOCK_PREFILL], ids=["our prefill", "another prefill"])
def test_batch_invariance_covers_neighbours_and_chunking(model, monkeypatch, attention_config):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    worker = Worker(engine_config(model, attention_config=attention_config))
    impl, seen = worker.layer.impl, []
    attend = impl.forward_mqa

    def attend_to_fixed_queries(q, *args):
        """Leaves out the layer's matrix products, which are vLLM's to make invariant."""
        out, _ = attend(fixed_queries, *args)
        seen.append(out)
        return attend(q, *args)

    monkeypatch.setattr(impl, "forward_mqa", attend_to_fixed_queries)
    fixed_queries = queries = torch.randn(161, 2, 576, device=DEVICE).to(DTYPE)
    worker.step({0: 161})  # the last token starts a tile: the interpreter's products depend on a row's place
    # The same last token again, now on its own and beside a longer request.
    worker.preload({1: 500})
    last_row, worker.rows[0] = worker.rows[0][-1:], worker.rows[0][:-1]
    fixed_queries = queries[[-1, 0, 1]]
    worker.step({0: 1, 1: 2}, given_rows={0: last_row})
    assert torch.equal(seen[1][0], seen[0][-1])


@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_batch_invariance_is_refused_with_context_parallelism(model, monkeypatch, kind):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    ranks = {"tensor_parallel_size": 2} if kind == "decode" else {}
    with pytest.raises(ValueError, match="not batch-invariant; unset VLLM_BATCH_INVARIANT"):
        engine_config(model, **ranks, **{f"{kind}_context_parallel_size": 2})


def test_batch_invariance_reaches_our_prefill_backend(model, monkeypatch):
    """Another decode backend sends prompts there even in this mode."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    worker, flags, attend = KimiWorker(engine_config(model)), [], prefill.mla_prefill
    worker.builder.reorder_batch_threshold = 1

    def watched(*args, **kwargs):
        flags.append(kwargs.get("batch_invariant"))
        return attend(*args, **kwargs)

    monkeypatch.setattr(prefill, "mla_prefill", watched)
    worker.preload({0: 20})
    worker.step({0: 5})
    assert flags == [True, True]


def test_the_merge_is_built_for_the_layers_of_other_backends_too(model):
    class WithStockDraft(Worker):
        def make_layer(self):
            draft = copy.copy(self)
            draft.v_dim = 80  # not the target's width
            Worker.make_layer(draft, prefix="draft.layers.0.self_attn", attn_backend=TritonMLABackend)
            return super().make_layer()

    WithStockDraft(engine_config(model))
    out, lse = torch.ones(3, 2, 80, dtype=DTYPE, device=DEVICE), torch.zeros(2, 3, device=DEVICE)
    with new_builds() as built:
        prefill.merge_attn_states(torch.empty_like(out), out, lse, out, lse)
    assert not built


@pytest.mark.parametrize("worker_class", [Worker, KimiWorker])
def test_the_memory_profile_covers_whole_prompts_in_the_absorbed_form(model, monkeypatch, worker_class):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    tokens, heads, sizes, empty = 32_768, 4, [], torch.empty
    worker = worker_class(engine_config(model, max_num_batched_tokens=tokens), heads=heads)
    q, latent, rope = (torch.zeros(1, *row, dtype=DTYPE, device=DEVICE) for row in [(heads, 192), (512,), (1, 64)])

    def watched(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        sizes.append(tensor.nbytes)
        return tensor

    with set_forward_context(None, worker.config, slot_mapping={}), monkeypatch.context() as patch:
        patch.setattr(torch, "empty", watched)
        worker.attend(q, latent, rope)
    assert sum(sizes) >= tokens * heads * 512 * 2 * DTYPE.itemsize


def test_scratch_is_held_from_the_layers_construction(model, monkeypatch):
    """vLLM sizes the cache after it builds the layers, and makes the builders after that."""
    monkeypatch.setattr(scratch, "_buffers", {})
    reserved = []

    class Watched(Worker):
        def make_layer(self):
            layer = super().make_layer()
            reserved.append(scratch.workspace(DEVICE))
            return layer

    worker = Watched(engine_config(model), heads=16)
    worker.step({0: 3})
    assert scratch.workspace(DEVICE) is reserved[0]
    assert reserved[0].numel() >= worker.metadata.decode.plan.workspace_bytes > 0


def test_each_micro_batch_decodes_in_scratch_of_its_own(model, monkeypatch):
    monkeypatch.setattr(scratch, "_buffers", {})
    config = engine_config(model)
    config.parallel_config.enable_dbo = True
    reserved, groups = [], []

    class Overlapped(Worker):
        def _make_builder(self):
            reserved.extend(buffer.data_ptr() for buffer in scratch._buffers.values())
            spec = self.layer.get_kv_cache_config(config).spec
            for _ in range(2):  # vLLM makes them anew after it has profiled its graphs
                groups.append(AttentionGroup(self.layer.get_attn_backend(), [LAYER_NAME], spec, 0))
                groups[-1].create_metadata_builders(config, DEVICE, num_metadata_builders=2)

    worker, used = Overlapped(config), []
    for worker.builder in (builder for group in groups for builder in group.metadata_builders):
        worker.step({0: 1})
        used.append(worker.metadata.decode.plan.state.partial_out.data_ptr())
    assert len(set(used)) == 2 and used == reserved * 2
