"""Which launches of a sparse model pass the support check, through SGLang's own parser."""

import pytest
import sglang
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import override_platform

from atom_backend.serving import models
from atom_sglang import config
from tests.helpers.sparse_models import write_config
from tests.plugins.sglang.test_launch import ATOM, EAGLE, resolve

pytestmark = pytest.mark.sglang_on_cpu

TILELANG = "--dsa-prefill-backend tilelang --dsa-decode-backend tilelang"
# As operators run V4 today on SGLang's own backend.
V4_LAUNCH = (
    "--tp 8 --page-size 256 --swa-full-tokens-ratio 0.10 --chunked-prefill-size 16384 --max-running-requests 256"
    " --kv-cache-dtype fp8_e4m3 --disable-radix-cache --cuda-graph-max-bs-decode 256"
    f" {EAGLE} --speculative-eagle-topk 1"
)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Resolves a command line as on a Hopper GPU. Gives the resolved arguments, and what the support check was told."""
    load_plugins()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))

    def resolved(name, flags, on_hopper=True, **changes):
        with override_platform(is_sm90=on_hopper):
            arguments = resolve(write_config(tmp_path, name, **changes), flags)
            return config._resolved(arguments), config.describe(arguments, config.target_model(arguments))

    return resolved


def test_the_launch_that_operators_use_for_v4_keeps_our_name(launch):
    resolved, serving = launch("v4", f"{ATOM} {V4_LAUNCH}", num_attention_heads=64, o_groups=8)
    assert (resolved.attention_backend, resolved.page_size, resolved.tp_size) == ("atom", 256, 8)
    assert serving.sparse_family is models.DEEPSEEK_V4 and serving.our_indexer


@pytest.mark.parametrize(
    ("name", "flags"), [("v32", f"{EAGLE} --speculative-eagle-topk 1"), ("glm", "--kv-cache-dtype fp8_e4m3")]
)
def test_v32_and_glm_keep_our_name(launch, name, flags):
    resolved, serving = launch(name, f"{ATOM} {flags}")
    assert (resolved.attention_backend, resolved.page_size) == ("atom", 64)
    assert name in serving.sparse_family.random_models and serving.our_indexer


@pytest.mark.parametrize("name", ["v32", "glm"])
def test_dp_attention_is_admitted(launch, name):
    resolved, _ = launch(name, f"{ATOM} --tp 2 --attn-dp-size 2")
    assert (resolved.attention_backend, resolved.attn_dp_size) == ("atom", 2)


@pytest.mark.parametrize(
    ("name", "backend", "graphs"),
    [("v32", "dsa", "disabled"), ("glm", "dsa", "breakable"), ("v4", "dsv4", "breakable")],
)
def test_prefill_context_parallelism_gets_the_graphs_of_stock(launch, name, backend, graphs):
    flags = f"--tp 2 --enable-prefill-cp --cp-strategy interleave {EAGLE} --speculative-eagle-topk 1"
    ours, stock = launch(name, f"{ATOM} {flags}")[0], launch(name, f"--attention-backend {backend} {flags}")[0]
    assert (ours.attention_backend, ours.attn_cp_size) == ("atom", 2)
    assert ours.cuda_graph_config.prefill == stock.cuda_graph_config.prefill
    assert ours.cuda_graph_config.prefill.backend == ("disabled" if sglang.__version__.startswith("0.") else graphs)


@pytest.mark.parametrize(
    ("name", "flags", "shards"),
    [
        *((name, "", True) for name in ("v32", "glm", "v4")),
        *((name, "--disable-radix-cache", False) for name in ("v41", "glm53", "hy4")),
        *((name, "--enable-prefill-cp --cp-strategy interleave", False) for name in ("v32", "v4")),
    ],
)
def test_ranks_shard_only_the_layers_whose_rows_atom_can_divide(launch, monkeypatch, name, flags, shards):
    from atom_sglang import sharding

    monkeypatch.setattr(sharding, "is_available", lambda: True)
    assert sharding.may_shard(launch(name, f"{ATOM} --tp 2 {flags}")[1]) == shards


@pytest.mark.parametrize("name", ["v32", "v4"])
def test_decode_context_parallelism_is_refused(launch, name):
    with pytest.raises(ValueError, match="Hopper kernels lack too; drop --dcp-size"):
        launch(name, f"{ATOM} --tp 2 --dcp-size 2")


def test_without_the_flag_v4_keeps_sglangs_backend(launch):
    assert launch("v4", "")[0].attention_backend == "dsv4"


@pytest.mark.parametrize(
    ("name", "others", "flags"),
    [
        ("v32", "", TILELANG),
        ("glm", "--kv-cache-dtype fp8_e4m3", "--dsa-prefill-backend flashmla_sparse_q8 --dsa-decode-backend trtllm"),
        ("v32", "--dsa-topk-backend torch", "--dsa-decode-backend flashmla_kv"),
        ("v4", "", "--dsv4-attn-backend trtllm --dsv4-prefill-backend flashmla_sparse_q8"),
    ],
)
def test_flags_for_sglangs_kernels_change_no_resolved_argument(launch, name, others, flags):
    plain, flagged = (launch(name, f"{ATOM} --random-seed 0 {others} {extra}")[1] for extra in ("", flags))
    assert {flag for flag in plain.flags if flag[0] == "-" and plain.flags[flag] != flagged.flags[flag]} == set()
    assert (plain.ignored_flags, flagged.ignored_flags) == ((), tuple(flags.split()[::2]))
    assert flagged.our_topk == ("topk" not in others)


def test_tilelang_still_chooses_the_format_of_an_fp8_cache(launch):
    resolved, serving = launch("v32", f"{ATOM} {TILELANG} --kv-cache-dtype fp8_e4m3")
    assert resolved.dsa_prefill_backend == resolved.dsa_decode_backend == "tilelang" and not serving.ignored_flags


def test_a_stock_target_keeps_its_kernel_flags(launch):
    resolved, serving = launch("v32", f"{TILELANG} --speculative-draft-attention-backend atom")
    assert resolved.dsa_decode_backend == "tilelang" and not serving.ignored_flags


@pytest.mark.parametrize("choice", ["torch", "sgl-kernel"])
def test_a_top_k_that_the_user_names_is_kept(launch, choice):
    assert not launch("v4", f"{ATOM} --dsa-topk-backend {choice}")[1].our_topk
    assert launch("v4", f"{ATOM} --speculative-dsa-topk-backend {choice}")[1].our_topk


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("v4", "--decode-attention-backend atom", "the prefill and the decode of DeepseekV4ForCausalLM together"),
        ("v4", f"{ATOM} --enable-hisparse", "does not serve HiSparse"),
        ("v32", f"{ATOM} --dtype float16", "atom serves sparse models in bfloat16"),
        ("v4", f"{ATOM} --enable-deterministic-inference", "in batch-invariant mode"),
        ("v32", f"{ATOM} --enable-deterministic-inference --dsa-topk-backend torch", "needs atom's top-k"),
    ],
)
def test_what_we_do_not_serve_is_refused_by_name(launch, name, flags, message):
    with pytest.raises(ValueError, match=message):
        launch(name, flags)


def test_the_advice_on_a_draft_method_needs_no_mtp_layer(launch):
    drafts = "--speculative-algorithm NGRAM --speculative-ngram-max-bfs-breadth 1"
    no_mtp = {"num_nextn_predict_layers": 0}
    with pytest.raises(ValueError, match=rf"NGRAM, .*; drop the --speculative-\* flags, or drop {ATOM}"):
        launch("v32", f"{ATOM} {drafts}", **no_mtp)
    assert launch("v32", ATOM, **no_mtp)[1].our_decode
    assert launch("v32", drafts, **no_mtp)[0].speculative_algorithm == "NGRAM"


def test_v32_is_admitted_in_deterministic_mode(launch):
    assert launch("v32", f"{ATOM} --enable-deterministic-inference")[1].batch_invariant


def test_v41_is_told_from_v4_and_keeps_its_own_top_k(launch):
    resolved, serving = launch("v41", ATOM)
    assert (resolved.attention_backend, serving.model) == ("atom", "DeepseekV4ForCausalLM")
    assert serving.sparse_family is models.DEEPSEEK_V41 and not serving.our_topk


def test_other_gpus_are_refused(launch):
    with pytest.raises(ValueError, match="GPUs after Hopper"):
        launch("v4", ATOM, on_hopper=False)
