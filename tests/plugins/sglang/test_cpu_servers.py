"""Whole `sglang serve` processes on the CPU, against transformers in float32. A missed list shows in their counts."""

import json
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import sglang
from transformers import LlamaConfig

from atom_backend.tools.accuracy.clients import RequestFailed, SglangClient
from tests.helpers.selection import in_full
from tests.helpers.servers import random_prompts
from tests.plugins.sglang.servers import ATOM, FP8, NO_GRAPHS, STOCK, CpuServer, eagle, most_chunks

pytestmark = pytest.mark.sglang_on_cpu

# Of the mean log-probability. A right answer is within a third of each, and a planted fault far outside.
TOLERANCE, FP8_TOLERANCE = 0.01, 0.25
SHORT, MEDIUM, LONG = PROMPTS = random_prompts([5, 40, 200], seed=0)
SHORT_CHUNKS = {"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "32", "SGLANG_MAX_KV_CHUNK_CAPACITY": "80"}


@contextmanager
def serving(model, folder, *arguments):
    server = CpuServer(model, folder, arguments, SHORT_CHUNKS)
    try:
        server.wait_until_ready()
        server.probe("start_watching")
        built = server.our_builds()
        yield server
        assert server.our_builds() == built, "a kernel was built after the server was ready"
    finally:
        server.stop()


def served(server, prompts, new_tokens=3, salt="shared", tolerance=TOLERANCE):
    """Checks the answers, and gives what the server did for them."""
    server.counts()
    assert server.error(prompts, new_tokens, salt) < tolerance
    return server.counts()


def continuing(prompt, tokens, seed):
    return prompt + random_prompts([tokens], seed)[0]


class TestTheFlagAlone:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, small_model, tmp_path_factory):
        with serving(small_model, tmp_path_factory.mktemp("server"), *ATOM) as server:
            server.answer(PROMPTS, 1, "shared")  # fills the radix cache
            yield server

    def test_the_decision_is_logged_once(self, server):
        decisions = re.findall("atom's kernels: (.*)", server.log_path.read_text())
        assert decisions == ["portable decode, portable prefill; float16 cache"]
        assert server.our_builds()

    def test_the_accuracy_command_may_use_the_profiler(self, server, tmp_path):
        with pytest.raises(RequestFailed, match=r"answered 40[13]"):
            SglangClient(server.url).start_profile(tmp_path)
        send = server.client.request
        with mock.patch.object(server.client, "request") as request:  # there is no GPU to profile
            request.side_effect = lambda path, body, **options: send(path, body | {"activities": ["CPU"]}, **options)
            server.client.start_profile(tmp_path)
        server.client.stop_profile()
        assert list(tmp_path.glob("*.trace.json.gz"))

    def test_decode_replays_a_padded_graph(self, server):
        assert served(server, PROMPTS, 4)["decode graph"] >= 3

    def test_a_prefill_graph_holds_the_absorbed_form(self, server):
        counts = served(server, random_prompts([19], seed=1), 1)
        assert counts["prefill graph"] and counts["EXTEND MLA"] and not counts["EXTEND MHA_ONE_SHOT"]

    def test_a_new_prompt_is_expanded(self, server):
        counts = served(server, random_prompts([70], seed=2), 1)
        assert counts["EXTEND MHA_ONE_SHOT"] and not counts["cached"]

    def test_a_short_prefix_is_absorbed(self, server):
        counts = served(server, [continuing(SHORT, 30, seed=3)], 1)
        assert counts["cached"] == 5 and counts["EXTEND MLA"] and not counts["prefill graph"]

    def test_a_prefix_that_fits_is_expanded_in_one_shot(self, server):
        counts = served(server, [continuing(MEDIUM, 30, seed=4)], 1)
        assert counts["cached"] == 40 and counts["EXTEND MHA_ONE_SHOT"]

    def test_a_long_prefix_is_expanded_in_chunks(self, server):
        counts = served(server, [continuing(LONG, 30, seed=5)], 1)
        assert counts["cached"] == 200 and most_chunks(counts) == 3


def test_eagle_drafts_verifies_and_extends_with_and_without_graphs(small_model, tmp_path):
    with serving(
        small_model,
        tmp_path,
        *ATOM,
        *eagle(small_model, own_draft=True),
        "--page-size",
        "16",
        "--cuda-graph-bs-decode",
        "3",
    ) as server:
        prompts = random_prompts([90, 60], seed=6)
        in_graphs = served(server, prompts, 6)
        server.probe("stop_replaying_graphs")
        eager = served(server, prompts, 6)
    assert in_graphs["draft graph"] and in_graphs["decode graph"] and in_graphs["draft extend graph"]
    assert eager["TARGET_VERIFY MLA"] and eager["DRAFT_EXTEND_V2 MLA"] and not eager["decode graph"]
    for counts in in_graphs, eager:  # the draft never sees a prompt's first token, so some guesses miss
        assert counts["accepted"] >= counts["drafted"] / 3 > 0


@pytest.mark.full
def test_an_mtp_layer_drafts_on_atom_for_a_stock_target(small_model, tmp_path):
    drafts = [*eagle(small_model, own_draft=False), "--speculative-draft-attention-backend", "atom"]
    with serving(small_model, tmp_path, *STOCK, *drafts, *NO_GRAPHS) as server:
        assert served(server, [MEDIUM])["drafted"]
        assert server.our_builds()


def test_a_draft_without_mla_needs_no_flag(small_model, tmp_path):
    target = json.loads((small_model.folder / "config.json").read_text())
    shared = {name: target[name] for name in ("hidden_size", "vocab_size", "max_position_embeddings")}
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32, "intermediate_size": 64}
    draft = LlamaConfig(architectures=["LlamaForCausalLMEagle"], dtype="float16", **shared, **sizes)
    draft.save_pretrained(tmp_path / "draft")
    drafts = [*eagle(small_model, own_draft=False), "--speculative-draft-model-path", str(tmp_path / "draft")]
    with serving(small_model, tmp_path, *ATOM, *drafts, *NO_GRAPHS) as server:
        counts = served(server, [SHORT])
    assert counts["drafted"] and counts["TARGET_VERIFY MLA"]
    assert "atom for verification, triton for the draft model" in server.log_path.read_text()


def test_an_fp8_cache_is_written_and_read_in_both_forms(small_model, tmp_path):
    with serving(small_model, tmp_path, *ATOM, *FP8) as server:
        counts = served(server, [LONG], tolerance=FP8_TOLERANCE)
    assert counts["decode graph"] and most_chunks(counts) == 2
    assert "fp8 cache" in server.log_path.read_text()


@pytest.mark.parametrize(("phase", "kernels"), [("decode", {"decode"}), in_full("prefill", {"decode", "prefill"})])
def test_one_phase_can_be_ours_and_the_other_stock(small_model, tmp_path, phase, kernels):
    with serving(small_model, tmp_path, *STOCK, f"--{phase}-attention-backend", "atom") as server:
        counts = served(server, [LONG])
        assert {build.split("_")[1] for build in server.our_builds()} == kernels
    assert counts["decode graph"]
    assert bool(counts["EXTEND MHA_CHUNKED_KV"]) == (phase == "prefill")  # Triton's has no such form


def test_tensor_parallel_ranks_share_the_heads(small_model, tmp_path):
    with serving(small_model, tmp_path, *ATOM, "--tp", "2", *NO_GRAPHS) as server:
        assert served(server, [SHORT, MEDIUM])["DECODE MLA"]


def test_decode_context_parallel_ranks_share_the_keys_in_every_form(small_model, tmp_path):
    graphs = "disabled" if sglang.__version__.startswith("0.") else "breakable"  # 0.5.23 cannot capture this prefill
    flags = "--tp", "2", "--dcp-size", "2", "--page-size", "2", "--cuda-graph-backend-prefill", graphs
    with serving(small_model, tmp_path, *ATOM, *flags) as server:
        counts = served(server, [SHORT[:1], MEDIUM, LONG], 4)  # rank 1 begins with no key of the first
        assert counts["decode graph"] and counts["EXTEND MHA_CHUNKED_KV"]
        counts = served(server, [continuing(MEDIUM[:16], 30, seed=3), continuing(LONG[:8], 7, seed=4)], 2)
        assert counts["cached"] == 24 and counts["EXTEND MLA"]
        counts = served(server, [continuing(MEDIUM, 30, seed=5)], 1)
        assert counts["cached"] == 40 and counts["EXTEND MHA_ONE_SHOT"]
        counts = served(server, random_prompts([19], seed=6), 2)
        assert counts["prefill graph"] or graphs == "disabled"


@pytest.mark.full
def test_prefill_context_parallel_ranks_share_a_prompts_tokens(small_model, tmp_path):
    ranks = "--tp", "2", "--enable-prefill-cp", "--cp-strategy", "zigzag"
    with serving(small_model, tmp_path, *ATOM, *ranks, *NO_GRAPHS) as server:
        counts = served(server, [LONG[:151]])  # in two chunks, so the second sees keys that the other rank computed
        assert counts["EXTEND MLA"] and not counts["EXTEND MHA_CHUNKED_KV"]
        served(server, [SHORT, MEDIUM], salt="together")


@pytest.mark.full
def test_pipeline_stages_serve_a_layer_each(small_model, tmp_path):
    with serving(small_model, tmp_path, *ATOM, "--pp-size", "2", *NO_GRAPHS) as server:
        counts = served(server, [SHORT, LONG])
    assert counts["DECODE MLA"] and counts["EXTEND MHA_CHUNKED_KV"]


def test_dp_attention_serves_idle_and_padded_batches(small_model, tmp_path):
    with serving(small_model, tmp_path, *ATOM, "--tp", "2", "--attn-dp-size", "2", *NO_GRAPHS) as server:
        assert served(server, [MEDIUM])["IDLE batch"]  # one rank has nothing to do
        served(server, [SHORT, MEDIUM, LONG[:70]], salt="uneven")


def test_deterministic_inference_keeps_the_radix_cache_and_one_form(small_model, tmp_path):
    with serving(small_model, tmp_path, *ATOM, "--enable-deterministic-inference", *NO_GRAPHS) as server:
        first, second = served(server, [MEDIUM]), served(server, [MEDIUM])
    assert first["EXTEND MLA"] and not first["EXTEND MHA_ONE_SHOT"]
    assert second["cached"]


def test_a_stock_server_loads_no_kernel_and_no_patch(small_model, tmp_path):
    with serving(small_model, tmp_path, *STOCK, *NO_GRAPHS) as server:
        served(server, [MEDIUM])
        loaded = set(server.probe("our_modules"))
    assert "atom_sglang.registries" in loaded
    assert not {"atom_sglang.patches", "atom_sglang.forms", "atom_sglang.memory", "atom_backend.ops.decode"} & loaded
    assert "atom's kernels" not in server.log_path.read_text()
